name: nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: write # the history is the branch nightly-history, since caches and artifacts expire

concurrency:
  group: nightly

jobs:
  nightly:
    runs-on: ubuntu-latest
    timeout-minutes: 180
    env:
      NIGHTLY: ${{ github.workspace }}/../nightly
    steps:
      - uses: actions/checkout@v7

      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"

      - name: Install opconform
        run: python -m pip install --constraint constraints.txt .

      # The runner has Node, Chrome and clang. A runtime that lacks something is shown as not run, and fails nothing.
      - name: Install a software Vulkan driver for WebGPU
        continue-on-error: true
        timeout-minutes: 5
        run: sudo apt-get update -qq && sudo apt-get install -qq --yes libvulkan1 mesa-vulkan-drivers

      - name: Fetch the history
        run: |
          # Only a branch that is known to be absent starts a new history; a failure to ask stops the job.
          branch=$(git ls-remote --heads origin nightly-history)
          if [ -n "$branch" ]; then
            git fetch --depth 1 origin nightly-history
            git worktree add -B nightly-history "$NIGHTLY/history" FETCH_HEAD
          else
            git worktree add --orphan -b nightly-history "$NIGHTLY/history"
          fi

      - name: Run, diff and build the site
        id: night
        # The runs of all runtimes side by side come last, and end in time for the job to keep and upload the results.
        run: opconform nightly "$NIGHTLY" --examples 200 --minutes 150

      - name: Keep the history
        if: ${{ !cancelled() && steps.night.outcome != 'skipped' }}
        run: |
          cd "$NIGHTLY/history"
          git add --all
          if ! git diff --cached --quiet; then
            git -c user.name=nightly -c user.email=nightly@users.noreply.github.com commit --quiet -m "Night of $(date -u +%F)"
            git -C "$GITHUB_WORKSPACE" push origin nightly-history
          fi

      - name: Show the summary
        if: ${{ !cancelled() }}
        run: |
          if [ -e "$NIGHTLY/summary.md" ]; then cat "$NIGHTLY/summary.md" >>"$GITHUB_STEP_SUMMARY"; fi
          if [ -d "$NIGHTLY/site" ]; then mkdir "$RUNNER_TEMP/night" && cp -r "$NIGHTLY"/{site,summary.md} "$RUNNER_TEMP/night"; fi

      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: site
          path: ${{ runner.temp }}/night

      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: corpus
          path: ${{ runner.temp }}/night/site/opconform-corpus.zip

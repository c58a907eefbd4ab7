"""The nightly job: runs, their history, its regressions and the site."""

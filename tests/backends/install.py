"""Installs the optional runtimes, the examples' packages and the releases that the tests use."""

from backends.kinds import ARM64, ORT_RELEASE, TOOLS
from backends.specs import resolve
from tests.backends.support import EXAMPLES, FURTHER_RUNTIMES, PAST_CASES, WITH_NUMPY_1, WITH_SHORT_ADAPTERS
from tools.other_python import SYSTEMS

if __name__ == "__main__":
    releases = {about[key] for about in PAST_CASES.values() for key in ("fails_on", "passes_on")}
    releases |= {*WITH_NUMPY_1, f"ort@{ORT_RELEASE}"}
    for spec in (
        *map(resolve, [*FURTHER_RUNTIMES, *WITH_SHORT_ADAPTERS, *TOOLS, *ARM64, *sorted(releases)]),
        *EXAMPLES.values(),
    ):
        if spec.install:
            print(f"installing {spec.name}", flush=True)
            spec.install.ensure()
    for python in SYSTEMS.values():
        python().install.ensure()

"""Rewrite conformance/known_findings/impact.json: `python tools/measure_impact.py [BACKEND]...`.

It takes minutes.
"""

import json
import sys
from contextlib import closing

from conformance.known.impact import IMPACT_FILE, recorded_impact
from conformance.options import DEFAULT_BACKENDS, RunOptions
from conformance.run.impact import measure_impact
from conformance.run.job import Job

if __name__ == "__main__":
    impact = recorded_impact()
    with closing(Job(RunOptions(backend=sys.argv[1:] or list(DEFAULT_BACKENDS)))) as job:
        for name, backend in job.backends.items():
            impact[name] = measure_impact(backend, job.known_for(backend))
            print(f"{name}: {len(impact[name])} known findings touch an architecture")
    IMPACT_FILE.write_text(json.dumps(impact, indent=1, sort_keys=True) + "\n", encoding="utf-8", newline="\n")

"""Complete conformance/known_findings/impact.json: `python tools/measure_impact.py [BACKEND]...`.

It measures the known findings that apply on a backend's processor and that the file lacks, which takes minutes. To
measure one again, delete it there.
"""

import json
import sys
from contextlib import closing

from backends.kinds import VARIANTS
from conformance.known.impact import IMPACT_FILE, recorded_impact
from conformance.known.load import load_known
from conformance.options import DEFAULT_BACKENDS, RunOptions
from conformance.run.impact import measure_impact
from conformance.run.job import Job

if __name__ == "__main__":
    listed = {entry.id for entry in load_known()}
    impact = {kind: {one: table[one] for one in listed & table.keys()} for kind, table in recorded_impact().items()}
    with closing(Job(RunOptions(backend=sys.argv[1:] or list(DEFAULT_BACKENDS)))) as job:
        for name, backend in job.backends.items():
            table = impact.setdefault(VARIANTS.get(backend.spec.kind, backend.spec.kind), {})
            lacking = [entry for entry in job.known_for(backend) if entry.id not in table]
            touched = measure_impact(backend, lacking)
            table |= {entry.id: touched.get(entry.id, {}) for entry in lacking}
            print(f"{name}: {len(touched)} of {len(lacking)} known findings touch an architecture", flush=True)
            IMPACT_FILE.write_text(json.dumps(impact, indent=1, sort_keys=True) + "\n", encoding="utf-8", newline="\n")

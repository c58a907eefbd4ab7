"""Rewrite conformance/known_findings/impact.json: `python tools/measure_impact.py [BACKEND]...`.

It takes minutes. It measures the known findings that apply on each backend's processor, and keeps the others. So run it
on several processors. Each backend measures only what those before it have not.
"""

import json
import sys
from contextlib import closing

from conformance.known.impact import IMPACT_FILE, recorded_impact, table_of
from conformance.known.load import load_known
from conformance.options import DEFAULT_BACKENDS, RunOptions
from conformance.run.impact import measure_impact
from conformance.run.job import Job

if __name__ == "__main__":
    impact, listed, measured = recorded_impact(), {entry.id for entry in load_known()}, set[tuple[str, str]]()
    with closing(Job(RunOptions(backend=sys.argv[1:] or list(DEFAULT_BACKENDS)))) as job:
        for name, backend in job.backends.items():
            table = table_of(backend)
            known = [entry for entry in job.known_for(backend) if (table, entry.id) not in measured]
            touched = measure_impact(backend, known)
            measured |= {(table, entry.id) for entry in known}
            kept = {entry: names for entry, names in impact.get(table, {}).items() if entry in listed}
            impact[table] = kept | {entry.id: touched.get(entry.id, {}) for entry in known}
            print(f"{name}: {len(touched)} of {len(known)} known findings touch an architecture")
    IMPACT_FILE.write_text(json.dumps(impact, indent=1, sort_keys=True) + "\n", encoding="utf-8", newline="\n")

"""Times `opconform report` on a year of full runs: python -m benchmarks.history [--nights N] [--out DIR]

The runs are made up from the sample results in the tests, at the size of a full run. Needs Linux or macOS.
"""

import argparse
import gc
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from random import Random

from benchmarks.command import OPCONFORM
from reports.records import VERDICTS, Cell, Run
from reports.store import RESULTS, read_run, write_run

SAMPLE = Path(__file__).resolve().parents[1] / "tests/samples/results-format-1.json"
OPS, FINDINGS, EXAMPLES, SCHEMA_PARTS = 160, 200, 50, 30
MOST_SECONDS, MOST_MEGABYTES = 30, 1000


def made_up_cell(sample: Cell, op: str, backend: str, known: int, random: Random) -> Cell:
    uses = [float(f"{random.random() ** 4 / 2:.3g}") for _ in range(EXAMPLES - known)]
    return replace(
        sample,
        op=op,
        backend=backend,
        counts=dict.fromkeys(VERDICTS, 0) | {"pass": len(uses), "mismatch": known},
        known=known,
        worst_use=max(uses),
        uses=[*uses, *[None] * known],
        verdicts="p" * len(uses) + "k" * known,
        matched=[],
        readings={"spec": len(uses)},
        coverage={f"attribute_{n}=default": {"pass": 20, "unsupported": 3} for n in range(SCHEMA_PARTS)},
    )


def write_year(folder: Path, nights: int) -> list[Path]:
    """Every cell's errors change every night, which is the worst case for the trends."""
    sample, random = read_run(SAMPLE), Random(0)
    places = [(f"Op{n:03}", backend) for n in range(OPS) for backend in sample.backends]
    finding = max(sample.findings, key=lambda one: len(repr(one)))
    rule = max(sample.rules.values(), key=lambda one: len(repr(one)))
    findings = [
        replace(finding, op=op, backend=backend, known=f"{backend}-{op}", case=f"cases/{op}-{backend}")
        for op, backend in random.sample(places, FINDINGS)
    ]
    for night in range(nights):
        shown = findings[: FINDINGS - (nights - 1 - night) // 30]  # one more each month
        failing = {(one.op, one.backend) for one in shown}
        run: Run = replace(
            sample,
            started=(datetime(2026, 1, 1, 2, tzinfo=UTC) + timedelta(night)).isoformat(),
            backends={name: replace(one, version=f"1.{night // 60}") for name, one in sample.backends.items()},
            rules={op: rule for op, _ in places},
            cells=[made_up_cell(sample.cells[0], *place, 5 * (place in failing), random) for place in places],
            findings=shown,
        )
        write_run(folder / f"{night:03}", run)
    return [folder / f"{night:03}" for night in range(nights)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nights", type=int, default=365)
    parser.add_argument("--out", type=Path, help="keep the report here")
    options = parser.parse_args()
    gc.disable()  # only to make the runs up sooner; the command is another process
    with tempfile.TemporaryDirectory() as scratch:
        runs = write_year(Path(scratch), options.nights)
        out = options.out or Path(scratch, "site")
        began = time.monotonic()
        subprocess.run([*OPCONFORM, "report", *map(str, runs), "--out", str(out)], check=True)
        seconds, usage = time.monotonic() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
        megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
        stored = sum((run / RESULTS).stat().st_size for run in runs)
        site = sum(path.stat().st_size for path in out.rglob("*.html"))
    print(f"{len(runs)} runs of {stored / len(runs) / 1e3:.0f} kB each became {site / 1e6:.1f} MB of pages")
    print(f"{seconds:.1f} s ({usage.ru_utime + usage.ru_stime:.1f} s of processor time), {megabytes:.0f} MB at most")
    return int(seconds > MOST_SECONDS or megabytes > MOST_MEGABYTES)


if __name__ == "__main__":
    sys.exit(main())

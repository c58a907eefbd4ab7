"""Rewrite generators/additions.json from older releases of onnxruntime: `python tools/snapshot_additions.py`.

For each op that has grown, it lists the attributes, inputs and outputs that were added, in waves, oldest first.
Run it after tools/snapshot_schemas.py.
"""

import json
import subprocess
from pathlib import Path
from typing import Any

from backends.specs import resolve
from backends.worker_process import worker_environment
from generators.schema import schemas

SNAPSHOT = Path(__file__).parents[1] / "generators" / "additions.json"
RELEASES = "1.20.0", "1.22.0", "1.24.1", "1.26.0", "1.28.0", "1.30.0"
QUESTION = """
import json
from onnxruntime.capi._pybind_state import get_all_operator_schema
contrib = (schema for schema in get_all_operator_schema() if schema.domain == "com.microsoft")
print(json.dumps({one.name: [list(one.attributes), len(one.inputs), len(one.outputs)] for one in contrib}))
"""


def _schemas_of(release: str) -> Any:
    spec = resolve(f"ort@{release}")
    assert spec.install
    spec.install.ensure()
    return json.loads(subprocess.check_output([*spec.command, "-c", QUESTION], env=worker_environment(spec)))


def snapshot() -> str:
    releases, lines = [_schemas_of(release) for release in RELEASES], []
    for op, schema in schemas().items():
        last_without: dict[str, int] = {}
        for number, release in enumerate(releases):
            if op in release and schema.domain:
                attributes, inputs, outputs = release[op]
                lacking = [name for name in schema.attributes if name not in attributes]
                lacking += [slot.name for slot in (*schema.inputs[inputs:], *schema.outputs[outputs:])]
                last_without |= dict.fromkeys(lacking, number)
        waves = [[name for name in last_without if last_without[name] == n] for n in sorted({*last_without.values()})]
        lines += [f"{json.dumps(op)}: {json.dumps(waves)}"] if waves else []
    return "{\n" + ",\n".join(lines) + "\n}\n"


if __name__ == "__main__":
    SNAPSHOT.write_text(snapshot(), encoding="utf-8", newline="\n")

import json
import os
from pathlib import Path

import pytest

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"}
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def shared():
    """The folder with `vectors/`, which is other people's data and so is not part of the project."""
    folder = os.environ.get("OPCONFORM_SHARED")
    if not folder:
        pytest.skip("OPCONFORM_SHARED does not name a folder with published vectors")
    return Path(folder)


@pytest.fixture(scope="session")
def runtimes():
    from backends.process import Backend
    from backends.specs import resolve

    with Backend(resolve("ort"), 60) as ort, Backend(resolve("openvino"), 60) as openvino:
        yield {"ort": ort, "openvino": openvino}


@pytest.fixture
def compare(tmp_path, capsys):
    from conformance.cli import main

    def run(model, *backends, more=()):
        arguments = [model, "--json", "--out", tmp_path / "out", *(f"--backend={one}" for one in backends), *more]
        status = main(["compare", *map(str, arguments)])
        rows = json.loads(capsys.readouterr().out)
        verdicts = {row["verdict"] for row in rows}
        assert status == (1 if verdicts - {"agrees", "inconclusive"} else 2 if "inconclusive" in verdicts else 0)
        return rows

    return run

"""Shards, and workers behind sockets, give what one process gives."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace

import pytest

from reports.store import read_run, write_run
from tests.command import OPCONFORM
from tests.reports.support import ENVIRONMENT, GELU_ADAPTER, ROOT, cell, command, opconform, python, stored

# The adapter knows one input only, so BiasGelu gives it an error and the run a finding.
OPTIONS = ["--op=Gelu", "--op=BiasGelu", "--backend=ort", "--backend=gelu.py", "--examples=6"]
SERVER = """
from execnet.gateway_base import get_execmodel
from execnet.script import socketserver

socketserver.execmodel = get_execmodel("main_thread_only")
listener = socketserver.bind_and_listen("127.0.0.1:0", socketserver.execmodel)
print(listener.getsockname()[1], flush=True)
socketserver.startserver(listener)
"""


def content(folder):
    """Results and cases, without the times."""
    results = json.loads((folder / "results.json").read_bytes()) | {"started": None, "seconds": None}
    cases = {path.relative_to(folder): path.read_bytes() for path in folder.glob("cases/**/*.*")}
    return results, cases, (folder / "matrix.csv").read_bytes()


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / "gelu.py").write_text(GELU_ADAPTER.replace("(x,) = inputs.values()", ONE_INPUT), encoding="utf-8")
    assert opconform("run", "-n", "0", *OPTIONS, "--out=whole", cwd=home).returncode == 1
    return home


ONE_INPUT = 'assert b"BiasGelu" not in model, "no bias"\n        (x,) = inputs.values()'


@contextmanager
def socket_worker(folder, home, **environment):
    """With a folder of its own, as on another machine."""
    folder.mkdir()
    shutil.copy(home / "gelu.py", folder)
    command = [sys.executable, "-c", SERVER]
    with subprocess.Popen(command, cwd=folder, env=ENVIRONMENT | environment, stdout=subprocess.PIPE) as server:
        try:
            yield f"--tx=socket=127.0.0.1:{int(server.stdout.readline())}//chdir={folder}"
        finally:
            server.kill()


def over_sockets(home, out, *options):
    return python(
        "-m",
        "pytest",
        ROOT / "conformance",
        "--dist=load",
        "-p",
        "no:cacheprovider",
        f"--out={out}",
        *options,
        cwd=home,
    )


def test_a_run_has_its_report_and_the_difference_between_backends(home):
    cells = {(one.op, one.backend): one for one in read_run(home / "whole").cells}
    difference = cells["Gelu", "ort"].differences["gelu.py"]
    assert difference.cases == cells["Gelu", "gelu.py"].passes and 0 < difference.absolute < 1e-3
    assert "1 new finding" in (home / "whole/index.html").read_text(encoding="utf-8")


def test_merged_shards_equal_the_whole_run(home, capsys):
    statuses = [
        opconform("run", "-n", "0", *OPTIONS, f"--shard={n}/3", f"--out={n}", cwd=home).returncode for n in "123"
    ]
    assert statuses == [1, 0, 0]  # the third has no op
    assert command(capsys, "merge", home / "3", home / "1", home / "2", "--out", home / "merged")[0] == 1
    assert content(home / "merged") == content(home / "whole") and content(home / "whole")[1]


def test_results_and_cases_travel_through_sockets(home, tmp_path):
    with socket_worker(tmp_path / "a", home) as first, socket_worker(tmp_path / "b", home) as second:
        finished = over_sockets(home, "remote", first, second, *OPTIONS)
    assert finished.returncode == 1, finished.stdout + finished.stderr
    assert content(home / "remote") == content(home / "whole")
    assert not list(tmp_path.rglob("remote"))


def test_a_worker_with_another_release_stops_the_run(home, tmp_path):
    with socket_worker(tmp_path / "a", home) as first, socket_worker(tmp_path / "b", home, RELEASE="2.0") as second:
        finished = over_sockets(
            home, "mixed", first, second, "--op=Gelu", "--op=BiasGelu", "--backend=gelu.py", "--examples=1"
        )
    assert finished.returncode == 2 and re.search(r"gelu.py is \d.0 against \d.0", finished.stdout)
    assert not read_run(home / "mixed").complete


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (None, "shard 2/2 is missing"),
        ({"shard": (1, 2)}, "shard 1/2 is repeated: in "),
        ({"shard": (2, 3)}, "different runs: the number of shards is 2 against 3"),
        ({"seed": 1}, "different runs: seed is 0 against 1"),
        ({"settings": {"examples": 9}}, "different runs: examples is absent against 9"),
        ({"versions": {"suite": "b"}}, "different runs: suite is absent against b"),
        ({"cells": [cell()]}, "Gelu on ort is repeated"),
        ({"shard": None}, "b is not a shard"),
    ],
)
def test_shards_that_do_not_fit(tmp_path, capsys, second, message):
    shards = [stored(tmp_path / "a", cell(), shard=(1, 2))]
    if second:
        shards.append(stored(tmp_path / "b", cell(op="Pad"), **{"shard": (2, 2)} | second))
    status, printed = command(capsys, "merge", *shards, "--out", tmp_path / "out")
    assert status == 2 and message in printed and not (tmp_path / "out").exists()


def test_a_merge_keeps_processors_apart_and_knows_of_a_shard_cut_short(tmp_path, capsys):
    first = stored(tmp_path / "a", cell(), shard=(1, 2), processor={"name": "Zen"})
    second = stored(tmp_path / "b", cell(op="Pad"), shard=(2, 2), processor={"name": "Xeon"}, complete=False)
    assert "is one of the shards" in command(capsys, "merge", first, second, "--out", first)[1]
    assert "cut short" in command(capsys, "merge", first, second, "--out", tmp_path / "out")[1]
    assert [one.processor for one in read_run(tmp_path / "out").cells] == ["", "Xeon"]
    other = read_run(second)
    write_run(second, replace(other, processor={"name": "Xeon", "platform": "Windows AMD64"}))
    assert (
        "the platform is absent against Windows"
        in command(capsys, "merge", first, second, "--out", tmp_path / "out")[1]
    )
    write_run(second, replace(other, backends={"ort": replace(other.backends["ort"], version="2.0")}))
    assert "ort version is 1.0 against 2.0" in command(capsys, "merge", first, second, "--out", tmp_path / "out")[1]


@pytest.mark.parametrize("shard", ["0/2", "3/2", "1", "a/b", "1/0"])
def test_a_bad_shard_option(capsys, shard):
    status, printed = command(capsys, "run", "--shard", shard)
    assert status == 2 and "is not I/N" in printed


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("del xdist.workermanage.make_reltoroot", "no longer has the function make_reltoroot"),
        ("del xdist.newhooks.pytest_handlecrashitem", "no longer has the hook pytest_handlecrashitem"),
        ("xdist.workermanage.NodeManager.__init__.__defaults__ = None, 'new'", "no longer has the default folder"),
        (
            "make = pytest.TestReport._from_json; pytest.TestReport._from_json = "
            "lambda data: make({key: one for key, one in data.items() if key != 'opconform'})",
            "came without its results",
        ),
    ],
)
def test_a_change_within_xdist_or_pytest_stops_the_run(tmp_path, change, cause):
    script = f"import pytest, xdist.newhooks, xdist.workermanage; {change}; {OPCONFORM[-1]}"
    command = [*OPCONFORM[:-1], script, "run", "-n1", "--op=Gelu", "--backend=ort", "--examples=1"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2, done.stdout + done.stderr
    assert re.search(f"does not work under pytest [\\d.]+ with pytest-xdist .*{cause}", done.stdout + done.stderr)

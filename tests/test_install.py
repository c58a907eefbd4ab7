"""Installs opconform into fresh environments, and uses it there."""

import json
import re
import subprocess
import sys
import tarfile

import pytest
from onnx import TensorProto

from backends.kinds import OPENVINO_RELEASE, ORT_RELEASE
from reports.store import read_run, write_files
from tests.backends.support import ROOT, model_of, unavailable
from tests.command import adapter, opconform
from tests.environments import PINNED, Project, build, git_url
from tests.reports.test_nightly import wheel as write_wheel

FEW = "--op=Gelu", "--op=FusedMatMul", "--examples=4", "--profile=small"
MODEL = model_of("Gelu", {"X": (TensorProto.FLOAT, [2, 8])}, {"Y": TensorProto.FLOAT})
# The user's own packages have the names of ours.
OWN = {f"{name}/__init__.py": b"WHOSE = 'mine'" for name in ("backends", "conformance", "generators", "reports")}

USERS_TEST = b"""
import sys

import backends, reports
from hypothesis import given, settings

from opconform import assert_conforms, cases, compare, judge, oracle


@settings(deadline=None, max_examples=30, derandomize=True)
@given(cases("Gelu", where={"dtype": "float32"}))
def test_an_op(case):
    assert_conforms(case, "ort")
    assert judge(case.model, case.inputs, oracle.load(case.model)(case.inputs)).verdict in ("pass", "inconclusive")


def test_a_model():
    result = compare("model.onnx")
    assert result.verdict == "agrees", result


def test_my_own():
    assert backends.WHOSE == reports.WHOSE == "mine" and "onnxruntime" not in sys.modules
"""

USERS_TYPED_CODE = """
import opconform.oracle
from opconform import cases, compare

reveal_type(opconform.oracle.load(b"")({}))
reveal_type(compare("model.onnx").verdict)
reveal_type(cases("Gelu").example().model)
"""

FINGERPRINTS = """
from {0}generators.drawing import draw_graphs, draw_profile, fingerprint
from {0}generators.ops import GENERATORS

drawn = [one for op in GENERATORS for one in draw_profile("small", op, 1, 3)]
drawn += draw_profile("mixed", "MatMulNBits", 1, 60)
drawn += [one for op in ("FusedConv", "QLinearAdd") for one in draw_graphs(op, 1, 3, start=10_000)]
drawn += draw_profile("small", "FusedMatMul", 1, 5, [(("dtype", ("float16",)),)])
print(*(fingerprint(case) for _, case in drawn))
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, as a package index's would be."""
    folder = tmp_path_factory.mktemp("wheel")
    with tarfile.open(build(ROOT, "sdist", folder / "sdist")) as sdist:
        sdist.extractall(folder / "source", filter="data")
    return build(next((folder / "source").iterdir()), "wheel", folder / "wheel")


@pytest.fixture
def project(tmp_path):
    """With a cache of its own, so that all fetching shows."""
    write_files(tmp_path / "project", OWN | {"model.onnx": MODEL})
    return Project(tmp_path / "project", {"OPCONFORM_CACHE": str(tmp_path / "cache")})


def fetched(done):
    assert "fetching" not in done.stdout
    return re.findall(r"^opconform: fetching (\S+)", done.stderr, re.MULTILINE)


def versions(folder):
    return {name: backend.version for name, backend in read_run(folder).backends.items()}


def do_each_job(project, *for_the_night):
    """Returns what was fetched."""
    done = [project.call("opconform", "run", "-n", "2", *FEW, "--out=run")]
    assert versions(project.folder / "run") == {"ort": ORT_RELEASE, "openvino": OPENVINO_RELEASE}
    assert [bool(cell.counts["pass"]) for cell in read_run(project.folder / "run").cells] == [True] * 4
    assert (project.folder / "run/index.html").is_file()

    done.append(project.call("opconform", "compare", "model.onnx", "--json"))
    assert [row["verdict"] for row in json.loads(done[-1].stdout)] == ["agrees", "agrees"]

    done.append(project.call("opconform", "export", "Gelu:0:1", "--format=pytest", "--out=exported"))
    exported = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "exported"]
    assert "1 passed" in subprocess.run(exported, cwd=project.folder, capture_output=True, text=True).stdout

    night = "nights", "--date=2026-03-01", "--op=Gelu", "--examples=3", "--backend=ort", "-n0", *for_the_night
    done.append(project.call("opconform", "nightly", *night))
    assert read_run(project.folder / "nights/history/2026-03-01/fixed").cells[0].counts["pass"]
    assert (project.folder / "nights/site/index.html").is_file()
    return [name for one in done for name in fetched(one)]


def assert_draws_the_checkouts_cases(project):
    here = subprocess.run([sys.executable, "-c", FINGERPRINTS.format("")], cwd=ROOT, capture_output=True, text=True)
    there = project.call("python", "-c", FINGERPRINTS.format("opconform."))
    assert there.stdout.split() == here.stdout.split()


def assert_shrinks_a_fault(project, *command):
    wrong = adapter(project.folder, "wrong", "y = y * np.float32(1.01) if x.size > 2 else y")
    project.call("opconform", *command, "--op=Gelu", f"--backend={wrong}", "--out=wrong", status=1)
    finding = read_run(project.folder / "wrong").findings[0]
    assert re.match(r"Gelu\(X: float32\[(1,)*3(,1)*\]\)", finding.node), finding.node
    repro = project.call("python", project.folder / "wrong" / finding.case / "repro.py", status=1)
    assert "Traceback" not in repro.stderr


def test_the_wheel_alone_fetches_each_runtime_once_and_does_each_job(project, wheel):
    project.install(wheel, PINNED)
    assert not [one for one in project.packages() if one.startswith(("onnxruntime", "openvino"))]
    listing = project.call("opconform", "backends")
    assert re.search(r"^ort +installs on first use", listing.stdout, re.MULTILINE) and not fetched(listing)

    assert do_each_job(project) == [f"onnxruntime=={ORT_RELEASE}", f"openvino=={OPENVINO_RELEASE}"]
    assert list(project.folder.glob("nights/runtimes/**/site-packages/onnxruntime/__init__.py"))
    audit = project.call("opconform", "audit", "model.onnx", "--optimize", "--backend=ort")
    assert f"the fusions are those of ONNX Runtime {ORT_RELEASE}" in audit.stdout

    project.call("opconform", "run", "-n0", *FEW, "--shard=1/2", "--out=first")
    assert opconform("run", "-n0", *FEW, "--shard=2/2", "--out=second", cwd=project.folder).returncode == 0
    project.call("opconform", "merge", "first", "second", "--out=merged")
    merged, whole = (read_run(project.folder / name).cells for name in ("merged", "run"))
    assert [(cell.digest, cell.verdicts) for cell in merged] == [(cell.digest, cell.verdicts) for cell in whole]


def test_a_git_url_with_the_extra_does_each_job_offline(project, tmp_path):
    project.install(f"opconform[runtimes] @ {git_url(tmp_path / 'repository')}", PINNED)
    project.variables |= {"UV_OFFLINE": "1", "UV_CACHE_DIR": str(tmp_path / "empty")}
    assert do_each_job(project, "--no-upgrade") == []


def test_it_fits_into_a_project_with_its_own_runtime_hypothesis_and_packages(project, wheel, tmp_path):
    if sys.version_info >= (3, 14):
        unavailable("onnxruntime 1.22.0 has no wheel for this Python")
    write_wheel(tmp_path, "mine", "1.0", OWN)
    project.install("onnxruntime==1.22.0", "hypothesis", *tmp_path.glob("mine-*.whl"))
    before, site = project.packages(), next(project.folder.glob(".venv/**/site-packages"))
    project.install(wheel)
    assert before <= project.packages()
    assert {path.relative_to(site).as_posix() for name in OWN for path in (site / name).parent.iterdir()} == OWN.keys()

    write_files(project.folder, {"test_mine.py": USERS_TEST})
    done = project.call("pytest", "-s", "-W", "error", "test_mine.py")
    assert "3 passed" in done.stdout and not fetched(done)
    assert not fetched(project.call("opconform", "run", "-n0", *FEW, "--backend=ort", "--out=run"))
    assert versions(project.folder / "run") == {"ort": "1.22.0"}
    assert_draws_the_checkouts_cases(project)
    assert_shrinks_a_fault(project, "run", "-n0", "--examples=10")

    mypy = [sys.executable, "-m", "mypy", "--strict", f"--python-executable={project.python}", "-c", USERS_TYPED_CODE]
    checked = subprocess.run(mypy, cwd=project.folder, capture_output=True, text=True)
    types = re.findall(r'Revealed type is "(?:builtins\.)?(\w+)', checked.stdout)
    assert (checked.returncode, types) == (0, ["list", "str", "bytes"]), checked.stdout
    assert "numpy.ndarray" in checked.stdout


def test_the_oldest_releases_that_we_accept_work(project, wheel, tmp_path):
    if sys.version_info >= (3, 13):
        unavailable("the oldest releases have no wheels for this Python")
    project.install(wheel, "--resolution=lowest-direct", "--only-binary=:all:", "-r", ROOT / "pyproject.toml")
    assert "hypothesis==6.125.0" in project.packages()
    project.call("opconform", "run", "-n", "2", *FEW, "--backend=ort")
    project.call("opconform", "compare", "model.onnx", "--backend=ort")
    assert_draws_the_checkouts_cases(project)
    assert_shrinks_a_fault(project, "fuzz", "-n0", "--minutes=0.05", "--seed=0")

"""What the wheel holds, and where its requirements can be met."""

import ast
import re
import tomllib
import zipfile

import pytest

from backends.installs import uv
from backends.kinds import OPENVINO_RELEASE, ORT_RELEASE, WHEELS
from tests.backends.support import ROOT
from tests.environments import build, need_the_index, working_files
from tools.wheel_hook import NESTED


@pytest.fixture(scope="module")
def packaged(tmp_path_factory):
    with zipfile.ZipFile(build(ROOT, "wheel", tmp_path_factory.mktemp("wheel"))) as wheel:
        return {name: wheel.read(name) for name in wheel.namelist()}


def test_the_wheel_holds_every_file_of_the_packages_under_one_name(packaged):
    ours = [name for name in working_files() if name.partition("/")[0] in (*NESTED, "opconform")]
    wanted = {"opconform/" + name.removeprefix("opconform/"): (ROOT / name).read_bytes() for name in ours}
    assert {name for name in packaged if ".dist-info/" not in name} == wanted.keys()
    assert all(packaged[name] == content for name, content in wanted.items() if not name.endswith(".py"))


def test_the_wheel_brings_no_plugin_into_the_users_pytest(packaged):
    (entries,) = (content.decode() for name, content in packaged.items() if name.endswith("/entry_points.txt"))
    assert re.findall(r"^\[(.*)\]", entries, re.MULTILINE) == ["console_scripts"]


def names_of_a_checkout(source):
    """Imports and strings that name one of our modules as only a checkout has it."""
    tree = ast.parse(source)
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (one.name for one in node.names if one.name.partition(".")[0] in NESTED)
        elif isinstance(node, ast.ImportFrom) and not node.level and node.module.partition(".")[0] in NESTED:
            yield node.module
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
            packages = "|".join(NESTED)
            yield from re.findall(rf"(?<![\w.])(?:(?:{packages})\.\w+|import (?:{packages})\b)", node.value)
        elif isinstance(node, ast.Call) and re.search(r"(import_module|__import__|discover|Registry)$", _callee(node)):
            yield from (one.value for one in node.args if getattr(one, "value", None) in NESTED)


def _callee(call):
    return getattr(call.func, "id", None) or getattr(call.func, "attr", "")


@pytest.mark.parametrize(
    "source",
    [
        "import backends.oracle",
        "if True: from reports import text",
        "discover('generators.ops')",
        "importlib.import_module('reports')",
        "command = ['-c', 'from conformance.cli import main']",
    ],
)
def test_a_name_that_the_hook_would_miss_is_noticed(source):
    assert list(names_of_a_checkout(source))


def test_no_module_of_the_wheel_names_another_as_a_checkout_does(packaged):
    found = {name: list(names_of_a_checkout(text)) for name, text in packaged.items() if name.endswith(".py")}
    assert {name: some for name, some in found.items() if some} == {}


def resolved(requirements, platform):
    options = f"--python-platform={platform}", "--python-version=3.12", "--only-binary=:all:"
    pins = uv("pip", "compile", "-", "--no-header", "--no-annotate", *options, feed="\n".join(requirements))
    return dict(line.split("==") for line in pins.split())


@pytest.mark.parametrize(
    ("platform", "runtimes"),
    [
        ("x86_64-manylinux_2_28", [ORT_RELEASE, OPENVINO_RELEASE]),
        ("aarch64-manylinux_2_35", [ORT_RELEASE, OPENVINO_RELEASE]),
        ("aarch64-apple-darwin", [ORT_RELEASE, OPENVINO_RELEASE]),
        ("x86_64-apple-darwin", ["1.23.2", "2025.4.1"]),
        ("x86_64-pc-windows-msvc", [ORT_RELEASE, OPENVINO_RELEASE]),
        ("aarch64-pc-windows-msvc", [ORT_RELEASE, None]),
    ],
)
def test_each_platform_has_wheels_of_all_requirements(platform, runtimes, monkeypatch):
    need_the_index()
    monkeypatch.setenv("MACOSX_DEPLOYMENT_TARGET", "14.0")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    pins = resolved([*project["dependencies"], *project["optional-dependencies"]["runtimes"]], platform)
    assert [pins.get("onnxruntime"), pins.get("openvino")] == runtimes


@pytest.mark.parametrize("release", WHEELS)
def test_the_listed_releases_have_wheels_for_the_stated_platforms(release):
    need_the_index()
    lock = uv("pip", "compile", "-", "--no-deps", "--universal", "--format=pylock.toml", feed=release)
    assert set(re.findall(r"-(\w+)\.whl", lock)) == WHEELS[release]

"""What a backend is, and the built-in ones: their adapters, their settings, and where their runtimes come from."""

import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from packaging import tags

from backends import emulated_arm, emulated_intel, installs
from backends.adapters._common import ON_ARM
from backends.beside import can_import, inherited_python_path
from generators.conditions import Conditions
from generators.documents import FilledText, Flag, PathText, Positive, Table, Texts
from generators.errors import InputError, nearest

ADAPTERS = Path(__file__).with_name("adapters")
# The listed releases, for which the built-in known findings were written.
ORT_RELEASE, OPENVINO_RELEASE, WEB_RELEASE, MIGRAPHX_RELEASE = "1.32.0", "2026.5.1", "1.31.1", "2.14.0"
# The platforms for which they have wheels. A machine that is offline could not ask.
WHEELS = {
    f"onnxruntime=={ORT_RELEASE}": {
        "macosx_14_0_arm64", "manylinux_2_28_aarch64", "manylinux_2_28_x86_64", "win_amd64", "win_arm64"
    },
    f"openvino=={OPENVINO_RELEASE}": {
        "macosx_11_0_arm64", "manylinux_2_35_aarch64", "manylinux_2_28_x86_64", "win_amd64"
    },
}  # fmt: skip
WEBGPU_PLUGIN_RELEASE, OPENVINO_PLUGIN_RELEASE = "0.4.0", "1.8.1"
TRACT_RELEASE, TINYGRAD_RELEASE = "0.23.9", "0.14.0"
# OpenCV's wheels add a number of their own to the version that it reports.
OPENCV_RELEASE, OPENCV_WHEEL = "5.1.0", "5.1.0.95"
WITH_PLUGIN = " with plugin "  # in a version, between ONNX Runtime's release and the plugin's
ONNXSCRIPT_RELEASE = "0.7.2"
# Offline optimisers, each with the packages that it needs, named as their modules are. The first is the tool's own.
TOOLS = {"ort-transformers": ("onnxruntime", "onnx", "sympy"), "onnxscript": ("onnxscript", "onnxruntime")}
# Their known findings were written with these beside them. NumPy decides which of their slips raise an exception.
_ONNX = "onnx==1.24.0", "numpy==2.4.6", "ml_dtypes==0.6.0"
_BESIDE_A_LISTED_TOOL = {
    "ort-transformers": ("sympy==1.14.0", *_ONNX),
    "onnxscript": (f"onnxruntime=={ORT_RELEASE}", "onnx-ir==1.2.0", *_ONNX),
}
PLAYWRIGHT = "playwright-core@1.66.1"
# Other settings of a runtime on the CPU, each with the kind whose known findings apply to it too.
VARIANTS = {"ort-default": "ort", "ort-opt-in": "ort", "openvino-default": "openvino"}
# The wheels for Arm, each with the kind that it is. They are emulated unless this machine is Arm.
ARM64 = {"ort-arm64": "ort", "openvino-arm64": "openvino"}
_SLOWDOWN_OF_QEMU = 10  # An emulated backend is about this much slower, and its time limits grow by as much.
# The names of the built-in plugins' libraries, by which a user's own build of one is recognised.
PLUGIN_LIBRARIES = {
    "onnxruntime_providers_webgpu": "ort-webgpu",
    "onnxruntime_providers_openvino_plugin": "ort-openvino",
}
# A table in opconform.toml may have one of these names, and then replaces the built-in backend.
REPLACEABLE = {*VARIANTS, *ARM64, "ort-openvino", "tract", "tinygrad", "opencv"}
# ONNX Runtime's CPU kernels that only a session option turns on.
_OPT_IN = dict.fromkeys(
    ("mlas.use_lut_gemm", "session.x64quantprecision", "mlas.enable_gemm_fastmath_arm64_bfloat16"), 1
)


@dataclass(frozen=True)
class BackendSpec:
    name: str  # the SPEC as given
    kind: str  # what known findings name: "ort", "openvino", ..., or an adapter file's stem
    adapter: Path
    settings: dict[str, Any] = field(default_factory=dict)  # for the adapter's configure()
    precision: str | None = None  # such as "float16" or "bfloat16 storage", if it computes in less than float32
    known: tuple[Path, ...] = ()  # the backend's own known-findings files
    grants: dict[str, tuple[str, ...]] = field(default_factory=dict)  # op or glob -> extra readings and envelopes
    claims: dict[str, list[Conditions]] = field(default_factory=dict)  # op or glob -> where a refusal is an error
    refusals: tuple[str, ...] = ()  # patterns of errors that are clean refusals
    command: tuple[str, ...] = (sys.executable,)  # starts a Python; the worker's path is appended
    environment: dict[str, str] = field(default_factory=dict)
    memory_limit_mb: int = 4096
    recycle_after: int | None = None  # models per worker, for a runtime that leaks
    install: installs.Install | None = field(default=None, compare=False)  # where in the cache its runtime is
    optional: bool = False  # installed only when the user says so, not on first use
    written_environment: dict[str, str] = field(default_factory=dict)  # the user's `env`, its variables not expanded
    uses_listed_release: bool = True  # for its built-in known findings and claims
    packages: tuple[str, ...] = ()  # the requirements of its `install`, if that is a Python environment
    emulated: str = ""  # the processor that QEMU plays for it

    @property
    def emulation(self) -> str:
        """For reports, which otherwise name this machine's processor."""
        family = "64-bit Arm" if self.emulated in emulated_arm.PROCESSORS else "x86-64"
        return self.emulated and f"{self.emulated} ({family}), emulated by QEMU"

    @property
    def slowdown(self) -> int:
        """By which its time limits are multiplied."""
        return _SLOWDOWN_OF_QEMU if self.emulated else 1

    @property
    def is_built_in(self) -> bool:
        return self.adapter.resolve().parent == ADAPTERS.resolve()

    @property
    def runtime(self) -> str:
        """The same for all releases, builds and settings of one runtime."""
        if self.is_built_in and self.kind in TOOLS:  # ONNX Runtime runs what they write
            return "ort"
        return self.kind.partition("-")[0] if self.is_built_in else f"{self.kind}.py"

    @property
    def no_wheel(self) -> str:
        """Why its runtime cannot be fetched on this platform, if it has to be and cannot."""
        return self.install.no_wheel if self.install and not self.install.done else ""

    def set_up(self) -> None:
        """Fetch its runtime, if that is installed on first use."""
        if self.no_wheel:
            raise InputError(f"backend {self.name}: {self.no_wheel}; an older release or your own build may work")
        if self.install and self.optional and not self.install.done:
            raise InputError(f"backend {self.name}: not set up; run: opconform backends --install {self.name}")
        if self.install:
            self.install.ensure()

    def with_packages(self, *packages: str) -> "BackendSpec":
        """The same backend in a cached Python environment, which no build on PYTHONPATH may shadow."""
        install, environment = _environment(packages), self.environment | {"PYTHONPATH": ""}
        python = str(install.folder / install.needs)
        return replace(self, command=(python,), install=install, environment=environment, packages=packages)

    def on_arm(self, processor: str) -> "BackendSpec":
        """The same backend under an emulator: with Arm's wheels of its `packages`, or else in its Python for Arm."""
        install = emulated_arm.environment(self.packages) if self.packages else emulated_arm.system()
        python = [str(install.folder / install.needs)] if self.packages else self.command
        # Nothing could compile the wheels' modules when they were installed, and doing so at each start is slow.
        environment = {"PYTHONPATH": "", "PYTHONDONTWRITEBYTECODE": ""} | self.environment
        command = (*emulated_arm.emulator(processor), *python)
        return replace(self, command=command, install=install, environment=environment, emulated=processor)

    def on_an_intel_processor(self) -> "BackendSpec":
        """The same backend under an emulator, if this machine needs one for that and has it."""
        if not (emulator := emulated_intel.emulator()):
            return self
        python, *arguments = self.command
        command = (*emulator, shutil.which(python) or python, *arguments)  # QEMU does not search PATH
        return replace(self, command=command, emulated=emulated_intel.MODEL)

    def without_emulator(self) -> "BackendSpec":
        """It undoes `on_an_intel_processor`."""
        return replace(self, command=self.command[-1:], emulated="") if self.emulated else self


@dataclass(frozen=True)
class Kind:
    build: Callable[[str], BackendSpec]  # from a release, or "" for the default
    settings: dict[str, Any]  # what opconform.toml may set, with its type
    listed: str  # the release for which its known findings were written
    package: str = ""  # whose releases `name@release` installs
    list_releases: Callable[[str, str, str], list[str]] = installs.python_releases
    can_fetch_listed: bool = True
    modules: tuple[str, ...] = ()  # that it needs to run in opconform's own Python. The first is the package's.
    optional: bool = False  # its listed release is installed only when the user says so
    is_plugin: bool = False  # a plugin provider of ONNX Runtime; `listed` and `package` are then the plugin's

    @property
    def listed_version(self) -> str:
        """As the listed release reports it."""
        return f"{ORT_RELEASE}{WITH_PLUGIN}{self.listed}" if self.is_plugin else self.listed


def _environment(requirements: Sequence[str]) -> installs.Install:
    install = installs.python_environment(requirements)
    for one in requirements:
        if one in WHEELS and WHEELS[one].isdisjoint(tags.platform_tags()):
            built = ", ".join(sorted(WHEELS[one]))
            problem = f"{one} has no wheel for this platform ({sysconfig.get_platform()}), only for {built}"
            return replace(install, no_wheel=problem)
    return install


def _from_wheel(spec: BackendSpec, package: str, release: str, *more: str) -> BackendSpec:
    return spec.with_packages(f"{package}=={release}", *more) if release else spec


def _ort(release: str) -> BackendSpec:
    built_for_numpy_1 = bool(release) and tuple(map(int, release.split(".")[:2])) < (1, 19)
    spec = BackendSpec("ort", "ort", ADAPTERS / "ort.py")
    return _from_wheel(spec, "onnxruntime", release, *(["numpy<2"] if built_for_numpy_1 else []))


def _openvino(release: str) -> BackendSpec:
    spec = BackendSpec("openvino", "openvino", ADAPTERS / "openvino.py", recycle_after=1000)
    return _from_wheel(spec, "openvino", release)


def _tool(name: str, adapter: str, release: str) -> BackendSpec:
    package, *others = TOOLS[name]
    beside_it = _BESIDE_A_LISTED_TOOL[name] if release == KINDS[name].listed else others
    return _from_wheel(BackendSpec(name, name, ADAPTERS / adapter), package, release, *beside_it)


def _variant(kind: Kind, name: str, **settings: Any) -> Kind:
    return replace(kind, build=lambda release: replace(kind.build(release), kind=name, settings=settings))


def _arm64(kind: str, release: str) -> BackendSpec:
    if ON_ARM:
        return built_in(f"{kind}@{release}" if release else kind)
    spec = KINDS[kind].build(release or KINDS[kind].listed).on_arm(emulated_arm.DEFAULT_PROCESSOR)
    return replace(spec, optional=not release)


def _web(provider: str, release: str, *more: str) -> BackendSpec:
    install = installs.node_modules([f"onnxruntime-web@{release or WEB_RELEASE}", *more])
    settings = {"provider": provider, "node_modules": str(install.folder / "node_modules")}
    name = f"ort-{provider}"
    return BackendSpec(name, name, ADAPTERS / "ort_web.py", settings, install=install, optional=not release)


def _plugin(name: str, release: str, **settings: str) -> BackendSpec:
    spec = BackendSpec(name, name, ADAPTERS / "ort.py", {**settings, "plugin": KINDS[name].modules[0]})
    return _from_wheel(replace(spec, recycle_after=500), KINDS[name].package, release, f"onnxruntime=={ORT_RELEASE}")


def _webgpu(release: str) -> BackendSpec:
    spec = _plugin("ort-webgpu", release, provider="WebGpuExecutionProvider")
    return replace(spec, environment=spec.environment | {"ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1"})


def _openvino_plugin(release: str) -> BackendSpec:
    spec = _plugin("ort-openvino", release, provider="OpenVINOExecutionProvider", plugin_device="cpu")
    return spec.on_an_intel_processor()


def _tract(release: str) -> BackendSpec:
    return _from_wheel(BackendSpec("tract", "tract", ADAPTERS / "tract.py"), "tract", release)


def _tinygrad(release: str) -> BackendSpec:
    environment = {"PARALLEL": "0"}  # or each worker would start a process on every core, to compile a few kernels
    spec = BackendSpec("tinygrad", "tinygrad", ADAPTERS / "tinygrad.py", environment=environment)
    return _from_wheel(spec, "tinygrad", release)


def _opencv(release: str) -> BackendSpec:
    if release == OPENCV_RELEASE:
        release = OPENCV_WHEEL
    elif release.count(".") == 2:
        release += ".*"
    return _from_wheel(BackendSpec("opencv", "opencv", ADAPTERS / "opencv.py"), KINDS["opencv"].package, release)


def _migraphx(release: str) -> BackendSpec:
    """ROCm's library or the system's if there is one; else Debian sid's, which needs sid's own loader."""
    spec = BackendSpec("migraphx", "migraphx", ADAPTERS / "migraphx.py")
    for folder in (Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib"), *Path("/usr/lib").glob("*-linux-gnu")):
        if (library := folder / "libmigraphx_c.so.3").exists():
            return replace(spec, settings={"library": str(library)})
    install = installs.debian_migraphx()
    spec = replace(spec, install=install, optional=True)
    for loader in install.folder.glob("usr/lib/*/ld-linux*"):
        libraries = f"{loader.parent}:{loader.parent}/migraphx/lib"
        command = (str(loader), "--library-path", libraries, sys.executable)
        return replace(spec, command=command, settings={"target": "ref"})
    return spec


_ORT: dict[str, Any] = {"optimization": Literal["none", "basic", "extended", "all"], "session_options": Table}
_NATIVE_ORT = _ORT | {"provider_options": Table, "device": FilledText, "threads": Positive, "custom_ops": Texts}
_ANY_ORT = _NATIVE_ORT | {"provider": FilledText, "plugin": FilledText, "plugin_device": FilledText}
_OPENVINO = {"device": FilledText, "properties": Table, "custom_ops": Texts}
_WEB = _ORT | {"node_modules": PathText, "wasm": PathText}
_WEBNN = _WEB | {"browser": PathText, "device": Literal["cpu", "gpu", "npu"], "force_int32": Flag}
_MIGRAPHX = {"library": PathText, "target": Literal["ref", "gpu", "cpu"]}
_TRANSFORMERS = {"model_type": FilledText, "num_heads": Positive, "hidden_size": Positive, "fusion_options": Table}

_ORT_KIND = Kind(_ort, _ANY_ORT, ORT_RELEASE, "onnxruntime", modules=("onnxruntime",))
_OPENVINO_KIND = Kind(_openvino, _OPENVINO, OPENVINO_RELEASE, "openvino", modules=("openvino",))


def _tool_kind(name: str, adapter: str, settings: dict[str, Any], listed: str) -> Kind:
    return Kind(partial(_tool, name, adapter), settings, listed, TOOLS[name][0], modules=TOOLS[name])


def _plugin_kind(build: Callable[[str], BackendSpec], package: str, listed: str) -> Kind:
    modules = package.replace("-", "_"), "onnxruntime"
    return Kind(build, _ANY_ORT, listed, package, modules=modules, optional=True, is_plugin=True)


KINDS: dict[str, Kind] = {
    "ort": _ORT_KIND,
    "openvino": _OPENVINO_KIND,
    "ort-default": _variant(_ORT_KIND, "ort-default", optimization="all", threads=0, arenas=True),
    "openvino-default": _variant(_OPENVINO_KIND, "openvino-default", defaults=True),
    "ort-opt-in": _variant(_ORT_KIND, "ort-opt-in", optimization="all", session_options=_OPT_IN),
    "ort-arm64": replace(_ORT_KIND, build=partial(_arm64, "ort"), modules=()),
    "openvino-arm64": replace(_OPENVINO_KIND, build=partial(_arm64, "openvino"), modules=()),
    "ort-transformers": _tool_kind("ort-transformers", "ort_transformers.py", _TRANSFORMERS, ORT_RELEASE),
    "onnxscript": _tool_kind("onnxscript", "onnxscript_fusions.py", {}, ONNXSCRIPT_RELEASE),
    "ort-wasm": Kind(
        lambda release: _web("wasm", release), _WEB, WEB_RELEASE, "onnxruntime-web", installs.npm_releases
    ),
    "ort-webgpu": _plugin_kind(_webgpu, "onnxruntime-ep-webgpu", WEBGPU_PLUGIN_RELEASE),
    "ort-openvino": _plugin_kind(_openvino_plugin, "onnxruntime-ep-openvino", OPENVINO_PLUGIN_RELEASE),
    "ort-webnn": Kind(
        lambda release: _web("webnn", release, PLAYWRIGHT),
        _WEBNN,
        WEB_RELEASE,
        "onnxruntime-web",
        installs.npm_releases,
    ),
    # Debian sid keeps only its newest package.
    "migraphx": Kind(_migraphx, _MIGRAPHX, MIGRAPHX_RELEASE, can_fetch_listed=False),
    "tract": Kind(_tract, {}, TRACT_RELEASE, "tract", modules=("tract",), optional=True),
    "tinygrad": Kind(_tinygrad, {}, TINYGRAD_RELEASE, "tinygrad", modules=("tinygrad",), optional=True),
    "opencv": Kind(_opencv, {}, OPENCV_RELEASE, "opencv-python-headless", modules=("cv2",), optional=True),
}


def built_in(spec: str, python_path: str | None = None) -> BackendSpec:
    """For a name such as `ort`, or a name with a release such as `ort@1.26.0`.

    Without a release it is what opconform's own Python can import, with that PYTHONPATH; or else the listed release.
    """
    kind, at, release = spec.partition("@")
    if kind not in KINDS:
        raise InputError(f"unknown backend {kind}{nearest(kind, KINDS)}")
    if at and not KINDS[kind].package:
        raise InputError(f"{kind} has no releases to choose from; name your own build in opconform.toml")
    if at and not re.fullmatch(r"\d+(\.\d+){1,3}((a|b|rc|\.post|\.dev|-dev\.)[\w.-]+)?", release, re.ASCII):
        raise InputError(f"backend {spec}: a release is a version number, as in ort@1.26.0")
    modules = KINDS[kind].modules
    if release or not modules or can_import(modules, inherited_python_path() if python_path is None else python_path):
        return replace(KINDS[kind].build(release), name=spec)
    listed = KINDS[kind].build(KINDS[kind].listed)
    assert listed.install
    why = f"{modules[0]} is not" if len(modules) == 1 else f"{', '.join(modules[:-1])} and {modules[-1]} are not all"
    install = replace(listed.install, why=f"{why} installed beside opconform")
    return replace(listed, name=spec, install=install, optional=KINDS[kind].optional)

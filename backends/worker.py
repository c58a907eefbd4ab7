"""The script that runs one adapter in a process of its own, and the frames that it exchanges with its parent.

It runs in the runtime's interpreter, which may be old and has nothing of ours installed: keep to the standard
library of Python 3.8 and to NumPy.
"""

from __future__ import annotations

import os
import sys

# Python puts a script's folder first on its path, where a file of ours would shadow a module that NumPy or the runtime
# needs. So that goes before any import that is not loaded yet. The option -P does it only from Python 3.11 on.
if __name__ == "__main__":
    _HERE = os.path.dirname(os.path.realpath(__file__))  # noqa: PTH120
    sys.path[:] = [entry for entry in sys.path if entry and os.path.realpath(entry) != _HERE]

import atexit
import contextlib
import ctypes
import gc
import importlib.util
import json
import math
import re
import struct
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import IO, Any

import numpy as np

GREETING = b"\0opconform worker\n"  # whatever a launch command prints before this is skipped
MAX_OUTPUT_BYTES = 1 << 29
# A long error message keeps this many characters of its start and of its end, where the cause often is.
MESSAGE_HEAD, MESSAGE_TAIL = 297, 200
BACKTRACE = re.compile(r"\n\s*(?:Stack backtrace|Stack trace|Backtrace|C\+\+ Traceback|Exception raised from)", re.I)
SLIPS = AssertionError, AttributeError, IndexError, KeyError, TypeError, ZeroDivisionError
SIZES = struct.Struct("<QQ")
M_PERTURB, PR_SET_CHILD_SUBREAPER = -6, 36
# What fresh memory holds, by input set: large finite numbers in every float type, of alternating sign. So an output
# that a kernel never writes differs between runs. Only glibc can fill memory; elsewhere it can be right by luck.
FILL_BYTES = (0x5A, 0xD5, 0x63, 0xDC, 0x6B, 0xE4, 0x52, 0xED)


def pack(header: dict[str, Any], arrays: Sequence[np.ndarray] = ()) -> bytes:
    """A frame: two sizes, a JSON header, and raw array data. Unlike a pickle, it suits any NumPy and runs no code."""
    layouts: list[Any] = []
    data: list[Any] = []
    for array in arrays:
        if array.dtype.kind == "O":
            layouts.append((array.ravel().tolist(), array.shape))
        else:
            layouts.append((array.dtype.str, array.shape))
            data.append(np.ascontiguousarray(array))  # no copy, since outputs can take hundreds of megabytes
    text = json.dumps((header, layouts)).encode("ascii")
    return b"".join([SIZES.pack(len(text), sum([array.nbytes for array in data])), text, *data])


def unpack(stream: IO[bytes], limit: int = sys.maxsize) -> tuple[dict[str, Any], list[np.ndarray]]:
    """The next frame, with writable arrays. EOFError if the other side is gone."""
    text_size, data_size = SIZES.unpack(_read(stream, SIZES.size))
    if text_size + data_size > limit:
        raise ValueError("the frame is too large")
    header, layouts = json.loads(_read(stream, text_size).decode("ascii"))
    arrays, left = [], data_size
    for content, shape in layouts:
        if isinstance(content, list):
            arrays.append(np.array(content, dtype=object).reshape(shape))
            continue
        dtype = np.dtype(content)
        if dtype.hasobject:
            raise ValueError("the frame has raw data for objects")
        size = math.prod(shape) * dtype.itemsize
        left -= size
        if left < 0:
            raise ValueError("the frame has less data than its arrays need")
        arrays.append(np.empty(shape, dtype))
        if stream.readinto(arrays[-1]) < size:  # type: ignore[attr-defined]
            raise EOFError
    if left:
        raise ValueError("the frame has more data than its arrays need")
    return header, arrays


def _read(stream: IO[bytes], size: int) -> bytes:
    data = stream.read(size)
    if len(data) < size:
        raise EOFError
    return data


class BadOutputs(Exception):
    """The adapter returned something other than a list of tensors."""


class HugeOutputs(BadOutputs):
    pass


def checked_outputs(outputs: object) -> list[np.ndarray]:
    if not isinstance(outputs, (list, tuple)):
        raise BadOutputs(f"the adapter returned {_kind_of(outputs)}, not a list of arrays")
    size = 0
    for index, output in enumerate(outputs):
        if not isinstance(output, (np.ndarray, np.generic)):
            raise BadOutputs(f"output {index} is {_kind_of(output)}, not an array")
        size += output.nbytes
    if size > MAX_OUTPUT_BYTES:
        raise HugeOutputs(f"the outputs exceed the limit of {MAX_OUTPUT_BYTES >> 20} MB")
    return [_as_tensor(np.asarray(output), index) for index, output in enumerate(outputs)]


def _kind_of(value: object) -> str:
    return "None" if value is None else f"a value of type {type(value).__name__}"


def _as_tensor(array: np.ndarray, index: int) -> np.ndarray:
    dtype = array.dtype
    if dtype.type.__module__ == "ml_dtypes":
        if dtype.name in ("int4", "uint4", "int2", "uint2"):
            return array.astype(dtype.name[:-1] + "8")
        return array.view(f"u{dtype.itemsize}")
    if dtype.kind in "biufc":
        return array if dtype.isnative else array.astype(dtype.newbyteorder("="))
    if dtype.kind in "UT":
        return array.astype(object)
    if dtype.kind != "O":
        raise BadOutputs(f"output {index} has the dtype {dtype}, which no ONNX tensor has")
    for element in array.flat:
        if not isinstance(element, str):
            raise BadOutputs(f"output {index} is an object array that holds {_kind_of(element)}, not str")
    return array


def describe(error: BaseException, with_type: bool = True, with_place: bool = False) -> str:
    """One line. RuntimeError and NotImplementedError are the adapters' ways to fail, so their names add nothing."""
    try:
        words = BACKTRACE.split(str(error)[:100_000])[0].split()
        text = " ".join(words).encode("utf-8", "replace").decode("utf-8")
    except Exception:
        text = ""
    if not text or (with_type and type(error) not in (RuntimeError, BadOutputs)):
        text = f"{type(error).__name__}: {text}" if text else type(error).__name__
    text += _place_of_a_slip(error) if with_place else ""
    if len(text) <= MESSAGE_HEAD + MESSAGE_TAIL + 3:
        return text
    return text[:MESSAGE_HEAD] + "..." + text[-MESSAGE_TAIL:]


def _place_of_a_slip(error: BaseException) -> str:
    """Python's own exceptions have the same words wherever they arise, so only the function tells two bugs apart."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)] if type(error) in SLIPS else []
    if not frames or frames[-1].f_globals.get("__name__", "").startswith(("opconform_adapters", "__main__")):
        return ""
    return f" (in {frames[-1].f_code.co_name} of {Path(frames[-1].f_code.co_filename).name})"


def find_mallopt() -> Callable[[int, int], object]:
    """glibc's switch for filling fresh memory, or a stand-in that does nothing."""
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        if hasattr(libc, "gnu_get_libc_version"):
            return libc.mallopt
    return lambda option, value: None


def features_seen_by_numpy() -> dict[str, bool]:
    """From the processor itself, which under an emulator is not the one that the system describes."""
    module = sys.modules.get("numpy._core._multiarray_umath") or sys.modules.get("numpy.core._multiarray_umath")
    return dict(getattr(module, "__cpu_features__", {}))


def features_of_arm() -> list[str]:
    """NumPy knows few of them. For Arm, QEMU describes the processor that it plays as Linux would."""
    with contextlib.suppress(OSError, TypeError):
        return re.search(r"^Features\s*:(.*)", Path("/proc/cpuinfo").read_text("latin-1"), re.M)[1].split()  # type: ignore[index]
    return []


def _has_form_of(output: Any, given: np.ndarray) -> bool:
    return isinstance(output, np.ndarray) and (output.dtype, output.shape) == (given.dtype, given.shape)


def load(adapter: ModuleType, model: bytes, how: dict[str, Any]) -> Any:
    """A large model comes as a `file`. A built-in adapter opens that itself, and so finds its external data."""
    is_built_in = adapter.__dict__.get("_is_built_in")
    if how and is_built_in and hasattr(adapter, "_load_graph"):
        return adapter._load_graph(model, **how)
    if "file" in how:
        model = Path(how["file"]).read_bytes()
    if how.get("whole") and is_built_in and hasattr(adapter, "_load_whole"):
        return adapter._load_whole(model)
    return adapter.load(model)


def _rewrites(adapter: ModuleType) -> bool:
    return not isinstance(adapter, ModuleType)


def _on_cpu(run: Any) -> list[str]:
    """Asked after each call too, since an adapter may load the model anew for other sizes."""
    return [str(node) for node in getattr(run, "on_cpu", ())]


def run_case(
    adapter: ModuleType,
    model: bytes,
    input_sets: list[dict[str, np.ndarray]],
    fed_back: list[dict[str, int]],
    how: dict[str, Any],
    mallopt: Callable[[int, int], object],
) -> Iterator[bytes]:
    """A frame after the load and after each input set, so that a crash has a stage. The last has the status."""
    try:
        if _rewrites(adapter) and not how.get("whole"):  # a whole model is not sent back: it may take gigabytes
            model = Path(how["file"]).read_bytes() if "file" in how else model
            rewritten, ops = adapter.rewritten(model, how.get("off", False), how.get("without", ()))
            yield pack({"became": ", ".join(ops)}, [np.frombuffer(rewritten, np.uint8)])
            run = adapter.load_rewritten(model, rewritten)
        else:
            run = load(adapter, model, how)
        if not callable(run):
            raise BadOutputs(f"load() returned {_kind_of(run)}, not a function")
        loaded = {"execution": str(getattr(run, "execution", "")), "on_cpu": _on_cpu(run)}
        frame = pack({**loaded, "status": None if input_sets else "ran"})
        outputs: Any = []
        for index, inputs in enumerate(input_sets):
            yield frame
            for name, position in fed_back[index].items():
                if position < len(outputs) and _has_form_of(outputs[position], inputs[name]):
                    inputs[name] = outputs[position]  # the very array, as a decoding loop passes it on
            del outputs, frame
            mallopt(M_PERTURB, FILL_BYTES[index % len(FILL_BYTES)] ^ 0xFF)
            try:
                outputs = run(inputs)
            finally:
                mallopt(M_PERTURB, 0)
            last = index == len(input_sets) - 1
            header = {"outputs": True, "on_cpu": _on_cpu(run), "status": "ran" if last else None}
            frame = pack(header, checked_outputs(outputs))
        del outputs, run  # before the last frame: a crash in freeing a damaged heap belongs to this case
        yield frame
    except NotImplementedError as refusal:
        lacks_op = getattr(refusal, "lacks_op", False) is True
        yield pack({"status": "unsupported", "message": describe(refusal, with_type=False), "lacks_op": lacks_op})
    except SystemExit as stop:  # with a message, how an adapter says that a runtime in another process has died
        said = describe(stop, with_type=False) if isinstance(stop.code, str) else f"exit code {stop.code or 0}"
        yield pack({"status": "crash", "message": said})
    except HugeOutputs as error:
        yield pack({"status": "error", "message": str(error), "over_limit": True})
    except GeneratorExit:
        raise
    except BaseException as error:  # a Rust panic, for one, is no Exception
        # An optimiser's error gets the name of the pass that is to blame instead.
        yield pack({"status": "error", "message": describe(error, with_place=not _rewrites(adapter))})


def import_adapter(path: str, settings: dict[str, Any]) -> ModuleType:
    """Within a package of the built-in adapters' helpers, so that a user's copy of one finds them too."""
    package = sys.modules["opconform_adapters"] = ModuleType("opconform_adapters")
    package.__path__ = [str(Path(__file__).with_name("adapters"))]
    spec = importlib.util.spec_from_file_location("opconform_adapters.adapter", path)
    if spec is None or spec.loader is None:
        raise RuntimeError("the adapter is not a .py file")
    adapter = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # Without a __pycache__ beside a user's adapter. The runtime's modules do get theirs, or each start would be slow.
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), adapter.__dict__)
    loads = callable(getattr(adapter, "load", None))
    if not loads and not callable(getattr(adapter, "rewrite", None)):
        raise RuntimeError("the adapter defines no load(model), and no rewrite(model); it needs one of the two")
    if hasattr(adapter, "configure"):
        adapter.configure(settings)
    elif settings:
        cure = "define that function, or remove the table `settings` from opconform.toml"
        raise RuntimeError(f"the adapter defines no configure(settings) to take {', '.join(settings)}; {cure}")
    return adapter if loads else _with_onnx_runtime(adapter)


def version_of(adapter: Any) -> str:
    stated = getattr(adapter, "version", "")
    try:
        return " ".join(str(stated() if callable(stated) else stated).split())
    except Exception as error:
        raise RuntimeError(f"the adapter's version() fails: {describe(error)}") from None


def _with_onnx_runtime(tool: ModuleType) -> Any:
    """For an adapter that defines `rewrite`. The result is no module, but has the functions of an adapter."""
    try:
        rewriting = importlib.import_module("opconform_adapters._rewriting")
    except ImportError as error:
        cure = "run `pip install onnxruntime` there"
        raise RuntimeError(f"an adapter with rewrite(model) needs onnxruntime in its Python: {error}; {cure}") from None
    return rewriting.Rewriting(tool)


def take_pipes() -> tuple[IO[bytes], IO[bytes]]:
    """Move the parent's pipes to descriptors of their own, out of reach of what a runtime prints or reads."""
    requests, replies = os.dup(0), os.dup(1)
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nowhere, descriptor)
    return os.fdopen(requests, "rb"), os.fdopen(replies, "wb")


def keep_from_forks(*pipes: IO[bytes]) -> None:
    """A process that the adapter forks would otherwise hold them open after a crash."""

    def let_go() -> None:
        for pipe in pipes:
            os.dup2(0, pipe.fileno())

    if sys.platform != "win32":
        os.register_at_fork(after_in_child=let_go)


def count_in_proc(folder: str) -> int:
    """Of this process's threads (`task`) or open files (`fd`). Only Linux tells."""
    return len(list(Path("/proc/self", folder).iterdir())) if sys.platform == "linux" else 0


def has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def can_fork(adapter: ModuleType, files_before: int, restarts_often: bool) -> bool:
    """Threads would not survive a fork, and forks would share an open device, database or other process.

    A built-in adapter says whether it holds any. Another is examined, but only once forks are worth the doubt.
    """
    threads = 2 if adapter._emulated else 1  # QEMU has one of its own, which it starts again in a fork
    if sys.platform != "linux" or count_in_proc("task") != threads:
        return False
    if hasattr(adapter, "_survives_fork"):
        return bool(adapter._survives_fork())
    return restarts_often and count_in_proc("fd") == files_before and not has_children()


def warm_up(adapter: ModuleType) -> None:
    """QEMU translates code when it first runs, which takes a runtime seconds. Forks inherit what it has translated."""
    threads = count_in_proc("task")
    first_thread = threading.Thread()  # it drops all of that when a process starts its first thread
    first_thread.start()
    first_thread.join()
    adapter._warm_up()
    deadline = time.monotonic() + 5
    while count_in_proc("task") > threads and time.monotonic() < deadline:  # a joined thread is listed a little longer
        time.sleep(0.01)


def fork_on_request(requests: IO[bytes], send: Callable[[bytes], None]) -> None:
    """Returns in each child. A fork is a process in which no model has run, for a hundredth of an import's cost."""
    gc.freeze()  # or a child's collector would write to every object, and so copy all their pages
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    while True:
        while "fork" not in unpack(requests)[0]:
            pass  # meant for a child that has died
        child = os.fork()
        if not child:
            send(pack({"forked": os.getpid()}))
            return
        _, status = os.waitpid(child, 0)
        send(pack({"ended": -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)}))
        if has_children():  # which the fork has left behind. They are killed when this process is replaced.
            raise EOFError


def forbid_crash_dumps() -> None:
    """Crashes are routine here: no core files, and no dialog that waits for a click."""
    if sys.platform == "win32":
        ctypes.windll.kernel32.SetErrorMode(0x0003)
    else:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    def send(frame: bytes) -> None:
        replies.write(frame)
        replies.flush()

    send(GREETING)
    setup, _ = unpack(requests)
    files_before = count_in_proc("fd")
    try:
        adapter = import_adapter(setup["adapter"], setup["settings"])
        # A user's copy of a built-in adapter may have replaced `load`, which its other ways of loading would bypass.
        built_in = adapter.__dict__["_is_built_in"] = setup["built_in"]
        emulated = adapter.__dict__["_emulated"] = setup["emulated"]
        version = version_of(adapter) + (f", on an emulated {emulated}" if emulated else "")
        trades: dict[str, list[str]] = getattr(adapter, "_trades", dict)()
        optimiser: dict[str, Any] = getattr(adapter, "_optimiser", dict)() if built_in else {}
        if _rewrites(adapter):
            optimiser = adapter.optimiser()
        opens_files = built_in and hasattr(adapter, "_load_graph")
        if emulated and built_in and adapter._survives_fork():
            warm_up(adapter)
    except BaseException as error:
        send(pack({"problem": describe(error)}))
        return
    mallopt, forks = find_mallopt(), can_fork(adapter, files_before, setup["restarts_often"])
    stated = {"version": version, "trades": trades, "optimiser": optimiser, "opens_files": opens_files}
    send(pack({**stated, "features": features_seen_by_numpy(), "arm": features_of_arm(), "forks": forks}))
    if forks:
        fork_on_request(requests, send)
    keep_from_forks(requests, replies)
    while True:
        request, arrays = unpack(requests)
        if "end" in request:
            os._exit(0)
        model, tensors = arrays[0].tobytes(), iter(arrays[1:])
        input_sets = [{name: next(tensors) for name in names} for names in request["names"]]
        for frame in run_case(adapter, model, input_sets, request["fed_back"], request["how"], mallopt):
            send(frame)
            del frame  # or it would stay in memory during the next run


def main() -> None:
    forbid_crash_dumps()
    pipes = take_pipes()
    with contextlib.suppress(EOFError, BrokenPipeError):
        serve(*pipes)
    atexit._run_exitfuncs()
    os._exit(0)  # without waiting for the adapter's threads


if __name__ == "__main__":
    main()

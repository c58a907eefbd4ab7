"""Deliberately bad adapters: each costs its own case and nothing else."""

import os
import platform
import signal
import subprocess
import sys
import textwrap
import time
from dataclasses import replace

import numpy as np
import psutil
import pytest

from backends.cpu import processor
from backends.process import Backend
from backends.specs import resolve
from backends.worker import features_of_arm
from generators.errors import InputError
from tests.backends.support import ROOT

X = {"x": np.arange(3, dtype=np.float32)}
ACCESS_VIOLATION = "access violation (0xC0000005)"
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")

# The model is Python source. It runs in load(), and may define `run`; by default the inputs come back.
NO_SPLIT = "AttributeError: 'NoneType' object has no attribute 'split'"
SCRIPTED = """
import ctypes, os, subprocess, sys, threading, time
import numpy as np

def load(model):
    scope = dict(globals(), run=lambda inputs: list(inputs.values()))
    exec(model.decode(), scope)
    return scope["run"]
"""


def spec_of(folder, source):
    path = folder / "adapter.py"
    path.write_text(textwrap.dedent(source), encoding="utf-8")
    return resolve(str(path))


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    return spec_of(tmp_path_factory.mktemp("scripted"), SCRIPTED)


@pytest.fixture(scope="module")
def forking(tmp_path_factory):
    return spec_of(
        tmp_path_factory.mktemp("forking"), SCRIPTED + "IMPORTER = os.getpid()\n_survives_fork = lambda: True"
    )


@pytest.fixture(scope="module", params=["scripted", "forking"])
def backend(request):
    with Backend(request.getfixturevalue(request.param), timeout=60) as backend:
        yield backend


def assert_works(backend):
    outcome = backend.run(b"", [X])
    assert outcome.status == "ran"
    assert outcome.outputs[0][0].tolist() == [0, 1, 2]


def value_of(backend, expression):
    return backend.run(f"run = lambda inputs: [np.array({expression})]".encode(), [{}]).outputs[0][0].tolist()


def is_gone(pid):
    for _ in range(400):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


def test_arrays_of_every_kind_travel_both_ways(backend):
    arrays = [
        *(np.arange(6).reshape(2, 3).astype(dtype) for dtype in ("?", "u1", "u2", "i8", "f2", "f8", "c8")),
        np.array(-0.0, np.float32),
        np.empty((2, 0, 3), np.int32),
        np.arange(12.0).reshape(3, 4).T[::2],
        np.array([["", "naïve\n\0"], ["😀", "1"]], dtype=object),
        np.array("lone", dtype=object),
        np.empty((0, 2), dtype=object),
        np.arange(300_000),
    ]
    inputs = {f"x{index}": array for index, array in enumerate(arrays)}
    outcome = backend.run(b"", [inputs, X, {}])
    assert [len(outputs) for outputs in outcome.outputs] == [len(arrays), 1, 0]
    for got, sent in zip(outcome.outputs[0], arrays):
        assert (got.dtype, got.shape, repr(got.tolist())) == (sent.dtype, sent.shape, repr(sent.tolist()))


def test_inputs_are_writable_and_outputs_are_copied_before_the_next_set(backend):
    model = b"total = np.zeros(3, 'f4')\ndef run(i): i['x'] += 1; total[:] += i['x']; return [total]"
    assert [outputs[0].tolist() for outputs in backend.run(model, [X, X]).outputs] == [[1, 2, 3], [2, 4, 6]]


@pytest.mark.parametrize(
    ("returned", "dtype", "values"),
    [
        ("np.float32(2)", np.float32, 2),
        ("np.array(['a', 'bc'])", object, ["a", "bc"]),
        ("np.array([1], '>i4')", np.int32, [1]),
        ("np.array([1], __import__('ml_dtypes').bfloat16)", np.uint16, [0x3F80]),
        ("np.array([-2], __import__('ml_dtypes').int4)", np.int8, [-2]),
    ],
)
def test_other_spellings_of_a_tensor_are_accepted(backend, returned, dtype, values):
    [[output]] = backend.run(f"run = lambda inputs: ({returned},)".encode(), [X]).outputs
    assert (output.dtype, output.tolist()) == (dtype, values)


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ("None", "the adapter returned None, not a list of arrays"),
        ("inputs", "the adapter returned a value of type dict, not a list of arrays"),
        ("inputs['x']", "the adapter returned a value of type ndarray, not a list of arrays"),
        ("[inputs['x'], None]", "output 1 is None, not an array"),
        ("[[[1], [2, 3]]]", "output 0 is a value of type list, not an array"),
        ("[np.array([print])]", "output 0 is an object array that holds a value of type builtin_function_or_method"),
        ("[np.zeros(1, 'M8[s]')]", "output 0 has the dtype datetime64[s], which no ONNX tensor has"),
        ("[np.broadcast_to(0.0, (10**6, 10**6))]", "the outputs exceed the limit of 512 MB"),
    ],
)
def test_rubbish_is_an_error(backend, returned, message):
    outcome = backend.run(f"run = lambda inputs: {returned}".encode(), [X])
    assert (outcome.status, outcome.stage) == ("error", "run")
    assert outcome.message.startswith(message)
    assert_works(backend)


@pytest.mark.parametrize(
    ("model", "status", "stage", "message"),
    [
        ("raise NotImplementedError('no\\n such  dtype')", "unsupported", "load", "no such dtype"),
        ("def run(i): raise NotImplementedError", "unsupported", "run", "NotImplementedError"),
        ("def run(i): return i['y']", "error", "run", "KeyError: 'y'"),
        ("raise RuntimeError('x' * 10**6)", "error", "load", "x" * 297 + "..." + "x" * 200),
        ("raise RuntimeError('no plan\\n\\nStack backtrace:\\n  0: anyhow')", "error", "load", "no plan"),
        ("import string; string.capwords(None)", "error", "load", f"{NO_SPLIT} (in capwords of string.py)"),
        ("raise KeyboardInterrupt", "error", "load", "KeyboardInterrupt"),
        ("run = None", "error", "load", "load() returned None, not a function"),
        ("sys.exit(0)", "crash", "load", "exit code 0"),
        ("def run(i): sys.exit('the device is gone')", "crash", "run", "the device is gone"),
        ("def run(i): os._exit(3)", "crash", "run", "exit code 3"),
        pytest.param("os.abort()", "crash", "load", "SIGABRT", marks=posix_only),
        pytest.param("def run(i): ctypes.string_at(8)", "crash", "run", "SIGSEGV", marks=posix_only),
        pytest.param(
            "os.fork() or time.sleep(600)\nos._exit(4)", "crash", "load", "exit code 4", marks=posix_only, id="fork"
        ),
    ],
    ids=lambda value: value[:24],
)
def test_failures_get_their_status(backend, model, status, stage, message):
    outcome = backend.run(model.encode(), [X])
    assert (outcome.status, outcome.stage, outcome.message, outcome.lacks_op) == (status, stage, message, False)
    assert bool(backend.history) != (status == "crash")
    assert_works(backend)


def test_a_bad_access_to_memory_is_named(backend):
    outcome = backend.run(b"import faulthandler; faulthandler._read_null()", [X])
    assert (outcome.status, outcome.message) == ("crash", "SIGSEGV" if os.name == "posix" else ACCESS_VIOLATION)
    assert_works(backend)


def test_a_failure_on_a_later_set_keeps_the_earlier_outputs(backend):
    outcome = backend.run(b"run = lambda inputs: [inputs['x']]", [X, {}])
    assert (outcome.status, len(outcome.outputs)) == ("error", 1)


def test_a_crash_in_freeing_the_model_belongs_to_its_case(backend):
    model = b"class Run:\n def __call__(self, i): return []\n def __del__(self): os._exit(5)\n"
    source = b"run = (lambda scope: (exec(%r, scope), scope['Run']())[1])({'os': os})" % model
    outcome = backend.run(source, [X])
    assert (outcome.status, outcome.message) == ("crash", "exit code 5")


def test_noise_and_reading_stdin_do_no_harm(scripted):
    model = b"""
assert sys.stdin.read() == ""
def shout():
    while True:
        print("noise" * 1000, flush=True), os.write(1, b"\\0" * 99999), os.write(2, b"\\xff" * 99999)
threading.Thread(target=shout).start()
subprocess.run([sys.executable, "-c", "print('x' * 999999)"])
"""
    with Backend(scripted, timeout=60) as backend:
        assert backend.run(model, [X]).status == "ran"
        assert_works(backend)


@pytest.mark.parametrize("new_session", [False, True])
def test_a_hang_is_a_timeout_and_leaves_no_process(scripted, tmp_path, new_session):
    sleeper = (
        f"subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(600)'], start_new_session={new_session})"
    )
    with Backend(scripted, timeout=3) as backend:
        pids = value_of(backend, f"[os.getpid(), {sleeper}.pid]")
        outcome = backend.run(b"def run(i): 10 ** 10**10", [X])  # holds the interpreter's lock
        assert (outcome.status, outcome.stage, outcome.message) == ("timeout", "run", "no answer in 3 s")
        assert all(map(is_gone, pids))
        assert_works(backend)


def test_a_slow_import_does_not_count_against_the_case(tmp_path):
    with Backend(spec_of(tmp_path, SCRIPTED + "time.sleep(2.5)"), timeout=2) as backend:
        assert_works(backend)


def test_endless_allocation_meets_the_memory_limit(scripted):
    with Backend(replace(scripted, memory_limit_mb=200), timeout=60) as backend:
        outcome = backend.run(b"hoard = []\nwhile True: hoard.append(np.ones(10**6)); time.sleep(0.005)", [X])
        assert (outcome.status, outcome.message) == ("crash", "exceeded the memory limit of 200 MB")
        assert_works(backend)


def assert_none_outlives_the_parent(scripted, number):
    parent = f"""
import os, signal
from backends.process import Backend
from backends.specs import resolve
signal.signal(signal.SIGINT, signal.default_int_handler)
backend = Backend(resolve({str(scripted.adapter)!r}), 600)
sleeper = b"subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(600)'])"
model = b"run = lambda i: [np.array([os.getpid(), %s.pid])]" % sleeper
print(*backend.run(model, [{{}}]).outputs[0][0], flush=True)
backend.run(b"os.kill(%d, {number:d}); 10 ** 10**10" % os.getpid(), [])
"""
    ended = subprocess.run([sys.executable, "-c", parent], cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert ended.returncode == (-number if os.name == "posix" else number)
    worker, grandchild = map(int, ended.stdout.split())
    assert is_gone(worker) and is_gone(grandchild)


@posix_only
def test_no_process_outlives_an_interrupted_parent(scripted):
    assert_none_outlives_the_parent(scripted, signal.SIGINT)


def test_no_process_outlives_a_killed_parent(scripted):
    assert_none_outlives_the_parent(scripted, 9)  # SIGKILL, and on Windows the exit code for TerminateProcess


def test_workers_persist_until_restarted_or_recycled(scripted):
    with Backend(replace(scripted, recycle_after=2), timeout=60) as backend:
        assert backend.version == "" and not backend.history
        first = value_of(backend, "os.getpid()")
        assert backend.history
        assert value_of(backend, "os.getpid()") == first
        recycled = value_of(backend, "os.getpid()")
        backend.restart()
        assert not backend.history
        restarted = value_of(backend, "os.getpid()")
    assert len({first, recycled, restarted}) == 3
    assert all(map(is_gone, (first, recycled, restarted)))


def test_a_worker_that_died_while_idle_is_not_blamed_on_the_next_case(scripted):
    with Backend(scripted, timeout=60) as backend:
        pid = value_of(backend, "os.getpid()")
        psutil.Process(pid).kill()
        assert is_gone(pid)
        assert_works(backend)


@pytest.mark.skipif(sys.platform != "linux", reason="workers fork on Linux only")
def test_forks_start_clean_from_one_import_and_keep_the_limits(forking):
    def state():
        return value_of(backend, "[IMPORTER, os.getpid(), hasattr(os, 'stain')]")

    with Backend(replace(forking, memory_limit_mb=300), timeout=3) as backend:
        states = [state()]
        assert backend.run(b"os.stain = 1", [X]).status == "ran" and state()[2]
        backend.restart()
        states.append(state())
        assert backend.run(b"os.stain = 1; os.abort()", [X]).message == "SIGABRT"
        states.append(state())
        importers, processes, stains = map(set, zip(*states))
        assert (len(importers), len(processes), stains) == (1, 3, {0})
        assert backend.run(b"hoard = np.ones(10**8); time.sleep(9)", [X]).message.startswith("exceeded the memory")
        assert backend.run(b"time.sleep(600)", [X]).status == "timeout"
        last = state()
    assert all(map(is_gone, [*importers, *processes, *last[:2]]))


@pytest.mark.skipif(sys.platform != "linux", reason="workers fork on Linux only")
@pytest.mark.parametrize(("held", "forks"), [("", True), ("LOG = open(__file__)", False)])
def test_an_adapter_that_restarts_often_is_forked_unless_it_holds_something(tmp_path, monkeypatch, held, forks):
    monkeypatch.setattr("backends.process._MANY_STARTS", 1)
    with Backend(spec_of(tmp_path, f"{SCRIPTED}\nIMPORTER = os.getpid()\n{held}"), timeout=30) as backend:
        importers = []
        for _ in range(3):
            importers.append(value_of(backend, "IMPORTER"))
            backend.restart()
        assert importers[0] != importers[1] and (importers[1] == importers[2]) == forks
        child = value_of(backend, "__import__('subprocess').Popen(['sleep', '600']).pid")
        backend.restart()
        assert_works(backend)
        assert is_gone(child)


@pytest.mark.skipif(sys.platform != "linux", reason="workers fork on Linux only")
def test_a_fork_that_tells_the_id_of_a_stranger_is_watched_and_the_stranger_is_spared(tmp_path):
    """That happens where the worker runs in a container, which has ids of its own."""
    with subprocess.Popen([sys.executable, "-c", "import sys; sys.stdin.read()"], stdin=subprocess.PIPE) as stranger:
        source = f"{SCRIPTED}\nos.getpid = lambda: {stranger.pid}\n_survives_fork = lambda: True"
        with Backend(replace(spec_of(tmp_path, source), memory_limit_mb=300), timeout=30) as backend:
            assert backend.run(b"hoard = np.ones(10**8); time.sleep(9)", [X]).message.startswith("exceeded the memory")
        assert stranger.poll() is None


def test_the_worker_has_telemetry_off_and_nothing_of_ours_or_of_the_working_directory(scripted, tmp_path, monkeypatch):
    (tmp_path / "numpy.py").write_text("raise SystemExit", encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), "", str(tmp_path / "build")]))
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "0")
    monkeypatch.delenv("OPENVINO_TELEMETRY_OPTOUT", raising=False)
    with Backend(scripted, timeout=60) as backend:
        path, modules = value_of(backend, "sys.path"), value_of(backend, "list(sys.modules)")
        switches = value_of(backend, "[os.environ[k] for k in ('ORT_DISABLE_TELEMETRY', 'OPENVINO_TELEMETRY_OPTOUT')]")
    assert str(tmp_path / "build") in path
    assert not {"", str(tmp_path), str(ROOT / "backends")} & set(path)
    assert not {"onnx", "backends", "generators"} & set(modules)
    assert switches == ["1", "1"]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize("size", [32, 4096])
def test_unwritten_memory_differs_between_input_sets(backend, size):
    model = f"""
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
def run(inputs):
    block = ctypes.c_void_p(libc.malloc({size}))
    found = np.frombuffer(ctypes.string_at(block, {size}), "u1")
    libc.free(block)
    return [found]
"""
    assert [set(outputs[0].tolist()) for outputs in backend.run(model.encode(), [{}, {}]).outputs] == [{0x5A}, {0xD5}]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import no_such_runtime", "ModuleNotFoundError: No module named 'no_such_runtime'"),
        ("def load(", "SyntaxError"),
        ("load = 1", "the adapter defines no load(model)"),
        ("import sys; sys.exit('no licence')", "SystemExit: no licence"),
        ("import os; os._exit(7)", "its worker ended while starting (exit code 7)"),
        (
            "load = print\ndef version(): raise OSError('no driver')",
            "the adapter's version() fails: OSError: no driver",
        ),
        ("load = print\nfrom importlib.metadata import version", "the adapter's version() fails: TypeError"),
    ],
)
def test_an_unusable_adapter_is_one_clear_line(tmp_path, source, cause):
    spec = spec_of(tmp_path, source)
    with pytest.raises(InputError) as raised:
        _ = Backend(spec, timeout=60).version
    assert str(raised.value).startswith(f"backend {spec.name}: {cause}")
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("stated", ["version = '1.2'", "def version(): return 1.2"])
def test_a_version_is_a_text_or_a_function(tmp_path, stated):
    with Backend(spec_of(tmp_path, f"load = print\n{stated}"), timeout=60) as backend:
        assert backend.version == "1.2"


def test_the_features_are_those_of_the_processor_that_the_worker_sees(backend, tmp_path):
    assert backend.features == processor()[1]
    emulated = """
seen = (getattr(np, "_core", None) or np.core)._multiarray_umath.__cpu_features__
seen.update({name: name in ("SSE41", "SVE") for name in seen})
"""
    with Backend(spec_of(tmp_path, SCRIPTED + emulated), timeout=60) as other:
        assert other.features == (processor()[1] if features_of_arm() else {"sse4_1", "sve"})


def test_a_launch_command_may_print_first_and_is_quoted_when_it_fails(scripted):
    wrapper = "import subprocess, sys; print('a banner', end='', flush=True); subprocess.run(sys.argv[1:])"
    with Backend(replace(scripted, command=(sys.executable, "-c", wrapper, sys.executable)), timeout=60) as backend:
        assert_works(backend)
    with pytest.raises(InputError, match="No module named 'numpy'"):
        _ = Backend(replace(scripted, command=(sys.executable, "-I", "-S")), timeout=60).version
    with pytest.raises(InputError, match="cannot start no-such-python"):
        _ = Backend(replace(scripted, command=("no-such-python",)), timeout=60).version

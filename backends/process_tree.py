"""A child process and all that it starts, which end together, even if this process is killed."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import IO

import psutil

if sys.platform == "win32":
    import ctypes
    from ctypes import wintypes

    class _Group:
        """A job object that Windows empties when its last handle closes."""

        def __init__(self) -> None:
            self._kernel = ctypes.WinDLL("kernel32")
            self._kernel.CreateJobObjectW.restype = self._kernel.OpenProcess.restype = wintypes.HANDLE
            self._job = wintypes.HANDLE(self._kernel.CreateJobObjectW(None, None))
            # JOBOBJECT_EXTENDED_LIMIT_INFORMATION, with LimitFlags = JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE.
            limits = (wintypes.DWORD * (36 if sys.maxsize > 2**32 else 28))(0, 0, 0, 0, 0x2000)
            self._kernel.SetInformationJobObject(self._job, 9, limits, ctypes.sizeof(limits))
            self.popen_options = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}

        def adopt(self, pid: int) -> None:
            process = wintypes.HANDLE(self._kernel.OpenProcess(0x0101, False, pid))  # set quota, terminate
            self._kernel.AssignProcessToJobObject(self._job, process)
            self._kernel.CloseHandle(process)

        def kill(self) -> None:
            self._kernel.TerminateJobObject(self._job, 1)

        def release(self) -> None:
            self._kernel.CloseHandle(self._job)

else:

    class _Group:
        """A process group, led by a shell that kills it when the pipe from this process closes."""

        def __init__(self) -> None:
            self._leader = subprocess.Popen(
                ["/bin/sh", "-c", "trap '' HUP INT TERM; read line; kill -s KILL 0"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                process_group=0,
            )
            self.popen_options = {"process_group": self._leader.pid}

        def adopt(self, pid: int) -> None:
            """The child joined the group as it started."""

        def kill(self) -> None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._leader.pid, signal.SIGKILL)

        def release(self) -> None:
            self._leader.communicate()


def _take_long_turns() -> None:
    """Where this process shares a core with its child, Linux would switch between them at each message."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


class ProcessTree:
    """The child has pipes for its standard input and output, and does not hear the terminal's Ctrl-C."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], stderr: IO[bytes]) -> None:
        _take_long_turns()
        self._group = _Group()
        try:
            self.child: subprocess.Popen[bytes] = subprocess.Popen(  # type: ignore[call-overload]
                command,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                **self._group.popen_options,
            )
        except BaseException:
            self._group.release()
            raise
        self._group.adopt(self.child.pid)
        self._head = psutil.Process(self.child.pid)
        self._descendants: list[psutil.Process] = []

    def look_for_descendants(self) -> None:
        """Takes milliseconds. Those that have left the group are found only while their parents live."""
        with contextlib.suppress(psutil.Error):
            found = self._head.children(recursive=True)
            self._descendants = list({*found, *(known for known in self._descendants if known.is_running())})

    def note_descendant(self, pid: int) -> None:
        """Spares the search where a new process has told its id. Within a container, that is not the id seen here."""
        with contextlib.suppress(psutil.Error):
            process, living = psutil.Process(pid), [known for known in self._descendants if known.is_running()]
            if process.ppid() in (known.pid for known in (self._head, *living)):
                self._descendants = list({process, *living})
                return
        self.look_for_descendants()

    def memory(self) -> int:
        """Resident bytes of the child and the descendants found so far."""
        total = 0
        for process in (self._head, *self._descendants):
            with contextlib.suppress(psutil.Error):
                total += process.memory_info().rss
        return total

    def kill(self) -> None:
        self.look_for_descendants()
        self._group.kill()
        self.child.kill()
        for process in self._descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()

    def release(self) -> None:
        """Call once, after kill()."""
        self.child.wait()
        self._group.release()
        for pipe in (self.child.stdin, self.child.stdout):
            with contextlib.suppress(OSError):
                if pipe:
                    pipe.close()


# The exit codes with which Windows ends a process, where other systems send a signal.
_WINDOWS_CRASHES = {
    0xC0000005: "access violation",
    0xC000001D: "illegal instruction",
    0xC0000094: "integer division by zero",
    0xC00000FD: "stack overflow",
    0xC0000374: "heap corruption",
    0xC0000409: "abort, or an overrun of the stack",
}


def describe_exit(code: int) -> str:
    """The signal's name, or the exit code."""
    if code in _WINDOWS_CRASHES:
        return f"{_WINDOWS_CRASHES[code]} (0x{code:X})"
    if code < 0:
        with contextlib.suppress(ValueError):
            return signal.Signals(-code).name
    return f"exit code 0x{code:08X}" if code > 0xFFFF else f"exit code {code}"

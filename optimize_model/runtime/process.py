"""Our side of the process that runs ONNX Runtime. Each thread has one, which outlives a model to save starting it."""

import contextlib
import importlib.util
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path
from typing import Any

_NO_MEMORY = re.compile("bad_alloc|bad allocation|[Ff]ailed to allocate|Unable to allocate|out of memory|MemoryError")


class RuntimeMissing(Exception):
    """ONNX Runtime is not installed."""


class Refused(Exception):
    """The runtime does not load the model, or does not run it on an input."""


class TimedOut(Refused):
    """Loading or running took longer than the limit."""


class OutOfMemory(Refused):
    """The machine is too small, which says nothing about the model."""


class Process:
    def __init__(self) -> None:
        self._owner = os.getpid()
        command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))]
        self._child = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        self.stop = weakref.finalize(self, _stop, self._child, self._owner)
        self.dropped: list[int] = []
        """Sessions and arrays that nobody holds any more. They are freed with the next request."""
        self._send(sys.path)

    @property
    def is_alive(self) -> bool:
        return self._owner == os.getpid() and self._child.poll() is None

    def request(self, method: str, *arguments: Any, limit: float) -> Any:
        """Calls a method of `worker.Server`. Raises Refused."""
        started, dropped = time.monotonic(), [self.dropped.pop() for _ in range(len(self.dropped))]
        assert self._child.stdout is not None
        try:
            self._send((method, arguments, limit, dropped))
            error, answer = pickle.load(self._child.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = self._child.wait()
            self.stop()
            if time.monotonic() - started >= limit:
                raise TimedOut(f"{'loading' if method == 'load' else 'a run'} took more than {limit:.3g} s") from None
            raise _death(status) from None
        except BaseException:  # a signal, most of all: the answer would come out of step
            self.stop()
            raise
        if error is not None:
            raise (
                OutOfMemory("ONNX Runtime ran out of memory") if _NO_MEMORY.search(error) else Refused(_one_line(error))
            )
        return answer

    def _send(self, message: object) -> None:
        assert self._child.stdin is not None
        pickle.dump(message, self._child.stdin, pickle.HIGHEST_PROTOCOL)
        self._child.stdin.flush()


_local = threading.local()


def process() -> Process:
    """Starts one if there is none, without waiting for it. Raises RuntimeMissing."""
    if importlib.util.find_spec("onnxruntime") is None:
        raise RuntimeMissing(
            "ONNX Runtime is not installed: install optimize-model[cpu], or optimize-model[gpu] for CUDA"
        )
    if (known := getattr(_local, "process", None)) is None or not known.is_alive:
        _local.process = Process()
    return _local.process


def free_dropped_sessions() -> None:
    if (known := getattr(_local, "process", None)) is not None and known.is_alive and known.dropped:
        with contextlib.suppress(Refused):
            known.request("about", limit=60)


def _stop(child: subprocess.Popen[bytes], owner: int) -> None:
    if owner == os.getpid():  # after a fork, it is the parent's
        child.kill()
        with contextlib.suppress(OSError), child:
            pass


def _death(status: int) -> Refused:
    if -status == getattr(signal, "SIGKILL", None):
        return OutOfMemory("the system killed ONNX Runtime, as it does when memory runs out")
    return Refused(f"ONNX Runtime crashed ({signal.strsignal(-status) if status < 0 else f'exit status {status}'})")


def _one_line(message: str) -> str:
    """The runtime's message without its status codes, file names and C++ signatures."""
    text = " ".join(message.split())
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed:)?", "", text)
    text = re.sub(r"\S+\.(cc|h|cpp):\d+ [^(]*\(.*?\)( const)?( \[with [^\]]*\])? ", "", text).strip()
    return text if len(text) <= 300 else f"{text[:120]} ... {text[-175:]}"

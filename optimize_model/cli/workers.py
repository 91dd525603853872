"""Gives each model of a folder a process of its own, so that a crash or a lack of memory costs that model only."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Generator, Iterator
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from ..errors import OptimizeError
from .report import Entry, attempt, failure


class Stopped(BaseException):
    """A signal asked the process to end. As an exception, it lets unfinished files be removed."""

    def __init__(self, number: int) -> None:
        self.exit_status = 128 + number


@contextlib.contextmanager
def signals_as_exceptions() -> Iterator[None]:
    """A signal that the caller ignores, as `nohup` does, stays ignored."""
    ending = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
    previous = {number: handler for number in ending if (handler := signal.getsignal(number)) != signal.SIG_IGN}

    def stop(number: int, _: object) -> None:
        for other in previous:  # a second one would cut the cleaning short
            signal.signal(other, lambda *_: None)
        raise Stopped(number)

    for number in previous:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def attempt_all(
    pairs: list[tuple[Path, Path | None]], arguments: dict[str, Any], jobs: int
) -> Generator[Entry, None, None]:
    """Yields the entries as they finish. Closing the iterator stops the processes that still run."""
    context = multiprocessing.get_context("spawn")
    waiting = pairs[::-1]
    running: dict[Any, tuple[BaseProcess, tuple[Path, Path | None]]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                pair = waiting.pop()
                receiver, sender = context.Pipe(duplex=False)
                process: BaseProcess = context.Process(target=_work, args=(*pair, arguments, sender), daemon=True)
                _start_deaf_to_ctrl_c(process)
                running[receiver] = process, pair
                sender.close()
            ready: Any = wait(list(running))[0]
            found = None
            with ready, contextlib.suppress(EOFError):
                found = ready.recv()
            process, pair = running.pop(ready)
            process.join()
            death = f"its process ended with status {process.exitcode}; if memory ran out, --no-verify needs less"
            yield found or failure(*pair, OptimizeError(death))
    finally:
        for process, _ in running.values():
            process.terminate()
        for process, _ in running.values():
            process.join()


def _start_deaf_to_ctrl_c(process: BaseProcess) -> None:
    """A terminal sends Ctrl-C to the whole group, and a process that is still importing would print a traceback."""
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        process.start()
    finally:
        signal.signal(signal.SIGINT, handler)


def _work(source: Path, output: Path | None, arguments: dict[str, Any], sender: Any) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with contextlib.suppress(Stopped, BrokenPipeError), signals_as_exceptions():
        sender.send(attempt(source, output, arguments))


def _end_with_parent() -> None:
    """A killed command must not go on writing models."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)

"""`--jobs`: makes several deliverables at once, each in a process of its own."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Generator
from dataclasses import replace
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any

from ..errors import OptimizeError
from ..progress import Progress
from ..signals import Stopped, signals_as_exceptions
from .call import Call
from .deliverable import Deliverable
from .making import make, unmade
from .result import Outcome


def make_all(deliverables: list[Deliverable], call: Call, progress: Progress) -> Generator[list[Outcome], None, None]:
    """Yields the outcomes as they finish. Closing the iterator stops the processes that still run."""
    count = len(deliverables)
    waiting = [
        (deliverable, progress.about(f"export {at + 1} of {count}") if count > 1 else progress)
        for at, deliverable in enumerate(deliverables)
    ]
    if min(call.jobs, count) == 1 or call.request.is_timed or call.request.fastest:  # They would slow each other.
        yield from (make(deliverable, call, own) for deliverable, own in waiting)
        return
    context = multiprocessing.get_context("spawn")
    running: dict[Any, tuple[BaseProcess, Deliverable, Progress]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < call.jobs:
                deliverable, own = waiting.pop(0)
                receiver, sender = context.Pipe(duplex=False)
                process: BaseProcess = context.Process(target=_work, args=(deliverable, call, sender), daemon=True)
                _start_deaf_to_ctrl_c(process)
                running[receiver] = process, deliverable, own
                sender.close()
            ready: Any = wait(list(running))[0]
            message, (process, deliverable, own) = None, running[ready]
            with contextlib.suppress(EOFError):
                message = ready.recv()
            if isinstance(message, str):
                own(message)
                continue
            del running[ready]
            ready.close()
            process.join()
            death = f"its process ended with status {process.exitcode}; if memory ran out, --no-verify needs less"
            yield message or [replace(lost, error=OptimizeError(death)) for lost in unmade(deliverable).values()]
    finally:
        for process, _, _ in running.values():
            process.terminate()
        for process, _, _ in running.values():
            process.join()


def _start_deaf_to_ctrl_c(process: BaseProcess) -> None:
    """A terminal sends Ctrl-C to the whole group, and a process that is still importing would print a traceback."""
    if threading.current_thread() is not threading.main_thread():  # only that one may set handlers
        process.start()
        return
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        process.start()
    finally:
        signal.signal(signal.SIGINT, handler)


def _work(deliverable: Deliverable, call: Call, sender: Any) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with contextlib.suppress(Stopped, BrokenPipeError), signals_as_exceptions():
        sender.send(make(deliverable, call, Progress(sender.send)))


def _end_with_parent() -> None:
    """A killed command must not go on writing models."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)

"""Lets a process that is asked to end remove its unfinished files."""

import contextlib
import signal
from collections.abc import Iterator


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

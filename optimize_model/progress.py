"""Tells the caller which step is running, how far a long one has come, and how long it still needs."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator

_DETAIL_SECONDS = 2.0
_COUNT = re.compile(r"(\d+) of (?:about )?(\d+)")


class OutOfTime(Exception):
    """A step has reported its progress past the time limit. That is where it is safe to stop."""


class TimeLimit:
    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._seconds: float | None = None

    @contextlib.contextmanager
    def of(self, seconds: float | None) -> Iterator[None]:
        """Counted from the start of the export."""
        self._seconds = seconds
        try:
            yield
        finally:
            self._seconds = None

    def check(self) -> None:
        if self._seconds is not None and time.perf_counter() - self._started > self._seconds:
            raise OutOfTime


class Progress:
    def __init__(self, show: Callable[[str], object] = lambda title: None, limit: TimeLimit | None = None) -> None:
        self._show, self._title, self.limit = show, "", limit or TimeLimit()
        self._started = self._shown = time.monotonic()

    def __call__(self, title: str) -> None:
        self.limit.check()
        self._title = title
        self._started = self._shown = time.monotonic()
        self._show(title)

    def afresh(self) -> "Progress":
        """With a time limit of its own."""
        return Progress(self._show)

    def about(self, subject: str) -> "Progress":
        return Progress(lambda title: self._show(f"{subject}: {title}"), self.limit)

    def step(self, title: str) -> Callable[[str], None]:
        """Starts a step, and returns where to tell how far it has come."""
        self(title)
        return self.detail

    def detail(self, text: str) -> None:
        """A text that counts, such as "sample 3 of 40", gets the time that the step still needs."""
        self.limit.check()
        if (now := time.monotonic()) - self._shown <= _DETAIL_SECONDS:
            return
        if (count := _COUNT.search(text)) and 1 < (begun := int(count[1])) <= (total := int(count[2])):
            text += f", about {(now - self._started) / (begun - 1) * (total - begun + 1):.0f} s left"
        self._shown = now
        self._show(f"{self._title}: {text}")

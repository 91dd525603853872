"""Tells the caller which step is running, how far a long one has come, and how long it still needs."""

import re
import time
from collections.abc import Callable

_DETAIL_SECONDS = 2.0
_COUNT = re.compile(r"(\d+) of (?:about )?(\d+)")


class Progress:
    def __init__(self, show: Callable[[str], object] = lambda title: None) -> None:
        self._show, self._title = show, ""
        self._started = self._shown = time.monotonic()

    def __call__(self, title: str) -> None:
        self._title = title
        self._started = self._shown = time.monotonic()
        self._show(title)

    def about(self, subject: str) -> "Progress":
        return Progress(lambda title: self._show(f"{subject}: {title}"))

    def step(self, title: str) -> Callable[[str], None]:
        """Starts a step, and returns where to tell how far it has come."""
        self(title)
        return self.detail

    def detail(self, text: str) -> None:
        """A text that counts, such as "sample 3 of 40", gets the time that the step still needs."""
        if (now := time.monotonic()) - self._shown <= _DETAIL_SECONDS:
            return
        if (count := _COUNT.search(text)) and 1 < (begun := int(count[1])) <= (total := int(count[2])):
            text += f", about {(now - self._started) / (begun - 1) * (total - begun + 1):.0f} s left"
        self._shown = now
        self._show(f"{self._title}: {text}")

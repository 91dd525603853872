"""Tells the caller which step is running, and how far a long one has come."""

import time
from collections.abc import Callable

_DETAIL_SECONDS = 2.0


class Progress:
    def __init__(self, show: Callable[[str], object] = lambda title: None) -> None:
        self._show, self._title, self._shown = show, "", time.monotonic()

    def __call__(self, title: str) -> None:
        self._title, self._shown = title, time.monotonic()
        self._show(title)

    def step(self, title: str) -> Callable[[str], None]:
        """Starts a step, and returns where to tell how far it has come."""
        self(title)
        return self.detail

    def detail(self, text: str) -> None:
        if time.monotonic() - self._shown > _DETAIL_SECONDS:
            self._shown = time.monotonic()
            self._show(f"{self._title}: {text}")

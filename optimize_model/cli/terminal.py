"""Where text goes. The report goes to standard output; progress, warnings and errors go to standard error."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Console
from rich.status import Status
from rich.text import Text

_LOG_SECONDS = 15


class _Console(Console):
    """A report that cannot be shown, as with `| head`, neither stops the work nor changes the exit status."""

    def print(self, *objects: Any, **settings: Any) -> None:
        try:
            super().print(*objects, **settings)
        except OSError:
            self.on_broken_pipe()

    def on_broken_pipe(self) -> None:
        with contextlib.suppress(SystemExit):
            super().on_broken_pipe()


class Terminal:
    def __init__(self, *, quiet: bool = False, verbose: bool = False, out: Console | None = None) -> None:
        self._verbose, self._quiet = verbose, quiet
        self._out = out or _Console(quiet=quiet)
        self._err = Console(stderr=True)
        self._spinner: Status | None = None

    @contextlib.contextmanager
    def progress(self) -> Iterator[Callable[[str], object]]:
        """On a terminal, a spinner with the title of the current step. In a log, that title every few seconds."""
        if self._quiet:
            yield lambda title: None
        elif self._err.is_interactive:
            with self._err.status("") as spinner:
                self._spinner = spinner
                yield lambda title: spinner.update(self._text(title))
        else:
            current, ended = {"title": "starting"}, threading.Event()

            def log() -> None:  # in a thread, since one run of a model may take minutes
                while not ended.wait(_LOG_SECONDS):
                    self._line("progress", current["title"], "dim", self._err)

            threading.Thread(target=log, daemon=True).start()
            try:
                yield lambda title: current.update(title=title)
            finally:
                ended.set()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """The spinner makes way for a report."""
        if self._spinner:
            self._spinner.stop()
        yield
        if self._spinner:
            self._spinner.start()

    def warning(self, message: str) -> None:
        self._line("warning", message, "yellow", self._err)

    def advice(self, message: str) -> None:
        self._line("next", message, "bold")

    def error(self, message: str) -> None:
        self._line("error", message, "bold red", self._err)

    def _line(self, label: str, message: str, style: str = "cyan", console: Console | None = None) -> None:
        (console or self._out).print(Text.assemble((f"{label}:", style), " ", self._text(message)), soft_wrap=True)

    def _text(self, words: str, style: str = "") -> Text:
        """Names come from files: neither markup nor control characters in them may act on the terminal."""
        visible = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in words)
        encoding = self._out.encoding
        return Text(visible.encode(encoding, "backslashreplace").decode(encoding), style)

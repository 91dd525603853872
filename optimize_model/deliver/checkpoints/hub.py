"""`hf://ID[@REVISION]`: the only use of the network. The hub's client brings its cache, token and offline mode."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ...errors import InputError

_SCHEME = "hf:"  # A path keeps one of the two slashes.
_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@.+)?")
_CAUSES = {
    "GatedRepoError": "it is gated; accept its terms on the hub, and run `hf auth login`",
    "RepositoryNotFoundError": "there is no such model, or it is private; check the name, or run `hf auth login`",
    "RevisionNotFoundError": "there is no such revision",
    "LocalEntryNotFoundError": "the hub cannot be reached or HF_HUB_OFFLINE is set, and the cache does not hold it",
}


def name_in(source: object) -> str | None:
    """ID[@REVISION], if that is what the source is."""
    is_named = isinstance(source, Path) and source.parts[:1] == (_SCHEME,)
    return source.as_posix().partition("/")[2] if is_named and isinstance(source, Path) else None


def refuse_bare_name(source: Path) -> None:
    name = source.as_posix()
    if _ID.fullmatch(name) and source.suffix.lower() != ".onnx" and not source.exists():
        raise InputError(f"there is no file or folder {name!r}; for the model on Hugging Face, write hf://{name}")


@dataclass
class Repository:
    name: str
    revision: str | None
    """The commit, from the first download on: a branch may move between two of them."""

    def download(self, patterns: Iterable[str], *, top_only: bool = False) -> Path:
        """The cache's folder for this revision. It may hold other files too, from earlier downloads."""
        try:
            from huggingface_hub import snapshot_download
            from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars
        except ImportError:
            raise InputError("hf:// needs huggingface_hub; install optimize-model[hub]") from None
        try:
            with contextlib.ExitStack() as bars:
                if not are_progress_bars_disabled():
                    disable_progress_bars()  # no context manager in the versions that Optimum allows
                    bars.callback(enable_progress_bars)
                folder = snapshot_download(
                    self.name,
                    revision=self.revision,
                    allow_patterns=[*patterns, "config.json"],  # It warns if no file matches.
                    ignore_patterns="*/*" if top_only else None,
                )
        except Exception as error:  # Those of the client, and of the HTTP library below it.
            known = (_CAUSES.get(kind.__name__) for kind in type(error).__mro__)
            cause = next(filter(None, known), " ".join(str(error).split())[:200])
            raise InputError(f"cannot download hf://{self.name}: {cause}") from error
        self.revision = Path(folder).name
        return Path(folder)

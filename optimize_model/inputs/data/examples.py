"""Samples of data as people have them, before any model is involved."""

import hashlib
import heapq
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

Modality = Literal["text", "image", "audio", "arrays"]
Turns = tuple[dict[str, str], ...]

MOST_CHARACTERS = 1 << 14
"""Of one text: more than the tokens that are kept of it."""
_MOST_TEXTS, _MOST_OTHERS = 8192, 1024
_SHOWN_CHARACTERS = 60


@dataclass(frozen=True, slots=True)
class Example:
    where: str
    kind: Literal["text", "pair", "chat", "image", "audio", "arrays"]
    content: Any
    """A string, two strings, or turns. Anything else is a path, a file's bytes, or what those decode to."""
    label: Any = None
    """A class, a number or a reference text, as the data has it."""

    @property
    def texts(self) -> tuple[str, ...]:
        if self.kind == "chat":
            return tuple(turn["content"] for turn in self.content)
        return (self.content,) if self.kind == "text" else self.content if self.kind == "pair" else ()


@dataclass(frozen=True)
class Examples:
    origin: str
    takes: Modality
    items: list[Example]
    """A random sample without duplicates, in random order. The same data gives the same one."""
    count: int
    """How many there were to draw from."""
    field: str | None = None
    label_field: str | None = None

    def describe(self) -> str:
        """One line, from which the user sees whether we read what they meant."""
        first = self.items[0]
        noun = {"audio": "recording", "arrays": "sample"}.get(first.kind, first.kind)
        text = f"{self.count:,} {noun}{'' if self.count == 1 else 's'} from {self.origin}"
        text += f", field {self.field}" if self.field else ""
        text += f", labels from {self.label_field}" if self.label_field else ""
        starts = (part[:_SHOWN_CHARACTERS] + "..." * (len(part) > _SHOWN_CHARACTERS) for part in first.texts[:2])
        return f"{text}, such as {' and '.join(map(repr, starts)) or repr(first.where)}"


def most_kept(modality: Modality | None) -> int:
    return _MOST_TEXTS if modality == "text" else _MOST_OTHERS


def drawn(examples: Iterable[Example], most: int) -> tuple[list[Example], int]:
    """Those with the lowest hashes, and how many there were.

    That is a uniform sample in bounded memory. Texts are hashed by content, which drops duplicates and makes the
    sample independent of the format and the order of the file.
    """
    kept: dict[int, Example] = {}
    highest_first: list[int] = []
    count = 0
    for place, example in enumerate(examples):
        content = "\0".join(example.texts) or str(place)
        key = int.from_bytes(hashlib.blake2b(content.encode(errors="replace"), digest_size=8).digest())
        if key in kept:
            continue
        count += 1
        if len(kept) == most:
            if key > -highest_first[0]:
                continue
            del kept[-heapq.heappop(highest_first)]
        kept[key] = example
        heapq.heappush(highest_first, -key)
    return [kept[key] for key in sorted(kept)], count

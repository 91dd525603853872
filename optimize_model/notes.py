"""What the report says besides figures. Programs and tests read the code, which is stable; people read the text."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Note:
    code: str
    text: str
    level: Literal["note", "warning"] = "note"


def warning(code: str, text: str) -> Note:
    return Note(code, text, "warning")

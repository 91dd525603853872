"""The inputs of one run."""

from dataclasses import dataclass, field
from typing import Any

Feeds = dict[str, Any]


@dataclass(frozen=True)
class Sample:
    label: str
    feeds: Feeds
    fed_back: dict[str, str] = field(default_factory=dict)
    """The inputs that take an output of the same model's previous run, in place of their value in `feeds`."""
    from_user: bool = False

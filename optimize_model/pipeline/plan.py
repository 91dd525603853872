"""What earlier attempts on a model have taught the next one."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Plan:
    float32_groups: int = 0
    """How many of the groups in `SENSITIVE` stay float32 under --float16."""

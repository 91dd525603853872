"""The releases of ONNX Runtime, and what each one loads. `scripts/check_runtimes.py` checks this on the real wheels."""

from __future__ import annotations

import re
from typing import NamedTuple

from ..errors import OptionError


class Version(NamedTuple):
    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"

    @classmethod
    def parse(cls, text: object) -> Version:
        found = re.fullmatch(r"v?(\d{1,4})\.(\d{1,4})([.+-][\w.+-]*)?", text.strip()) if isinstance(text, str) else None
        if found is None:
            raise OptionError(f"{text!r} is not a version of ONNX Runtime; give text such as '1.23' or '1.23.2'")
        return cls(int(found[1]), int(found[2]))


OLDEST, NEWEST, NEWEST_WEB = Version(1, 19), Version(1, 32), Version(1, 31)


class Limits(NamedTuple):
    opset: int
    ir_version: int


# The releases that raised a limit.
LIMITS = {
    OLDEST: Limits(21, 10),
    Version(1, 21): Limits(22, 10),
    Version(1, 23): Limits(23, 11),
    Version(1, 24): Limits(25, 13),
    Version(1, 25): Limits(26, 13),
    Version(1, 32): Limits(28, 14),
}


def limits(version: Version) -> Limits:
    return LIMITS[max(release for release in LIMITS if release <= max(version, OLDEST))]


def first_to_load(*, opset: int = 0, ir_version: int = 0) -> Version:
    """Past the newest release that is known, the one after it."""
    loading = (release for release, most in LIMITS.items() if opset <= most.opset and ir_version <= most.ir_version)
    return min(loading, default=Version(NEWEST.major, NEWEST.minor + 1))


def gate(since: Version, target: Version) -> Version | None:
    """The oldest release from `since` to `target` for which a file can be marked, so that all before it refuse it."""
    return min((release for release in LIMITS if since <= release <= target), default=None)

"""Makes names unique."""

from collections import Counter
from collections.abc import Iterable


class UniqueNames:
    def __init__(self, taken: Iterable[str | None] = ()) -> None:
        self._taken = set(taken)
        self._suffixes: Counter[str] = Counter()

    def claim(self, wish: str) -> str:
        name = wish
        while name in self._taken:
            self._suffixes[wish] += 1
            name = f"{wish}_{self._suffixes[wish]}"
        self._taken.add(name)
        return name

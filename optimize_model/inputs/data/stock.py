"""Model-written text that ships with the package, for a text model that is given no data."""

from importlib.resources import files
from typing import Literal

from .examples import Example, Examples, drawn

_OTHER_PASSAGE = 7  # how far down the list a query's wrong passage is


def stock_examples(kind: Literal["text", "pair", "instruction"]) -> Examples:
    """Varied texts; questions with a passage that answers them, or does not; requests for a model that writes."""
    lines = (files(__package__) / "stock_text" / f"{kind}s.txt").read_text(encoding="utf-8").splitlines()
    if kind == "pair":
        pairs = [tuple(line.split(" | ")) for line in lines]
        # A reranker sees more wrong passages than right ones. Neighbours in the file share a topic.
        wrong = [(query, pairs[at - step][1]) for at, (query, _) in enumerate(pairs) for step in (1, _OTHER_PASSAGE)]
        examples = [Example(f"built-in pair {at}", "pair", pair) for at, pair in enumerate(pairs + wrong, 1)]
    else:
        examples = [Example(f"built-in {kind} {at}", "text", line) for at, line in enumerate(lines, 1)]
    return Examples("the built-in set", "text", *drawn(examples, len(examples)))

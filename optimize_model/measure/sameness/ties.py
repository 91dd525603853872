"""Finds choices that rounding alone can flip. A deep mixture of experts makes so many that one often is."""

from collections.abc import Callable, Iterable

import numpy as np
import onnx_ir as ir

from ...graph.nodes import op, operands
from ...runtime.feeds import Sample
from ...runtime.process import Refused
from ...runtime.session import Session

_CLOSE = 2e-5  # of the largest score


def meets_near_tie(load: Callable[..., Session], samples: Callable[[Session], Iterable[Sample]]) -> bool:
    """Whether the last choice of some TopK scores all but the same as the first that it leaves out."""
    pairs: list[tuple[str, str]] = []

    def expose(model: ir.Model) -> bool:
        for node in [node for node in model.graph if op(node) == "TopK"]:
            scores, chosen = operands(node)[0], node.outputs[1]
            if scores.producer() and chosen.name and scores.dtype and scores.dtype.is_floating_point():
                model.graph.outputs.extend(value for value in (scores, chosen) if not value.is_graph_output())
                pairs.append((str(scores.name), chosen.name))
        return bool(pairs)

    session = load(expose)
    for _, found in session.replay(samples(session)) if pairs else ():
        if not isinstance(found, Refused) and any(_is_close(found[scores], found[chosen]) for scores, chosen in pairs):
            return True
    return False


def _is_close(scores: np.ndarray, chosen: np.ndarray) -> bool:
    if scores.shape[:-1] != chosen.shape[:-1] or not 0 < (count := chosen.shape[-1]) < scores.shape[-1]:
        return False
    ranked = np.sort(scores.astype(np.float64))
    with np.errstate(invalid="ignore"):
        largest = np.where(np.isfinite(ranked), np.abs(ranked), 0).max(axis=-1)
        return bool((ranked[..., -count] - ranked[..., -count - 1] <= _CLOSE * largest).any())

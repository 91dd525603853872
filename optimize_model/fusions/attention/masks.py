"""Proves that a bias is only padding, causality or a window. The proof holds for all sizes, as no sample run could."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

import onnx_ir as ir

from ...analysis.masks import HIDES, is_absolute
from ...graph import facts
from ...graph.builder import Builder
from ...graph.dims import Dim, Shape
from ...graph.elements import Hypothesis, cases
from ...graph.nodes import Refusal, need
from ...graph.positions import Place, Positions

_NEGLIGIBLE = 2.0**-24  # added to a score, this moves its probability by less than float32 can show


@dataclass(frozen=True)
class Mask:
    keys: ir.Value | None = None  # (batch, keys), true for those that count
    causal: bool = False  # the last query sees the last key, and each one before it one key less
    window: int = 0  # how many keys a causal query sees at most
    fill: float | None = None  # what a padding key's score gets

    def attributes(self, dtype: ir.DataType) -> dict[str, float | None]:
        """Those of `core.Attention`."""
        return {
            "causal": int(self.causal),
            "window": self.window,
            "fill": self.fill and max(self.fill, float(dtype.min)),
        }


def read_mask(g: Builder, bias: ir.Value, dims: Shape) -> Mask | None:
    """`dims` are (batch, heads, queries, keys)."""
    try:
        return _prove(g, bias, Positions(dims, g.sizes))
    except Refusal:
        return None


def hides_zeros(g: Builder, factor: ir.Value, bias: ir.Value, fill: float = HIDES) -> bool:
    """Whether a factor of the scores is 1, except where it is 0 and the bias hides the key."""
    one, zero = g.scalar(1, bias), g.scalar(0, bias)
    hidden = g.And(g.Equal(factor, zero), g.Not(g.Greater(bias, g.scalar(fill, bias))))
    claim = g.Where(g.Equal(factor, one), g.constant(1), g.cast(hidden, ir.DataType.INT64))
    positions = Positions(facts.shape(claim), g.sizes)
    return all(element == 1 for _, element in cases(Place(claim, positions.index), positions, g.program.bits))


def _prove(g: Builder, bias: ir.Value, positions: Positions) -> Mask:
    own = facts.shape(bias)
    index = tuple(0 if dim == 1 else entry for dim, entry in zip(own, positions.index[4 - len(own) :]))
    kept: list[Hypothesis] = []
    hidden: dict[Hypothesis, float] = {}
    for case, element in cases(Place(bias, index), positions, g.program.bits):
        if not isinstance(element, int | float) or not (element <= HIDES or abs(element) < _NEGLIGIBLE):
            raise Refusal("the bias is no mask")
        if element <= HIDES:
            hidden[case] = element
        else:
            kept.append(case)
    need(kept, "the bias hides everything")

    # The guess: a key is seen when all holds that holds for every key seen. It is right if each hidden one breaks some.
    (_, _, query, key), (_, _, queries, keys) = positions.index, positions.dims
    behind = query + keys - queries - key
    lengths = {n + 1 for case in kept for claim in case.claims if isinstance(n := claim + behind, int) and n >= 0}
    window = min((n for n in lengths if all(case.verdict(n - 1 - behind) for case in kept)), default=0)
    causal = all(case.verdict(behind) for case in kept) and (queries != 1 or window > 0)
    limits: list[Dim] = [] if not causal else [behind, window - 1 - behind] if window else [behind]
    padding = {
        place: answer
        for place, answer in kept[0].answers.items()
        if isinstance(place, Place) and all(case.verdict(place) == answer for case in kept)
    }
    # A mask input that would do nothing if it held 0 and 1 holds something else, such as 0 and -10000.
    read = {place.value for case in kept for place in case.answers if isinstance(place, Place)}
    need(read.intersection(g.program.bits) <= {place.value for place in padding}, "the mask holds other numbers")
    if not hidden:
        return Mask()
    fills = set()
    for case, fill in hidden.items():
        # A flag hides a key whatever its score, which a moderate fill does not.
        within, absolute = [case.verdict(limit) for limit in limits], is_absolute(fill, facts.dtype(bias))
        need(absolute or all(within), "the mask could leak")
        if False not in within:
            need(any(case.verdict(place) == (not answer) for place, answer in padding.items()), "it hides other keys")
            fills.add(fill)
    need(len(fills) <= 1 or is_absolute(max(fills), facts.dtype(bias)), "the mask has several strengths")
    tensors = [_key_mask(g, positions, place, answer) for place, answer in padding.items()]
    return Mask(reduce(g.And, tensors) if tensors else None, causal, window * causal, max(fills, default=None))


def _key_mask(g: Builder, positions: Positions, place: Place, answer: bool) -> ir.Value:
    bits = positions.gather(g, place)
    batch, heads, queries, keys = facts.shape(bits)
    need((heads, queries) == (1, 1), "the mask differs between heads or queries")
    bits = g.cast(g.reshape(bits, (batch, keys)), ir.DataType.BOOL)
    return g.expand(bits if answer else g.Not(bits), (positions.dims[0], positions.dims[3]))

"""Proves that a bias is only padding, causality or a window. The proof holds for all sizes, as no sample run could."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

import onnx_ir as ir

from ...graph import facts
from ...graph.builder import Builder
from ...graph.dims import Dim, Shape
from ...graph.elements import Case, cases
from ...graph.nodes import Refusal, need
from ...graph.positions import Place, Positions
from ...targets.masks import HIDES, is_absolute


@dataclass(frozen=True)
class Mask:
    keys: ir.Value | None = None  # (batch, keys), true for those that count
    causal: bool = False  # the last query sees the last key, and each one before it one key less
    window: int = 0  # how many keys a causal query sees at most
    fill: float | None = None  # what a padding key's score gets


def read_mask(g: Builder, bias: ir.Value, dims: Shape) -> Mask | None:
    """`dims` are (batch, heads, queries, keys)."""
    try:
        return _prove(g, bias, Positions(dims, g.sizes))
    except Refusal:
        return None


def _prove(g: Builder, bias: ir.Value, positions: Positions) -> Mask:
    own = facts.shape(bias)
    index = tuple(0 if dim == 1 else entry for dim, entry in zip(own, positions.index[4 - len(own) :]))
    kept: list[Case] = []
    hidden: list[Case] = []
    fills = set()
    for case, element in cases(Place(bias, index), positions, g.program.bits):
        if not isinstance(element, int | float) or 0 != element > HIDES:
            raise Refusal("the bias is no mask")
        (hidden if element else kept).append(case)
        fills.add(float(element))
    if not hidden:
        return Mask()
    need(kept, "the bias hides everything")
    fills.discard(0.0)

    # The guess is that all of these must hold for a key to be seen. It is right if each hidden case breaks one.
    (_, _, query, key), (_, _, queries, keys) = positions.index, positions.dims
    behind = query + keys - queries - key
    reaches = {reach for case in kept for claim in case.claims if isinstance(reach := claim + behind, int)}
    reach = min((n for n in reaches if n >= 0 and all(case.verdict(n - behind) for case in kept)), default=None)
    causal = all(case.verdict(behind) for case in kept) and (queries != 1 or reach is not None)
    conditions: dict[Place | Dim, bool] = {
        place: answer
        for place, answer in kept[0].answers.items()
        if isinstance(place, Place) and all(case.verdict(place) == answer for case in kept)
    }
    padding = [(place, answer) for place, answer in conditions.items() if isinstance(place, Place)]
    conditions.update({behind: True} if causal else {})
    conditions.update({reach - behind: True} if causal and reach is not None else {})
    for case in hidden:
        need(any(case.verdict(claim) == (not answer) for claim, answer in conditions.items()), "it hides other keys")
    # A flag hides a key whatever its score, which a moderate fill does not.
    need(is_absolute(max(fills), facts.dtype(bias)) or (len(fills) == 1 and not causal), "the mask could leak")
    tensors = [_key_mask(g, positions, place, answer) for place, answer in padding]
    return Mask(
        keys=reduce(g.And, tensors) if tensors else None,
        causal=causal,
        window=reach + 1 if causal and reach is not None else 0,
        fill=max(fills) if tensors else None,
    )


def _key_mask(g: Builder, positions: Positions, place: Place, answer: bool) -> ir.Value:
    bits = positions.gather(g, place)
    batch, heads, queries, keys = facts.shape(bits)
    need((heads, queries) == (1, 1), "the mask differs between heads or queries")
    bits = g.cast(g.reshape(bits, (batch, keys)), ir.DataType.BOOL)
    return g.expand(bits if answer else g.Not(bits), (positions.dims[0], positions.dims[3]))

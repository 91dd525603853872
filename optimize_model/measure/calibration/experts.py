"""Calibrates routed experts. Their hidden layers are inside one operator, so they are computed from its inputs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...graph import facts
from ...graph.nodes import attribute, operands, optional
from ...passes.quantize.recipes import Recipe, nearest
from ...passes.quantize.rounding import Codes, Compensation, round_weights
from ...passes.quantize.schemes import Scheme
from ...passes.quantize.weights import Matrix
from ...targets.operators.experts import LAYERS, LOGITS
from .layers import Choice, Weight

_KEPT_TOKENS = 8192
_TRIED_EXPERTS, _TRIED_ROWS = 2, 128
# With fewer rows, an expert is rounded to nearest: what they teach would not hold for other text.
FEWEST_ROWS = 32
_LEFT_BY_GPTQ = 0.5  # of the squared error of nearest rounding; 0.2 to 0.7 in Granite, on unseen text
_PRIOR_ROWS = 0.5  # for each input: how many rows a Hessian's prior counts as


class Routed(NamedTuple):
    """Tokens as a block of experts saw them."""

    tokens: np.ndarray
    shares: np.ndarray
    """(tokens, experts): 0 for those that were not chosen."""

    def rows_of(self, expert: int) -> np.ndarray:
        return self.tokens[self.shares[:, expert] > 0]


class ExpertBlock:
    """One MoE node. Its experts get one scheme, since QMoE takes no more."""

    def __init__(self, node: ir.Node, stacks: list[Matrix], file: Path) -> None:
        self.weight, self._node, self._file = Weight({node: stacks}), node, file
        self._count = facts.static(facts.shape(stacks[0].stored)[0])
        self._seen: tuple[list[np.ndarray], list[np.ndarray]] = [], []

    @property
    def inputs(self) -> list[ir.Value]:
        return list(operands(self._node)[: LOGITS + 1])

    def see(self, slot: int, activations: np.ndarray) -> None:
        self._seen[slot].append(activations.reshape(-1, activations.shape[-1]).astype(np.float32))

    def estimate(self, schemes: list[Scheme], *, rounds_activations: bool) -> None:
        """Gives the weight its choices, from its busiest experts, and puts the tokens on disk."""
        (tokens, logits), self._seen = map(np.concatenate, self._seen), ([], [])
        if not len(tokens) or not np.isfinite(tokens).all():
            return
        top_k, step = attribute(self._node, "k", 1), math.ceil(len(tokens) / _KEPT_TOKENS)
        self.weight.rows = max(len(tokens) * top_k // self._count, 1)
        routed = Routed(tokens[::step], _shares(logits[::step], top_k))
        np.savez(self._file, *routed)
        busiest = np.argsort(-np.count_nonzero(routed.shares, axis=0), kind="stable")[: min(_TRIED_EXPERTS, top_k)]
        layers = [[weights[expert].astype(np.float32) for expert in busiest] for weights in map(self._stacked, (0, 1))]
        errors, energies = np.zeros(len(schemes)), []
        for expert, first, second in zip(busiest, *layers):
            rows = routed.rows_of(expert)
            rows = rows[:: math.ceil(len(rows) / _TRIED_ROWS)]
            exact = self._hidden(expert, rows @ first.T) @ second.T
            energies.append(np.square(exact).mean(axis=0))
            for at, scheme in enumerate(schemes):
                hidden = self._hidden(expert, _product(rows, first, scheme, rounds_activations))
                errors[at] += np.square(_product(hidden, second, scheme, rounds_activations) - exact).sum() / len(rows)
        # The chosen experts' errors are independent, so they add up in squares.
        mixing = float(np.square(routed.shares).sum(axis=1).mean()) / len(busiest)
        self.weight.energy = np.sum(energies, axis=0) * mixing
        errors *= [_LEFT_BY_GPTQ if scheme.bits == 4 else 1 for scheme in schemes]
        if np.isfinite(errors).all():
            found = zip(schemes, errors.tolist())
            self.weight.choices = [Choice(scheme, scheme.time, {"weights": error * mixing}) for scheme, error in found]

    def recipe(self, matrix: Matrix, scheme: Scheme, file: Path) -> Recipe:
        recipe = nearest(matrix, scheme)
        if scheme.bits == 8:  # there rounding the activations costs more than any rounding of the weights
            return recipe
        np.savez(file, *self._compensated(matrix, scheme, recipe.scale_type)[:2])
        return replace(recipe, codes=lambda: Codes(*_load(file)))

    def _compensated(self, matrix: Matrix, scheme: Scheme, scale_type: type) -> Codes:
        """Each expert's errors cancel on its own tokens (GPTQ)."""
        routed = Routed(*_load(self._file))
        layer, parts = self.weight.matrices.index(matrix), []
        first = self._stacked(0)
        for weights, hessian in zip(self._stacked(1) if layer else first, self._hessians(routed, first, layer)):
            compensation = None if hessian is None else Compensation.of(hessian, hessian.diagonal())
            importance = (
                None if compensation is None or hessian is None else hessian.diagonal() * compensation.remaining
            )
            parts.append(round_weights(weights, scheme, scale_type, compensation, importance))
        return Codes(np.concatenate([part.codes for part in parts]), np.concatenate([part.scales for part in parts]))

    def _hessians(self, routed: Routed, first: np.ndarray, layer: int) -> Iterator[np.ndarray | None]:
        """An expert sees few rows, so each starts from a prior: all tokens, or hidden units that are unrelated."""
        everyone = None if layer else routed.tokens.T @ routed.tokens / len(routed.tokens)
        for expert in range(self._count):
            if len(rows := routed.rows_of(expert)) < FEWEST_ROWS:
                yield None
                continue
            rows = self._hidden(expert, rows @ first[expert].T) if layer else rows
            prior = np.diag(np.square(rows).mean(axis=0) + np.square(rows).mean()) / 2 if everyone is None else everyone
            yield (rows.T @ rows + prior * (count := _PRIOR_ROWS * rows.shape[1])) / (len(rows) + count)

    def _stacked(self, layer: int) -> np.ndarray:
        with self.weight.matrices[layer].mapped() as weights:
            return weights.reshape(self._count, -1, weights.shape[1])

    def _hidden(self, expert: int, sums: np.ndarray) -> np.ndarray:
        if (bias := optional(self._node, LAYERS[0][1])) is not None and facts.is_constant(bias):
            sums = sums + facts.array(bias)[expert]
        return activated(self._node, sums)


def activated(node: ir.Node, sums: np.ndarray) -> np.ndarray:
    """As MoE computes its hidden layer."""
    name = attribute(node, "activation_type", "relu")
    if name == "swiglu":
        limit = attribute(node, "swiglu_limit", math.inf)
        gate, half = np.minimum(sums[:, ::2], limit), np.clip(sums[:, 1::2], -limit, limit)
        opened = _sigmoid(attribute(node, "activation_alpha", 1.0) * gate)
        return gate * opened * (half + attribute(node, "activation_beta", 0.0))
    if name == "gelu":
        return sums * _sigmoid(math.sqrt(8 / math.pi) * (sums + 0.044715 * sums**3))
    return sums * _sigmoid(sums) if name == "silu" else np.maximum(sums, 0) if name == "relu" else sums


def _load(file: Path) -> list[np.ndarray]:
    with np.load(file) as arrays:
        return list(arrays.values())


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2


def _shares(logits: np.ndarray, top_k: int) -> np.ndarray:
    kept = np.where(logits >= np.sort(logits)[:, -top_k, None], np.exp(logits - logits.max(axis=1, keepdims=True)), 0)
    return kept / kept.sum(axis=1, keepdims=True)


def _product(rows: np.ndarray, weights: np.ndarray, scheme: Scheme, rounds_activations: bool) -> np.ndarray:
    rounded = _restored(rows, Scheme(8, "block", scheme.block)) if rounds_activations else rows
    return rounded @ _restored(weights, scheme).T


def _restored(rows: np.ndarray, scheme: Scheme) -> np.ndarray:
    codes, scales, _ = round_weights(rows, scheme, np.float32)
    return codes * scales.repeat(scheme.block or rows.shape[1], axis=1)[:, : rows.shape[1]]

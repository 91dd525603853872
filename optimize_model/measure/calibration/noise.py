"""Noise that stands for a weight's errors, and a segment that takes such noise as inputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...graph.nodes import op, operands
from ...runtime.feeds import Feeds
from ...runtime.session import Outputs
from ...storage import UniqueNames
from .layers import Kind, Weight
from .ranges import by_weight

# Of a typical activation: far above float rounding, and small enough for the loss to grow with its square.
STRENGTH = 0.03


@dataclass(eq=False)
class Site:
    node: ir.Node
    is_input: bool
    deviations: np.ndarray
    """One for each channel."""


class Noise(NamedTuple):
    """Independent from row to row, as the errors that compensation leaves are."""

    weight: Weight
    kinds: tuple[Kind, ...]
    sites: list[Site]
    error: float
    """That it adds to a row of the result, in the units of a choice's errors."""


def noises(weight: Weight) -> Iterator[Noise]:
    if weight.lookups:
        variance = STRENGTH**2 * np.mean(weight.squares[weight.matrices[0]])
        deviations = np.sqrt([variance / weight.matrices[0].depth])
        yield Noise(weight, ("lookups",), [Site(node, False, deviations) for node in weight.lookups], float(variance))
    if not weight.products:
        return
    if op(weight.products[0]) == "ms.MoE":  # Its energy is that of its result, where all its errors are reckoned.
        variances = STRENGTH**2 * (weight.energy + weight.energy.mean()) / 2
        yield Noise(weight, ("weights",), [Site(weight.products[0], False, np.sqrt(variances))], float(variances.sum()))
        return
    typical = np.median(weight.energy) + weight.energy.mean() / 10 + 1e-30
    # Smoothing gives an input a step near the square root of its size.
    variances = STRENGTH**2 * np.sqrt(typical * np.maximum(weight.energy, typical / 100))
    sites = [Site(node, True, np.sqrt(variances)) for node in weight.products]
    if any(op(node) == "ms.Attention" for node in weight.products):  # Its product's result is out of reach.
        yield Noise(weight, ("weights", "activations"), sites, _passed_on(weight, variances))
        return
    yield Noise(weight, ("activations",), sites, _passed_on(weight, variances))
    spread = {matrix: STRENGTH**2 * typical * squares for matrix, squares in weight.squares.items()}
    sites = [
        Site(node, False, np.sqrt(np.concatenate([spread[matrix] for matrix in weight.readers[node]])))
        for node in weight.products
    ]
    yield Noise(weight, ("weights",), sites, float(sum(map(np.sum, spread.values()))))


def _passed_on(weight: Weight, variances: np.ndarray) -> float:
    node, error = weight.products[0], 0.0
    for matrix in weight.matrices:
        spread = by_weight(node, variances, matrix.channels, matrix.depth) if op(node) == "Conv" else variances[None]
        with matrix.mapped() as weights:
            error += float(np.einsum("ij,ij,ij", weights, weights, spread.astype(np.float32)))
    return error


class Injector:
    """Edits a copy of a segment: each site adds an input to its value, and has that value's shape as an output."""

    def __init__(self, model: ir.Model, sites: Sequence[Site], names: UniqueNames) -> None:
        graph, self._ports = model.graph, dict[Site, tuple[str, str]]()
        copies = {node.name: node for node in graph}
        for site in sites:
            node = copies[site.node.name]
            clean = operands(node)[0] if site.is_input else node.outputs[0]
            noise = ir.Value(name=names.claim("noise"), type=clean.type)
            noisy = ir.Value(name=names.claim("noisy"), type=clean.type, shape=clean.shape)
            shape = ir.Value(name=names.claim("shape"), type=ir.TensorType(ir.DataType.INT64))
            if site.is_input:
                node.replace_input_with(0, noisy)
            else:
                clean.replace_all_uses_with(noisy, replace_graph_outputs=True)
                clean.name, noisy.name = noisy.name, clean.name
            added = [
                ir.node("Add", [clean, noise], outputs=[noisy], name=names.claim("add noise")),
                ir.node("Shape", [clean], outputs=[shape], name=names.claim("measure")),
            ]
            (node.prepend if site.is_input else node.append)(added)
            graph.inputs.append(noise)
            graph.outputs.append(shape)
            self._ports[site] = str(noise.name), str(shape.name)

    def silence(self) -> Feeds:
        return {noise: np.zeros((), np.float32) for noise, _ in self._ports.values()}

    def drawn(self, sites: Sequence[Site], exact: Outputs, rng: np.random.Generator) -> Feeds:
        """Products that read one input get the same noise, since they round it together."""
        feeds, shared = {}, dict[object, np.ndarray]()
        for site in sites:
            name, shape = self._ports[site]
            if (key := site.node.inputs[0] if site.is_input else site) not in shared:
                shared[key] = noise = rng.random(tuple(exact[shape]), np.float32)
                noise -= 0.5
                trailing = noise.ndim - 2 if op(site.node) == "Conv" else 0
                noise *= np.sqrt(12) * site.deviations.reshape(-1, *[1] * trailing)
            feeds[name] = shared[key]
        return feeds

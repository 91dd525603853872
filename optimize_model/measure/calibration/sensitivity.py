"""Measures how much each weight's errors matter, by running the whole model with noise on that weight alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...graph import facts
from ...passes.quantize.weights import Matrix
from ...runtime.feeds import Feeds, Sample
from ...runtime.session import Session
from ...storage import UniqueNames, stage
from ...targets import Target
from .layers import Weight

_NOISE = 0.04  # of a channel's RMS: far above float rounding, and small enough for the loss to grow with its square


class Probes(NamedTuple):
    samples: Sequence[Sample]
    output: str
    distance: Callable[[Feeds, np.ndarray, np.ndarray], float]
    """From the output without noise to that with it."""


def measure_sensitivities(
    model: ir.Model, weights: list[Weight], probes: Probes, target: Target, progress: Callable[[str], object]
) -> None:
    """Consumes `model`, whose weights become inputs that a run can override. Raises Refused."""
    graph = model.graph
    tables = {weight: _own_tables(graph, weight) for weight in weights if weight.lookups}
    graph.inputs.extend(matrix.stored for weight in weights if weight.products for matrix in weight.matrices)
    graph.inputs.extend(matrix.stored for matrices in tables.values() for matrix in matrices)
    graph.outputs[:] = [next(value for value in graph.outputs if value.name == probes.output)]
    with stage(model, None, external_data=True) as staged:
        session = Session(staged.path, target)
        exact = [session.run(session.cast(sample.feeds))[probes.output] for sample in probes.samples]

        def sensitivity(matrices: list[Matrix], energy: np.ndarray, rows: int) -> float:
            overrides, error = _noisy(matrices, energy)
            distances = [
                probes.distance(sample.feeds, want, session.run(session.cast(sample.feeds | overrides))[probes.output])
                for sample, want in zip(probes.samples, exact)
            ]
            return float(np.nan_to_num(np.mean(distances), nan=1, posinf=1)) * rows / max(error, 1e-30)

        for at, weight in enumerate(weights):
            progress(f"weight {at + 1} of {len(weights)}")
            if weight.products:
                weight.sensitivity = sensitivity(weight.matrices, weight.energy, 1)
            if weight.lookups:
                weight.lookup_sensitivity = sensitivity(tables[weight], np.ones(1), tables[weight][0].channels)


def _own_tables(graph: ir.Graph, weight: Weight) -> list[Matrix]:
    """Lookups get a copy of a tied table, since its errors matter differently there."""
    names, copies = UniqueNames(), {}
    for name in ir.convenience.create_value_mapping(graph):
        names.claim(name)
    for node in weight.lookups:
        table = node.inputs[0]
        assert table is not None
        if table not in copies:
            copies[table] = copy = _copy(table, names.claim("table"))
            graph.initializers.add(copy)
        node.replace_input_with(0, copies[table])
    return [Matrix(copy, 0) for copy in copies.values()]


def _copy(value: ir.Value, name: str) -> ir.Value:
    tensor = facts.fact(value).tensor
    assert tensor is not None
    lazy = ir.LazyTensor(lambda: tensor, tensor.dtype, ir.Shape(tensor.shape.numpy()))
    copy = ir.Value(name=name, const_value=lazy, type=value.type, shape=value.shape)
    facts.set_fact(copy, facts.fact(value))
    return copy


def _noisy(matrices: list[Matrix], energy: np.ndarray) -> tuple[Feeds, float]:
    """The weights with noise, and the squared error that it adds to a row of their results.

    Loud inputs get less, or a few random numbers would decide the outcome.
    """
    rng, overrides, error = np.random.default_rng(0), {}, 0.0
    damping = np.sqrt(
        np.minimum((np.median(energy) + energy.mean() / 10 + 1e-30) / (energy + 1e-30), 1), dtype=np.float32
    )
    for matrix in matrices:
        weights = matrix.read()
        sizes = _NOISE * np.sqrt(np.einsum("ij,ij->i", weights, weights) / matrix.depth)[:, None]
        error += float(np.sum(np.square(sizes) * np.mean(energy * np.square(damping), axis=-1, keepdims=True)))
        noise = (rng.integers(0, 2, weights.shape, np.int8) * 2 - 1) * sizes
        noise *= damping
        weights += noise
        overrides[str(matrix.stored.name)] = matrix.as_stored(weights)
    return overrides, error * matrices[0].depth

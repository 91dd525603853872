"""Finds samples that break an assumption of the rewrites, and stale shapes in a model's value_info."""

from collections.abc import Collection, Iterable

import numpy as np
import onnx_ir as ir

from ...graph.dims import as_atom
from ...graph.driver import rewrite
from ...graph.facts import fact
from ...graph.program import Program
from ...models.signature import Signature
from ...runtime.feeds import Sample
from ...targets import CPU


def names_with_several_sizes(signature: Signature, samples: Iterable[Sample]) -> dict[str, str]:
    """Each dimension name that a sample gives two sizes, and where. A row that is broadcast over the batch is fine."""
    found: dict[str, str] = {}
    for sample in samples:
        first: dict[str, tuple[int, str]] = {}
        for spec in signature.inputs:
            for axis, (name, size) in enumerate(zip(spec.shape, getattr(sample.feeds.get(spec.name), "shape", ()))):
                is_shared_row = axis == 0 and size == 1 and spec is not signature.main_input and not sample.from_user
                if (
                    isinstance(name, str)
                    and not is_shared_row
                    and (known := first.setdefault(name, (size, spec.name)))[0] != size
                ):
                    found.setdefault(name, f"{known[0]} in {known[1]!r} and {size} in {spec.name!r} on {sample.label}")
    return found


def non_binary_masks(samples: Iterable[Sample], masks: Collection[str]) -> set[str]:
    return {name for sample in samples for name in masks if not np.isin(sample.feeds.get(name, 0), (0, 1)).all()}


def stale_shape(model: ir.Model) -> str | None:
    """A recorded shape that the graph contradicts, as after an edit of its inputs. Consumes `model`."""
    program = Program(model, CPU)
    rewrite(program)
    for value in (value for node in program.graph.all_nodes() for value in node.outputs):
        if value.shape is None or (dims := fact(value).shape) is None:
            continue
        # A recorded number is wrong where the size is another, or follows an input.
        pairs = [
            (recorded, dim) for recorded, dim in zip(value.shape, dims) if isinstance(recorded, int) and recorded >= 0
        ]
        wrong = (
            dim != recorded and (isinstance(dim, int) or getattr(as_atom(dim), "kind", "") != "unknown")
            for recorded, dim in pairs
        )
        if len(dims) != len(value.shape) or any(wrong):
            return f"its value_info gives {value.name!r} the shape {value.shape}, which its nodes do not produce"
    return None


def forget_shapes(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        for value in node.outputs:
            value.shape = None

"""What a node may reuse at one point of a sweep: the nodes before it, in its own graph and the enclosing ones."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import onnx_ir as ir

from .dims import Dim, Poly, as_atom
from .facts import fact
from .nodes import op
from .ops import COMMUTATIVE, RANDOM
from .sizes import Sizes

# Reading the size of their output is one node, where computing it would be several.
_RESAMPLING = frozenset({"Conv", "ms.NhwcConv"})
_OPAQUE = ("unknown", "broadcast")  # sizes that cannot be computed, or not so that their facts could be read again
_PLAIN_ATTRIBUTES = (ir.AttributeType.INT, ir.AttributeType.STRING, ir.AttributeType.FLOAT)
_LIST_ATTRIBUTES = (ir.AttributeType.INTS, ir.AttributeType.STRINGS, ir.AttributeType.FLOATS)


def node_key(node: ir.Node) -> Hashable | None:
    """Equal for nodes that compute the same; None for a node that is never merged."""
    return key_of(op(node), node.inputs, list(node.attributes.values()), [value.name != "" for value in node.outputs])


def key_of(
    name: str, inputs: Sequence[ir.Value | None], attributes: Sequence[ir.Attr], outputs: Sequence[bool]
) -> Hashable | None:
    if name in RANDOM or name.startswith("?") or (name.startswith("ms.") and "Dropout" in name):
        return None
    described = []
    for found in attributes:
        if found.type in _PLAIN_ATTRIBUTES:
            described.append((found.name, found.value))
        elif found.type in _LIST_ATTRIBUTES:
            described.append((found.name, tuple(found.value)))
        elif found.type == ir.AttributeType.TENSOR and found.value.size == 1:
            described.append((found.name, (found.value.dtype, found.value.tobytes())))
        else:
            return None
    return name, frozenset(inputs) if name in COMMUTATIVE else tuple(inputs), frozenset(described), tuple(outputs)


def is_alive(value: ir.Value) -> bool:
    node = value.producer()
    return node is None or node.graph is not None


def _keeps_length(conv: ir.Node) -> bool:
    """Such a 1-D convolution may be replaced together with later ones, and a reader of its size would keep it alive."""
    before, after = (fact(value).shape or () for value in (conv.inputs[0], conv.outputs[0]))
    return len(after) == 3 and before[2:] == after[2:]


class Scope:
    def __init__(self, graph: ir.Graph, sizes: Sizes, outer: Scope | None, model_inputs: Sequence[ir.Value]) -> None:
        self.graph = graph
        self.sizes = sizes
        self.outer = outer
        self.position: ir.Node | None = None  # the node being visited
        self.passed: set[ir.Node] = set()
        self._nodes: dict[Hashable, ir.Node] = {}
        self._measures: dict[Dim, tuple[ir.Value, int]] = {}
        # Callers feed dummies, of any size, to the inputs that a branch ignores. So it measures those it reads.
        for value in sorted(model_inputs, key=lambda value: all(use.node.graph is not graph for use in value.uses())):
            for axis, dim in enumerate(fact(value).shape or ()):
                if isinstance(dim, Poly):
                    self._measures.setdefault(dim, (value, axis))
        for value in graph.inputs if outer else ():
            self._offer(value, any_size=False)

    def find(self, key: Hashable) -> ir.Node | None:
        node = self._nodes.get(key)
        if node is not None and node.graph is not None:
            return node
        return self.outer.find(key) if self.outer else None

    def is_ahead(self, node: ir.Node) -> bool:
        """Whether the sweep of this graph has yet to pass the node, so that a rule may replace its results too."""
        return node.graph is self.graph and node not in self.passed

    def add(self, key: Hashable, node: ir.Node) -> None:
        self._nodes[key] = node

    def offer_measures(self, node: ir.Node) -> None:
        for value in node.outputs:
            self._offer(value, any_size=op(node) in _RESAMPLING and not _keeps_length(node))

    def _offer(self, value: ir.Value, *, any_size: bool) -> None:
        for axis, dim in enumerate(fact(value).shape or ()):
            if isinstance(dim, Poly) and value.name != "":
                atom = as_atom(dim)
                if (any_size or (atom and atom.kind in _OPAQUE)) and self.measure(dim) is None:
                    self._measures[dim] = (value, axis)

    def measure(self, dim: Dim) -> tuple[ir.Value, int] | None:
        """A value and an axis of it that has this size."""
        found = self._measures.get(dim)
        if found is not None and is_alive(found[0]):
            return found
        return self.outer.measure(dim) if self.outer else None

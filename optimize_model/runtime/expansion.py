"""Rewrites CUDA-only operators into operators that the CPU provider runs, so that no GPU is needed to verify."""

import onnx_ir as ir

from ..graph.nodes import op, producer
from ..targets.operators import F32, OPERATORS
from ..targets.operators.expansion import ExpansionBuilder


def expand(model: ir.Model) -> int:
    """Expands in place, in nested bodies too, and returns how many nodes. Raises KernelLimit."""
    expanded = 0
    for node in list(model.graph.all_nodes()):
        if (record := OPERATORS.get(op(node))) is None or record.expansion is None:
            continue
        builder = ExpansionBuilder(node, model.opset_imports.setdefault("", 13), prefix=f"expansion:{expanded}")
        results = record.expansion(builder)
        if results is not None and node.graph is not None:
            pairs = [(old, new) for old, new in zip(node.outputs, results) if old.name]
            for declared, result in pairs:
                # The runtime drops a Cast that changes nothing, and the shape that is recorded on it.
                if (
                    (cast := producer(result, "Cast")) is not None
                    and (wide := cast.inputs[0]) is not None
                    and declared.dtype == F32
                ):
                    wide.type, wide.shape = declared.type, declared.shape
            old, new = zip(*pairs)
            ir.convenience.replace_nodes_and_values(node.graph, node, [node], builder.nodes, old, new)
            expanded += 1
    return expanded

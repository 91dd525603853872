"""Makes a model's random numbers repeatable, so that two models can be fed the same noise."""

import numpy as np
import onnx_ir as ir

from ..graph.nodes import attribute, op
from ..targets.operators.expansion import ExpansionBuilder

_TABLE = 8191  # numbers; a prime, so that rows of any usual width differ
_GENERATORS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli")


def fix_noise(model: ir.Model) -> int:
    """Each generator reads a stored table, by the position in its result. Returns how many there were."""
    opset = model.opset_imports.get("", 0)
    nodes = [node for node in model.graph.all_nodes() if op(node) in _GENERATORS and opset >= 11]
    for count, node in enumerate(nodes):
        g = ExpansionBuilder(node, opset, prefix=f"noise:{count}")
        noise = _noise(g, node)
        assert node.graph is not None
        ir.convenience.replace_nodes_and_values(node.graph, node, [node], g.nodes, node.outputs, [noise])
    return len(nodes)


def _noise(g: ExpansionBuilder, node: ir.Node) -> ir.Value:
    rng = np.random.default_rng(0)
    if "Normal" in node.op_type:
        numbers = rng.normal(attribute(node, "mean", 0.0), attribute(node, "scale", 1.0), _TABLE)
    else:
        numbers = rng.uniform(attribute(node, "low", 0.0), attribute(node, "high", 1.0), _TABLE)
    dims = g("Shape", g.input(0)) if node.inputs else g.join(list(attribute(node, "shape")))
    places = g("Mod", g("Range", 0, g("ReduceProd", dims, keepdims=0), 1), _TABLE)
    noise = g("Reshape", g("Gather", g("Constant", value=ir.tensor(numbers.astype(np.float32))), places), dims)
    if op(node) == "Bernoulli":
        noise = g("Less", noise, g.wide(g.input(0)))
    if "dtype" in node.attributes or not node.inputs:
        return g.cast(noise, ir.DataType(attribute(node, "dtype", ir.DataType.FLOAT)))
    return g.narrow(noise)

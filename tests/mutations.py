"""Small random changes to a model. Some leave it valid but different, and others make it nonsense."""

import numpy as np
import onnx
from harness import all_nodes
from onnx import numpy_helper

_OPERATORS = "Add Sub Mul Div Pow MatMul Concat Gather Reshape Expand Softmax Sqrt Neg Identity Where Less And If Made"
_INTEGERS = (0, 1, -1, 2, -2, 3, 7, 100, 2**31, -(2**63), 2**63 - 1)
_FLOATS = (0.0, 1.0, -1.0, 0.5, 2.0, 1e-3, -1e4, np.inf, -np.inf, np.nan)


def mutate(model, rng):
    """Changes the model in place. `rng` is a `random.Random`."""
    nodes = list(all_nodes(model.graph))
    working = [node for node in nodes if node.input]
    rng.choice(_MUTATIONS)(model, nodes, rng.choice(working), rng)


def _change_operator(model, nodes, node, rng):
    node.op_type = rng.choice(_OPERATORS.split())


def _shuffle_inputs(model, nodes, node, rng):
    node.input[:] = rng.sample(list(node.input), len(node.input))


def _rewire(model, nodes, node, rng):
    earlier = [name for other in nodes[: nodes.index(node)][-12:] for name in other.output]
    node.input[rng.randrange(len(node.input))] = rng.choice(["", *earlier])


def _bypass(model, nodes, node, rng):
    node.op_type = "Identity"
    del node.input[1:], node.attribute[:]


def _change_arity(model, nodes, node, rng):
    names = rng.choice([node.input, node.output])
    names[:] = rng.choice([names[:-1], [*names, names[0] if names is node.input else "extra"]])


def _expose(model, nodes, node, rng):
    model.graph.output.add(name=rng.choice(model.graph.node).output[0])


def _change_attribute(model, nodes, node, rng):
    node = rng.choice([other for other in nodes if other.input and other.attribute] or [node])
    for found in node.attribute[: rng.randint(1, 2)]:
        if found.ints and rng.random() < 0.7:
            found.ints[:] = rng.sample(list(found.ints), len(found.ints))
        elif found.type == found.INT and rng.random() < 0.8:
            found.i = rng.choice(_INTEGERS)
        else:
            value = rng.choice([rng.choice(_FLOATS), "text", rng.sample(_INTEGERS, 2)])
            found.CopyFrom(onnx.helper.make_attribute(rng.choice([found.name, "other"]), value))


def _change_constant(model, nodes, node, rng):
    held = (found.t for other in nodes for found in other.attribute if found.HasField("t"))
    tensor = rng.choice([*model.graph.initializer, *held])
    data = numpy_helper.to_array(tensor).copy()
    if data.size and rng.random() < 0.7:
        with np.errstate(all="ignore"):
            number = np.array(rng.choice(_FLOATS if data.dtype.kind == "f" else _INTEGERS)).astype(data.dtype)
        data.flat[rng.randrange(data.size)] = number
    else:
        data = rng.choice([data[None], data[..., None], data.T, data.ravel(), data.ravel()[:0], data != 0])
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(data), tensor.name))


def _change_declaration(model, nodes, node, rng):
    declared = rng.choice(rng.choice([model.graph.input, model.graph.value_info or model.graph.output]))
    tensor = declared.type.tensor_type
    match rng.randrange(4):
        case 0:
            tensor.elem_type = rng.randrange(17)
        case 1 if tensor.shape.dim:
            rng.choice(tensor.shape.dim).dim_value = rng.choice(_INTEGERS)
        case 2:
            tensor.shape.dim.add(dim_param="extra")
        case _:
            tensor.ClearField("shape")


def _change_opset(model, nodes, node, rng):
    model.opset_import[0].version = rng.choice([0, 7, 11, 13, 17, 21, 23, 25, 99])


_MUTATIONS = (
    *(_change_operator, _shuffle_inputs, _rewire, _bypass, _change_arity, _expose, _change_declaration, _change_opset),
    *(_change_attribute, _change_constant) * 2,
)

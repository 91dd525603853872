"""Small models with weights in every place that can hold one."""

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

WIDTH = 32
HEADER = '<ir_version: 10, opset_import: ["" : 18, "local" : 1, "com.microsoft" : 1]>'


def parse(text):
    return onnx.parser.parse_model(HEADER + text)


def weighted(seed=0, width=WIDTH):
    """Has an initializer and a Constant at the top, and one of each inside an If."""
    model = parse(f"""
    g (float[N,{width}] x, bool c) => (float[N,{width}] y) <float w = {{0}}, float bias = {{{seed}}}> {{
        k = Constant<value = float {{0}}>()
        a = MatMul(x, w)
        b = MatMul(a, k)
        d = If(c) <
            then_branch = yes () => (float[N,{width}] t) <float inner = {{0}}> {{ t = MatMul(b, inner) }},
            else_branch = no () => (float[N,{width}] e) {{ j = Constant<value = float {{0}}>() e = MatMul(b, j) }}>
        y = Add(d, bias)
    }}""")
    random = np.random.default_rng(seed)
    yes, no = (attribute.g for attribute in model.graph.node[3].attribute)
    graph = model.graph
    for tensor in (graph.initializer[0], graph.node[0].attribute[0].t, yes.initializer[0], no.node[0].attribute[0].t):
        tensor.CopyFrom(numpy_helper.from_array(random.normal(size=(width, width)).astype(np.float32), tensor.name))
    return model


def save(model, path, external=False):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(copy, path, save_as_external_data=external, location=f"{path.name}_data", convert_attribute=True)
    return path


def run(model, **feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"]).run(None, feeds)


def results(model):
    """What a `weighted` model gives in both branches."""
    x = np.linspace(-1, 1, 2 * WIDTH, dtype=np.float32).reshape(2, WIDTH)
    return [run(model, x=x, c=np.array(branch))[0].tolist() for branch in (True, False)]


def listing(folder):
    return sorted(path.name for path in folder.iterdir())

"""Small models and altered exports, and their verdict against each other."""

import onnx
from harness import EXPORTS, verify

from optimize_model.measure.sameness import Comparison
from optimize_model.models.roles import read_signature
from optimize_model.storage import load_model

GPT2 = EXPORTS / "gpt2-optimum-eager-op14.onnx"
BERT = EXPORTS / "bert-dynamo-sdpa-op20.onnx"


def model(text, opset=18):
    imports = f'["": {opset}, "com.microsoft": 1]'
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: {imports}> g {text}")


def unary(body, declared="float[B,N]", result=None, opset=18):
    return model(f"({declared} x) => ({result or declared} y) {{ {body} }}", opset)


def check(original, optimized, *, user_inputs=None, target="cpu", **comparison):
    signature = read_signature(load_model(original))
    return verify(original, optimized, signature, Comparison(**comparison), user_inputs=user_inputs, target=target)


def altered(path, body, output=0):
    """The export with `body` computing one output, y, from its former value, x."""
    result = onnx.load(path)
    name = result.graph.output[output].name
    tail = model(f"() => () {{ {body} }}").graph.node
    for nodes, names in ((result.graph.node, {name: "tail.x"}), (tail, {"x": "tail.x", "y": name})):
        for node in nodes:
            node.input[:] = [names.get(each, each) for each in node.input]
            node.output[:] = [names.get(each, each) for each in node.output]
    result.graph.node.extend(tail)
    return result

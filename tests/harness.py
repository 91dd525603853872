"""Builds small graphs from text, optimizes them, and runs both versions in ONNX Runtime."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from optimize_model.config import Config
from optimize_model.inputs.sampling import sampled_outputs
from optimize_model.measure.sameness import Reference, check
from optimize_model.models.roles import read_signature
from optimize_model.passes.actions import Actions
from optimize_model.passes.rewriting import rewrite_model
from optimize_model.passes.tradeoffs import settled
from optimize_model.search.verdict import comparison
from optimize_model.storage import load_model, stage
from optimize_model.targets import Target

EXPORTS = Path(__file__).parent / "exports"
BERT = EXPORTS / "bert-optimum-eager-op14.onnx"
SIZES = ({"B": 1, "S": 1, "P": 4}, {"B": 3, "S": 7, "P": 0}, {"B": 2, "S": 5, "P": 3})


def model_of(text, opset=18, **weights):
    """A model from ONNX's text form of a graph. A weight is an array, or a shape to fill with random floats."""
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>\n{text}'.replace("ms.", "com.microsoft.")
    )
    rng = np.random.default_rng(0)
    for name, weight in weights.items():
        if isinstance(weight, tuple):
            weight = (rng.standard_normal(weight) * (weight[0] ** -0.5 if len(weight) == 2 else 1)).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(weight), name))
    return model


def feeds_for(model, sizes):
    """Random inputs. A dimension named T is P + S, one that `sizes` lacks is 3; a mask has holes but starts real."""
    rng = np.random.default_rng(sum(sizes.values()))
    sizes = {"T": sizes.get("P", 0) + sizes.get("S", 3), **sizes}
    fed = {tensor.name for tensor in model.graph.initializer}
    feeds = {}
    for spec in (spec for spec in model.graph.input if spec.name not in fed):
        tensor = spec.type.tensor_type
        dims = [dim.dim_value if dim.HasField("dim_value") else sizes.get(dim.dim_param, 3) for dim in tensor.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        if "mask" in spec.name:
            data = rng.random(dims) < 0.7
            data[..., :1] = True
        elif dtype.kind in "iub":
            data = rng.integers(0, 2 if dtype.kind == "b" or "type" in spec.name else 10, dims)
        else:
            data = rng.standard_normal(dims)
        feeds[spec.name] = np.asarray(data).astype(dtype)
    return feeds


def session_of(model):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def all_nodes(graph):
    for node in graph.node:
        yield node
        for found in node.attribute:
            if found.HasField("g"):
                yield from all_nodes(found.g)


@dataclass
class Optimized:
    model: onnx.ModelProto
    blocks: object
    rules: Counter
    notes: list
    codes: list
    census: dict

    @property
    def ops(self):
        return Counter(node.op_type for node in all_nodes(self.model.graph))

    def attributes(self, op_type):
        (node,) = (node for node in all_nodes(self.model.graph) if node.op_type == op_type)
        return {found.name: onnx.helper.get_attribute_value(found) for found in node.attribute}

    def inputs(self, op_type):
        (node,) = (node for node in all_nodes(self.model.graph) if node.op_type == op_type)
        return list(node.input)


def rewritten(source, target="cpu", kv_peaks=None, **options):
    """Optimizes a model or a path without running it. A rule that crashes or does not settle fails the test."""
    model = load_model(source)
    signature, chosen = read_signature(model), settled(Config(target=target, **options))
    sampler = partial(
        sampled_outputs, signature=signature, restrictions=comparison(chosen).restrictions, target=Target(target)
    )
    result = rewrite_model(model, Actions(chosen, signature, sampler, kv_peaks=kv_peaks))
    with stage(result.model, None) as staged:
        proto = staged.to_proto()
    onnx.checker.check_model(proto, full_check=True)
    texts, codes = [note.text for note in result.notes], [note.code for note in result.notes]
    census = {kind.name: tally for kind, tally in result.census.items()}
    return Optimized(proto, result.blocks, Counter(result.rules), texts, codes, census)


def codes(result):
    return [note.code for note in result.coded_notes]


def verify(original, candidate, signature, comparison, target="cpu", **settings):
    return check(Reference.record(original, signature, comparison, target=Target(target), **settings), candidate)


def verified(source, target="cuda", **options):
    """Optimizes, and checks the result as the command does: for models that the CPU cannot load, or lossy flags."""
    result, signature = rewritten(source, target, **options), read_signature(load_model(source))
    verdict = verify(
        source, result.model, signature, comparison(settled(Config(target=target, **options))), target=target
    )
    assert verdict.status == "passed", verdict.reason
    return result


def assert_same(before, after, feeds, tolerance=1e-5):
    sessions = session_of(before), session_of(after)
    for feed in feeds:
        for want, got in zip(*(session.run(None, feed) for session in sessions), strict=True):
            assert (got.shape, got.dtype) == (want.shape, want.dtype)
            if want.dtype.kind == "f":
                scale = np.abs(want[np.isfinite(want)]).max(initial=1e-6)
                np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale)
            else:
                np.testing.assert_array_equal(got, want)


def optimized(model, *, sizes=SIZES, feeds=None, tolerance=1e-5, target="cpu", **options):
    """Optimizes; checks the interface, the results at each size, and that a second run changes no operator."""
    result = rewritten(model, target, **options)
    assert list(result.model.graph.input) == list(model.graph.input)
    assert list(result.model.graph.output) == list(model.graph.output)
    assert_same(model, result.model, feeds or [feeds_for(model, size) for size in sizes], tolerance)
    assert rewritten(result.model, target, **options).ops == result.ops
    return result

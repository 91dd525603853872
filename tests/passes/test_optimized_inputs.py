"""Models that ONNX Runtime has optimized and saved, or that list their initializers as inputs."""

import onnx
import onnxruntime as ort
import pytest
from attention_graphs import PROJECTED, block
from harness import assert_same, feeds_for, rewritten

LAYER = "m = MatMul(a, W32x32); y = Add(m, W32)"


def saved_by_the_runtime(model, path):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return onnx.load(path)


@pytest.mark.parametrize("target", ["cpu", "onnx"])
@pytest.mark.parametrize("dims", ["B,S", "2,5"])
def test_attention_is_fused_and_the_runtime_can_optimize_it_again(tmp_path, dims, target):
    merge = "o = MatMul(p, v); ot = Transpose<perm=[0,2,1,3]>(o); a = Reshape(ot, [0, 0, 32]);" + LAYER
    model = block(inputs=f"float[{dims},32] x", operands=PROJECTED, merge=merge)
    saved = saved_by_the_runtime(model, tmp_path / "saved.onnx")
    assert "FusedMatMul" in {node.op_type for node in saved.graph.node}
    result = rewritten(saved, target)
    assert (result.blocks.fused, result.blocks.left) == (1, ())
    assert_same(model, saved_by_the_runtime(result.model, tmp_path / "again.onnx"), [feeds_for(model, {})])


def test_the_names_that_the_runtime_gave_its_shape_constants_are_dropped(tmp_path):
    saved = saved_by_the_runtime(block(inputs="float[2,5,32] x", operands=PROJECTED), tmp_path / "saved.onnx")
    result = rewritten(saved, disable=["attention", "arrange-rows-late"])
    given, kept = ({t.name for t in m.graph.initializer if t.data_type == t.INT64} for m in (saved, result.model))
    assert kept
    assert given.isdisjoint(kept)


def test_the_report_says_when_initializers_that_are_inputs_may_be_in_the_way():
    model = block(operands=PROJECTED)
    model.graph.input.extend(
        onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        for tensor in model.graph.initializer
    )
    result = rewritten(model)
    assert result.blocks.left
    assert any("are also inputs" in note for note in result.notes)

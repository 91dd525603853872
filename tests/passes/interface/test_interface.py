"""--input-int32 and --dynamic-axes."""

import numpy as np
import onnx
import pytest
from harness import EXPORTS, assert_same, feeds_for, rewritten, verified, verify
from small_graphs import graph

from optimize_model.errors import OptionError
from optimize_model.measure.sameness import Comparison
from optimize_model.models.roles import read_signature
from optimize_model.storage import load_model


@pytest.mark.parametrize(
    "name", ["bert-optimum-eager-op14", "llama-optimum-sdpa-op18", "bart-optimum-sdpa-op18-decoder_merged"]
)
def test_inputs_become_int32(name):
    inputs = verified(EXPORTS / f"{name}.onnx", "cpu", input_int32=True).model.graph.input
    types = {info.type.tensor_type.elem_type for info in inputs}
    assert onnx.TensorProto.INT32 in types and onnx.TensorProto.INT64 not in types


def test_arithmetic_on_a_narrowed_input_stays_wide():
    model = graph("int64[B,S] ids", "y = Mul(ids, 5000000000); y2 = Gather(W10x2, ids)")
    assert verified(model, "cpu", input_int32=True).ops["Cast"] == 1


def exported(body, batch, length):
    """The body as an exporter writes it for these sizes."""
    rows, columns = np.indices((batch, length))
    text = body.format(B=batch, S=length, BS=batch * length)
    indices = {"positions": columns[0], "zeros": 0 * rows, "flat": rows * length + columns}
    indices["pairs"] = np.stack([rows, columns], axis=-1)
    inputs = f"int64[{batch},{length}] input_ids, int64[{batch},{length}] attention_mask"
    return graph(inputs, f"h = Gather(W10x8, input_ids); m = Cast<to = 1>(attention_mask); {text}", **indices)


def dims(info):
    return [dim.dim_param or dim.dim_value for dim in info.type.tensor_type.shape.dim]


@pytest.mark.parametrize(("batch", "length"), [(1, 6), (2, 5), (4, 4)])
@pytest.mark.parametrize(
    "body",
    [
        "r = Reshape(h, [{B}, {S}, 4, 2]); t = Transpose<perm = [0, 1, 3, 2]>(r); y = Reshape(t, [{B}, -1, 8])",
        "r = Reshape(h, [{BS}, 8]); p = Gemm(r, W8x8); y = Reshape(p, [{B}, {S}, 8])",
        "p = Gather(W20x8, positions); y = Add(h, p)",
        "p = Gather(W2x8, zeros); y = Add(h, p)",
        "r = Range(0, {S}, 1); c = Cast<to = 1>(r); s = Sin(c); u = Unsqueeze(s, [1]); y = Mul(h, u)",
        "s = Slice(W1x20x8, [2], [22], [1]); t = Slice(s, [0], [{S}], [1]); y = Add(h, t)",
        "e = Expand(W1x1x8, [{B}, {S}, 8]); c = Concat<axis = 2>(h, e); y = MatMul(c, W16x8)",
        "k = GatherND(m, pairs); u = Unsqueeze(k, [2]); y = Mul(h, u)",
        "f = Reshape(m, [-1]); k = Gather(f, flat); u = Unsqueeze(k, [2]); y = Mul(h, u)",
        "e = Expand(W1x10, [{B}, 10]); y = GatherElements<axis = 1>(e, input_ids)",
    ],
)
def test_a_freed_model_equals_an_export_at_other_sizes(body, batch, length):
    model = verified(exported(body, batch, length), "cpu", dynamic_axes=True).model
    assert dims(model.graph.input[0]) == dims(model.graph.output[0])[:2] == ["batch_size", "sequence_length"]
    for other in (exported(body, 3, 9), exported(body, 1, 1)):
        assert_same(other, model, [feeds_for(other, {})])


def test_folded_position_embeddings_cap_the_length():
    result = verified(exported("y = Add(h, W1x6x8)", 2, 6), "cpu", dynamic_axes=True)
    assert any("can be 6 at most" in note for note in result.notes)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = Add(h, W2x1x8)", "other numbers for each of 2 rows"),
        ("y = Reshape(h, [2, 2, 3, 8])", "cuts sequence_length into pieces"),
        ("y = Gather(h, [1, 0])", "fixed rows of the batch"),
        ("r = Reshape(h, [2, 48]); y = Gemm(r, W48x3)", "only where sequence_length is 6"),
    ],
)
def test_baked_in_sizes_are_refused_with_the_reason(body, reason):
    with pytest.raises(OptionError, match=reason):
        rewritten(exported(body, 2, 6), dynamic_axes=True)


def test_a_dynamic_model_is_left_as_it_is():
    result = verified(graph("int64[B,S] input_ids", "y = Gather(W10x8, input_ids)"), "cpu", dynamic_axes=True)
    assert any("no fixed batch" in note for note in result.notes)


def test_verification_notices_a_model_that_reads_only_its_first_row():
    original = exported("u = Unsqueeze(m, [2]); y = Mul(h, u)", 1, 6)
    wrong = graph(
        "int64[B,S] input_ids, int64[B,S] attention_mask",
        "h = Gather(W10x8, input_ids); m = Cast<to = 1>(attention_mask); f = Gather(m, [0]); u = Unsqueeze(f, [2]);"
        "y = Mul(h, u)",
    )
    check = verify(original, wrong, read_signature(load_model(original)), Comparison())
    assert check.status == "failed" and "stacked" in check.reason

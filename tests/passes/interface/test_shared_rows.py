"""One row of a mask, of positions or of token types serves a whole batch, as in the original."""

import numpy as np
import onnx
import pytest
from harness import BERT, EXPORTS, assert_same, feeds_for, rewritten
from small_graphs import graph

from optimize_model.inputs.samples import draw
from optimize_model.inputs.scenarios import Scenario
from optimize_model.models.roles import read_signature
from optimize_model.storage import load_model

LLAMA = EXPORTS / "llama-optimum-sdpa-op18.onnx"


@pytest.mark.parametrize("target", ["cpu", "cuda", "onnx", "web"])
@pytest.mark.parametrize(
    ("path", "name"), [(BERT, "token_type_ids"), (BERT, "attention_mask"), (LLAMA, "position_ids")]
)
def test_one_row_serves_the_batch(path, name, target):
    signature = read_signature(load_model(path))
    samples = [sample for scenario in (Scenario(3, 5), Scenario(4, 1)) for sample in draw(signature, scenario)]
    feeds = [sample.feeds | {name: sample.feeds[name][:1]} for sample in samples]
    assert_same(onnx.load(path), rewritten(path, target).model, feeds)


@pytest.mark.parametrize(
    "body",
    [
        "m = Cast<to=1>(attention_mask); total = ReduceSum(m); y = Div(x, total)",
        "m = Cast<to=1>(attention_mask); y = Concat<axis=0>(x, m)",
        "m = Cast<to=1>(attention_mask); t = Transpose(m); y = MatMul(x, t)",
        "y = Neg(x); y2 = CumSum(attention_mask, 1)",
    ],
    ids=["summed", "joined", "every row with every row", "an output of its own"],
)
def test_other_inputs_are_not_expanded(body):
    model = graph("float[B,S] z, int64[B,S] attention_mask", "x = Identity(z);" + body)
    result = rewritten(model)
    assert "Expand" not in result.ops
    assert_same(model, result.model, [feeds_for(model, {}) | {"attention_mask": np.array([[1, 0, 1]])}])

"""Under --genai, a choice that flips at a near-tie is no fault, and any other difference is."""

import numpy as np
import onnx
import pytest
from harness import EXPORTS, model_of, rewritten

from optimize_model.measure.sameness import Comparison, Reference, check
from optimize_model.models.roles import read_signature
from optimize_model.storage import load_model
from optimize_model.targets import CPU

LLAMA = EXPORTS / "llama-optimum-sdpa-op18.onnx"


def record(model):
    return Reference.record(model, read_signature(load_model(model)), Comparison(generates=True), target=CPU)


def choosing(opening, margin):
    """A TopK changes the token at position 0 if that is `opening` and `margin` is positive."""
    body = """is_token = Equal(input_ids, opening) is_first = Equal(position_ids, zero) both = And(is_token, is_first)
        column = Unsqueeze(both, last) scores = Where(column, close, clear) best, picked = TopK(scores, one)
        shift = Squeeze(picked, last) shifted_ids = Add(input_ids, shift)"""
    numbers = {"opening": opening, "zero": 0, "last": [-1], "one": [1]}
    stored = {name: np.int64(number) for name, number in numbers.items()}
    extra = model_of(f"g () => () {{ {body} }}", close=np.float32([1, 1 + margin]), clear=np.float32([1, 0]), **stored)
    model = onnx.load(LLAMA)
    for node in model.graph.node:
        node.input[:] = [
            "shifted_ids" if (node.op_type, name) == ("Gather", "input_ids") else name for name in node.input
        ]
    nodes = [*extra.graph.node, *model.graph.node]
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    model.graph.initializer.extend(extra.graph.initializer)
    return model


@pytest.mark.parametrize(("margin", "status"), [(1e-6, "passed"), (1e-2, "failed")])
def test_only_a_near_tie_earns_other_prompts(margin, status):
    opening = record(LLAMA).runs[0][0].feeds["input_ids"][0, 0]
    verdict = check(record(choosing(opening, -margin)), rewritten(choosing(opening, margin), genai=True).model)
    assert verdict.status == status
    assert ("near-tie" in verdict.reason) == (status == "passed")

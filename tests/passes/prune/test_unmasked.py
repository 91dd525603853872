import numpy as np
import onnx
import pytest
from harness import BERT, assert_same, feeds_for, model_of, rewritten

BRANCHING = {"disable": ["pack-projections"], "enable": ["skip-full-mask"]}


def test_padded_and_full_batches_give_the_same():
    model, result = onnx.load(BERT), rewritten(BERT, **BRANCHING)
    assert (result.ops["If"], result.ops["MultiHeadAttention"], result.ops["ReduceMin"]) == (2, 4, 1)
    padded = [feeds_for(model, {"batch_size": batch, "sequence_length": length}) for batch, length in ((1, 1), (3, 9))]
    full = [feeds | {"attention_mask": np.ones_like(feeds["attention_mask"])} for feeds in padded]
    assert_same(model, result.model, padded + full)


@pytest.mark.parametrize("options", [{"disable": ["pack-projections"]}, {"target": "cuda", **BRANCHING}], ids=str)
def test_it_is_asked_for_and_on_the_cpu(options):
    assert "If" not in rewritten(BERT, **options).ops


@pytest.mark.parametrize(
    ("mask", "settings", "bias", "branches"),
    [("B,S", "", "", 1), ("B", "", "", 0), ("B,S", ", unidirectional=1", "", 0), ("B,S", "", ", bias", 0)],
    ids=["plain", "lengths", "causal", "bias"],
)
def test_only_a_mask_of_keys_alone_is_skipped(mask, settings, bias, branches):
    model = model_of(
        f"""g (float[B,S,8] x, int32[{mask}] mask, float[B,2,S,S] bias) => (float[B,S,8] y) {{
            y = ms.MultiHeadAttention<num_heads=2{settings}>(x, x, x, "", mask{bias})
        }}"""
    )
    assert rewritten(model, **BRANCHING).ops["If"] == branches

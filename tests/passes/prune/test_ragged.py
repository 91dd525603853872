"""Attention on one sequence at a time."""

import numpy as np
import onnx
import pytest
from harness import EXPORTS, rewritten, session_of
from test_unread_work import CAUSAL, FIRST, LAST, MASKS, PADDING, POOLED, RELATIVE, WINDOW, encoder, feeds_with

from optimize_model import FusionOptions, optimize

OUTPUTS = "float[B,S,16] x2, float[B,16] y"


def loops(head, mask=PADDING, masks=MASKS, **options):
    """Checks the real tokens and the pooled output, and counts the Loops."""
    model = encoder(head, mask, OUTPUTS)
    result = rewritten(model, **{"remove_padding": True, **options})
    before, after = session_of(model), session_of(result.model)
    for feeds in feeds_with(model, masks, [[1]], [[1, 0]], [[1, 1, 1]] * 2):
        (hidden, pooled), got = before.run(None, feeds), after.run(None, feeds)
        real = feeds["mask"] == 1
        np.testing.assert_allclose(got[0][real], hidden[real], atol=1e-4)
        np.testing.assert_allclose(got[1], pooled, atol=1e-4)
    return result.ops["Loop"]


@pytest.mark.parametrize("head", [POOLED, FIRST, LAST], ids=["pooled", "first", "last"])
def test_any_mask_gives_the_same_tokens(head):
    assert loops(head, masks=[[0] * 5, *MASKS, [0] * 5] if head is POOLED else MASKS) == 2


@pytest.mark.parametrize("mask", [CAUSAL, WINDOW, RELATIVE], ids=["causal", "window", "bias"])
def test_attention_that_knows_positions_keeps_the_batch(mask):
    assert loops(POOLED, mask) == 0


@pytest.mark.parametrize(
    "options", [{"remove_padding": False}, {"target": "onnx"}, {"disable": ["attention-by-sequence"]}], ids=str
)
def test_only_by_flag_and_on_the_cpu(options):
    assert loops(POOLED, **options) == 0


def test_half_precision_keeps_the_batch():
    assert "Loop" not in rewritten(encoder(POOLED, outputs=OUTPUTS), remove_padding=True, float16=True).ops


def test_an_export_stays_fully_fused(tmp_path):
    source, output = EXPORTS / "bert-optimum-eager-op14.onnx", tmp_path / "out.onnx"
    result = optimize(source, output, options=FusionOptions(remove_padding=True), require_fused=True)
    assert (result.verification.status, result.attention.fused, result.attention.heads) == ("passed", 2, {(3, 48)})
    assert result.after.operators["Loop"] == 2
    onnx.checker.check_model(output, full_check=True)
    assert optimize(output, require_fused=True).verification.status == "passed"

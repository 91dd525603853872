"""Rewrites a block of experts, and runs it before and after."""

from harness import assert_same, feeds_for, rewritten

from optimize_model.fusions.census import Tally

SIZES = ({"B": 1, "S": 1}, {"B": 3, "S": 13})


def run(model, **options):
    result = rewritten(model, **options)
    assert_same(model, result.model, [feeds_for(model, size) for size in SIZES])
    return result


def fused(model, **options):
    result = run(model, **options)
    assert result.census["experts"] == Tally(1)
    assert result.ops["MatMul"] + result.ops["Gemm"] == 1
    return result


def left(model, **options):
    result = run(model, **options)
    assert not result.ops["MoE"]
    ((_, reason),) = result.census["experts"].left
    return reason

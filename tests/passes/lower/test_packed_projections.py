"""Quantized projections ahead of a GroupQueryAttention become one product, with the same numbers."""

import numpy as np
import pytest
from harness import SIZES, assert_same, feeds_for
from small_graphs import graph

from optimize_model.graph.driver import rewrite
from optimize_model.graph.finish import finish
from optimize_model.graph.program import Program
from optimize_model.passes.lower.attention import packing
from optimize_model.storage import load_model, stage
from optimize_model.targets import CPU

WIDTHS = {"q": 32, "k": 16, "v": 16}
ROUNDED = "peaks = ReduceMax(x, [-1]); integers, scale, zero = DynamicQuantizeLinear(x); other = Neg(x);"
ATTEND = """
    dims = Shape(x); batch = Gather(dims, [0]); tokens = Gather(dims, [1]); total = Cast<to=6>(tokens)
    less = Sub(tokens, 1); each = Expand(less, batch); last = Cast<to=6>(each)
    y, y1, y2 = ms.GroupQueryAttention<num_heads=4, kv_num_heads=2>(q, k, v, "", "", last, total)
"""
CHANNELS = "{0} = ms.DynamicQuantizeMatMul(x, codes_{0}, P{1});"
SHARED = "{0} = ms.MatMulIntegerToFloat(integers, codes_{0}, scale, P{1}, zero);"
PER_TOKEN = "{0}_raw = ms.DynamicQuantizeMatMul(x, codes_{0}, P{1}); {0} = Mul({0}_raw, peaks);"
BIASED = PER_TOKEN.replace("{0} = Mul({0}_raw, peaks)", "{0}_big = Mul({0}_raw, peaks); {0} = Add({0}_big, W{1})")
BLOCKS = "{0} = ms.MatMulNBits<K=32, N={1}, bits=4, block_size=32>(x, blocks_{0}, P{1}x1);"
BY_COLUMN = PER_TOKEN.replace("peaks", "P{1}")
CASES = {
    "per-channel": (CHANNELS, CHANNELS, True),
    "rounded once": (SHARED, SHARED, True),
    "per-token, with a bias on the values": (PER_TOKEN, BIASED, True),
    "blocks": (BLOCKS, BLOCKS, True),
    "two operators": (CHANNELS, BLOCKS, False),
    "two inputs": (CHANNELS, CHANNELS.replace("(x,", "(other,"), False),
    "one scale for all channels": (CHANNELS, CHANNELS.replace("P{1}", "P1"), False),
    "two accuracy levels": (BLOCKS, BLOCKS.replace("bits", "accuracy_level=4, bits"), False),
    "scaled by column": (BY_COLUMN, BY_COLUMN, False),
}


@pytest.mark.parametrize("case", CASES)
def test_projections_of_one_form_are_packed(case):
    (first, last, packs), rng, weights = CASES[case], np.random.default_rng(0), {}
    body = "".join(form.format(*part) for form, part in zip((first, first, last), WIDTHS.items()))
    for name, width in WIDTHS.items():
        weights[f"codes_{name}"] = rng.integers(-1, 2, (32, width), np.int8)
        weights[f"blocks_{name}"] = rng.choice(np.array([0x78, 0x89, 0x97], np.uint8), (width, 1, 16))
    model = graph("float[B,S,32] x", ROUNDED + body + ATTEND, **weights)
    rewrite(program := Program(load_model(model), target=CPU), packing.rules)
    with stage(finish(program), None) as staged:
        result = staged.to_proto()
    assert (sum("MatMul" in node.op_type for node in result.graph.node) == 1) == packs
    assert_same(model, result, [feeds_for(model, sizes) for sizes in SIZES], 1e-4)

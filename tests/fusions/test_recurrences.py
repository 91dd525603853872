"""Recurrences are identified by what they compute, so each near miss computes something slightly different."""

import numpy as np
import onnx
import pytest
from harness import assert_same, codes, feeds_for, optimized, rewritten, session_of, verified, verify
from recurrence_graphs import (
    CHUNK,
    CONV_CONTINUED,
    CONV_PROMPT,
    CONV_STEP,
    DELTA_STEP,
    END,
    MAMBA_SCAN,
    MAMBA_STEP,
    SHORT,
    conv_layer,
    delta_chunks,
    delta_layer,
    feeds,
    mamba_layer,
)
from small_graphs import graph

from optimize_model import optimize
from optimize_model.fusions.census import Tally
from optimize_model.fusions.recurrences.formula import run_node
from optimize_model.measure.sameness import Comparison
from optimize_model.models.roles import read_signature
from optimize_model.storage import load_model

CHUNKED = delta_chunks()
LONG = (*SHORT, {"B": 2, "S": 23})
PER_KEY = "column = Transpose<perm = [0, 1, 3, 2]>(q4); soft = Softplus(column); g2 = Neg(soft); eg1 = Exp(g2);"
HALF_ENDS = {
    "y2 = Identity(s1);": "y2 = Cast<to = 11>(s1);",
    "(v1);": "(v3);",
    "v = T": "v2 = Cast<to = 10>(v1); v3 = Cast<to = 1>(v2); v = T",
}
NO_STATE_OUT = {"y2 = Identity(s1);": ""}
NO_STATE_IN = {
    "s0 = Identity(past);": "b2 = Shape<end = 1>(x); dims = Concat<axis = 0>(b2, [4, 8, 6]); s0 = Expand(0.0, dims);"
}


def step(changes=None, **sizes):
    return delta_layer(DELTA_STEP, changes, length=1, **sizes)


def chunks(changes=None, **sizes):
    return delta_layer(CHUNKED, changes, **sizes)


def mamba_step(changes=None):
    return mamba_layer(MAMBA_STEP, changes, length=1)


def scan(changes=None):
    return mamba_layer(MAMBA_SCAN, changes)


FUSED = {
    "one token": step,
    "one token of a fixed batch": lambda: step(batch=1),
    "the output from the state before": lambda: step(
        {
            "o = MatMul(q, y2);": "far = MatMul(q, s); qk = MatMul(q, kc); near = Mul(qk, delta); o = Add(far, near);",
        }
    ),
    "a rate up to 2": lambda: step({"rate = Unsqueeze(beta, [3]);": "b3 = Mul(beta, 2.0); rate = Unsqueeze(b3, [3]);"}),
    "no rate": lambda: step({"Mul(error, rate)": "Identity(error)"}),
    "no delta": lambda: step({"Sub(v, recalled)": "Identity(v)"}),
    "a decay for each key": lambda: step({"eg = Exp(g); eg1 = Unsqueeze(eg, [3]);": PER_KEY}),
    "heads that take turns": lambda: step({"[0, 0, 2, 1, 8]": "[0, 0, 1, 2, 8]", "[1, 1, 1, 2, 1]": "[1, 1, 2, 1, 1]"}),
    "a chunk": chunks,
    "a chunk of a fixed length": lambda: chunks(batch=1, length=3),
    "a first chunk": lambda: chunks(NO_STATE_IN),
    "a chunk without a cache": lambda: chunks(NO_STATE_IN | NO_STATE_OUT),
    "a chunk between other types": lambda: chunks(HALF_ENDS),
    "Mamba2, one token": mamba_step,
    "Mamba2 without a skip": lambda: mamba_step({"Add(read, skip)": "Identity(read)"}),
    "Mamba2, any length": scan,
}


@pytest.mark.parametrize("name", FUSED)
def test_it_is_fused(name):
    model = FUSED[name]()
    result = optimized(model, feeds=feeds(model, LONG if "any length" in name else SHORT))
    assert result.census["recurrences"] == Tally(1) and not {"Exp", "CumSum"} & set(result.ops)
    assert ("recurrence-any-length" in result.codes) == ("chunk" in name and "fixed" not in name)


def test_shared_heads_are_normalized_once():
    result = optimized(model := chunks(), feeds=feeds(model))
    assert result.attributes("LinearAttention").items() >= {"q_num_heads": 2, "kv_num_heads": 4}.items()
    assert not {"Expand", "Transpose"} & set(result.ops)


def test_one_token_of_mamba_does_not_transpose_its_state():
    assert "Transpose" not in rewritten(mamba_step()).ops


def test_a_loop_unrolled_twice_is_fused():
    model = delta_layer(delta_chunks(2), sizes={"B": 1, "S": 7})
    result = optimized(model, sizes=[{"B": 2, "S": CHUNK + 1}, {"B": 1, "S": 2 * CHUNK}])
    assert result.ops["LinearAttention"] == 1 and "recurrence-any-length" in result.codes


def test_a_prompt_longer_than_the_chunk_gives_what_the_one_token_form_does():
    fused, one_token = session_of(rewritten(chunks()).model), session_of(step())
    whole = feeds_for(chunks(), {"B": 2, "S": 10 * CHUNK + 1})
    output, state = fused.run(None, whole)
    past = whole["past"]
    for t in range(output.shape[1]):
        token, past = one_token.run(None, {"x": whole["x"][:, t, None], "z": whole["z"][:, t, None], "past": past})
        np.testing.assert_allclose(output[:, t, None], token, atol=2e-5)
    np.testing.assert_allclose(state, past, atol=2e-5)


def _layer_with_shared_state():
    model = chunks()
    model.graph.input[2].type.tensor_type.shape.dim[0].dim_param = "rows"
    return model


SPECIAL = "n = Shape<start = 1, end = 2>(x); odd = Equal(n, [11]); other = Where(odd, 0.0, far);"
OTHER = "neither the gated delta rule nor"
# The graph, and a part of the reason.
MISSES = {
    "recalled before the decay": (lambda: step({"Mul(s, kc)": "Mul(past, kc)"}), OTHER),
    "read before the update": (lambda: step({"MatMul(q, y2)": "MatMul(q, s)"}), OTHER),
    "a part of the recall": (
        lambda: step({"error = Sub(v, recalled)": "r = Mul(recalled, 0.9999); error = Sub(v, r)"}),
        OTHER,
    ),
    "a state that leaks": (
        lambda: step(
            {"y2 = Add(s, outer); o = MatMul(q, y2)": "t = Add(s, outer); y2 = Mul(t, 0.999); o = MatMul(q, t)"}
        ),
        OTHER,
    ),
    "a clamp that the probes do not reach": (
        lambda: step({"outer = Mul(kc, delta)": "d = Clip(delta, -2.0, 2.0); outer = Mul(kc, d)"}),
        "are read",
    ),
    "a choice by the data": (
        lambda: step(
            {"outer = Mul(kc, delta)": "big = Greater(delta, 2.0); d = Where(big, 0.0, delta); outer = Mul(kc, d)"}
        ),
        "are read",
    ),
    "an intermediate value is returned": (lambda: step({"o = MatMul": "y3 = Relu(delta); o = MatMul"}), "are read"),
    "the state is read first": (lambda: step({"o = MatMul": "y3 = Relu(y2); o = MatMul"}), "before its output"),
    "rows of the batch meet": (lambda: chunks({"s0 = Identity(past)": "s0 = CumSum(past, 0)"}), OTHER),
    "a series that stops early": (lambda: chunks({"Add(t3, a4)": "Identity(t3)"}), OTHER),
    "the diagonal in the system": (lambda: chunks({"(full, -1)": "(full, 0)"}), OTHER),
    "padding that decays": (lambda: chunks({"Pad(g, pads, , [2])": "Pad(g, pads, -0.01, [2])"}), OTHER),
    "padding that repeats": (lambda: chunks({"Pad(g, pads": 'Pad<mode = "edge">(g, pads'}), ""),
    "a second chunk that starts afresh": (
        lambda: delta_layer(delta_chunks(2), {"MatMul(qd_1, s1)": "MatMul(qd_1, s0)"}, sizes={"B": 1, "S": 7}),
        OTHER,
    ),
    "a window of 40 tokens": (
        lambda: scan({"pair = Trilu<upper = 0>(every)": "low = Trilu<upper = 0>(every); pair = Trilu(low, -40)"}),
        OTHER,
    ),
    "a window that no probe reaches": (
        lambda: scan({"pair = Trilu<upper = 0>(every)": "low = Trilu<upper = 0>(every); pair = Trilu(low, -5000)"}),
        "1,024",
    ),
    "one length that is special": (
        lambda: scan({"read = Add(near, far)": SPECIAL + "read = Add(near, other)"}),
        "for 11 tokens",
    ),
    "a skip of the scaled input": (
        lambda: scan({"skip = Mul(u, [[0.5], [-1.0], [2.0], [0.25]])": "skip = Mul(v, v)"}),
        OTHER,
    ),
    "a decay for each channel and key": (lambda: mamba_step({"repeated_decay": "W4x6x8"}), OTHER),
    "a state for the whole batch": (_layer_with_shared_state, "batch size"),
}


def reasons(result, kind):
    return [reason for _, reason in result.census.get(kind, Tally()).left]


@pytest.mark.parametrize("name", MISSES)
def test_a_near_miss_stays(name):
    make, reason = MISSES[name]
    result = rewritten(model := make())
    assert "LinearAttention" not in result.ops
    assert_same(model, result.model, feeds(model, [{"B": 3, "S": 7 if "second" in name else CHUNK}]))
    (found,) = reasons(result, "recurrences")
    assert reason in found


CONVOLUTIONS = {
    "a state of all taps": lambda: conv_layer(CONV_CONTINUED),
    "a state of one tap less": lambda: conv_layer(CONV_CONTINUED, {"[-4]": "[-3]"}, kept=3),
    "a state shorter than the taps": lambda: conv_layer(CONV_CONTINUED, {"[-4]": "[-2]"}, kept=2),
    "a state of any length": lambda: conv_layer(CONV_CONTINUED, kept="P"),
    "another state returned": lambda: conv_layer(CONV_CONTINUED, {"[-4]": "[-2]"}),
    "one token": lambda: conv_layer(CONV_STEP, length=1),
    "one token after a state of any length": lambda: conv_layer(CONV_STEP, length=1, kept="K"),
    "a prompt": lambda: conv_layer(CONV_PROMPT),
    "padded on the left only": lambda: conv_layer(CONV_PROMPT, {"[3, 3]": "[3, 0]"}),
}
CONV_SIZES = [{"B": 1, "S": 1, "P": 4, "K": 3}, {"B": 3, "S": 7, "P": 0, "K": 4}, {"B": 2, "S": 2, "P": 2, "K": 6}]


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_short_convolution_is_fused(name):
    result = optimized(CONVOLUTIONS[name](), sizes=CONV_SIZES)
    assert result.census["short_convolutions"] == Tally(1) and "Conv" not in result.ops
    if name in ("a state of all taps", "a state of one tap less", "one token"):
        assert not {"Concat", "Slice"} & set(result.ops)


CONV_MISSES = {
    "it looks ahead": (CONV_PROMPT, {"[3, 3]": "[2, 3]"}, "shorter"),
    "it lags": (CONV_CONTINUED, {"[0], [-3]": "[0], [-4]"}, "causal"),
    "it returns the past's positions too": (CONV_CONTINUED, {"Slice(active, back,": "Slice(active, [0],"}, "causal"),
    "it is read twice": (CONV_CONTINUED, {"open =": "y3 = Relu(c); open ="}, "causal"),
    "dilated": (CONV_CONTINUED, {"pads = [3, 3]": "pads = [6, 3], dilations = [2]"}, "skips"),
    "strided": (CONV_PROMPT, {"pads": "strides = [2], pads"}, "skips"),
    "automatic padding": (CONV_CONTINUED, {"pads = [3, 3]": 'auto_pad = "SAME_UPPER"'}, "automatic"),
    "computed weights": (
        CONV_PROMPT,
        {"c = Conv": "m = ReduceMean(past); w = Mul(m, W6x1x4); c = Conv", "x, W6x1x4)": "x, w)"},
        "constant",
    ),
    "channels meet": (CONV_PROMPT, {"group = 6": "group = 3", "W6x1x4": "W6x2x4"}, None),
    "many taps": (CONV_PROMPT, {"[3, 3]": "[8, 8]", "W6x1x4": "W6x1x9"}, None),
    "no state": (CONV_PROMPT, {f"y2 = Slice(x, [-4], [{END}], [2]);": ""}, None),
}


@pytest.mark.parametrize("name", CONV_MISSES)
def test_another_convolution_stays(name):
    text, changes, reason = CONV_MISSES[name]
    result = optimized(conv_layer(text, changes), sizes=CONV_SIZES)
    assert "CausalConvWithState" not in result.ops
    assert [reason in found for found in reasons(result, "short_convolutions")] == ([True] if reason else [])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"target": "web"}, "web has no"),
        ({"target": "onnx"}, "not a standard operator"),
        ({"runtime": "1.24"}, "needs ONNX Runtime 1.25"),
        ({"disable": ("fuse-recurrences",)}, "disabled"),
    ],
)
def test_without_a_kernel_the_nodes_stay_and_the_report_says_why(options, reason):
    for kind, model in (("recurrences", step()), ("short_convolutions", conv_layer(CONV_STEP, length=1))):
        result = optimized(model, **options)
        assert result.census[kind].fused == 0 and [reason in found for found in reasons(result, kind)] == [True]


@pytest.mark.parametrize(("rows", "columns", "fused"), [(128, 256, 1), (64, 200, 1), (96, 192, 0)])
def test_a_state_must_fit_the_cuda_kernel(rows, columns, fused):
    inputs = f"float[B,1,1,{rows}] q, float[B,1,{rows},1] k, float[B,1,1,{columns}] v, float[B,1,1,1] g,"
    body = "e = Exp(g); s = Mul(past, e); outer = Mul(k, v); y2 = Add(s, outer); y = MatMul(q, y2)"
    model = graph(inputs + f"float[B,1,{rows},{columns}] past", body)
    assert (verified(model).ops["LinearAttention"], optimized(model).ops["LinearAttention"]) == (fused, 1)


def test_cuda_takes_the_gate_and_the_activation_into_its_kernels():
    assert optimized(step(), target="cuda").ops["GatedRMSNorm"] == 1
    assert "GatedRMSNorm" not in rewritten(step()).ops
    result = optimized(conv_layer(CONV_CONTINUED), target="cuda")
    assert (
        result.ops == {"CausalConvWithState": 1} and result.attributes("CausalConvWithState")["activation"] == b"silu"
    )


@pytest.mark.parametrize(
    "changes",
    [
        {"open = Sigmoid(z)": "steep = Mul(z, 1.7); open = Sigmoid(steep)"},
        {"y = Mul(og, gate)": "m = ReduceMean(z, [2]); sm = Sigmoid(m); one = Mul(m, sm); y = Mul(og, one)"},
        {"Mul(on, W6)": "Mul(on, W4x6)"},
    ],
)
def test_another_gate_stays_apart_from_its_norm(changes):
    assert "GatedRMSNorm" not in optimized(step(changes), target="cuda").ops


def test_float16_keeps_the_recurrence_in_float32():
    result = verified(step(), float16=True)
    assert result.inputs("LinearAttention")[3] == "past"


def language_model():
    lookups = "x = Gather(W20x64, input_ids); z = Gather(W20x4x6, input_ids); q0, k0"
    model = chunks({"q0, k0": lookups, "y = Mul(og, gate)": LOGITS}, tokens="int64[B,S] input_ids")
    names = {"past": f"input.{STATE}", "y2": f"output.{STATE}", "y": "logits"}
    for node in model.graph.node:
        node.input[:], node.output[:] = ([names.get(name, name) for name in side] for side in (node.input, node.output))
    for value in (*model.graph.input, *model.graph.output):
        value.name = names.get(value.name, value.name)
    return model


STATE = "cache.layers.0.recurrent_states.0"
LOGITS = "gated = Mul(og, gate); flat = Reshape(gated, [0, 0, 24]); y = MatMul(flat, W24x20)"


def test_a_long_prompt_is_verified_against_the_original_in_pieces():
    result = optimize(language_model(), strict=True)
    assert "recurrence-any-length" in codes(result) and "70 tokens" in result.verification.reason
    assert optimize(language_model(), target="onnx", strict=True).verification.reason == ""

    # Right on every prompt that the original takes, and wrong on longer ones.
    (fused,) = (node for node in result.model.graph.node if node.op_type == "LinearAttention")
    late = graph("float[B,S,4] g", "n = Shape<start = 1, end = 2>(g); long = Greater(n, [9]); y = Where(long, 0.0, g)")
    late = onnx.compose.add_prefix_graph(late.graph, "late_")
    late.node.insert(0, onnx.helper.make_node("Identity", [fused.input[4]], ["late_g"]))
    fused.input[4] = "late_y"
    result.model.graph.node.extend(late.node)
    result.model.graph.initializer.extend(late.initializer)
    original = language_model()
    check = verify(original, result.model, read_signature(load_model(original)), Comparison())
    assert check.status == "failed" and "70 tokens" in check.reason


def test_no_rule_relies_on_the_traced_length():
    """With at most a chunk of tokens, the last nine of them would be all."""
    result = rewritten(
        model := chunks({"y = Mul": f"y3 = Slice(z, [-9], [{END}], [1]); y4 = Slice(z, [0], [5], [1]); y = Mul"})
    )
    outputs = session_of(result.model).run(["y3", "y4"], feeds_for(model, {"B": 1, "S": 12}))
    assert [output.shape[1] for output in outputs] == [9, CHUNK]


@pytest.mark.parametrize(
    "call",
    [
        "CumSum<reverse = 1>(x, -1)",
        "CumSum<exclusive = 1>(x, 0)",
        "CumSum<exclusive = 1, reverse = 1>(x, 1)",
        "Pad(x, [1, -1, 0, 2])",
        "Pad(x, [2, -1], 0.5, [-1])",
        "ScatterElements<axis = 1>(x, [[3], [-2]], W2x1)",
        "Shape<start = -1>(x)",
    ],
)
def test_probes_compute_a_node_as_the_runtime_does(call):
    model = graph("float[2,4] x", f"y = {call}")
    (node,), feed = load_model(model).graph, feeds_for(model, {})
    inputs = [feed["x"], *(value.const_value.numpy() for value in node.inputs[1:])]
    np.testing.assert_allclose(run_node(node, inputs)[0], session_of(model).run(None, feed)[0], atol=1e-6)


def test_a_decay_that_differs_within_a_head_is_not_computed_once():
    assert rewritten(mamba_step()).rules["decay-by-head"] == 2
    assert not rewritten(mamba_step({"repeated_bias": "W4x6", "repeated_decay": "W4x6x8"})).rules["decay-by-head"]

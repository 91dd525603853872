"""Signatures of real exports and of small graphs, and the samples drawn from them."""

import gc
import weakref
from itertools import pairwise

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from harness import EXPORTS

from optimize_model.inputs.samples import Restrictions, sample_sets
from optimize_model.models.roles import read_signature
from optimize_model.models.signature import Role
from optimize_model.storage import load_model


def exported(name):
    return read_signature(load_model(EXPORTS / f"{name}.onnx"))


def parsed(text):
    return read_signature(ir.from_proto(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> g {text}')))


def samples(signature, **restrictions):
    return list(next(sample_sets(signature, Restrictions(**restrictions))))


@pytest.mark.parametrize(
    ("name", "kind", "causal", "windowed"),
    [
        ("bert-dynamo-sdpa-op20", "encoder", False, False),
        ("bert-optimum-eager-op14", "encoder", False, False),
        ("modernbert-optimum-sdpa-op18", "encoder", False, True),
        ("gpt2-optimum-eager-op14", "with-past", True, False),
        ("gemma2-optimum-eager-op18", "with-past", True, True),
        ("t5-optimum-eager-op18-decoder_with_past", "with-past", True, False),
        ("bart-optimum-sdpa-op18-decoder_merged", "merged", True, False),
        ("vit-dynamo-sdpa-op20", "image", False, False),
        ("unet-torchscript-sdpa-op17", "latent", False, False),
    ],
)
def test_kind_and_reach_of_exports(name, kind, causal, windowed):
    signature = exported(name)
    assert (signature.kind, signature.causal, signature.window is not None) == (kind, causal, windowed)


@pytest.mark.parametrize(
    ("inputs", "kind"),
    [
        ("int64[B,S] input_ids, int64[B,T] decoder_input_ids", "encoder-decoder"),
        ("int64[B,S] input_ids, float[B,T,8] encoder_hidden_states", "decoder"),
        ("float[B,80,F] input_features", "audio"),
        ("float[B,3,H,W] sample", "image"),
        ("float[B,4,H,W] sample", "latent"),
        ("float[B,4,H,W] x", "other"),
    ],
)
def test_kind_from_the_interface(inputs, kind):
    assert parsed(f"({inputs}) => (float y) {{ y = Constant<value_float=1.0>() }}").kind == kind


def test_roles_come_from_use_when_names_say_nothing():
    signature = parsed("""(int64[B,S] a, int64[B,S] b, int64[B,S] c) => (float[B,S,1] y, int64[B,S] z, int64[B,S] w)
        <float[3,1] table = {1, 2, 3}, int64 one = {1}> {
        narrow = Cast<to=6>(a) y = Gather(table, narrow) z = Sub(one, b) w = Sub(c, one) }""")
    assert [(spec.role, spec.limit) for spec in signature.inputs] == [("ids", 3), ("mask", None), ("other", None)]
    assert {int(n) for sample in samples(signature) for n in sample.feeds["a"].flat} == {0, 1, 2}


@pytest.mark.parametrize(
    ("declaration", "body", "is_mask"),
    [
        ("int64[B,S] attention_mask", "Identity(attention_mask)", True),
        ("bool[B,1,S,S] mask", "Identity(mask)", True),
        ("float[B,S] mask", "Sub(x, mask)", True),
        ("float[B,S] mask", "Add(x, mask)", False),
        ("float[B,1,S,S] mask", "Mul(x, mask)", False),
        ("int64[B,S] masked_positions", "Identity(masked_positions)", False),
        ("int64[B,S] counts", "Cast<to=9>(counts)", False),
    ],
)
def test_only_zero_or_one_inputs_are_masks(declaration, body, is_mask):
    assert bool(parsed(f"(float[B,S] x, {declaration}) => (float y) {{ y = {body} }}").mask_inputs) == is_mask


@pytest.mark.parametrize(
    ("body", "precision"),
    [
        ("h = Cast<to=10>(x) p = MatMul(h, h) y = Cast<to=1>(p)", "FLOAT16"),
        ("h = Cast<to=16>(x) r = Cast<to=1>(h) y = MatMul(r, x)", "FLOAT"),
        ("q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)", "INT8"),
    ],
)
def test_precision_is_that_of_the_products(body, precision):
    assert parsed(f"(float[N,N] x) => (float[N,N] y) {{ {body} }}").precision.name == precision


def test_a_signature_keeps_no_model_alive():
    model = load_model(EXPORTS / "gpt2-optimum-eager-op14.onnx")
    weights = [weakref.ref(value.const_value.numpy()) for value in model.graph.initializers.values()]
    signature = read_signature(model)
    del model
    gc.collect()
    assert weights and not any(weight() is not None for weight in weights)
    assert signature.presents["past_key_values.1.value"] == "present.1.value"


def test_decoder_samples_are_consistent_and_varied():
    signature = exported("gpt2-optimum-eager-op14")
    seen = set()
    for sample in samples(signature):
        ids, mask, past = (sample.feeds[name] for name in ("input_ids", "attention_mask", "past_key_values.0.key"))
        assert mask.shape == (len(ids), past.shape[2] + ids.shape[1]) and mask.any(axis=1).all()
        assert mask.shape[1] <= signature.max_length
        assert (sample.feeds["position_ids"] == np.maximum(mask.cumsum(1) - 1, 0)[:, past.shape[2] :]).all()
        seen.add((len(ids) > 1, ids.shape[1] > 1, past.shape[2] > 0, not mask[:, 0].all()))
    assert {(False, False, False, False), (True, True, False, True), (True, True, True, True)} <= seen
    assert {(False, False, True, False), (True, False, True, True)} <= seen


def test_a_decode_loop_extends_its_mask_and_keeps_the_cross_cache():
    signature = exported("bart-optimum-sdpa-op18-decoder_merged")
    prompt, first, second, _ = samples(signature)[-4:]
    assert [bool(sample.feeds["use_cache_branch"][0]) for sample in (prompt, first)] == [False, True]
    assert first.fed_back == signature.presents
    assert set(second.fed_back) == {spec.name for spec in signature.with_role(Role.PAST)}
    masks = [sample.feeds["attention_mask"] for sample in samples(exported("gpt2-optimum-eager-op14"))[-4:]]
    assert all((after[:, :-1] == before).all() for before, after in pairwise(masks))


def test_restrictions_hold_in_every_sample():
    for sample in samples(exported("llama-dynamo-sdpa-op20"), right_padding_only=True, length_multiple=16):
        assert sample.feeds["input_ids"].shape[1] % 16 == 0
        assert (np.diff(sample.feeds["attention_mask"]) <= 0).all()


def test_samples_are_seeded():
    signature = exported("unet-torchscript-sdpa-op17")
    np.testing.assert_equal([s.feeds for s in samples(signature)], [s.feeds for s in samples(signature)])


def test_dimension_names_tie_and_add_sizes():
    signature = parsed('(float[M] a, float[N] b, float["M + 2*N"] c) => (float[M] y) { y = Neg(a) }')
    assert {len(s.feeds["c"]) - len(s.feeds["a"]) - 2 * len(s.feeds["b"]) for s in samples(signature)} == {0}


def test_a_mask_for_each_query_differs_between_queries():
    signature = parsed("(int64[B,S,S] mask) => (int64[B,S,S] y) { y = Identity(mask) }")
    assert any((s.feeds["mask"] != s.feeds["mask"][:, :1]).any() for s in samples(signature))


def test_the_ports_of_transformers_own_exporter():
    step = parsed("""(int64[B,S] input_ids, float[B,"2",P,"16"] "input.cache.layers.0.keys",
        float[B,"8",K] "input.cache.layers.1.conv_states.0",
        float[B,"2","4","4"] "input.cache.layers.1.recurrent_states.0",
        int64 "input.cache.layers.1.cumulative_length_linear",
        float[B,"2",F,"16"] "input.cache.cross_attention_cache.0.keys",
        float[B,F,"32"] "encoder_outputs.last_hidden_state")
        => (float "output.cache.layers.0.keys", float "output.cache.layers.1.conv_states.0",
            int64 "output.cache.layers.1.cumulative_length_linear") <float[1,1,3] w = {1, 2, 3}> {
        "output.cache.layers.0.keys" = Identity("input.cache.layers.0.keys")
        "output.cache.layers.1.conv_states.0" = Conv("input.cache.layers.1.conv_states.0", w)
        "output.cache.layers.1.cumulative_length_linear" = Identity("input.cache.layers.1.cumulative_length_linear")
    }""")
    assert [spec.role for spec in step.inputs] == ["ids", "past", "state", "state", "counter", "cross-past", "context"]
    assert [spec.shape for spec in step.inputs[1:3]] == [("B", 2, "P", 16), ("B", 8, 3)]
    assert list(step.presents.values()) == list(step.outputs)
    first = parsed("""(int64[B,S] input_ids) => (float "cache.layers.0.keys") {
        "cache.layers.0.keys" = Cast<to=1>(input_ids) }""")
    assert first.kind == "decoder"
    assert [first.output_for(spec.name) for spec in step.inputs[1:3]] == ["cache.layers.0.keys", None]


def test_only_a_size_that_tracing_can_fix_is_read_from_a_name():
    signature = parsed('(float["0","1","2","016","3.5"] x) => (float y) { y = Identity(x) }')
    assert signature.inputs[0].shape == ("0", "1", 2, "016", "3.5")

import gc
import subprocess
import sys
from dataclasses import fields, replace
from functools import partial

import numpy as np
import onnx
import pytest
from command import small, unfusable
from harness import BERT, EXPORTS, assert_same, feeds_for, model_of, optimized
from storage_models import listing, save

import optimize_model
from optimize_model import FusionOptions, InputError, NotFusedError, OptionError, optimize
from optimize_model.graph.rule import RuleSet
from optimize_model.models import handlers
from optimize_model.passes import table, tradeoffs
from optimize_model.runtime.session import newest_opset


def test_a_path_is_optimized_into_a_file_in_silence(tmp_path, capfd):
    steps = []
    result = optimize(str(BERT), tmp_path / "out.onnx", progress=steps.append)
    assert result.fused_operators == {
        "Attention": 2,
        "BiasGelu": 2,
        "EmbedLayerNormalization": 1,
        "SkipLayerNormalization": 4,
    }
    assert (result.model_type, result.attention.fused, result.fully_optimized) == ("bert", 2, True)
    assert result.verification.status == "passed"
    assert (result.before.size, result.after.size) == (BERT.stat().st_size, (tmp_path / "out.onnx").stat().st_size)
    assert result.after.nodes == len(onnx.load(tmp_path / "out.onnx").graph.node)
    assert (steps[0], steps[-1]) == ("reading", "verifying")
    assert result.model is None and listing(tmp_path) == ["out.onnx"]
    assert capfd.readouterr() == ("", "") and gc.isenabled()


def test_a_proto_gives_a_proto_and_is_not_changed():
    model = small()
    result = optimize(model)
    assert model == small() and result.rules == {"drop-identity": 1, "simplify-cast": 1}
    assert_same(model, result.model, [feeds_for(model, {"B": 2})])


def test_every_exported_name_exists():
    assert all(hasattr(optimize_model, name) for name in optimize_model.__all__)
    assert not hasattr(optimize_model, "optimise")


def test_metadata_is_kept_and_ours_is_added():
    model = small()
    model.producer_name, model.model_version, model.doc_string, model.graph.doc_string = "maker", 7, "about", "inner"
    onnx.helper.set_model_props(model, {"licence": "MIT"})
    after = optimize(optimize(model).model, target="onnx").model
    assert (after.producer_name, after.model_version, after.doc_string) == ("maker", 7, "about")
    assert after.graph.doc_string == "inner"
    assert {entry.key: entry.value for entry in after.metadata_props} == {
        "licence": "MIT",
        "optimize_model.oldest_runtime": "1.19",
        "optimize_model.oldest_runtime_reason": "the oldest supported version",
        "optimize_model.target": "onnx",
        "optimize_model.version": optimize_model.__version__,
    }


def recognizer():
    body = "u = Unsqueeze(input_values, axis) c = Conv(u, w) i = Identity(c) logits = Relu(i)"
    text = f"g (float[B,N] input_values) => (float[B,4,M] logits) {{ {body} }}"
    return model_of(text, axis=np.array([1]), w=(4, 1, 3))


FAMILIES = {
    "bert": ["bert-dynamo-sdpa-op20", "vit-dynamo-sdpa-op20"],
    "gpt": ["gpt2-optimum-eager-op14", "llama-dynamo-sdpa-op20"],
    "bart": ["bart-optimum-sdpa-op18-decoder_merged", "t5-optimum-eager-op18-decoder_with_past"],
    "vae": ["vae_decoder-dynamo-sdpa-op18"],
    "speech": [recognizer],
    "other": [small],
}


def test_every_family_has_a_model():
    assert set(FAMILIES) == {found.name for found in vars(handlers).values() if isinstance(found, handlers.Handler)}


@pytest.mark.parametrize(("family", "model"), [(name, model) for name, models in FAMILIES.items() for model in models])
def test_each_family_is_detected_and_a_second_run_changes_no_byte(family, model, tmp_path):
    source = model() if callable(model) else EXPORTS / f"{model}.onnx"
    first = optimize(source, once := tmp_path / "once.onnx", verify=False)
    second = optimize(once, twice := tmp_path / "twice.onnx", verify=False)
    assert (first.model_type, first.shortfalls) == (second.model_type, second.shortfalls) == (family, [])
    assert first.after.nodes < first.before.nodes
    assert twice.read_bytes() == once.read_bytes()


def test_a_scaled_layer_leaves_nothing_for_a_second_run():
    body = "p = MatMul(x, w) q = Add(p, b) r = Mul(q, scale) s = Add(x, r) y = LayerNormalization(s, gain, shift)"
    vectors = dict.fromkeys(("b", "scale", "gain", "shift"), (8,))
    model = model_of(f"g (float[B,S,8] x) => (float[B,S,8] y) {{ {body} }}", w=(8, 8), **vectors)
    assert optimized(model).ops == {"MatMul": 1, "SkipLayerNormalization": 1}


def test_wrong_hints_give_warnings_and_the_same_model():
    right = optimize(BERT, verify=False)
    ((heads, hidden),) = right.attention.heads
    assert optimize(BERT, num_heads=heads, hidden_size=hidden, verify=False).warnings == []
    wrong = optimize(BERT, model_type="GPT-NeoX", num_heads=11, hidden_size=13, verify=False)
    assert wrong.model == right.model and wrong.model_type == "gpt"
    assert wrong.warnings == [
        f"--num-heads is 11, but the graph says {heads}; the graph wins, so leave the flag out",
        f"--hidden-size is 13, but the graph says {hidden}; the graph wins, so leave the flag out",
    ]


def test_require_fused_writes_nothing_and_keeps_the_result(tmp_path):
    with pytest.raises(NotFusedError, match="1 of 1 attention blocks left") as caught:
        optimize(unfusable(), tmp_path / "out.onnx", require_fused=True)
    assert caught.value.result.verification.status == "passed" and listing(tmp_path) == []


def test_only_a_transformer_needs_attention_to_be_fully_optimized():
    assert optimize(small(), require_fused=True).model_type == "other"
    with pytest.raises(NotFusedError, match="no fused attention operator"):
        optimize(small(), model_type="bert", require_fused=True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"model_type": "brt"}, "unknown model type 'brt'"),
        ({"target": "tpu"}, "unknown target"),
        ({"options": FusionOptions(disable=["gelu", "nothing"])}, "no rule is called 'nothing'"),
        ({"options": FusionOptions(disable="gelu")}, "collection of names"),
        ({"options": FusionOptions(quantize="int3")}, "give int8"),
        ({"options": FusionOptions(disable=["plain-matmul"])}, "no rule is called"),
        ({"options": FusionOptions(enable=["gelu"])}, "cannot enable"),
        ({"options": FusionOptions(enable=["lift-conv"], disable=["lift-conv"])}, "both enabled and disabled"),
        ({"options": FusionOptions(last_token_logits=True, assume_right_padding=True)}, "does not go with"),
        ({"options": FusionOptions(opset=3)}, "11 or more"),
    ],
)
def test_wrong_choices_are_refused_before_anything_is_read(arguments, cause):
    with pytest.raises(OptionError, match=cause):
        optimize("missing.onnx", **arguments)


def test_an_opset_that_is_too_new(monkeypatch):
    with pytest.raises(InputError, match=r"has opset 99, .* export it with a lower opset"):
        optimize(small(99), verify=False)
    assert 23 <= newest_opset() <= onnx.defs.onnx_opset_version()
    monkeypatch.setattr("optimize_model.search.original.newest_opset", lambda: 20)
    with pytest.raises(InputError, match="ONNX Runtime loads 20 at most"):
        optimize(small(21))
    assert optimize(small(21), verify=False).after.opset == 21


# Those of GenAI take a folder, so they have tests of their own.
@pytest.mark.parametrize("name", sorted(tradeoffs.TRADEOFFS.keys() - {"genai", "kv_cache", "speculate"}))
def test_the_report_has_a_line_for_an_option_unless_its_pass_is_disabled(name):
    options = FusionOptions(**{name: {"quantize": "int8"}.get(name, True)})
    source = {"last_token_logits": EXPORTS / "gpt2-optimum-eager-op14.onnx", "dynamic_axes": BERT}.get(name) or small()
    run = partial(optimize, source, verify=False, target="cuda" if name == "qordered" else "cpu")
    assert tradeoffs.flag(name) in run(options=options).changes
    for own in tradeoffs.TRADEOFFS[name].passes:
        without = run(options=replace(options, disable=[own]))
        assert without.changes == {} and without.model == run(options=FusionOptions(disable=[own])).model


def test_every_switch_says_what_it_gives_up():
    assert {field.name for field in fields(FusionOptions) if field.default is False} <= tradeoffs.TRADEOFFS.keys()


@pytest.mark.parametrize(
    ("options", "passes"), [({"float16": True}, True), ({"float16": True, "disable": ["float16"]}, False), ({}, False)]
)
def test_only_a_lossy_pass_that_runs_widens_the_tolerance(options, passes, monkeypatch):
    rules = RuleSet()
    rules.on("Relu", name="slightly-off")(lambda g, node: g.LeakyRelu(node.inputs[0], alpha=0.005))
    monkeypatch.setattr(table, "SAVINGS", rules)
    assert ("slightly-off" in optimize(small(), options=FusionOptions(**options)).rules) is passes


def test_own_samples_are_verified_and_timed(tmp_path):
    np.savez(tmp_path / "own.npz", x=np.ones((5, 32), np.float32))
    result = optimize(small(), sample_inputs=tmp_path / "own.npz", benchmark=True, dry_run=True)
    assert result.verification.samples == optimize(small()).verification.samples + 1
    assert result.timing.workload == "the inputs in own.npz" and result.model is None


def test_without_a_runtime_the_result_is_written_and_called_unverified(tmp_path):
    script = "import sys; sys.modules['onnxruntime'] = None; from optimize_model.cli import main; main()"
    arguments = [save(small(), tmp_path / "in.onnx"), tmp_path / "out.onnx", "-q", "--benchmark"]
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True)
    assert "unverified: ONNX Runtime is not installed: install optimize-model[cpu]" in done.stderr
    assert "not timed" in done.stderr and listing(tmp_path) == ["in.onnx", "out.onnx"]

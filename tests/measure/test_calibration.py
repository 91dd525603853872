"""Calibrated models are judged here on samples that the product never saw, without its own measuring."""

from collections import Counter

import numpy as np
import onnx
import pytest
from data_files import archives, export, text_file, with_words
from harness import SIZES, all_nodes, codes, feeds_for, model_of, rewritten, session_of

from optimize_model import FusionOptions, optimize
from optimize_model.measure.calibration import observer
from optimize_model.passes.quantize import schemes

LOUD = np.where(np.arange(72) % 24, 1, 40).astype(np.float32)
CACHE = (", float[B,2,P,4] past_key", ", float[B,2,P,4] present_key", "present_key = Neg(past_key)")
LLAMA = "llama-optimum-sdpa-op18"


def calibrated(model, data, quantize="int8", target="cpu", runtime=None, **options):
    result = optimize(
        model, data=data, target=target, runtime=runtime, options=FusionOptions(quantize=quantize, **options)
    )
    assert result.verification.status == "passed"
    onnx.checker.check_model(result.model, full_check=True)
    return result


def random_data(model, folder, **sizes):
    return archives(folder / "data", [feeds_for(model, {"B": 1, "S": 60 + number, **sizes}) for number in range(8)])


def error(before, after, sizes=SIZES):
    """The largest relative RMS error of the first output."""
    feeds, sessions = [feeds_for(before, size) for size in sizes], (session_of(before), session_of(after))
    pairs = [[session.run(None, fed)[0] for session in sessions] for fed in feeds]
    assert all(want.shape == got.shape for want, got in pairs)
    return max(np.linalg.norm(want - got) / np.linalg.norm(want) for want, got in pairs)


def operators(result):
    return Counter(node.op_type for node in all_nodes(result.model.graph))


def only(monkeypatch, scheme):
    monkeypatch.setattr(observer, "offered_schemes", lambda *_, **__: [scheme])


def loud_layer(body="p = MatMul(n, w) y = Add(p, b)", outputs=""):
    """A few inputs are loud and off centre, and their weights small, as in trained transformers."""
    weight = np.random.default_rng(1).normal(size=(72, 600)).astype(np.float32) / LOUD[:, None]
    text = f"g (float[B,S,72] x) => (float[B,S,600] y{outputs}) {{ n = LayerNormalization(x, gain, shift) {body} }}"
    return model_of(text, gain=LOUD, shift=3 * LOUD - 3, w=weight, b=(600,))


@pytest.mark.parametrize("target", ["cpu", "onnx"])
def test_smoothing_goes_into_the_norm_and_beats_plain_int8(tmp_path, target):
    model = loud_layer()
    result = calibrated(model, random_data(model, tmp_path), target=target)
    assert error(model, result.model) < error(model, rewritten(model, target, quantize="int8").model) / 5
    assert target != "cpu" or operators(result) == {"LayerNormalization": 1, "DynamicQuantizeMatMul": 1}


def test_a_norm_that_something_else_reads_keeps_its_values(tmp_path):
    model = loud_layer(outputs=", float[B,S,72] n")
    result, feeds = calibrated(model, random_data(model, tmp_path)), feeds_for(model, SIZES[1])
    np.testing.assert_allclose(*(session_of(side).run(["n"], feeds)[0] for side in (model, result.model)), atol=1e-4)
    assert error(model, result.model) < 0.02


@pytest.mark.parametrize("target", ["cpu", "onnx"])
@pytest.mark.parametrize(
    "scheme", [schemes.PER_BATCH, schemes.PER_TOKEN, schemes.BLOCKS_8[32], schemes.BLOCKS_4[16]], ids=str
)
def test_each_form_computes_the_product_and_the_lookup_of_a_tied_table(tmp_path, monkeypatch, scheme, target):
    only(monkeypatch, scheme)
    is_tied = scheme.bits == 8 or target == "cpu"
    table = "table" if is_tied else "other"
    body = f"e = Gather({table}, input_ids) h = Mul(e, loud) t = Transpose(table) y = MatMul(h, t)"
    text = f"g (int64[B,S] input_ids{CACHE[0]}) => (float[B,S,300] y{CACHE[1]}) {{ {body} {CACHE[2]} }}"
    model = model_of(text, table=(300, 72), loud=LOUD, **({} if is_tied else {"other": (200, 72)}))
    result = calibrated(model, random_data(model, tmp_path), f"int{scheme.bits}", target)
    assert any(str(scheme) in note for note in result.notes)
    assert error(model, result.model) < (0.03 if scheme.bits == 8 else 0.2)
    assert not is_tied or result.after.size < 300 * 72 * 2


@pytest.mark.parametrize("scheme", [schemes.PER_BATCH, schemes.PER_TOKEN], ids=str)
@pytest.mark.parametrize("up", ["u = MatMul(x, w)", "p = MatMul(x, w) u = Add(p, loud)"])
def test_a_gated_mlp_is_smoothed_in_its_up_projection_unless_that_has_a_bias(tmp_path, monkeypatch, scheme, up):
    only(monkeypatch, scheme)
    rng, body = np.random.default_rng(0), f"{up} t = Tanh(x) h = Mul(t, u) y = MatMul(h, v)"
    w, v = (rng.normal(size=(72, width)).astype(np.float32) for width in (72, 600))
    model = model_of(
        f"g (float[B,S,72] x) => (float[B,S,600] y) {{ {body} }}", w=w * LOUD, v=v / LOUD[:, None], loud=LOUD
    )
    result = calibrated(model, random_data(model, tmp_path))
    assert error(model, result.model) < 0.03
    assert "Add" in up or operators(result)["Mul"] == 1 + 2 * (scheme == schemes.PER_TOKEN)


def test_per_token_ranges_spare_the_rows_beside_a_huge_one(tmp_path, monkeypatch):
    only(monkeypatch, schemes.PER_TOKEN)
    model = model_of("g (float[B,S,72] x) => (float[B,S,600] y) { y = MatMul(x, w) }", w=(72, 600))
    session, feeds = session_of(calibrated(model, random_data(model, tmp_path)).model), feeds_for(model, SIZES[1])
    feeds["x"][0, :2] *= np.float32([[1e4], [0]])
    (want,), (got,) = session_of(model).run(None, feeds), session.run(None, feeds)
    assert np.all(np.linalg.norm(want - got, axis=-1) <= 0.03 * np.linalg.norm(want, axis=-1))
    assert session.run(None, feeds_for(model, {"S": 0}))[0].shape == (3, 0, 600)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("gpt2-optimum-eager-op14", {"quantize": "int4", "last_token_logits": True, "runtime": "1.19"}),
        (LLAMA, {"quantize": "int4", "target": "cuda", "float16": True}),
        ("bert-optimum-eager-op14", {"remove_padding": True}),
        ("bart-optimum-sdpa-op18-decoder_merged", {}),
    ],
)
def test_calibration_reaches_every_weight_of_an_export(tmp_path, name, arguments):
    export(tmp_path, "bart-optimum-sdpa-op18-encoder", "encoder_model.onnx")
    result = calibrated(export(tmp_path, name, decoder_start_token_id=2), text_file(tmp_path, 8), **arguments)
    assert "quantized" in codes(result) and "weights-uncalibrated" not in codes(result)
    assert result.accuracy.loss < (0.1 if arguments.get("quantize") == "int4" else 0.01)


def test_a_decoder_for_the_web_gets_no_product_that_is_slower_there_than_floats(tmp_path):
    found = operators(calibrated(export(tmp_path, LLAMA), text_file(tmp_path, 8), target="web"))
    assert found["MatMul"] and not any("MatMul" in name for name in found.keys() - {"MatMul"})


def test_int4_without_data_calibrates_on_the_models_own_text_and_replays(tmp_path):
    with_words((model := export(tmp_path / "export", LLAMA)).parent)
    report, first, again = (tmp_path / name for name in ("report.json", "first.onnx", "again.onnx"))
    result = optimize(model, first, options=FusionOptions(quantize="int4"), report=report, verify=False)
    assert result.config.calibrated and "int4-uncalibrated" not in codes(result)
    optimize(model, again, config=report, verify=False)
    assert again.read_bytes() == first.read_bytes()


def test_a_model_that_draws_noise_calibrates_to_the_same_bytes(tmp_path):
    body = "r = RandomNormalLike(x) n = Add(x, r) y = MatMul(n, w)"
    model = model_of(f"g (float[B,S,72] x) => (float[B,S,600] y) {{ {body} }}", w=(72, 600))
    data = random_data(model, tmp_path)
    first, second = (calibrated(model, data) for _ in range(2))
    assert first.model == second.model and operators(first)["RandomNormalLike"] and 0 < first.accuracy.loss < 0.03


def test_a_weight_in_a_branch_on_the_data_is_rounded_without_it(tmp_path):
    body = """p = MatMul(x, u) m = ReduceSum<keepdims=0>(x) z = Constant<value=float{0}>() c = Less(m, z) y = If(c) <
        then_branch = a () => (float[B,S,40] q) { q = MatMul(p, v) },
        else_branch = b () => (float[B,S,40] r) { r = Neg(p) }>"""
    model = model_of(f"g (float[B,S,40] x) => (float[B,S,40] y) {{ {body} }}", u=(40, 40), v=(40, 40))
    result = calibrated(model, random_data(model, tmp_path))
    assert "weights-uncalibrated" in codes(result) and error(model, result.model) < 0.04


@pytest.mark.parametrize("target", ["cpu", "cuda", "onnx", "web"])
def test_int4_without_data_keeps_the_output_layer_at_8_bits(target):
    body = "e = Gather(table, input_ids) h = MatMul(e, w) t = Transpose(table) y = MatMul(h, t)"
    text = f"g (int64[B,S] input_ids{CACHE[0]}) => (float[B,S,300] y{CACHE[1]}) {{ {body} {CACHE[2]} }}"
    model = model_of(text, table=(300, 72), w=(72, 72))
    result = rewritten(model, target, quantize="int4")
    output_layer = "for storage only" if target == "web" else "in blocks of 32"
    assert f"quantized weights: 1 int8 {output_layer}, 1 int4 in blocks of 32" in result.notes
    assert "int4-uncalibrated" in result.codes and 0.02 < error(model, result.model) < 0.15


def test_int4_gives_an_encoder_int8_and_says_so():
    result = rewritten(loud_layer(), quantize="int4")
    assert result.ops["MatMulIntegerToFloat"] and "int4-for-decoders" in result.codes


def network(body, **weights):
    rng, arrays = np.random.default_rng(0), {}
    for name, shape in weights.items():
        sizes = np.logspace(-1, 0, shape[0]).reshape(-1, *[1] * (len(shape) - 1))
        arrays[name] = (rng.normal(size=shape) * sizes / np.sqrt(np.prod(shape[1:]))).astype(np.float32)
    return model_of(f"g (float[B,64,H,W] x) => (float[B,C,M,N] y) {{ {body} }}", **arrays)


def convolved(model, folder, **arguments):
    data = archives(folder / "data", [feeds_for(model, {"B": 2, "H": 16, "W": 16 + number}) for number in range(8)])
    result = calibrated(model, data, **arguments)
    assert error(model, result.model, [{"B": 1, "H": 6, "W": 9}, {"B": 3, "H": 12, "W": 4}]) < 0.05
    return operators(result)


RESIDUAL = """a = Conv<pads=[1,1,1,1]>(x, u, bias) r = Relu(a) p = MaxPool<kernel_shape=[2,2]>(r)
    b = Conv<pads=[1,1,1,1], group=2>(p, v) s = Add(b, {term}) t = Relu(s) y = Conv<strides=[2,2]>(t, w)"""
KERNELS = {"u": (64, 64, 3, 3), "bias": (64,), "v": (64, 32, 3, 3), "w": (128, 64, 2, 2)}


def test_tensors_stay_integers_through_relu_pooling_and_a_residual(tmp_path):
    found = convolved(network(RESIDUAL.format(term="p"), **KERNELS), tmp_path)
    assert (found["QLinearConv"], found["Relu"], found["QuantizeLinear"], found["DequantizeLinear"]) == (3, 0, 2, 3)


def test_a_sum_with_a_float_term_is_computed_in_floats(tmp_path):
    body = RESIDUAL.format(term="f").replace("s = Add", "f = Tanh(p) s = Add")
    found = convolved(network(body, **KERNELS), tmp_path)
    assert (found["QLinearConv"], found["Relu"]) == (3, 1)


def test_a_relu_stays_where_its_input_is_read_too(tmp_path):
    found = convolved(network("a = Conv(x, u) r = Relu(a) y = Concat<axis=1>(a, r)", u=(128, 64, 3, 3)), tmp_path)
    assert (found["QLinearConv"], found["Relu"]) == (1, 1)


@pytest.mark.parametrize(("mode", "first"), [("nearest", "QuantizeLinear"), ("linear", "Resize")])
def test_pixels_are_repeated_as_integers_but_interpolated_as_floats(tmp_path, mode, first):
    body = f'f = Constant<value=float[4]{{1,1,2,2}}>() r = Resize<mode="{mode}">(x, , f) y = Conv(r, u)'
    model = network(body, u=(128, 64, 3, 3))
    assert next(name for name in convolved(model, tmp_path) if name in ("QuantizeLinear", "Resize")) == first


def test_a_1d_convolution_with_an_odd_number_of_channels(tmp_path):
    weight = np.random.default_rng(0).normal(size=(256, 63, 5)).astype(np.float32)
    model = model_of("g (float[B,63,W] x) => (float[B,256,N] y) { y = Conv<pads=[2,2]>(x, w) }", w=weight)
    result = calibrated(model, random_data(model, tmp_path, W=200))
    assert operators(result)["QLinearConv"] and error(model, result.model, [{"B": 1, "W": 7}, {"B": 3, "W": 40}]) < 0.04
    (codes,) = (found for found in map(onnx.numpy_helper.to_array, result.model.graph.initializer) if found.ndim == 3)
    assert np.abs(codes).max() == 64


def test_convolutions_stay_in_floats_on_cuda_and_without_data(tmp_path):
    model = network("y = Conv(x, u)", u=(128, 64, 3, 3))
    assert not convolved(model, tmp_path, target="cuda")["QLinearConv"]
    assert "convolutions-in-floats" in rewritten(model, quantize="int8").codes


def test_outputs_at_padding_do_not_fail_a_calibrated_model(tmp_path):
    """Any rounding scrambles this model's padding, and barely moves its real tokens."""
    text = """g (int64[B,S] input_ids, int64[B,S] attention_mask) => (float[B,S,24] last_hidden_state) {
        e = Gather(table, input_ids) y = MatMul(e, w) loud = Mul(y, big) wave = Sin(loud) noise = Mul(wave, big)
        real = Cast<to=9>(attention_mask) rows = Unsqueeze(real, last) last_hidden_state = Where(rows, y, noise) }"""
    model = model_of(text, table=(40, 72), w=(72, 24), big=np.float32([1e3]), last=np.int64([2]))
    onnx.save(model, path := export(tmp_path, LLAMA))
    assert calibrated(path, text_file(tmp_path)).accuracy.figures["cosine"] > 0.999

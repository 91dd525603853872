"""An int8 KV cache, a window's own buffer, and logits for short runs. Each reads a text in pieces, bound in place."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from attention_graphs import REAL, hiding
from decoder_graphs import CAUSAL, COUNTED, EMBEDDED, WINDOWED, decoder, empty_caches, rope
from harness import EXPORTS, rewritten, session_of

from optimize_model.measure.kv_peaks import kv_peaks
from optimize_model.models.decoders import CAPACITY, LONGEST_RUN
from optimize_model.models.roles import read_signature
from optimize_model.passes.kv_cache import buffers
from optimize_model.runtime.feeds import Sample
from optimize_model.storage import load_model

TEXT = np.random.default_rng(1).integers(3, 40, (2, 64))
# A prompt, a step, the longest run of guesses, a second prompt, a step and a short run.
ENDS = (20, 21, 21 + LONGEST_RUN, 58, 59, 64)
LLAMA = EXPORTS / "llama-optimum-sdpa-op18.onnx"


def feeds_of(session, text, start=0):
    positions = np.tile(np.arange(start, text.shape[1]), (len(text), 1))
    feeds = {"input_ids": text[:, start:].copy(), "attention_mask": text**0, "position_ids": positions}
    return {spec.name: feeds[spec.name] for spec in session.get_inputs() if spec.name in feeds}


def in_one_run(model, text=TEXT):
    session = session_of(model)
    return session.run(None, feeds_of(session, text) | empty_caches(session, len(text)))


def in_pieces(model, window_capacity=64):
    """The logits of each piece."""
    session, pieces = session_of(model), []
    caches = {
        spec.name: ort.OrtValue.ortvalue_from_numpy(
            np.full(
                (len(TEXT), spec.shape[1], 64 if spec.shape[2] == CAPACITY else window_capacity, spec.shape[3]),
                7,
                "i1" if "int8" in spec.type else "f4",
            )
        )
        for spec in session.get_inputs()
        if "past" in spec.name
    }
    for start, end in zip((0, *ENDS), ENDS):
        binding = session.io_binding()
        for name, array in feeds_of(session, TEXT[:, :end], start).items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("logits")
        for name, buffer in caches.items():
            binding.bind_ortvalue_input(name, buffer)
            binding.bind_ortvalue_output(name.replace("past_key_values", "past").replace("past", "present"), buffer)
        session.run_with_iobinding(binding)
        pieces.append(binding.get_outputs()[0].numpy())
    return pieces


def error(model, result, **settings):
    """The relative RMS error of the worst piece."""
    want = in_one_run(model)[0][:, np.array(ENDS) - 1]
    got = np.stack([piece[:, -1] for piece in in_pieces(result.model, **settings)], axis=1)
    return np.linalg.norm(got - want, axis=(0, 2)).max() / np.linalg.norm(want, axis=(0, 2)).mean()


def in_int8(model, length=24, **options):
    """Calibrated on other and shorter texts than `TEXT`."""
    texts = np.random.default_rng(0).integers(3, 40, (4, 240 // length, length))
    samples = [Sample("text", {"input_ids": ids}) for ids in texts]
    peaks = kv_peaks(model, read_signature(load_model(model)), samples)
    return rewritten(model, genai=True, context_length=64, kv_cache="int8", kv_peaks=peaks, **options)


def tilted():
    bias = "far = Cast<to=1>(ahead); tilt = Mul(far, P4x1x1); tilted = Add(dots, tilt);"
    return decoder(
        f"{REAL} {CAUSAL} seen = And(earlier, real); {bias} m = Where(seen, 0.0, -1e30); s = Add(tilted, m);"
    )


INT8 = {
    "RoPE in the kernel": lambda: onnx.load(LLAMA),
    "RoPE before it, and padded heads": lambda: decoder(turn=COUNTED + rope(12), size=12),
    "ALiBi": tilted,
}


@pytest.mark.parametrize("case", INT8)
def test_an_int8_cache_is_near_the_original_in_prompts_runs_and_steps(case):
    result = in_int8(model := INT8[case]())
    types = {value.type.tensor_type.elem_type for value in result.model.graph.input if "past" in value.name}
    assert (types, result.blocks.fused) == ({onnx.TensorProto.INT8}, result.ops["If"])
    assert 1e-4 < error(model, result) < 0.05  # rounding moves keys by 1%, and these softmaxes are sharp


@pytest.mark.parametrize("case", [*INT8, "a window"])
def test_with_enough_heads_the_untiled_kernel_gives_the_same(case, monkeypatch):
    def has_sinks(result):
        nodes = ir.from_proto(result.model).graph.all_nodes()
        return any(any(node.inputs[11:12]) for node in nodes if node.op_type == "GroupQueryAttention")

    tiled = in_int8(model := INT8[case]() if case in INT8 else decoder(WINDOWED))
    monkeypatch.setattr(buffers, "_ENOUGH_HEADS", 4)
    untiled = in_int8(model)
    assert (has_sinks(tiled), has_sinks(untiled)) == (False, True)
    for got, want in zip(in_pieces(untiled.model), in_pieces(tiled.model), strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * np.abs(want).max())


def test_the_peaks_are_those_of_all_samples():
    model = decoder()
    samples = [Sample("text", {"input_ids": TEXT[row, None]}) for row in range(len(TEXT))]
    peaks = kv_peaks(model, read_signature(load_model(model)), samples)
    for found, cache in zip(peaks.values(), in_one_run(model)[1:], strict=True):
        np.testing.assert_allclose(found, np.abs(cache).max(axis=(0, 2)), rtol=1e-5)


@pytest.mark.parametrize("size", [16, 12], ids=["in the kernel", "before it"])
def test_a_loud_key_channel_costs_the_others_nothing_wherever_rope_turns_it(size):
    """Calibration sees only the first two positions, at which the slowest pair has hardly turned."""
    loud, half = np.ones(size, np.float32), size // 2
    loud[0] = 300
    quiet = np.where(np.arange(size) % half, 1, 1 / 300)
    turn = f"q_soft = Mul(q_flat, {quiet.tolist()}); k_loud = Mul(k_flat, {loud.tolist()});"
    turning = rope(size).replace("q_flat", "q_soft").replace("k_flat", "k_loud")
    model = decoder(turn=turn + COUNTED + turning.replace(f"P{half}", str([0.025] + [1.0] * (half - 1))), size=size)
    assert error(model, in_int8(model, length=2)) < 0.03


@pytest.mark.parametrize("scheme", [None, "int8-token"])
def test_quantized_projections_take_the_smoothing_into_their_scales(scheme):
    model = decoder(embed=EMBEDDED, turn=COUNTED + rope())
    options = {"quantize": "int8", "scheme": scheme}
    result, in_floats = in_int8(model, **options), rewritten(model, genai=True, context_length=64, **options)
    assert error(model, result) < error(model, in_floats) + 0.02
    fused = [node for node in result.model.graph.node if node.op_type == "Mul"]
    widths = {
        tuple(tensor.dims) for tensor in result.model.graph.initializer if any(tensor.name in n.input for n in fused)
    }
    assert (8 * 16,) not in widths


def test_a_cache_that_is_copied_or_a_runtime_without_the_kernel_keeps_floats():
    model = decoder()
    for options in ({"disable": ["attention"]}, {"runtime": "1.26"}):
        result = in_int8(model, **options)
        assert ("kv-cache-stays-float" in result.codes, result.ops["ScatterND"]) == (True, 0)


@pytest.mark.parametrize("capacity", [3, 5])
def test_a_windows_buffer_holds_no_more_than_the_window(capacity):
    model = decoder(WINDOWED)
    exact = rewritten(model, genai=True, context_length=64, enable=["window-buffers"])
    assert error(model, exact, window_capacity=capacity) < 2e-5
    assert error(model, in_int8(model), window_capacity=capacity) < 0.03


def test_a_buffer_stays_whole_for_speculation_and_without_a_window():
    assert "window-buffers" not in in_int8(decoder(WINDOWED), speculate=True).codes
    assert "window-buffers" not in in_int8(decoder(WINDOWED), disable=["window-buffers"]).codes
    assert "window-buffers" not in rewritten(decoder(), genai=True, enable=["window-buffers"]).codes


@pytest.mark.parametrize(
    "make", [lambda: onnx.load(LLAMA), lambda: decoder(CAUSAL + hiding("earlier"), mask=False)], ids=["mask", "none"]
)
def test_a_short_run_gets_logits_for_each_token_and_a_prompt_repeats_its_last(make):
    model = make()
    want, result = in_one_run(model)[0], rewritten(model, genai=True, context_length=64, speculate=True)
    session = session_of(result.model)
    if "kv-buffer-shared" in result.codes:
        found = zip((0, *ENDS), ENDS, in_pieces(result.model))
    else:
        runs = (feeds_of(session, TEXT[:, :end]) | empty_caches(session, 2) for end in (LONGEST_RUN, LONGEST_RUN + 1))
        found = ((0, feeds["input_ids"].shape[1], session.run(None, feeds)[0]) for feeds in runs)
    for start, end, got in found:
        expected = want[:, start:end] if end - start <= LONGEST_RUN else want[:, [end - 1] * (end - start)]
        np.testing.assert_allclose(got, expected, rtol=0, atol=2e-5 * np.abs(want).max())

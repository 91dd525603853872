"""The decode loop, against runs of the whole text that use no cache and no batch."""

import shutil

import numpy as np
import onnx
import pytest
from decoder_graphs import decoder, greedy
from harness import EXPORTS, session_of

from optimize_model import FusionOptions, optimize
from optimize_model.models.export import Export, exports_among
from optimize_model.runtime import decoding
from optimize_model.runtime.loaded_export import Encoded, LoadedExport
from optimize_model.runtime.process import process
from optimize_model.runtime.session import Held

LLAMA = EXPORTS / "llama-optimum-sdpa-op18.onnx"
PROMPTS = [[5, 9, 3, 7, 11], [6, 4], [12, 3, 3]]
TOKENS = np.random.default_rng(0).integers(3, 40, (3, 23))


def started(source, shipped=None, capacity=32):
    export = Export.of(source)
    loaded = LoadedExport(export, {export.parts[0]: shipped} if shipped else {})
    return loaded.decoding(loaded.routes[0], Encoded({}, {}), capacity)


def followed(run, tokens, start):
    pieces = list(run.follow(tokens, start))
    assert [place + at for place, logits in pieces for at in range(logits.shape[1])] == [*range(start, tokens.shape[1])]
    return np.concatenate([logits for _, logits in pieces], axis=1)


def whole_text_logits(model, tokens, start):
    return np.array([[greedy(model, row[:end], 1)[1][0] for end in range(start, len(row))] for row in tokens])


@pytest.fixture(scope="module")
def expected():
    return whole_text_logits(onnx.load(LLAMA), TOKENS[:, :9], 4)


def test_prompts_of_different_lengths_get_the_tokens_that_each_gets_alone():
    model = onnx.load(LLAMA)
    assert started(LLAMA).write(PROMPTS, 4) == [prompt + greedy(model, prompt, 4)[0] for prompt in PROMPTS]


def test_a_text_stops_at_its_end_token_and_a_gap_in_a_prompt_is_filled():
    model = decoder()
    written = greedy(model, [5, 9], 3)[0]
    assert started(model).write([[5, 9]], 9, ends=[written[1]]) == [[5, 9, *written[: written.index(written[1]) + 1]]]
    filled = [5, 9, written[0], 30]
    assert started(model).write([[5, 9, None, 30]], 2) == [filled + greedy(model, filled, 2)[0]]


@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [
        ({}, 1e-4),
        ({"last_token_logits": True, "input_int32": True}, 1e-4),
        ({"genai": True}, 1e-4),
        ({"float16": True, "float16_io": True}, 3e-2),
    ],
)
def test_any_interface_gives_the_logits_of_every_position(flags, tolerance, expected):
    shipped = optimize(LLAMA, options=FusionOptions(**flags), verify=False).model
    logits = followed(started(LLAMA, shipped), TOKENS[:, :9], 4)
    np.testing.assert_allclose(logits, expected, atol=tolerance * np.abs(expected).max())


def test_no_run_gives_more_logits_than_the_limit(monkeypatch, expected):
    monkeypatch.setattr(decoding, "_MOST_LOGITS", 2 * expected[:, 0].size)
    pieces = [logits for _, logits in started(LLAMA).follow(TOKENS[:, :9], 4)]
    assert max(piece.shape[1] for piece in pieces) == 2
    np.testing.assert_allclose(np.concatenate(pieces, axis=1), expected, atol=1e-3)


def test_a_merged_decoder_keeps_the_first_steps_cross_attention_cache_and_the_encoders_mask(tmp_path):
    for name, stem in (("encoder", "encoder_model"), ("decoder_merged", "decoder_model_merged")):
        shutil.copy(EXPORTS / f"bart-optimum-sdpa-op18-{name}.onnx", tmp_path / f"{stem}.onnx")
    (export,) = exports_among(sorted(tmp_path.iterdir()))
    source = {"input_ids": TOKENS[:, :7], "attention_mask": (np.arange(7) < np.array([[7], [3], [5]])).astype(np.int64)}
    loaded = LoadedExport(export)
    logits = followed(loaded.decoding(loaded.routes[0], loaded.encode(source), 6), TOKENS[:, :6], 1)

    encoder, merged = (session_of(onnx.load(tmp_path / f"{s}.onnx")) for s in ("encoder_model", "decoder_model_merged"))
    caches = [spec for spec in merged.get_inputs() if "past" in spec.name]
    feeds = {spec.name: np.zeros((3, spec.shape[1], 0, spec.shape[3]), np.float32) for spec in caches} | {
        "input_ids": TOKENS[:, :5],
        "encoder_hidden_states": encoder.run(None, source)[0],
        "encoder_attention_mask": source["attention_mask"],
        "use_cache_branch": np.array([False]),
    }
    np.testing.assert_allclose(logits, merged.run(["logits"], feeds)[0], atol=1e-3)


def test_caches_stay_in_the_runtimes_process_until_nobody_holds_them():
    (run := started(LLAMA)).feed(TOKENS)
    cache = next(iter(run.carried.values()))
    assert isinstance(cache, Held) and np.asarray(cache).shape == cache.shape and cache.shape[2] == TOKENS.shape[1]
    key = cache.key
    del run, cache
    assert key in process().dropped


def test_sampling_follows_the_distribution():
    shares = np.array([0.6, 0.0001, 0.1, 0.2999])
    drawn = decoding.sampler()(np.tile(np.log(shares) + 50, (4000, 1)).astype(np.float32))
    np.testing.assert_allclose(np.bincount(drawn, minlength=4) / 4000, shares, atol=0.025)

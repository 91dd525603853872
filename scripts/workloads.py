"""What benchmark.py times: a model, the inputs it is fed and the flags it is optimized with."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime as ort

Feeds = dict[str, np.ndarray]
MERGED_DECODER = "decoder_model_merged.onnx"


@dataclass(frozen=True)
class Model:
    """A file of export_models.py, and what ONNX Runtime's optimizer needs to be told about it."""

    file: str
    ort_type: str
    heads: int = 0
    hidden: int = 0
    is_chaotic: bool = False  # rounding alone changes its waveform


@dataclass(frozen=True)
class Workload:
    name: str
    model: Model
    feeds: Callable[[Path], Feeds]  # given the original; may hold more than the model takes
    flags: tuple[str, ...] = ()
    published: str = ""  # a file from the model's publisher that competes in this row

    @property
    def label(self) -> str:
        return f"{self.name} {' '.join(self.flags)}".strip()

    @property
    def quantized(self) -> bool:
        return "--quantize" in self.flags


def accepted(session: ort.InferenceSession, feeds: Feeds) -> Feeds:
    return {spec.name: feeds[spec.name] for spec in session.get_inputs()}


def noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def token_ids(batch: int, length: int) -> np.ndarray:
    return np.random.default_rng(length).integers(1000, 10_000, (batch, length), np.int64)


def text(lengths: list[int], _: Path) -> Feeds:
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    return {"input_ids": token_ids(*mask.shape) * mask, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}


def array(name: str, shape: tuple[int, ...], _: Path) -> Feeds:
    return {name: noise(*shape)}


def phonemes(count: int) -> np.ndarray:
    """Seeded letters of the Latin alphabet, counted from 0."""
    return np.random.default_rng(0).integers(0, 24, (1, count), np.int64)


def kokoro_sentence(_: Path) -> Feeds:
    return {"input_ids": 50 + phonemes(50), "style": 0.1 * noise(1, 256), "speed": np.ones(1, np.float32)}


def piper_sentence(_: Path) -> Feeds:
    """Piper puts a 0 between phonemes. Its noise is turned off, so that results can be compared."""
    ids = np.zeros((1, 101), np.int64)
    ids[:, 1::2] = 14 + phonemes(50)
    return {"input": ids, "input_lengths": np.array([ids.size]), "scales": np.array([0, 1, 0], np.float32)}


def denoising_step(side: int, _: Path) -> Feeds:
    step = np.array([500], np.float32)
    return {"sample": noise(1, 4, side, side), "timestep": step, "encoder_hidden_states": noise(1, 77, 768)}


def first_pass(session: ort.InferenceSession, length: int) -> Feeds:
    """A decoder's inputs for `length` tokens and an empty cache."""
    feeds = {
        "input_ids": token_ids(1, length),
        "attention_mask": np.ones((1, length), np.int64),
        "position_ids": np.arange(length, dtype=np.int64)[None],
        "use_cache_branch": np.array([False]),
    }
    for spec in session.get_inputs():
        if spec.name.startswith("past_key_values"):
            feeds[spec.name] = np.zeros((1, spec.shape[1], 0, spec.shape[3]), np.float32)
    return feeds


def one_token(past: int) -> Feeds:
    return {
        "input_ids": token_ids(1, 1),
        "attention_mask": np.ones((1, past + 1), np.int64),
        "position_ids": np.array([[past]], np.int64),
        "use_cache_branch": np.array([True]),
    }


def next_step(session: ort.InferenceSession, past: int, context: Feeds) -> Feeds:
    """One more token. The cache is the model's own: on a random one, quantization error would mean nothing."""
    outputs = session.run(None, accepted(session, first_pass(session, past) | context))
    names = [spec.name.replace("present", "past_key_values") for spec in session.get_outputs()]
    return dict(zip(names, outputs)) | context | one_token(past)


def on_cpu(path: Path) -> ort.InferenceSession:
    return ort.InferenceSession(path, providers=["CPUExecutionProvider"])


def prompt(length: int, path: Path) -> Feeds:
    return first_pass(on_cpu(path), length)


def token_after(past: int, path: Path) -> Feeds:
    return next_step(on_cpu(path), past, {})


def token_after_encoder(past: int, source: Callable[[Path], Feeds], path: Path) -> Feeds:
    encoder = on_cpu(path.with_name("encoder_model.onnx"))
    hidden = encoder.run(None, accepted(encoder, source(path)))[0]
    context = {"encoder_hidden_states": hidden, "encoder_attention_mask": np.ones(hidden.shape[:2], np.int64)}
    return next_step(on_cpu(path), past, context)


def hybrid_prompt(length: int, path: Path) -> Feeds:
    """transformers' exporter makes a recurrent layer's count of tokens an input."""
    session = on_cpu(path)
    counters = {spec.name: np.array(0) for spec in session.get_inputs() if not spec.shape}
    return first_pass(session, length) | counters


def hybrid_token_after(past: int, path: Path) -> Feeds:
    prefill = on_cpu(path.with_name("prefill.onnx"))
    outputs = prefill.run(None, accepted(prefill, hybrid_prompt(past, path.with_name("prefill.onnx"))))
    names = ["input." + spec.name.removeprefix("output.") for spec in prefill.get_outputs()]
    return dict(zip(names, outputs)) | one_token(past)


MINILM = Model("minilm/model.onnx", "bert", 12, 384)
MINILM_DYNAMO = Model("minilm-dynamo/model.onnx", "bert", 12, 384)
RERANKER = Model("reranker/model.onnx", "bert", 12, 384)
BERT = Model("bert-base/model.onnx", "bert", 12, 768)
BERT_DYNAMO = Model("bert-base-dynamo/model.onnx", "bert", 12, 768)
DISTILGPT2 = Model("distilgpt2/model.onnx", "gpt2", 12, 768)
SMOLLM2 = Model("smollm2/model.onnx", "gpt2", 9, 576)
GRANITE = Model("granite/model.onnx", "gpt2", 16, 1024)
HYBRID_PREFILL = Model("hybrid/prefill.onnx", "gpt2", 8, 1024)
HYBRID_STEP = Model("hybrid/decode.onnx", "gpt2", 8, 1024)
BART_ENCODER = Model("bart-base/encoder_model.onnx", "bart", 12, 768)
BART_DECODER = Model(f"bart-base/{MERGED_DECODER}", "bart", 12, 768)
WHISPER_ENCODER = Model("whisper-tiny/encoder_model.onnx", "bart", 6, 384)
WHISPER_DECODER = Model(f"whisper-tiny/{MERGED_DECODER}", "bart", 6, 384)
VIT = Model("vit-base/model.onnx", "vit", 12, 768)
VAE = Model("vae/model.onnx", "vae")
UNET = Model("unet/model.onnx", "unet")
RESNET = Model("resnet50/model.onnx", "vit")
WAV2VEC2 = Model("wav2vec2/model.onnx", "bert", 12, 768)
KOKORO = Model("kokoro/model.onnx", "bert", 12, 768, is_chaotic=True)
PIPER = Model("piper/model.onnx", "bert", 2, 192)

PADDED = partial(text, np.linspace(16, 128, 16).round().astype(int).tolist())
PARAGRAPH = partial(text, [128])
AUDIO = partial(array, "input_features", (1, 80, 3000))
INT8 = ("--quantize", "int8")

WORKLOADS = [
    Workload("MiniLM, 1x16", MINILM, partial(text, [16])),
    Workload("MiniLM (dynamo), 1x512", MINILM_DYNAMO, partial(text, [512])),
    Workload("MiniLM, padded 16x128", MINILM, PADDED, ("--remove-padding",)),
    Workload("MiniLM, padded 16x128", MINILM, PADDED, ("--remove-padding", *INT8), "minilm/model_quantized.onnx"),
    Workload("Reranker, padded 16x128", RERANKER, PADDED),
    Workload("Reranker, unpadded 16x128", RERANKER, partial(text, [128] * 16)),
    Workload("BERT-base, 1x128", BERT, PARAGRAPH),
    Workload("BERT-base (dynamo), 1x128", BERT_DYNAMO, PARAGRAPH),
    Workload("DistilGPT2, 128-token prompt", DISTILGPT2, partial(prompt, 128)),
    Workload("DistilGPT2, one token after 128", DISTILGPT2, partial(token_after, 128)),
    Workload("SmolLM2, 256-token prompt", SMOLLM2, partial(prompt, 256), ("--last-token-logits",)),
    Workload("SmolLM2, one token after 512", SMOLLM2, partial(token_after, 512)),
    Workload("SmolLM2, one token after 512", SMOLLM2, partial(token_after, 512), INT8),
    Workload("Granite's experts, 128-token prompt", GRANITE, partial(prompt, 128)),
    Workload("Granite's experts, one token after 128", GRANITE, partial(token_after, 128)),
    Workload("Granite's experts, one token after 128", GRANITE, partial(token_after, 128), INT8),
    Workload("Qwen3.5's widths, 64-token prompt", HYBRID_PREFILL, partial(hybrid_prompt, 64)),
    Workload("Qwen3.5's widths, one token after 64", HYBRID_STEP, partial(hybrid_token_after, 64)),
    Workload("BART-base encoder, 1x128", BART_ENCODER, PARAGRAPH),
    Workload("BART-base decoder, one token after 32", BART_DECODER, partial(token_after_encoder, 32, PARAGRAPH)),
    Workload("Whisper-tiny encoder, 30 s", WHISPER_ENCODER, AUDIO),
    Workload("Whisper-tiny decoder, one token after 32", WHISPER_DECODER, partial(token_after_encoder, 32, AUDIO)),
    Workload("ViT-base, one image", VIT, partial(array, "pixel_values", (1, 3, 224, 224))),
    Workload("VAE decoder, 16x16 latent", VAE, partial(array, "latent_sample", (1, 4, 16, 16))),
    Workload("VAE decoder, 32x32 latent", VAE, partial(array, "latent_sample", (1, 4, 32, 32))),
    Workload("UNet, 32x32 latent", UNET, partial(denoising_step, 32)),
    Workload("ResNet-50, one image", RESNET, partial(array, "pixel_values", (1, 3, 224, 224))),
    Workload("Kokoro, one sentence", KOKORO, kokoro_sentence),
    Workload("Piper, one sentence", PIPER, piper_sentence),
    Workload("wav2vec2, 10 s", WAV2VEC2, partial(array, "input_values", (1, 160_000))),
]

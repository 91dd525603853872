"""The contents of genai_config.json. Names and sizes are read from the optimized models."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from ...models.decoders import CAPACITY, Ports, cannot_run
from ...passes.kv_cache import CONTEXT_LENGTH
from ...targets import Target
from .assembly import template
from .settings import Settings

DECODER, ENCODER = "model.onnx", "encoder.onnx"
Json = dict[str, Any]


def _dims(values: Sequence[ir.Value], name: str) -> list[Any]:
    shape = next(value.shape for value in values if value.name == name) or ()
    return [dim if isinstance(dim, int) else dim.value for dim in shape]


def _patterns(prefix: str, names: Sequence[str]) -> Json:
    return {f"{prefix}_{kind}_names": template(names[index::2]) for index, kind in enumerate(("key", "value"))}


def _heads(model: ir.Model) -> int | None:
    counts = (node.attributes.get_int(name) for node in model.graph for name in ("num_heads", "q_num_heads"))
    return max(filter(None, counts), default=None)


def _session_options(target: Target) -> Json:
    return {"log_id": "onnxruntime-genai", "provider_options": [{"cuda": {}}] if target.on_gpu else []}


def genai_config(
    decoder: ir.Model,
    encoder: ir.Model | None,
    ports: Ports,
    hidden_size: int | None,
    settings: Settings,
    target: Target,
) -> Json:
    shapes = [_dims(decoder.graph.inputs, name) for name in ports.presents]
    _, kv_heads, capacity, head_size = shapes[0]
    if shapes[0::2] != shapes[1::2]:
        raise cannot_run("its keys and its values differ in shape, which only a shared KV buffer evens out")
    heads, context = _heads(decoder) or kv_heads, int(decoder.metadata_props[CONTEXT_LENGTH])
    vocabulary = _dims(decoder.graph.outputs, ports.logits)[-1]
    if not isinstance(vocabulary, int):
        raise cannot_run(f"the width of its output {ports.logits!r} is not fixed")
    sizes = {
        "head_size": head_size,
        "hidden_size": hidden_size or heads * head_size,
        "num_attention_heads": heads,
        "num_hidden_layers": len(shapes) // 2,
        "num_key_value_heads": kv_heads,
    }
    tokens = {"input_ids": ports.ids, "attention_mask": ports.mask, "position_ids": ports.positions}
    inputs = {role: name for role, name in tokens.items() if name} | _patterns("past", list(ports.presents))
    model = {
        "type": "decoder" if encoder is None else "whisper",
        "vocab_size": vocabulary,
        "context_length": context,
        **settings.token_ids(vocabulary),
        "decoder": {
            "filename": DECODER,
            "session_options": _session_options(target),
            **sizes,
            "inputs": inputs | (_patterns("cross_past", ports.cross) if ports.cross else {}),
            "outputs": {"logits": ports.logits, **_patterns("present", list(ports.presents.values()))},
        },
    }
    if encoder is not None:
        model["encoder"] = _encoder(encoder, sizes["hidden_size"])
    search = {"max_length": context, "past_present_share_buffer": capacity == CAPACITY, **settings.search()}
    return {"model": model, "search": search}


def _encoder(encoder: ir.Model, decoder_width: int) -> Json:
    """Without session options it takes the decoder's, which are the ones that GenAI's `Config` lets a user change."""
    states, *caches = (value.name or "" for value in encoder.graph.outputs)
    declared, heads = _dims(encoder.graph.outputs, states)[-1:], _heads(encoder) or 1
    width = next((dim for dim in declared if isinstance(dim, int)), decoder_width)
    return {
        "filename": ENCODER,
        "head_size": width // heads,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_hidden_layers": sum("Attention" in node.op_type for node in encoder.graph),
        "num_key_value_heads": heads,
        "inputs": {"audio_features": encoder.graph.inputs[0].name},
        "outputs": {"encoder_hidden_states": states, **_patterns("cross_present", caches)},
    }


def audio_processor_config(mel_bins: int, settings: Settings) -> Json:
    """The steps from a sound file to log-mel features."""
    audio = settings.audio()
    frames = {"n_fft": audio["n_fft"], "hop_length": audio["hop_length"]}
    steps = [
        ("AudioDecoder", {}),
        ("STFTNorm", frames | {"frame_length": audio["n_fft"]}),
        ("LogMelSpectrum", frames | {"chunk_size": audio["chunk_length"], "n_mel": mel_bins}),
    ]
    operations = [{"name": kind, "type": kind} | ({"attrs": attrs} if attrs else {}) for kind, attrs in steps]
    return {"feature_extraction": {"sequence": [{"operation": operation} for operation in operations]}}

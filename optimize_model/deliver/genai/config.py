"""The contents of genai_config.json. Names and sizes are read from the optimized models."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from ...graph.declared import declared_shape
from ...models.decoders import BUFFERS, CAPACITY, WINDOW_CAPACITY, cannot_run, ports_of
from ...models.roles import read_signature
from ...models.settings import Settings
from ...models.usage import Usage
from ...notes import Note
from ...passes.kv_cache import CONTEXT_LENGTH
from ...targets import Target
from . import speculation
from .assembly import ATTENTION, CONVOLUTION, STATE_KINDS, layer_kinds, template
from .settings import search_options, token_ids

DECODER, ENCODER, DRAFT = "model.onnx", "encoder.onnx", "draft.onnx"
Json = dict[str, Any]

_AUDIO = {"chunk_length": 30, "hop_length": 160, "n_fft": 400}
_LARGE_BUFFER = 1 << 30  # bytes
_WINDOW_SLACK = 64  # tokens beyond the window, so that the kernel moves the buffer's contents only so often


def genai_config(
    models: Mapping[str, ir.Model],
    hidden_sizes: Mapping[str, int | None],
    settings: Settings,
    target: Target,
    speculates: bool,
) -> tuple[Json, list[Note]]:
    """Both mappings are by file name."""
    decoder, decoders = models[DECODER], [models[name] for name in hidden_sizes]
    vocabulary, context = _vocabulary(decoder), min(map(_context, decoders))
    entries = {name: _decoder(models[name], name, width, target) for name, width in hidden_sizes.items()}
    model = {
        "type": "whisper" if ENCODER in models else "decoder",
        "vocab_size": vocabulary,
        "context_length": context,
        **token_ids(settings, vocabulary),
        "decoder": entries[DECODER],
    }
    if ENCODER in models:
        model["encoder"] = _encoder(models[ENCODER], entries[DECODER]["hidden_size"])
    refused = _refused_options(entries[DECODER], target)
    if DRAFT in models:
        model["draft"] = entries[DRAFT]
        refused |= dict.fromkeys(("num_beams", "no_repeat_ngram_size"), "a draft model")
        if len({_shares_buffers(found) for found in decoders}) > 1:
            raise cannot_run("of it and its draft, only one shares a KV buffer, and GenAI has one setting for both")
    search, notes = search_options(settings, vocabulary, refused)
    content = {
        "model": model,
        "search": {"max_length": context, "past_present_share_buffer": _shares_buffers(decoder), **search},
    }
    if speculates:
        notes.append(speculation.turn_on(content, decoder))
    if (size := context * sum(map(_buffer_bytes_a_token, decoders))) > _LARGE_BUFFER:
        text = (
            f"GenAI allocates {size / 1e9:.1f} GB of KV buffer for each sequence of the full context; "
            "set max_length when you generate, or pass --context-length"
        )
        notes.append(Note("large-kv-buffer", text))
    return content, notes


def _refused_options(decoder: Json, target: Target) -> dict[str, str]:
    """The search options that fail or mislead with this decoder, each with what it does not go with."""
    refused = {"no_repeat_ngram_size": "CUDA"} if target.on_gpu else {}
    if "sliding_window" in decoder:
        refused["num_beams"] = "a window's buffer"
    if "past_conv_names" in decoder["inputs"] and "layer_types" not in decoder:
        refused["num_beams"] = "recurrent states"
    return refused


def embedding_width(model: ir.Model, ids: str) -> int | None:
    readers = Usage(model).readers(value for value in model.graph.inputs if value.name == ids)
    tables = (node.inputs[0] for node, slot in readers if node.op_type == "Gather" and slot == 1)
    return next((t.const_value.shape.numpy()[-1] for t in tables if t and t.const_value is not None), None)


def _dims(values: Sequence[ir.Value], name: str) -> list[Any]:
    return list(declared_shape(next(value for value in values if value.name == name)) or ())


def _patterns(prefix: str, names: Sequence[str], layers: Sequence[int] | None = None) -> Json:
    return {f"{prefix}_{kind}_names": template(names[at::2], layers) for at, kind in enumerate(("key", "value"))}


def _most(model: ir.Model, *attributes: str) -> int | None:
    found = (node.attributes.get_int(name) for node in model.graph.all_nodes() for name in attributes)
    return max(filter(None, found), default=None)


def _heads(model: ir.Model) -> int | None:
    return _most(model, "num_heads") or _most(model, "q_num_heads")


def _vocabulary(decoder: ir.Model) -> int:
    dims = _dims(decoder.graph.outputs, ports_of(read_signature(decoder)).logits)
    if not dims or not isinstance(dims[-1], int):
        raise cannot_run("the width of its logits is not fixed")
    return dims[-1]


def _context(decoder: ir.Model) -> int:
    return int(decoder.metadata_props[CONTEXT_LENGTH])


def _buffer_bytes_a_token(decoder: ir.Model) -> int:
    buffers = ((value.dtype, _dims([value], value.name or "")) for value in decoder.graph.inputs)
    return sum(int(dtype.itemsize * dims[1] * dims[3]) for dtype, dims in buffers if dtype and CAPACITY in dims)


def _shares_buffers(decoder: ir.Model) -> bool:
    return any(BUFFERS.intersection(declared_shape(value) or ()) for value in decoder.graph.inputs)


def _decoder(decoder: ir.Model, filename: str, hidden_size: int | None, target: Target) -> Json:
    signature = read_signature(decoder)
    ports, kinds = ports_of(signature), [kind for kind, _ in layer_kinds(signature)]
    shapes = [_dims(decoder.graph.inputs, name) for name in ports.presents]
    _, kv_heads, _, head_size = shapes[0]
    if [dims[1::2] for dims in shapes[0::2]] != [dims[1::2] for dims in shapes[1::2]]:
        raise cannot_run("its keys and its values differ in shape, which only a shared KV buffer evens out")
    heads, attending = _heads(decoder) or kv_heads, [layer for layer, kind in enumerate(kinds) if kind == ATTENTION]
    tokens = {"input_ids": ports.ids, "attention_mask": ports.mask, "position_ids": ports.positions}
    inputs = {role: name for role, name in tokens.items() if name} | _patterns("past", [*ports.presents], attending)
    entry: Json = {
        "filename": filename,
        "session_options": {"log_id": "onnxruntime-genai", "provider_options": [{"cuda": {}}] if target.on_gpu else []},
        "head_size": head_size,
        "hidden_size": hidden_size or heads * head_size,
        "num_attention_heads": heads,
        "num_hidden_layers": len(kinds),
        "num_key_value_heads": kv_heads,
        "inputs": inputs | (_patterns("cross_past", ports.cross) if ports.cross else {}),
        "outputs": {"logits": ports.logits, **_patterns("present", [*ports.presents.values()], attending)},
    }
    for kind in STATE_KINDS if ports.states else ():
        entry["inputs"][f"past_{kind}_names"] = f"past.%d.{kind}"
        entry["outputs"][f"present_{kind}_names"] = f"present.%d.{kind}"
    if CONVOLUTION in kinds:
        entry |= {"layer_types": kinds, "conv_cache_size": _dims(decoder.graph.inputs, next(iter(ports.states)))[2]}
    if windowed := [layer for layer, dims in zip(attending, shapes[::2]) if dims[2] == WINDOW_CAPACITY]:
        entry["sliding_window"] = {
            "window_size": _most(decoder, "local_window_size"),
            "layers": windowed,
            "cache_slack": _WINDOW_SLACK,
            "slide_inputs": False,
            "slide_key_value_cache": False,
        }
    return entry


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
    audio = {key: settings.number(key, default) for key, default in _AUDIO.items()}
    frames = {"n_fft": audio["n_fft"], "hop_length": audio["hop_length"]}
    steps = [
        ("AudioDecoder", {}),
        ("STFTNorm", frames | {"frame_length": audio["n_fft"]}),
        ("LogMelSpectrum", frames | {"chunk_size": audio["chunk_length"], "n_mel": mel_bins}),
    ]
    operations = [{"name": kind, "type": kind} | ({"attrs": attrs} if attrs else {}) for kind, attrs in steps]
    return {"feature_extraction": {"sequence": [{"operation": operation} for operation in operations]}}

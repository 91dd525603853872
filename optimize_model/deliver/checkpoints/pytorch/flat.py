"""Exports a model that generates with the files, inputs and outputs that Optimum, transformers.js and GenAI know."""

import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime
import onnxscript.optimizer
import torch
from onnx_ir.passes.common import CommonSubexpressionEliminationPass
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer, EncoderDecoderCache
from transformers.exporters import OnnxConfig, OnnxExporter

from .samples import TRACED, Tensors, TraceSizes, checked_sizes, difference, main_inputs, mask, token_ids

_PAST, _PRESENT = "past_key_values", "present"
_SOURCE = "encoder_sequence_length"


@dataclass(frozen=True)
class FlatGraph:
    name: str
    inputs: Callable[[TraceSizes], Tensors]
    run: Callable[[Tensors], Tensors]
    length: str
    """The name of the axis of its new tokens."""


def suits(model: Any) -> bool:
    """Whether all that the model carries from step to step is keys and values."""
    cache = _first_cache(model)
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", [])
    kinds = (DynamicLayer, DynamicSlidingWindowLayer)
    return bool(layers) and all(type(layer) in kinds and layer.keys is not None for layer in layers)


def export(model: Any, folder: Path, tell: Callable[[str], object]) -> float:
    """Returns the largest difference from PyTorch. Frees the model's weights first, to make room for the runtime's."""
    answers: dict[Path, list[tuple[Tensors, Tensors]]] = {}
    for graph in _encoder_decoder(model) if model.config.is_encoder_decoder else _decoder(model):
        tell(graph.name)
        path = folder / f"{graph.name}.onnx"
        ir.save(_traced(model, graph), path, external_data=f"{path.name}_data")
        with torch.no_grad():
            answers[path] = [(inputs, graph.run(inputs)) for inputs in map(graph.inputs, checked_sizes(model))]
    for weight in model.parameters():
        weight.data = torch.empty(0)
    gc.collect()
    tell("comparing with PyTorch")
    return max(error for path, cases in answers.items() for error in _differences(path, cases))


def _differences(path: Path, cases: list[tuple[Tensors, Tensors]]) -> Iterator[float]:
    options = onnxruntime.SessionOptions()  # Folding and packing would copy the weights, for a few short runs.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    for inputs, want in cases:
        got = session.run(list(want), {port.name: inputs[port.name].numpy() for port in session.get_inputs()})
        yield from (difference(path.stem, one, torch.from_numpy(other)) for one, other in zip(want.values(), got))


def _decoder(model: Any) -> Iterator[FlatGraph]:
    template = _named(_first_cache(model), _PAST)

    def inputs(sizes: TraceSizes) -> Tensors:
        ones = mask(sizes.batch, sizes.past + sizes.length)
        positions = ones.cumsum(1)[:, sizes.past :].contiguous() - 1
        ids = token_ids(model, sizes.batch, sizes.length)
        if not sizes.past:
            past = _filled(template, sizes)
        else:  # A deep model magnifies rounding many times as much on a random cache as on its own.
            with torch.no_grad():
                _, *present = run(inputs(sizes._replace(length=sizes.past, past=0))).values()
            past = {name: tensor.contiguous() for name, tensor in zip(template, present)}
        return {"input_ids": ids, "attention_mask": ones, "position_ids": positions} | past

    def run(given: Tensors) -> Tensors:
        cache = _cache(given, "")
        logits = model(**{name: given[name] for name in given if name not in template}, cache=cache).logits
        return {"logits": logits} | _named(cache, _PRESENT)

    yield FlatGraph("model", inputs, run, "sequence_length")


def _encoder_decoder(model: Any) -> Iterator[FlatGraph]:
    def encode(given: Tensors) -> Tensors:
        return {"last_hidden_state": model.get_encoder()(**given)[0]}

    yield FlatGraph("encoder_model", lambda sizes: main_inputs(model, sizes.batch, sizes.source), encode, _SOURCE)
    with torch.no_grad():
        template, width = (
            _named(_first_cache(model), _PAST),
            encode(main_inputs(model, 1, 2))["last_hidden_state"].size(2),
        )

    def common(sizes: TraceSizes) -> Tensors:
        given = {"input_ids": token_ids(model, sizes.batch, sizes.length)}
        is_masked = model.main_input_name == "input_ids"
        return given | ({"encoder_attention_mask": mask(sizes.batch, sizes.source)} if is_masked else {})

    def first_inputs(sizes: TraceSizes) -> Tensors:
        return common(sizes) | {"encoder_hidden_states": torch.randn(sizes.batch, sizes.source, width)}

    def decode(given: Tensors) -> Tensors:
        cache = EncoderDecoderCache(_cache(given, "decoder."), _cache(given, "encoder."))
        if (states := given.get("encoder_hidden_states")) is None:  # With a cache, only their shape is read.
            keys = given[f"{_PAST}.0.encoder.key"]
            states = keys.new_zeros(keys.size(0), keys.size(2), width)
        masks = {"attention_mask": given["encoder_attention_mask"]} if "encoder_attention_mask" in given else {}
        logits = model(decoder_input_ids=given["input_ids"], encoder_outputs=(states,), cache=cache, **masks).logits
        new = _named(cache, _PRESENT).items()
        is_first = "encoder_hidden_states" in given
        return {"logits": logits} | {name: tensor for name, tensor in new if is_first or ".encoder." not in name}

    length = "decoder_sequence_length"
    yield FlatGraph("decoder_model", first_inputs, decode, length)
    yield FlatGraph("decoder_with_past_model", lambda sizes: common(sizes) | _filled(template, sizes), decode, length)


def _first_cache(model: Any) -> Any:
    model.config.use_cache = model.config.get_text_config(decoder=True).use_cache = True
    prompt = {"decoder_input_ids": token_ids(model, 1, 2)} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(**main_inputs(model, 1, 2), **prompt, use_cache=True).get("cache")


def _named(cache: Any, prefix: str) -> Tensors:
    parts = {"": cache}
    if isinstance(cache, EncoderDecoderCache):
        parts = {"decoder.": cache.self_attention_cache, "encoder.": cache.cross_attention_cache}
    return {
        f"{prefix}.{index}.{side}{kind}": getattr(part.layers[index], f"{kind}s")
        for index in range(len(next(iter(parts.values())).layers))
        for side, part in parts.items()
        for kind in ("key", "value")
    }


def _cache(given: Tensors, side: str) -> DynamicCache:
    """Every layer keeps all its keys. A sliding window is in the mask."""
    keys, values = ([given[name] for name in given if name.endswith(f".{side}{kind}")] for kind in ("key", "value"))
    cache = DynamicCache()
    for key, value in zip(keys, values):
        cache.layers.append(layer := DynamicLayer())
        layer.lazy_initialization(key, value)
        layer.keys, layer.values = key, value
    return cache


def _filled(template: Tensors, sizes: TraceSizes) -> Tensors:
    return {
        name: torch.randn(sizes.batch, like.size(1), sizes.source if ".encoder." in name else sizes.past, like.size(3))
        for name, like in template.items()
    }


def _open_axes(graph: FlatGraph, port: str, is_text: bool) -> dict[int, str]:
    past, is_step = f"past_{graph.length}", graph.name != "decoder_model"
    total = f"{past} + {graph.length}" if is_step and graph.length != _SOURCE else graph.length
    if port.startswith((_PAST, _PRESENT)):
        along = {2: _SOURCE if ".encoder." in port else past if port.startswith(_PAST) else total}
    elif port.startswith("encoder_"):
        along = {1: _SOURCE}
    elif graph.length == _SOURCE and not is_text:
        along = {}
    else:
        along = {1: total if port == "attention_mask" else graph.length}
    return {0: "batch_size"} | along


class _Positional(torch.nn.Module):
    def __init__(self, model: Any, graph: FlatGraph, names: list[str]) -> None:
        super().__init__()
        self.model, self._run, self._names = model, graph.run, names

    def forward(self, tensors: list[torch.Tensor]) -> dict[str, list[torch.Tensor]]:
        return {"results": list(self._run(dict(zip(self._names, tensors))).values())}


def _traced(model: Any, graph: FlatGraph) -> ir.Model:
    inputs, is_text = graph.inputs(TRACED), model.main_input_name == "input_ids"
    with torch.no_grad():
        outputs = graph.run(inputs)
    dynamic = [dict.fromkeys(_open_axes(graph, name, is_text), torch.export.Dim.AUTO) for name in inputs]
    config = OnnxConfig(dynamic=True, dynamic_shapes={"tensors": dynamic}, optimize=False)
    module = _Positional(model, graph, list(inputs))
    program = OnnxExporter().export(module, {"tensors": list(inputs.values())}, config).program
    # The rest of the exporter's optimizer is ours to do. Its rules take quadratic time: minutes, with experts.
    onnxscript.optimizer.fold_constants(program, onnx_shape_inference=True)
    onnxscript.optimizer.remove_unused_nodes(program)
    CommonSubexpressionEliminationPass()(program)
    ports = {*program.graph.inputs, *program.graph.outputs}
    for node in program.graph:
        for value in node.outputs:
            value.shape = None  # Its symbols would not be those of the inputs.
            value.name += "_inner" * (value.name in inputs | outputs and value not in ports)
    for values, tensors in ((program.graph.inputs, inputs), (program.graph.outputs, outputs)):
        for value in values:
            value.name = name = list(tensors)[int(value.name.rpartition(".")[2])]
            axes = _open_axes(graph, name, is_text)
            value.shape = ir.Shape([axes.get(axis, size) for axis, size in enumerate(tensors[name].shape)])
    return program

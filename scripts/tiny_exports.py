"""Runs an exporter on a model of tiny_models.py, with the interface that Hugging Face callers expect."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tiny_models as tiny
import torch
import transformers
from torch import Tensor, nn

BATCH, LENGTH, PAST = 2, 11, 5
TOKEN_AXES = {0: "batch_size", 1: "sequence_length"}
LATENT_AXES = {0: "batch_size", 2: "height", 3: "width"}
CACHE_NAMES = [f"{layer}.{kind}" for layer in range(2) for kind in ("key", "value")]


@dataclass
class Interface:
    model: nn.Module
    inputs: dict[str, tuple[Tensor, dict[int, str]]]  # a sample, and the names of its dynamic axes
    outputs: list[str]
    call: Callable[..., Any] = lambda model, **inputs: model(**inputs)[0]


class Positional(nn.Module):
    """Both exporters want tensors in and tensors out."""

    def __init__(self, interface: Interface) -> None:
        super().__init__()
        self.model, self.names, self.call = interface.model, list(interface.inputs), interface.call

    def forward(self, *tensors: Tensor) -> Any:
        return self.call(self.model, **dict(zip(self.names, tensors)))


def call_directly(model: nn.Module, **inputs: Tensor) -> Tensor:
    return model(*inputs.values())


def call_with_cache(model: nn.Module, **inputs: Tensor) -> tuple[Tensor, ...]:
    cache = transformers.DynamicCache()
    for layer in range(2):
        cache.update(inputs.pop(f"past_key_values.{layer}.key"), inputs.pop(f"past_key_values.{layer}.value"), layer)
    logits = model(**inputs, past_key_values=cache, use_cache=True).logits
    return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def tokens(past: int = 0) -> dict[str, tuple[Tensor, dict[int, str]]]:
    mask = torch.ones(BATCH, past + LENGTH, dtype=torch.int64)
    mask[0, -2:] = 0  # tracing drops a mask of ones
    mask_axes = TOKEN_AXES | {1: "total_sequence_length"} if past else TOKEN_AXES
    return {"input_ids": (torch.randint(3, 90, (BATCH, LENGTH)), TOKEN_AXES), "attention_mask": (mask, mask_axes)}


def decoder_interface(model: Any) -> Interface:
    inputs = tokens(PAST)
    if model.config.model_type != "bloom":  # ALiBi needs no positions
        inputs["position_ids"] = (torch.arange(PAST, PAST + LENGTH).repeat(BATCH, 1), TOKEN_AXES)
    past = model(torch.randint(3, 90, (BATCH, PAST)), use_cache=True).past_key_values.layers[0].keys
    for name in CACHE_NAMES:
        inputs[f"past_key_values.{name}"] = (torch.randn_like(past), {0: "batch_size", 2: "past_sequence_length"})
    return Interface(model, inputs, ["logits", *(f"present.{name}" for name in CACHE_NAMES)], call_with_cache)


def transformers_interface(model: Any, task: str) -> Interface:
    if task == tiny.DECODER:
        return decoder_interface(model)
    model.config.use_cache = False
    inputs = tokens()
    if model.main_input_name == "pixel_values":
        inputs = {"pixel_values": (torch.randn(BATCH, 3, tiny.IMAGE_SIZE, tiny.IMAGE_SIZE), {0: "batch_size"})}
    elif model.main_input_name == "input_values":
        inputs = {"input_values": (torch.randn(BATCH, 240), {0: "batch_size"})}
    elif task == tiny.ENCODER_DECODER:
        inputs["decoder_input_ids"] = (torch.randint(3, 90, (BATCH, 6)), TOKEN_AXES | {1: "decoder_sequence_length"})
    elif model.config.model_type == "bert":
        inputs["token_type_ids"] = (torch.randint(0, 2, (BATCH, LENGTH)), TOKEN_AXES)
    return Interface(model, inputs, ["last_hidden_state" if task == tiny.ENCODER else "logits"])


def interface_of(name: str, attention: str) -> Interface:
    latent = (torch.randn(BATCH, 4, 8, 12), LATENT_AXES)
    match name:
        case "bert_mean_pooled":
            return Interface(tiny.MeanPooled(attention), tokens(), ["sentence_embedding"], call_directly)
        case "bert_lora":
            return transformers_interface(tiny.bert_with_lora(attention), tiny.ENCODER)
        case "torch_encoder":
            return Interface(tiny.randomize(tiny.TorchEncoder()), tokens(), ["last_hidden_state"], call_directly)
        case "torch_mha":
            model = tiny.randomize(tiny.TorchAttention(attention))
            return Interface(model, tokens(), ["last_hidden_state"], call_directly)
        case "vae_decoder":
            return Interface(tiny.vae_decoder(), {"latent_sample": latent}, ["sample"], call_directly)
        case "unet":
            text = (torch.randn(BATCH, LENGTH, 24), TOKEN_AXES)
            inputs = {"sample": latent, "timestep": (torch.tensor([7.0]), {}), "encoder_hidden_states": text}
            return Interface(tiny.unet(), inputs, ["out_sample"])
    return transformers_interface(tiny.build(name, attention), tiny.ARCHITECTURES[name].task)


def export_with_torch(name: str, attention: str, opset: int, folder: Path, *, dynamo: bool) -> None:
    torch.backends.mha.set_fastpath_enabled(False)  # its fused kernel cannot be exported
    interface = interface_of(name, attention)
    samples, axes = zip(*interface.inputs.values())
    options: dict[str, Any] = {}
    if dynamo:
        options = {"dynamic_shapes": (axes,), "external_data": False, "verbose": False}
    elif not any(isinstance(module, nn.MultiheadAttention) for module in interface.model.modules()):
        options = {"dynamic_axes": dict(zip(interface.inputs, axes))}  # tracing that module bakes the length in
    torch.onnx.export(
        Positional(interface).eval(),
        samples,
        folder / "model.onnx",
        input_names=list(interface.inputs),
        output_names=interface.outputs,
        opset_version=opset,
        dynamo=dynamo,
        **options,
    )


def export_with_optimum(name: str, attention: str, opset: int, folder: Path) -> None:
    from optimum.exporters.onnx import onnx_export_from_model

    task = tiny.ARCHITECTURES[name].task
    onnx_export_from_model(tiny.build(name, attention), folder, opset=opset, task=task, do_validation=False)

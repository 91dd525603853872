"""Exports a model as transformers lays it out, for `ExportedModel`."""

import copy
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from transformers.exporters import ExportedModel, OnnxConfig, OnnxExporter
from transformers.exporters.utils import decompose_for_generation, get_leaf_tensors

from .multimodal import ImageCalls
from .samples import TRACED, Calls, TraceSizes, checked_sizes, difference, main_inputs, token_ids


def export(model: Any, folder: Path, tell: Callable[[str], object], images: ImageCalls | None = None) -> float:
    """Returns the largest difference from PyTorch."""
    components = {}
    for name, (module, inputs) in (_calls(model, TRACED) | (images(TRACED.batch) if images else {})).items():
        tell(name)
        components[name] = OnnxExporter().export(module, inputs, OnnxConfig(dynamic=True)).components["model"]
    ExportedModel(components, "onnx").save_pretrained(folder)
    del components

    tell("comparing with PyTorch")
    runners, errors = ExportedModel.from_pretrained(folder, device="cpu").runners, []
    for calls in chain((_calls(model, sizes) for sizes in checked_sizes(model)), [images(1)] if images else []):
        for name, (module, inputs) in calls.items():
            with torch.no_grad():
                want = get_leaf_tensors(module(**copy.deepcopy(inputs)))
            got = get_leaf_tensors(runners[name](**inputs))
            errors += [difference(name, want[key], got[key]) for key in got if got[key].is_floating_point()]
    return max(errors)


def _calls(model: Any, sizes: TraceSizes) -> Calls:
    is_two_parts = model.config.is_encoder_decoder
    if not model.can_generate():
        model.config.use_cache = False
        return {"model": (model, main_inputs(model, sizes.batch, sizes.length))}
    # A shorter prompt has no room for a hole in its mask, and `generate` leaves out a mask of ones.
    inputs = main_inputs(model, sizes.batch, sizes.source if is_two_parts else max(sizes.length, 3))
    settings = copy.deepcopy(model.generation_config)
    settings.update(num_beams=1, do_sample=False, use_cache=True, cache_implementation=None)
    prompt = {"decoder_input_ids": token_ids(model, sizes.batch, sizes.length)} if is_two_parts else {}
    steps = decompose_for_generation(
        model, inputs | prompt, generation_config=settings, multi_token_decode=not is_two_parts
    )
    return ({"encoder": (model.get_encoder(), inputs)} if is_two_parts else {}) | steps

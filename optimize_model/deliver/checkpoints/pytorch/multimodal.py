"""The graphs that a vision-language model needs beside its decoder."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.exporters.utils import decompose_multimodal

from .samples import Calls, token_ids

_OF_TEXT = ("language_model", "lm_head")
_SIDE = 224  # The processor resizes it.


def modalities(model: Any) -> list[str]:
    """What a decoder-only model reads beside text."""
    if not model.can_generate() or model.config.is_encoder_decoder:
        return []
    return [kind for kind in ("image", "audio") if model.get_encoder(modality=kind) not in (None, model)]


class ImageCalls:
    """`generate` encodes an image before its first step, so decomposing that step finds none of these."""

    def __init__(self, model: Any, source: Path) -> None:
        self._model = model
        self._processor = transformers.AutoProcessor.from_pretrained(source, trust_remote_code=False)
        if getattr(self._processor.image_processor, "do_image_splitting", False):
            self._processor.image_processor.do_image_splitting = False  # Tiles are only more rows of the batch.

    def __call__(self, batch: int) -> Calls:
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is this?"}]}]
        prompt = self._processor.apply_chat_template(chat, add_generation_prompt=True)
        images = [[torch.randint(256, (_SIDE, _SIDE, 3), dtype=torch.uint8).numpy()] for _ in range(batch)]
        inputs = self._processor(text=[prompt] * batch, images=images, return_tensors="pt")
        calls = {
            name: call for name, call in decompose_multimodal(self._model, {**inputs}).items() if name not in _OF_TEXT
        }
        lookup = self._model.get_input_embeddings()
        argument = "input" if type(lookup) is torch.nn.Embedding else "input_ids"
        return calls | {"embed_tokens": (lookup, {argument: token_ids(self._model, batch, 5)})}

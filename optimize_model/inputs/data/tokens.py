"""Turns texts into token ids with the model's tokenizer.json."""

import json
from pathlib import Path

import numpy as np

from ...errors import InputError
from .files import find_beside, library, read_config, require_beside
from .texts import Text

_LONGEST = 512


def fixed_padding(model: Path | None) -> int:
    """The length to which tokenizer.json pads every text on the right, or 0."""
    match read_config(find_beside(model, "tokenizer.json")).get("padding"):
        case {"strategy": {"Fixed": int(length)}, "direction": "Right"}:
            return min(length, _LONGEST)
    return 0


class Tokenizer:
    def __init__(self, model: Path | None, longest: int | None, vocabulary: int | None) -> None:
        self._path, self._vocabulary = require_beside(model, "tokenizer.json"), vocabulary
        config, module = read_config(self._path), library("tokenizers", "text")
        stated = read_config(find_beside(model, "tokenizer_config.json")).get("model_max_length")
        try:
            limits = (longest, stated, (config.get("truncation") or {}).get("max_length"), _LONGEST)
            length = int(min(filter(None, limits)))
            truncation = {"direction": "Right", "max_length": length, "strategy": "LongestFirst", "stride": 0}
            loaded = module.Tokenizer.from_str(json.dumps(config | {"padding": None, "truncation": truncation}))
            # Exporters still pin versions before 1.0, which encode without this step.
            self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded
        except Exception as error:  # The library raises plain exceptions.
            raise InputError(f"{self._path}: not a tokenizer ({error}); download it again") from error

    def __call__(self, text: Text) -> tuple[np.ndarray, np.ndarray]:
        """The ids and the token types, each with one row."""
        try:
            (encoding,) = self._tokenizer.encode_batch([text.parts if len(text.parts) > 1 else text.parts[0]])
        except Exception as error:
            raise InputError(f"{text.where}: the tokenizer rejects this text ({error}); remove it") from error
        ids = np.array([encoding.ids], np.int64)
        if self._vocabulary and ids.max(initial=0) >= self._vocabulary:
            raise InputError(
                f"{text.where}: token {ids.max()} is outside the model's vocabulary of {self._vocabulary}; "
                f"check that {self._path} belongs to this model"
            )
        return ids, np.array([encoding.type_ids], np.int64)

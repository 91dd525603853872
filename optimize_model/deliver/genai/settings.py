"""Token ids, sampling defaults and limits, from the JSON files that an export leaves beside its models."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

from ...errors import InputError
from ...storage.parsing import reading

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_target_positions", "max_seq_len", "seq_length")
# Each with transformers' default, whose type it must have.
_SEARCH = {
    "do_sample": False,
    "length_penalty": 1.0,
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "repetition_penalty": 1.0,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
}
_AUDIO = {"chunk_length": 30, "hop_length": 160, "n_fft": 400}
# What transformers applies while it generates, and GenAI does not.
_NOT_APPLIED = ("bad_words_ids", "begin_suppress_tokens", "forced_decoder_ids", "min_p", "suppress_tokens", "typical_p")


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    with reading(repr(str(path))):
        if not path.exists():
            return {}
        if not path.is_file():
            raise InputError("it is not a regular file")
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise InputError(f"it is not valid JSON ({error}); mend it, or export the model again") from None
        if not isinstance(content, dict):
            raise InputError("it holds no JSON object; mend it, or export the model again")
        return content


class Settings:
    """generation_config.json overrides config.json, as in transformers."""

    def __init__(self, home: Path) -> None:
        self._home = home
        if not any((home / name).exists() for name in ("config.json", "generation_config.json")):
            raise InputError(
                f"{str(home)!r} has no config.json, which names the token that ends a text; "
                "copy it there from the model's repository"
            )
        self._entries: dict[str, tuple[Any, Path]] = {}
        for path in (home / name for name in ("preprocessor_config.json", "config.json", "generation_config.json")):
            content = read_json(path)
            nested = content.get("text_config")
            for key, value in (*(nested.items() if isinstance(nested, dict) else ()), *content.items()):
                if value is not None:
                    self._entries[key] = value, path

    def _wrong(self, key: str, wanted: str) -> InputError:
        value, path = self._entries[key]
        return InputError(f"{key} in {str(path)!r} is {json.dumps(value)[:60]}, and must be {wanted}")

    def _number(self, key: str, default: Any) -> Any:
        value = self._entries.get(key, (default,))[0]
        if isinstance(default, bool):
            if not isinstance(value, bool):
                raise self._wrong(key, "true or false")
        elif type(value) not in (int, float) or not abs(value) < 1 << 31 or not math.isfinite(value):
            raise self._wrong(key, "a number")
        elif isinstance(default, int) and (value != int(value) or value < 0):
            raise self._wrong(key, "a whole number, 0 or more")
        return type(default)(value)

    def context_length(self) -> int | None:
        lengths = (self._number(key, 0) for key in _CONTEXT_KEYS)
        return next((length for length in lengths if length > 1), None)

    def search(self) -> dict[str, Any]:
        return {key: self._number(key, default) for key, default in _SEARCH.items()}

    def audio(self) -> dict[str, int]:
        return {key: self._number(key, default) for key, default in _AUDIO.items()}

    def not_applied(self) -> list[str]:
        return [key for key in _NOT_APPLIED if self._entries.get(key, (None,))[0]]

    def _ids(self, key: str) -> list[int]:
        value = self._entries[key][0] if key in self._entries else []
        ids = value if isinstance(value, list) else [value]
        if any(type(token) is not int for token in ids):
            raise self._wrong(key, "a token id, or a list of them")
        return ids

    def token_ids(self, vocabulary: int) -> dict[str, Any]:
        """The model embeds the padding, so an id outside the vocabulary, such as -1, gives way to the end token."""
        bos, eos, pad = (
            [token for token in self._ids(f"{kind}_token_id") if 0 <= token < vocabulary]
            for kind in ("bos", "eos", "pad")
        )
        if not eos and "eos_token_id" in self._entries:
            raise self._wrong("eos_token_id", f"one of the model's {vocabulary} tokens")
        if not eos:
            raise InputError(
                f"neither config.json nor generation_config.json in {str(self._home)!r} has an eos_token_id; "
                "add the id of the token that ends a text"
            )
        return {
            "bos_token_id": (bos or eos)[0],
            "eos_token_id": eos if len(eos) > 1 else eos[0],
            "pad_token_id": (pad or eos)[0],
        }

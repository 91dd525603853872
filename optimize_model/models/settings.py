"""The one reader of the files beside a model: config.json, the tokenizer's, the preprocessor's and their like."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from ..errors import InputError
from ..storage.parsing import reading

Number = TypeVar("Number", bool, int, float)
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_target_positions", "max_seq_len", "seq_length")
# As in transformers, a later file overrides an earlier one.
_MERGED = ("preprocessor_config.json", "config.json", "generation_config.json")


@dataclass(frozen=True)
class Settings:
    folders: tuple[Path, ...] = ()
    """Where to look, nearest first."""

    @classmethod
    def beside(cls, model: Path) -> Settings:
        """Published models often lie in a folder `onnx`, one level below their tokenizer."""
        return cls((model.parent, model.absolute().parent.parent))

    @property
    def home(self) -> Path | None:
        """The folder of config.json, or else the model's own."""
        found = self.find("config.json", "generation_config.json")
        return found.parent if found else next(iter(self.folders), None)

    def find(self, *names: str) -> Path | None:
        return next((folder / name for folder in self.folders for name in names if (folder / name).exists()), None)

    def require(self, *names: str) -> Path:
        if (found := self.find(*names)) is None:
            raise InputError(f"this --data needs {names[0]} beside the model's file; copy it there, or give .npz files")
        return found

    def preprocessor(self, *parts: str) -> tuple[dict[str, Any], Path]:
        """The settings of images or audio, and their file. transformers 5 nests them in the processor's, by part."""
        nested = self.read("processor_config.json")
        if part := next((part for part in parts if isinstance(nested.get(part), dict)), None):
            return nested[part], self.require("processor_config.json")
        path = self.require("preprocessor_config.json")
        return read_json(path), path

    def end_ids(self) -> list[int]:
        """The tokens that end a text or a turn. A chat model's turn ends in its tokenizer's own `eos_token`."""
        ids, text = self.token_ids("eos"), self.special_text("eos")
        if text is None:
            return ids
        model = (tokenizer := self.read("tokenizer.json")).get("model")
        vocabulary = model.get("vocab") if isinstance(model, dict) else None
        own = added_tokens(tokenizer).get(text, vocabulary.get(text) if isinstance(vocabulary, dict) else None)
        return list(dict.fromkeys([*ids, own] if type(own) is int else ids))

    def special_text(self, kind: str) -> str | None:
        """The tokenizer's `bos`, `eos`, `pad` or other token, as text."""
        for name in ("tokenizer_config.json", "special_tokens_map.json"):
            value = self.read(name).get(f"{kind}_token")
            if isinstance(text := value.get("content") if isinstance(value, dict) else value, str):
                return text
        return None

    def chat_template(self) -> str | None:
        if path := self.find("chat_template.jinja"):
            with reading(repr(str(path))):
                return path.read_text(encoding="utf-8-sig", errors="replace")
        for name in ("tokenizer_config.json", "chat_template.json"):
            template = self.read(name).get("chat_template")
            if isinstance(template, list):
                named = {entry.get("name"): entry.get("template") for entry in template if isinstance(entry, dict)}
                template = named.get("default")
            if isinstance(template, str):
                return template
        return None

    def read(self, name: str) -> dict[str, Any]:
        """A JSON file's object; empty if there is no such file."""
        return read_json(path) if (path := self.find(name)) else {}

    @cached_property
    def _entries(self) -> dict[str, tuple[Any, Path]]:
        entries = {}
        for path in filter(None, map(self.find, _MERGED)):
            content = read_json(path)
            nested = content.get("text_config")
            for key, value in (*(nested.items() if isinstance(nested, dict) else ()), *content.items()):
                if value is not None:
                    entries[key] = value, path
        return entries

    def get(self, key: str, default: Any = None) -> Any:
        return self._entries.get(key, (default,))[0]

    def wrong(self, key: str, wanted: str) -> InputError:
        value, path = self._entries[key]
        return InputError(f"{key} in {str(path)!r} is {json.dumps(value)[:60]}, and must be {wanted}")

    def number(self, key: str, default: Number) -> Number:
        """The value must have the type of the default."""
        value = self.get(key, default)
        if isinstance(default, bool):
            if not isinstance(value, bool):
                raise self.wrong(key, "true or false")
        elif type(value) not in (int, float) or not abs(value) < 1 << 31 or not math.isfinite(value):
            raise self.wrong(key, "a number")
        elif isinstance(default, int) and (value != int(value) or value < 0):
            raise self.wrong(key, "a whole number, 0 or more")
        return type(default)(value)

    def context_length(self) -> int | None:
        return next((length for key in _CONTEXT_KEYS if (length := self.number(key, 0)) > 1), None)

    def token_ids(self, kind: str) -> list[int]:
        """Those of `bos`, `eos`, `pad` or `decoder_start`."""
        value = self.get(key := f"{kind}_token_id", [])
        ids = value if isinstance(value, list) else [value]
        if any(type(token) is not int for token in ids):
            raise self.wrong(key, "a token id, or a list of them")
        return ids


def added_tokens(tokenizer: dict[str, Any]) -> dict[str, int]:
    """Of the contents of tokenizer.json."""
    added = tokenizer.get("added_tokens")
    entries = [entry for entry in added if isinstance(entry, dict)] if isinstance(added, list) else []
    return {str(entry.get("content")): entry["id"] for entry in entries if type(entry.get("id")) is int}


def read_json(path: Path) -> dict[str, Any]:
    with reading(repr(str(path))):
        if not path.is_file():
            raise InputError("it is not a regular file")
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise InputError(f"it is not valid JSON ({error}); mend it, or export the model again") from None
        if not isinstance(content, dict):
            raise InputError("it holds no JSON object; mend it, or export the model again")
        return content

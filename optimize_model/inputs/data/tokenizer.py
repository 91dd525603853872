"""Turns texts and chats into token ids and back, as the model's own library would."""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from datetime import date
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from ...errors import InputError
from ...models.settings import Settings, added_tokens
from .examples import Example, Turns
from .files import library

_UNSTATED_LENGTH = 512
_MOST_TOKENS = 2048  # Unfused attention takes gigabytes beyond it.
_NO_LIMIT = 1 << 30  # transformers writes 1e30
# What Idefics' processors put before and after an image. Others leave that to the chat template.
_IMAGE_MARKS = ("<fake_token_around_image>", "<global-img>"), ("<fake_token_around_image>",)
_TEMPLATE_DATE = date(2025, 1, 1)  # The same data must give the same bytes on any day.


def has_tokenizer(settings: Settings) -> bool:
    return settings.find("tokenizer.json") is not None


class Tokenizer:
    def __init__(self, settings: Settings, longest: int | None = None, vocabulary: int | None = None) -> None:
        self._settings, self._vocabulary, self._path = settings, vocabulary, settings.require("tokenizer.json")
        config, module = settings.read("tokenizer.json"), library("tokenizers", "text")
        self.length = min(_stated_length(settings), longest or _MOST_TOKENS, _MOST_TOKENS)
        self.fixed_padding = 0
        """The length to which tokenizer.json pads every text on the right, or 0."""
        match config.get("padding"):
            case {"strategy": {"Fixed": int(length)}, "direction": "Right"}:
                self.fixed_padding = min(length, self.length)
        self._template, self._prefix = settings.chat_template(), _default_prompt(settings)
        self.has_chat_template = self._template is not None
        truncation = {"direction": "Right", "max_length": self.length, "strategy": "LongestFirst", "stride": 0}
        try:
            loaded = module.Tokenizer.from_str(json.dumps(config | {"padding": None, "truncation": truncation}))
            # Exporters still pin versions before 1.0, which encode without this step.
            self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded
        except Exception as error:  # The library raises plain exceptions.
            raise InputError(f"{self._path}: not a tokenizer ({error}); download it again") from error

    @cached_property
    def end_ids(self) -> list[int]:
        return self._settings.end_ids()

    @cached_property
    def image_marks(self) -> tuple[list[int], list[int]]:
        added = added_tokens(self._settings.read("tokenizer.json"))
        before, after = ([added[mark] for mark in side if mark in added] for side in _IMAGE_MARKS)
        return before, after

    def encode(self, example: Example) -> tuple[np.ndarray, np.ndarray]:
        """The ids and the token types, each with one row."""
        is_templated = example.kind == "chat" and self.has_chat_template
        if is_templated:
            text: Any = self._rendered(example)
        else:
            text = example.content if example.kind == "pair" else self._prefix + "\n".join(example.texts)
        try:
            # A template writes the special tokens itself.
            (encoding,) = self._tokenizer.encode_batch([text], add_special_tokens=not is_templated)
        except Exception as error:
            raise InputError(f"{example.where}: the tokenizer rejects this text ({error}); remove it") from error
        ids = np.array([encoding.ids], np.int64)
        if self._vocabulary and ids.max(initial=0) >= self._vocabulary:
            raise InputError(
                f"{example.where}: token {ids.max()} is outside the model's vocabulary of {self._vocabulary}; "
                f"check that {self._path} belongs to this model"
            )
        return ids, np.array([encoding.type_ids], np.int64)

    def decode(self, ids: Iterable[int]) -> str:
        return self._tokenizer.decode([int(token) for token in ids], skip_special_tokens=True)

    def as_prompt(self, example: Example) -> Example:
        """What a user would give the model to answer: a chat that ends with their turn, if it is a chat model."""
        if example.kind == "chat":
            turns: Turns = example.content
            return replace(example, content=turns[:-1]) if turns[1:] and turns[-1]["role"] == "assistant" else example
        turns = ({"role": "user", "content": "\n".join(example.texts)},)
        return replace(example, kind="chat", content=turns) if self.has_chat_template else example

    def _rendered(self, example: Example) -> str:
        turns = [dict(turn) for turn in example.content]
        library("jinja2", "text")
        try:
            return self._compiled.render(messages=turns, add_generation_prompt=turns[-1]["role"] != "assistant")
        except Exception as error:  # A template can fail in any way that Python can.
            raise InputError(f"{example.where}: the model's chat template fails on this chat: {error}") from error

    @cached_property
    def _compiled(self) -> Any:
        """A template is a stranger's program, so it runs in Jinja's sandbox, with the names that transformers gives."""
        environment = library("jinja2.sandbox", "text").ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        tokens = {f"{kind}_token": self._settings.special_text(kind) or "" for kind in ("bos", "eos", "unk", "pad")}
        names = tokens | {"raise_exception": _refuse, "strftime_now": _TEMPLATE_DATE.strftime}
        # transformers marks the replies with a tag of its own, which writes nothing.
        source = re.sub(r"(\{%-?\s*)(end)?generation(\s*-?%\})", r"\1\2with\3", self._template or "")
        return environment.from_string(source, globals=names | {"tools": None, "documents": None})


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _stated_length(settings: Settings) -> int:
    """Where sentence-transformers, or else transformers, cuts a text. Both override the cut in tokenizer.json."""
    stated = (
        settings.read("sentence_bert_config.json").get("max_seq_length"),
        settings.read("tokenizer_config.json").get("model_max_length"),
    )
    length = next((int(n) for n in stated if isinstance(n, int | float) and 0 < n < _NO_LIMIT), None)
    return min(filter(None, (length, settings.context_length())), default=_UNSTATED_LENGTH)


def _default_prompt(settings: Settings) -> str:
    """What sentence-transformers puts before every text."""
    match settings.read("config_sentence_transformers.json"):
        case {"prompts": dict(prompts), "default_prompt_name": str(name)} if isinstance(prompts.get(name), str):
            return prompts[name]
    return ""

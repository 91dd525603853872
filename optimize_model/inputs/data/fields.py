"""Decides which fields of a record hold the input and the label, and turns records into examples."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import InputError
from .examples import MOST_CHARACTERS, Example, Modality, Turns

_PAIRS = (
    *((first, second) for first in ("query", "question") for second in ("passage", "document", "context", "text")),
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
)
_PROMPTS = ("instruction", "prompt", "question", "input")
_REPLIES = ("completion", "response", "output", "answer")
_TEXTS = ("text", "sentence", "content", "prompt")
_MEDIA = ("image", "img", "audio", "file_name", "file", "path")
_LABELS = ("label", "labels", "target", "sentiment")
_TRANSCRIPTS = ("transcription", "transcript", "sentence", "text", "caption")
USUAL_NAMES = {*(name for pair in _PAIRS for name in pair), *_PROMPTS, *_REPLIES, *_TEXTS, *_MEDIA, *_LABELS}
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}


@dataclass(frozen=True)
class Fields:
    inputs: tuple[str, ...]
    """One, or the two of a pair."""
    reply: str | None = None
    """What a model should write after the input."""
    label: str | None = None

    def __str__(self) -> str:
        return " and ".join(map(repr, (*self.inputs, *filter(None, [self.reply]))))


def flattened(record: Mapping[Any, Any], takes: Modality | None) -> dict[str, Any]:
    """With names in lower case, and nested texts as `translation.en`."""
    flat: dict[str, Any] = {}
    for key, value in record.items():
        name = str(key).strip().lower()
        if isinstance(value, Mapping) and takes == "text":
            flat |= {f"{name}.{str(inner).lower()}": item for inner, item in value.items()}
        else:
            flat[name] = value
    return flat


def choose_fields(
    where: str, records: Sequence[dict[str, Any]], takes: Modality, field: str | None, label: str | None
) -> Fields:
    """From many records, since the first may have an empty or an odd cell."""
    columns = {name: [r[name] for r in records if _is_filled(r.get(name))] for record in records for name in record}
    names = ", ".join(map(repr, list(columns)[:20]))
    asked = [] if field is None else [field] if field.lower() in columns else field.split(",")
    for name in (*asked, *filter(None, [label])):
        if name.strip().lower() not in columns:
            raise InputError(f"{where} has no field {name!r}; it has {names}")
    if len(asked) > (2 if takes == "text" else 1):
        raise InputError(f"--data-field takes one name, or two for a pair of texts, and not {field!r}")
    if asked:
        found = [Fields(tuple(name.strip().lower() for name in asked))]
    elif takes == "text":
        found = usual_fields(columns) or _wordy_fields(columns)
    else:
        found = [Fields((name,)) for name in _MEDIA if name in columns][:1]
    if len(found) != 1:
        choices = ", ".join(map(str, found)) or names
        raise InputError(f"{where}: cannot tell which of {choices} is the {takes}; pick it with --data-field")
    usual = (*_LABELS, *(() if takes == "text" else _TRANSCRIPTS))
    label = label or next((name for name in usual if columns.get(name) and name not in found[0].inputs), None)
    return Fields(found[0].inputs, found[0].reply, label and label.strip().lower())


def usual_fields(columns: Mapping[str, list[Any]]) -> list[Fields]:
    """Those that are known by their form or their names."""
    chats = [name for name, values in columns.items() if _mostly(turns_of(value) for value in values)]
    texts = [name for name, values in columns.items() if _mostly(isinstance(value, str) for value in values)]
    whole_chats = [name for name in chats if name not in (*_PROMPTS, *_REPLIES)]
    exchanges = [(prompt, reply) for prompt in _PROMPTS for reply in _REPLIES if {prompt, reply} <= {*texts, *chats}]
    return (
        [Fields((name,)) for name in whole_chats]
        or [Fields(pair) for pair in _PAIRS if set(pair) <= set(texts)][:1]
        or [Fields((prompt,), reply) for prompt, reply in exchanges][:1]
        or [Fields((name,)) for name in _TEXTS if name in (*texts, *chats)]
    )


def _wordy_fields(columns: Mapping[str, list[Any]]) -> list[Fields]:
    """Those with several words, or else with one. Ids, dates and paths have neither."""
    strings = {
        name: [value.strip() if isinstance(value, str) else "" for value in values]
        for name, values in columns.items()
        if name not in _LABELS
    }
    phrases = [name for name, values in strings.items() if _mostly(map(_is_phrase, values))]
    words = [name for name, values in strings.items() if _mostly(map(str.isalpha, values))]
    return [Fields((name,)) for name in phrases or words]


def _is_phrase(text: str) -> bool:
    unspaced = sum(character > "\u0e00" and character.isalpha() for character in text[:80])  # Thai, Chinese, Japanese
    return unspaced > 3 or sum(any(map(str.isalpha, word)) for word in text[:200].split()) > 1


def _mostly(findings: Iterable[object]) -> bool:
    found = list(map(bool, findings))
    return 2 * sum(found) >= len(found) > 0


def _is_filled(value: Any) -> bool:
    if isinstance(value, float):  # A data frame marks an empty cell with NaN.
        return math.isfinite(value)
    return bool(value.strip()) if isinstance(value, str) else value is not None


def turns_of(value: Any) -> Turns:
    """Of a chat as OpenAI's or ShareGPT's files spell it; none for any other value."""
    if not isinstance(value, list | tuple) or not all(isinstance(turn, Mapping) for turn in value):
        return ()
    turns = []
    for turn in value:
        role, content = turn.get("role") or turn.get("from"), turn.get("content") or turn.get("value")
        if not isinstance(role, str):
            return ()
        parts = content if isinstance(content, list) else [content]
        texts = (part.get("text") if isinstance(part, Mapping) else part for part in parts)
        if text := "\n".join(text for text in texts if isinstance(text, str)):
            turns.append({"role": _ROLES.get(role.lower(), role.lower()), "content": text[:MOST_CHARACTERS]})
    return tuple(turns)


def text_example(where: str, value: Any, label: Any = None) -> Example | None:
    """Of a string, two strings or a chat. None if it is empty."""
    if turns := turns_of(value):
        return Example(where, "chat", turns, label)
    parts = value if isinstance(value, list | tuple) else [value]
    if not parts or not all(map(_is_filled, parts)):
        return None
    if len(parts) > 2 or not all(isinstance(part, str) for part in parts):
        raise InputError(f'{where}: no text; give a string, a pair of strings, a chat, or an object with a "text"')
    texts = tuple(part.strip()[:MOST_CHARACTERS] for part in parts)
    return Example(where, "pair", texts, label) if len(texts) == 2 else Example(where, "text", texts[0], label)


def record_example(where: str, record: dict[str, Any], fields: Fields, for_decoder: bool) -> Example | None:
    values, label = [record[name] for name in fields.inputs], label_of(record, fields)
    if fields.inputs == ("instruction",) and _is_filled(record.get("input")):  # as Alpaca's files have it
        values = [f"{values[0]}\n\n{record['input']}"]
    example = text_example(where, values if len(values) > 1 else values[0], label)
    reply = record.get(fields.reply or "")
    answer = turns_of(reply) or turns_of([{"role": "assistant", "content": reply}])
    if example is None or not answer:
        return example
    if not for_decoder:
        return Example(where, example.kind, example.content, answer[-1]["content"] if label is None else label)
    if example.kind == "text" and fields.reply == "completion":  # It goes on where the prompt stops.
        gap = "" if values[0][-1].isspace() or answer[0]["content"][0].isspace() else " "
        return text_example(where, values[0] + gap + answer[0]["content"], label)
    asked = example.content if example.kind == "chat" else ({"role": "user", "content": "\n".join(example.texts)},)
    return Example(where, "chat", (*asked, *answer), label)


def label_of(record: dict[str, Any], fields: Fields) -> Any:
    label = record.get(fields.label or "")
    return (label.strip() if isinstance(label, str) else label) if _is_filled(label) else None


def media_content(value: Any, folder: Path) -> Any:
    """A file's name counts from the table's folder. Hugging Face's tables hold a file as its bytes or its path."""
    if isinstance(value, Mapping) and "array" not in value:
        value = value.get("bytes") or value.get("path")
    return folder / value if isinstance(value, str | Path) else value

"""Turns the user's examples, or the built-in ones, into what a model is fed."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import cycle
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ...errors import InputError
from ...models.export import Export
from ...models.signature import Axis, Role, Signature
from ...runtime.decoding import has_cache
from ...runtime.feeds import Feeds, completed, fixed_size, sizes_of, token_inputs
from ...runtime.loaded_export import LoadedExport, routes_of
from ...runtime.process import Refused
from ...runtime.vision_language import image_token
from ..user_inputs import checked_arrays, read_arrays
from .audio import features_of
from .examples import Example, Examples
from .feeds import sliced
from .files import data_files
from .images import pixels_of
from .reading import Data, read_examples
from .stock import stock_examples
from .tokenizer import Tokenizer, has_tokenizer
from .use import require_whole_job, single_run, use_of, use_on_images, writes_text

Origin = Literal["data", "own-text", "built-in"]

_DECODER_TOKENS, _SEEING_TOKENS = 256, 4096
_PROMPT_SHARE = 4  # A text that is given whole is read up to a quarter, and predicted from there.
_SHORTEST_REPLY = 8
_FEWEST_WHOLE_ARCHIVES = 8
_QUESTIONS = (
    "Describe this image.",
    "What is shown here?",
    "Which colours do you see, and where?",
    "Write a caption.",
    "What could this be used for?",
)


@dataclass(frozen=True)
class Case:
    where: str
    feeds: Feeds = field(default_factory=dict)
    """Of the graph that reads the data. A decoder-only model has only a text."""
    prompt: tuple[int | None, ...] = ()
    text: tuple[int, ...] = ()
    """The prompt and what follows it. Empty until the original has written that."""
    label: Any = None


class Cases:
    """Raises InputError where the data does not suit the model, or there is none and nothing can stand in."""

    def __init__(
        self, export: Export, data: Data | None, field: str | None, label: str | None, longest: int | None
    ) -> None:
        self._export, self.settings, self._longest = export, export.settings, longest
        is_other = data is None or (isinstance(data, str | os.PathLike) and "image" not in data_files(Path(data)))
        self.use = (not is_other and use_on_images(export)) or use_of(export)
        self.origin: Origin = "data"
        if data is None:
            self.origin, self.examples = self._stand_ins()
        else:
            is_decoder = writes_text(self.use.reader.signature) and not self.use.replies
            self.examples = read_examples(data, self.use.takes, field=field, label=label, for_decoder=is_decoder)
        if self.examples.takes != "arrays":
            require_whole_job(export, self.use)
        elif len(export.parts) == 1:
            sizes = sizes_of(export.parts[0].signature, _arrays(self.examples.items[0]))
            if not self.use.continues or sizes.get(Axis.PAST):  # Otherwise they are texts, which any interface takes.
                self.use = single_run(export.parts[0])

    def _stand_ins(self) -> tuple[Origin, Examples]:
        use, settings = self.use, self.settings
        if use.takes != "text":
            raise InputError(f"only real {use.takes or 'input'}{'s' * (use.takes != 'audio')} can tell; pass --data")
        if not has_tokenizer(settings):
            raise InputError("there is no tokenizer.json beside the model; add it, or give --data .npz files")
        # Without a cache, writing would take minutes.
        if use.continues and has_cache(routes_of(self._export)[0].step.signature):
            return "own-text", stock_examples("instruction" if self.tokenizer.has_chat_template else "text")
        if _takes_pairs(use.reader.signature, settings.get("id2label")):
            return "built-in", stock_examples("pair")
        texts, requests = stock_examples("text"), stock_examples("instruction")
        if prefixes := _task_prefixes(settings.get("task_specific_params")) if use.start else []:
            items = [replace(text, content=start + text.content) for text, start in zip(texts.items, cycle(prefixes))]
        else:
            items = sorted(texts.items + requests.items, key=lambda example: example.content[::-1])  # mixes the two
        return "built-in", replace(texts, items=items, count=len(items))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if self.use.takes != "text":
            return Tokenizer(self.settings)
        signature, axis = self.use.reader.signature, self.use.text_axis
        if not (specs := token_inputs(signature, axis)):
            raise InputError("cannot tell which input takes the text; give --data .npz files")
        longest = self.room if self.use.continues else fixed_size(signature, axis) or signature.safe_length
        return Tokenizer(self.settings, longest, specs[0].limit)

    @cached_property
    def context(self) -> int:
        """The most tokens that the decoder takes."""
        lengths = (part.signature.safe_length for route in routes_of(self._export) for part in route)
        return min(filter(None, (self._longest, self.settings.context_length(), *lengths)), default=sys.maxsize)

    @property
    def room(self) -> int:
        """The most tokens of a text that is written."""
        return min(self.context, _SEEING_TOKENS if self.use.sees else _DECODER_TOKENS)

    @cached_property
    def end_ids(self) -> list[int]:
        return (
            self.tokenizer.end_ids
            if has_tokenizer(self.settings) and self.examples.takes != "arrays"
            else self.settings.token_ids("eos")
        )

    @cached_property
    def suppressed(self) -> list[int]:
        tokens = self.settings.get("suppress_tokens")
        return [token for token in tokens if type(token) is int] if isinstance(tokens, list) else []

    def spelled(self, tokens: Sequence[int]) -> str:
        """Without a tokenizer, each id is a word."""
        return self.tokenizer.decode(tokens) if has_tokenizer(self.settings) else " ".join(map(str, tokens))

    def makers(self, original: LoadedExport) -> list[Callable[[], Case | None]]:
        """One for each case, so that only those which are needed are decoded."""
        if self.examples.takes == "arrays":
            return list(self._archives(original))
        if self.use.sees:
            features = original.encode(self._of_media(self.examples.items[0]).feeds).outputs
            count = next(iter(features.values())).shape[1]
            return [partial(self._asked, *pair, count) for pair in zip(self.examples.items, cycle(_QUESTIONS))]
        make = self._of_text if self.examples.takes == "text" else self._of_media
        return [partial(make, example) for example in self.examples.items]

    def _of_text(self, example: Example) -> Case | None:
        if self.origin == "own-text":
            example = self.tokenizer.as_prompt(example)
        ids, types = self.tokenizer.encode(example)
        if not self.use.continues:
            specs = token_inputs(self.use.reader.signature, self.use.text_axis)
            given = {spec.name: array for spec, array in zip(specs, (ids, types))}
            return self._of_feeds(example, given) if ids.size else None
        tokens = tuple(ids[0].tolist())
        if self.origin == "own-text":
            tokens = tokens[: max(self.room - _SHORTEST_REPLY, self.room // 2)]
            return Case(example.where, prompt=tokens) if tokens else None
        awaits_reply = example.kind == "chat" and example.content[-1]["role"] != "assistant"
        if awaits_reply and 0 < len(tokens) <= self.room - _SHORTEST_REPLY:
            return Case(example.where, prompt=tokens, label=example.label)
        return _given_text(example.where, tokens)

    def _of_media(self, example: Example) -> Case:
        spec = self.use.reader.signature.with_role(Role.IMAGE if example.kind == "image" else Role.AUDIO)[0]
        settings = self.settings
        array = pixels_of(example, settings, spec) if example.kind == "image" else features_of(example, settings)
        given = {spec.name: array}
        if patch := (settings.get("vision_config") or {}).get("patch_size"):
            masks = (mask for mask in self.use.reader.signature.mask_inputs if "patch" in mask)
            given |= {mask: np.ones((1, array.shape[2] // patch, array.shape[3] // patch)) for mask in masks}
        return self._of_feeds(example, given)

    def _asked(self, image: Example, question: str, features: int) -> Case:
        """The prompt holds a place for each of the image's features."""
        token, parts = image_token(self.settings), [{"type": "image"}, {"type": "text", "text": question}]
        chat = Example(image.where, "chat", ({"role": "user", "content": parts},))
        ids = self.tokenizer.encode(
            chat if self.tokenizer.has_chat_template else Example(image.where, "text", question)
        )
        words = ids[0][0].tolist()
        place = words.index(token) if token in words else 0
        before, after = self.tokenizer.image_marks
        start, rest = words[:place], (word for word in words[place:] if word != token)
        prompt = (*start, *before, *[token] * features, *after, *rest)
        return replace(self._of_media(image), prompt=prompt)

    def _of_feeds(self, example: Example, given: Feeds) -> Case:
        signature = self.use.reader.signature
        if writes_text(signature) and self.use.start:  # One graph holds both halves, and the loop feeds its decoder.
            inputs = (spec for spec in signature.inputs if not {Axis.LENGTH, Axis.TOTAL} & {*spec.axes})
            signature = replace(signature, inputs=tuple(inputs))
        return Case(example.where, completed(signature, given), self.use.start, label=example.label)

    def _archives(self, original: LoadedExport) -> Iterator[Callable[[], Case | None]]:
        """Each file is a case. A few large batches are taken apart, so that some rows can be held out."""
        reader = original.graph(self.use.reader)

        def whole(example: Example) -> Feeds:
            return checked_arrays(Path(example.where), _arrays(example), reader.session)

        def accepts(feeds: Feeds) -> bool:
            try:
                reader.run(feeds)
            except Refused:
                return False
            return True

        for example in self.examples.items:
            is_split = len(self.examples.items) < _FEWEST_WHOLE_ARCHIVES
            rows = _rows(reader.signature, whole(example)) if is_split else []
            if len(rows) > 1 and accepts(rows[0]):
                yield from (partial(self._of_arrays, f"{example.where}, row {at}", row) for at, row in enumerate(rows))
            else:
                yield partial(lambda example: self._of_arrays(example.where, whole(example)), example)

    def _of_arrays(self, where: str, feeds: Feeds) -> Case | None:
        signature = self.use.reader.signature
        if not self.use.writes:
            return Case(where, feeds)
        feeds = sliced(signature, feeds, {Axis.BATCH: slice(1)})
        if self.use.start:
            return Case(where, feeds, self.use.start)
        ids = feeds[token_inputs(signature, Axis.LENGTH)[0].name][0]
        real = next((feeds[name][0, -len(ids) :] != 0 for name in signature.mask_inputs), slice(None))
        return _given_text(where, tuple(ids[real].tolist())[: self.room])


def _arrays(example: Example) -> Feeds:
    return read_arrays(example.content) if isinstance(example.content, Path) else example.content


def _given_text(where: str, tokens: tuple[int, ...]) -> Case | None:
    return Case(where, prompt=tokens[: max(len(tokens) // _PROMPT_SHARE, 1)], text=tokens) if tokens[1:] else None


def _takes_pairs(signature: Signature, labels: Any) -> bool:
    """Rerankers, models that find an answer, and those for entailment."""
    names = [str(name).lower() for name in labels.values()] if isinstance(labels, dict) else []
    scores = "logits" in signature.outputs and (len(names) == 1 or "entailment" in names)
    return scores or "start_logits" in signature.outputs


def _task_prefixes(tasks: Any) -> list[str]:
    """The requests that a model such as T5 was trained on."""
    entries = tasks.values() if isinstance(tasks, dict) else ()
    return [entry["prefix"] for entry in entries if isinstance(entry, dict) and isinstance(entry.get("prefix"), str)]


def _rows(signature: Signature, arrays: Feeds) -> list[Feeds]:
    """Where no axis is known to be the batch, it is the first one, if that has the same name in all inputs."""
    if (main := signature.main_input) is None:
        return []
    if Axis.BATCH in main.axes:
        count = sizes_of(signature, {main.name: arrays[main.name]}).get(Axis.BATCH, 1)
        return [sliced(signature, arrays, {Axis.BATCH: slice(row, row + 1)}) for row in range(count)]
    if len({spec.shape[:1] for spec in signature.inputs}) > 1 or len(main.shape) < 2:
        return []
    names = [spec.name for spec in signature.inputs]
    return [arrays | {name: arrays[name][row : row + 1] for name in names} for row in range(len(arrays[main.name]))]

"""Reads examples from a file, a folder or any iterable, as a stream."""

import os
import random
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError
from .examples import MOST_CHARACTERS, Example, Examples, Modality, drawn, most_kept
from .fields import (
    USUAL_NAMES,
    Fields,
    choose_fields,
    flattened,
    label_of,
    media_content,
    record_example,
    text_example,
    turns_of,
    usual_fields,
)
from .files import data_files, lines_of
from .tables import rows_of

Data = str | os.PathLike[str] | Iterable[Any]

_HEAD_RECORDS = 200
_PASSAGE_CHARACTERS, _FEWEST_PASSAGES = 1200, 16


def read_examples(
    data: Data,
    takes: Modality | None,
    *,
    field: str | None = None,
    label: str | None = None,
    for_decoder: bool = False,
) -> Examples:
    """Arrays suit any model, whatever it `takes`. For a decoder, a .txt file is one long text, and replies count."""
    reader = _ExampleReader(takes or "arrays", field, label, for_decoder)
    is_path = isinstance(data, str | os.PathLike)
    origin = str(data) if is_path else "the data"
    stream = reader.path(Path(origin)) if is_path else reader.iterable(data)
    items, count = drawn(stream, most_kept(takes))
    if not items:
        raise InputError(f"{origin} holds no sample; give --data some of the model's real inputs")
    if (field or label) and not reader.chosen:
        raise InputError(f"{origin} has no fields, so none can be picked; leave {field or label!r} out")
    fields = ", ".join(dict.fromkeys(map(str, reader.chosen)))
    labels = ", ".join(dict.fromkeys(reader.label_sources)) if any(item.label is not None for item in items) else ""
    return Examples(origin, reader.takes, items, count, fields or None, labels or None)


@dataclass
class _ExampleReader:
    takes: Modality
    asked: str | None
    asked_label: str | None
    for_decoder: bool
    chosen: list[Fields] = field(default_factory=list)
    label_sources: list[str] = field(default_factory=list)

    def path(self, path: Path) -> Iterator[Example]:
        files = data_files(path)
        tables = [file for file in files.get("text", []) if file.suffix.lower() != ".txt"]
        if "arrays" in files:
            self.takes = "arrays"
            return (Example(str(file), "arrays", file) for file in files["arrays"])
        if self.takes == "text" and "text" in files:
            size = sum(file.stat().st_size for file in files["text"])
            return chain.from_iterable(
                self._table(file) if file in tables else self._lines(file, size) for file in files["text"]
            )
        if self.takes in files:
            if lists := [file for file in tables if file.stem == "metadata"]:
                return chain.from_iterable(map(self._table, lists))
            return self._media_files(path, files[self.takes])
        if self.takes != "arrays" and tables:
            return chain.from_iterable(map(self._table, tables))
        taken = ".npz files" if self.takes == "arrays" else f"{self.takes} or .npz files"
        raise InputError(f"{path} holds {' and '.join(files)} files, and this model takes {taken}; give --data those")

    def iterable(self, data: Any) -> Iterator[Example]:
        """It may be endless, or decode each item on demand, so no more is read than is kept."""
        most = most_kept(self.takes)
        if isinstance(data, Mapping):
            data = [data]
        elif hasattr(data, "to_dict") and hasattr(data, "iloc"):  # A data frame iterates over its column names.
            data = data.to_dict("records") if data.ndim == 2 else list(data)
        if not isinstance(data, Iterable) and not hasattr(data, "__getitem__"):
            raise InputError(f"data must be a path or an iterable of samples, and not a {type(data).__name__}")
        if hasattr(data, "__len__") and hasattr(data, "__getitem__") and len(data) > most:
            numbered = [(at + 1, data[at]) for at in random.Random(0).sample(range(len(data)), most)]
        else:
            rest = enumerate(iter(data), 1)
            numbered = list(islice(rest, 1))
            most = most_kept("arrays") if numbered and _is_feeds(numbered[0][1]) else most
            numbered += islice(rest, most - 1)
        if numbered and _is_feeds(numbered[0][1]):
            self.takes = "arrays"
        return self._values("the data", ((f"sample {at} of the data", value) for at, value in numbered), Path())

    def _table(self, file: Path) -> Iterator[Example]:
        asked = {name.strip().lower() for name in (self.asked or "").split(",") if name}
        rows = _unwrapped(rows_of(file, asked or USUAL_NAMES))
        return self._values(str(file), ((f"{file}, row {at}", row) for at, row in enumerate(rows, 1)), file.parent)

    def _values(self, origin: str, values: Iterator[tuple[str, Any]], folder: Path) -> Iterator[Example]:
        head = list(islice(values, _HEAD_RECORDS))
        records = [flattened(value, self.takes) for _, value in head if self._is_record(value)]
        fields = Fields(())
        if records:
            self.chosen.append(fields := choose_fields(origin, records, self.takes, self.asked, self.asked_label))
            if source := fields.label or (not self.for_decoder and fields.reply):
                self.label_sources.append(repr(source))
        for where, value in chain(head, values):
            if self._is_record(value):
                example = self._record(where, flattened(value, self.takes), fields, folder)
            else:
                example = self._bare(where, value, folder)
            if example:
                yield example

    def _is_record(self, value: Any) -> bool:
        return isinstance(value, Mapping) and self.takes != "arrays" and not {"array", "bytes"} & value.keys()

    def _record(self, where: str, record: dict[str, Any], fields: Fields, folder: Path) -> Example | None:
        if missing := [name for name in fields.inputs if name not in record]:
            others = usual_fields({name: [value] for name, value in record.items()})
            if self.asked or self.takes != "text" or len(others) != 1:
                raise InputError(f"{where} has no field {missing[0]!r}, as the others have; mend it or remove it")
            fields = others[0]
        if self.takes == "text":
            return record_example(where, record, fields, self.for_decoder)
        value = record[fields.inputs[0]]
        return None if value is None else self._media(where, value, folder, label_of(record, fields))

    def _bare(self, where: str, value: Any, folder: Path) -> Example | None:
        if self.takes == "arrays":
            if not _is_feeds(value):
                raise InputError(f"{where} is not a dict with an array for each of the model's inputs")
            return Example(where, "arrays", {name: np.array(array) for name, array in value.items()})
        label = None
        if isinstance(value, tuple | list) and len(value) == 2 and not turns_of(value):
            is_pair = self.takes == "text" and all(part is None or isinstance(part, str) for part in value)
            value, label = (value, None) if is_pair else value
        return text_example(where, value, label) if self.takes == "text" else self._media(where, value, folder, label)

    def _media(self, where: str, value: Any, folder: Path, label: Any) -> Example:
        content = media_content(value, folder)
        return Example(str(content) if isinstance(content, Path) else where, self.takes, content, label)

    def _media_files(self, root: Path, files: list[Path]) -> Iterator[Example]:
        """An image's label is the name of its folder, and a recording's is the .txt file of the same name."""
        by_folder = self.takes == "image" and len({file.parent for file in files} - {root}) > 1
        self.label_sources.append("the folders' names" if by_folder else "the .txt files")
        for file in files:
            label = file.parent.name if by_folder else None
            if self.takes == "audio" and (transcript := file.with_suffix(".txt")).is_file():
                label = " ".join(line.strip() for _, line in lines_of(transcript))
            yield Example(str(file), self.takes, file, label)

    def _lines(self, file: Path, total_size: int) -> Iterator[Example]:
        size = min(_PASSAGE_CHARACTERS, total_size // _FEWEST_PASSAGES) if self.for_decoder else 0
        waiting: list[str] = []
        number = 0
        for number, line in lines_of(file, whole=self.for_decoder):
            is_long = self.for_decoder and len(line) > 4 * _PASSAGE_CHARACTERS
            for piece in textwrap.wrap(line, _PASSAGE_CHARACTERS) if is_long else [line.strip()[:MOST_CHARACTERS]]:
                waiting.append(piece)
                if sum(map(len, waiting)) >= size:
                    yield Example(f"{file}, line {number}", "text", "\n".join(waiting))
                    waiting = []
        if waiting:
            yield Example(f"{file}, line {number}", "text", "\n".join(waiting))


def _is_feeds(value: Any) -> bool:
    """Whether it is a dict of arrays or tensors. NumPy's scalars do not count: a data frame's rows hold them."""
    arrays = list(value.values()) if isinstance(value, Mapping) else []
    return any(getattr(array, "ndim", 0) for array in arrays) and all(hasattr(array, "dtype") for array in arrays)


def _unwrapped(rows: Iterator[Any]) -> Iterator[Any]:
    """The records of a file that is one list, or one object such as {"version": 1, "data": [...]}."""
    head = list(islice(rows, 2))
    if len(head) == 1 and isinstance(head[0], list) and not turns_of(head[0]) and dict in map(type, head[0]):
        return iter(head[0])
    if len(head) == 1 and isinstance(head[0], dict):
        lists = [value for value in head[0].values() if isinstance(value, list) and value]
        if len(lists) == 1 and not turns_of(lists[0]) and not USUAL_NAMES & head[0].keys():
            return iter(lists[0])
    return chain(head, rows)

"""Reads texts, or pairs of texts, from .txt, .jsonl, .csv and .tsv files."""

import csv
import io
import json
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import InputError
from .files import read_text

MAX_TEXT_BYTES = 1 << 28
_PASSAGE_CHARACTERS = 1200
_FEWEST_PASSAGES = 16
# The usual names of columns, pairs first.
_FIELDS = (
    *((first, second) for first in ("query", "question") for second in ("passage", "document", "context", "text")),
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    *((name,) for name in ("text", "sentence", "content", "prompt")),
)


class Text(NamedTuple):
    where: str
    parts: tuple[str, ...]


def read_texts(files: list[Path], *, running: bool) -> list[Text]:
    """With `running`, a .txt file is one long text, as a decoder would write it, and not a sample on each line."""
    if sum(file.stat().st_size for file in files) > MAX_TEXT_BYTES:
        raise InputError(f"{files[0]}: --data takes {MAX_TEXT_BYTES >> 20} MiB of text at most; give it a sample")
    texts: list[Text] = []
    for file in files:
        content, kind = read_text(file), file.suffix.lower()
        if (at := content.find("\0")) >= 0:
            line = content.count("\n", 0, at) + 1
            raise InputError(f"{file}, line {line}: a NUL character, as in UTF-16; save the file as UTF-8")
        lines = [
            Text(f"{file}, line {number}", (line.strip(),))
            for number, line in enumerate(content.split("\n"), 1)
            if line.strip()
        ]
        if kind == ".txt":
            texts += _passages(lines) if running else lines
        elif kind == ".jsonl":
            texts += map(_json_line, lines)
        else:
            texts += _rows(file, content)
    return list({text.parts: text for text in texts if all(text.parts)}.values())


def _passages(lines: list[Text]) -> Iterator[Text]:
    size = min(_PASSAGE_CHARACTERS, sum(len(line.parts[0]) for line in lines) // _FEWEST_PASSAGES + 1)
    waiting: list[str] = []
    for where, (line,) in lines:
        for piece in textwrap.wrap(line, _PASSAGE_CHARACTERS) if len(line) > 4 * _PASSAGE_CHARACTERS else [line]:
            waiting.append(piece)
            if sum(map(len, waiting)) >= size:
                yield Text(where, ("\n".join(waiting),))
                waiting = []
    if waiting:
        yield Text(lines[-1].where, ("\n".join(waiting),))


def _json_line(line: Text) -> Text:
    try:
        record = json.loads(line.parts[0])
    except (ValueError, RecursionError) as error:
        raise InputError(f"{line.where}: not JSON; write one string, pair or object on each line") from error
    if isinstance(record, dict) and isinstance(turns := record.get("messages"), list):
        contents = (turn.get("content") for turn in turns if isinstance(turn, dict))
        record = "\n".join(content for content in contents if isinstance(content, str))
    if isinstance(record, dict):
        record = [record[name] for name in _text_fields(line.where, record)]
    parts = record if isinstance(record, list) else [record]
    if len(parts) not in (1, 2) or not all(isinstance(part, str) for part in parts):
        raise InputError(f'{line.where}: no text; give a string, a pair of strings, or an object with a "text" string')
    return Text(line.where, tuple(part.strip() for part in parts))


def _rows(file: Path, content: str) -> Iterator[Text]:
    """Spreadsheets separate columns by semicolons in many locales. A .tsv file has no quoting."""
    is_tsv = file.suffix.lower() == ".tsv"
    delimiter = "\t" if is_tsv else max(",;\t", key=content.lstrip().partition("\n")[0].count)
    quoting = csv.QUOTE_NONE if is_tsv else csv.QUOTE_MINIMAL
    reader = csv.reader(io.StringIO(content), delimiter=delimiter, quoting=quoting, strict=True)  # type: ignore[arg-type]
    rows = (row for row in reader if any(cell.strip() for cell in row))
    try:
        header, names = next(rows, []), None
        for row in rows:
            where = f"{file}, line {reader.line_num}"
            if len(row) != len(header):
                raise InputError(f"{where}: {len(row)} columns, and the header has {len(header)}; check the quotes")
            record = dict(zip(header, row))
            names = names or _text_fields(where, record)
            yield Text(where, tuple(record[name].strip() for name in names))
    except csv.Error as error:
        raise InputError(f"{file}, line {reader.line_num}: {error}; check the quotes") from error


def _text_fields(where: str, record: Mapping[str, Any]) -> list[str]:
    """Those with the usual names, or else the only one that holds words."""
    names = {name.strip().lower(): name for name in record}
    for fields in _FIELDS:
        if all(field in names for field in fields):
            return [names[field] for field in fields]
    words = [name for name, value in record.items() if isinstance(value, str) and any(map(str.isalpha, value))]
    if len(words) != 1:
        raise InputError(
            f"{where}: cannot tell which of {', '.join(map(repr, record))} is the text; "
            "name it 'text', or a pair 'query' and 'document'"
        )
    return words

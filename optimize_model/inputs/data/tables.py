"""Streams the rows of CSV, TSV, JSON and Parquet files through DuckDB."""

import csv
import glob
import json
import re
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import InputError
from ...storage.parsing import reading
from .files import library, lines_of

_LONGEST_ROW = 1 << 24  # bytes
_HEAD_LINES, _ROWS_AT_ONCE = 30, 64
# The library must neither fetch an extension nor spill into the working directory.
_CONFIG = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "temp_directory": "",
    "threads": 1,
}
# Nothing is sniffed: the sniffer skips rows, or takes a file for one column, without a word.
_CSV = f"""read_csv($path, auto_detect=false, header=false, columns=$columns, delim=$delimiter, skip=$skip,
    quote=$quote, escape=$quote, hive_partitioning=false, max_line_size={_LONGEST_ROW}, buffer_size={_LONGEST_ROW})"""


class _Header(NamedTuple):
    delimiter: str
    line: int
    names: list[str]


def rows_of(file: Path, usual_names: Collection[str]) -> Iterator[Any]:
    """A dict for each row of a table, or each value of a JSON file. The usual names help to find a header."""
    duckdb = library("duckdb", "text")
    path = {"path": glob.escape(str(file.absolute()))}
    try:
        with duckdb.connect(config=_CONFIG) as database:
            database.execute("set enable_progress_bar = false")
            match file.suffix.lower():
                case ".parquet":
                    cursor = database.execute("from read_parquet($path, hive_partitioning=false)", path)
                    names = [column[0] for column in cursor.description]
                    yield from (dict(zip(names, row)) for row in _fetched(cursor))
                case ".csv" | ".tsv":
                    header = _header(file, usual_names)
                    with _with_plain_line_ends(file) as copy:
                        yield from _delimited(database, copy, header)
                case suffix:
                    layout = "auto" if suffix == ".json" else "unstructured"
                    query = f"select json from read_json_objects($path, format='{layout}', hive_partitioning=false)"
                    yield from (json.loads(text) for (text,) in _fetched(database.execute(query, path)))
    except (duckdb.Error, csv.Error, ValueError, RecursionError) as error:
        raise InputError(f"{file}: {_cause(error)}") from error


def _fetched(cursor: Any) -> Iterator[tuple[Any, ...]]:
    while rows := cursor.fetchmany(_ROWS_AT_ONCE):
        yield from rows


def _cause(error: Exception) -> str:
    """The library's message, without the row that it quotes and its advice on options that our users do not have."""
    lines = str(error).partition("Possible")[0].splitlines()
    text = " ".join([*lines[:1], *[line for line in lines[1:] if line.strip()][-1:]])
    text = re.sub(r'^(.*Error: )| in file ".*?",', "", text)
    return f"cannot read it ({text.strip()[:200]}); mend it there"


@contextmanager
def _with_plain_line_ends(file: Path) -> Iterator[Path]:
    """The library refuses mixed line ends and lines of spaces, unless it may also drop cells in silence."""
    with tempfile.TemporaryDirectory() as folder, reading(repr(str(file))):
        copy = Path(folder, "table.csv")
        with file.open(encoding="latin-1") as source, copy.open("w", encoding="latin-1", newline="") as lines:
            lines.writelines(line if line.strip(" \t\n") else "\n" for line in source)
        yield copy


def _delimited(database: Any, file: Path, header: _Header | None) -> Iterator[dict[str, Any]]:
    if header is None:
        return
    columns = {f"c{place}": "varchar" for place in range(len(header.names))}
    options = {
        "path": glob.escape(str(file)),
        "columns": columns,
        "delimiter": header.delimiter,
        "skip": header.line,
        "quote": '"',
    }
    if header.delimiter == "\t":  # Spreadsheets quote these files, and corpora hold quotes as plain characters.
        try:
            database.execute(f"select count(c0) from {_CSV}", options).fetchall()
        except library("duckdb", "text").InvalidInputException:
            options["quote"] = ""
    for row in _fetched(database.execute(f"from {_CSV}", options)):
        if list(row) != header.names:  # as in files that were joined
            yield dict(zip(header.names, row))


def _header(file: Path, usual: Collection[str]) -> _Header | None:
    """The first line that has a usual name, or else that is as wide as most. What is above it is a title."""
    head = list(islice(lines_of(file), _HEAD_LINES))
    delimiters = "\t,;" if file.suffix.lower() == ".tsv" else ",;\t|"
    if head and (stated := re.fullmatch(r'"?sep=(.?)"?[,;]*', head[0][1].strip(), re.IGNORECASE)):
        delimiters, head = stated[1] or "\t", head[1:]
    readings = [
        [_Header(mark, number, next(csv.reader([line.rstrip("\n")], delimiter=mark))) for number, line in head]
        for mark in delimiters
    ]
    found = []
    for rows in filter(None, readings):
        width, agreeing = Counter(len(row.names) for row in rows).most_common(1)[0]
        named = [row for row in rows if any(name.strip().lower() in usual for name in row.names)]
        wide = [row for row in rows if len(row.names) == width and sum(map(bool, row.names)) >= min(width, 2)]
        header = next((row for row in named if len(row.names) == width), None) or (named or wide or rows)[0]
        found.append(((bool(named), len(header.names) > 1, -header.line, agreeing), header))
    return max(found, key=lambda entry: entry[0])[1] if found else None

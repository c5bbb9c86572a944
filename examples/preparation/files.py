"""Reads a file's records one at a time: JSON, JSON Lines, CSV, Parquet or text, perhaps gzipped."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from .report import excerpt, refuse, say
from .shapes import COLUMNS, known_name

FORMATS = ("json", "csv", "text")
DELIMITERS = ",;\t|"
UNREAD = (".xlsx", ".xls", ".ods", ".arrow", ".feather", ".zip", ".tar", ".zst", ".bz2", ".xz")
# The lines that tell a file's format.
HEAD = 20

# Each record with its place, such as "chats.jsonl:3".
Records = Iterator[tuple[str, Any]]


def read_records(path: Path, form: str | None, encoding: str | None) -> Records:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in UNREAD:
        refuse(f"{path}: {suffix} files are not read; give JSON, CSV, Parquet or text, or its gzip")
    csv.field_size_limit(2**31 - 1)
    try:
        with ExitStack() as files:
            stream: Any = files.enter_context(path.open("rb"))
            if stream.peek(2).startswith(b"\x1f\x8b"):
                stream = files.enter_context(gzip.open(stream))
            start = stream.peek(4)[:4]
            if start == b"PAR1" or suffix == ".parquet":
                yield from read_parquet(path, stream)
                return
            text = io.TextIOWrapper(stream, encoding or json.detect_encoding(start), newline="")
            lines = read_lines(path, files.enter_context(text))
            head = list(islice(lines, HEAD))
            reader = {"json": read_json, "csv": read_table, "text": read_document}
            yield from reader[form or format_of(suffix, head)](path, chain(head, lines))
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        refuse(f"{path}: the gzip file is damaged: {error}")


def read_lines(path: Path, text: io.TextIOWrapper) -> Iterator[str]:
    count = 0
    try:
        for count, line in enumerate(text, 1):
            if "\0" in line:
                refuse(f"{path}:{count}: this is not text, as it has a zero byte")
            yield line
    except UnicodeDecodeError as error:
        # Bytes are decoded a block at a time, and the block starts in the next line.
        count += 1 + error.object.count(b"\n", 0, error.start)
        name = error.encoding.upper()
        refuse(f"{path}:{count}: this is not {name}; save the file as UTF-8, or give --encoding")


def format_of(suffix: str, head: list[str]) -> str:
    start = "".join(line[:1000] for line in head)
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*\[?\s*{\s*"', start):
        return "json"
    if suffix in (".csv", ".tsv") or any(is_table(head, mark) for mark in DELIMITERS):
        return "csv"
    return "text"


def read_document(path: Path, lines: Iterator[str]) -> Records:
    yield f"{path}:1", {"text": re.sub(r"\r\n?", "\n", "".join(lines)).strip("\n")}


def read_json(path: Path, lines: Iterator[str]) -> Records:
    """Objects one after another, alone or in arrays, whatever the file's name says."""
    decoder, value = json.JSONDecoder(), re.compile(r"[^\s,\[\]\ufeff]")
    lines = (line.rstrip("\r\n") + "\n" for line in lines)
    number = 1
    for text in lines:
        counted = end = 0
        while found := value.search(text, end):
            number += text.count("\n", counted, found.start())
            counted = end = found.start()
            try:
                record, end = decoder.raw_decode(text, end)
            except json.JSONDecodeError as error:
                # The object may go on in later lines. Doubling them keeps the retries linear.
                unfinished = error.pos >= len(text.rstrip())
                more = "".join(islice(lines, text.count("\n", end))) if unfinished else ""
                if not more:
                    line = number + text.count("\n", end, error.pos)
                    where = f"line {line} column {error.colno}"
                    refuse(f"{path}:{number}: this is not JSON: {error.msg}: {where}")
                text, counted, end = text[end:] + more, 0, 0
            except (RecursionError, ValueError) as error:
                refuse(f"{path}:{number}: this JSON cannot be read: {error}")
            else:
                yield f"{path}:{number}", record
        number += text.count("\n", counted)


def cells_of(line: str, delimiter: str) -> list[str]:
    """The names in a line that may be a header."""
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [known_name(cell.strip().lstrip("\ufeff")) for cell in cells]


def find_header(head: list[str], delimiter: str) -> tuple[int, int]:
    """How many known columns the header has, and its index. Titles may stand above it."""
    for index, line in enumerate(head):
        names = cells_of(line, delimiter)
        if known := len(COLUMNS.intersection(names)):
            return known, index
        if sum(map(bool, names)) > 1 and not line.startswith(("#", "sep=")):
            break
    return 0, 0


def is_table(head: list[str], delimiter: str) -> bool:
    """For a file whose name does not tell: known columns, or short names over even rows."""
    known, skipped = find_header(head, delimiter)
    if known > 1:
        return True
    header, *rows = [row for row in csv.reader(head[skipped:], delimiter=delimiter) if row] or [[]]
    if len(head) == HEAD:
        rows = rows[:-1]  # the last may go on in later lines
    # Prose has a space after its commas, and code has its tabs in front.
    name = r"\S.*" if delimiter == "\t" else r"\w[\w-]*( [\w-]+){0,2}"
    names = header[1:] if known and not header[0] else header  # pandas' index has no name
    if len(header) < 2 or not all(re.fullmatch(name, cell) for cell in names):
        return False
    return bool(known) or (bool(rows) and all(len(row) == len(header) for row in rows))


def read_table(path: Path, lines: Iterator[str]) -> Records:
    """Cells stay text. The csv module does that, where data frames would make 7 of 007."""
    head = list(islice(lines, HEAD))
    if not "".join(head).strip():
        return
    delimiter = max(DELIMITERS, key=lambda mark: find_header(head, mark)[0])
    known, skipped = find_header(head, delimiter)
    if not known:
        refuse(
            f"{path}:1: the table's header {excerpt(''.join(head[:1]).strip())} has no column such"
            " as text, instruction, prompt or messages; if it is a document, give --format text"
        )
    if "".join(head[:skipped]).strip():
        say(f"{path}:{skipped + 1}: this is the header, and what stands above it is left out")
    names = cells_of(head[skipped], delimiter)
    for name in filter(None, names):
        if names.count(name) > 1:
            refuse(f"{path}:{skipped + 1}: two columns are named {excerpt(name)}")
    if len(names) == 1:
        # Nothing shows the file's delimiter, so a comma without quotes is part of the text.
        delimiter = "\x1f"
    table = csv.reader(
        chain(head[skipped + 1 :], lines),
        delimiter=delimiter,
        skipinitialspace=delimiter + " " in head[skipped],
        strict=True,
    )
    while True:
        place = f"{path}:{skipped + 2 + table.line_num}"
        try:
            cells = next(table, None)
        except csv.Error as error:
            refuse(f"{place}: a quote in this row is not closed or not doubled: {error}")
        if cells is None:
            return
        # Files that were joined repeat their header.
        if not "".join(cells).strip() or [known_name(c.lstrip("\ufeff")) for c in cells] == names:
            continue
        if any(names[len(cells) :]) or "".join(cells[len(names) :]).strip():
            refuse(
                f"{place}: the row has {len(cells)} cells, and the header {len(names)}; a cell with"
                f" {excerpt(delimiter)} or a line break in it needs quotes"
            )
        yield place, {name: cell for name, cell in zip(names, cells, strict=False) if name}


def read_parquet(path: Path, stream: Any) -> Records:
    try:
        # Without a buffer size, a whole row group is read at once, and that may be the whole file.
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        batches = file.iter_batches(batch_size=64, use_threads=False)
        rows = chain.from_iterable(batch.to_pylist(maps_as_pydicts="strict") for batch in batches)
        for number, row in enumerate(rows, 1):
            yield f"{path}: row {number}", {key: without_nulls(cell) for key, cell in row.items()}
    except (pyarrow.ArrowException, OSError, KeyError, UnicodeDecodeError) as error:
        refuse(f"{path}: this cannot be read as Parquet: {error}")


def without_nulls(value: Any) -> Any:
    """Parquet gives a struct the members of every other in its column, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value

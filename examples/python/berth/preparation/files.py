"""Reads a file's records one at a time: JSON, JSON Lines, CSV, Parquet, Arrow or text."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from .model import settings_of
from .report import excerpt, refuse, say
from .shapes import COLUMNS, known_name

DELIMITERS = ",;\t|"
UNREAD = (".xlsx", ".xls", ".ods", ".arrow", ".feather", ".zip", ".tar", ".zst", ".bz2", ".xz")
# The lines that tell a file's format.
HEAD = 20
# The most characters of a line that are read at once.
PART = 1 << 16

# Each record with its place, such as "chats.jsonl:3".
Records = Iterator[tuple[str, Any]]


@dataclass
class Document:
    """The record of a text file, which is read as its parts are taken."""

    parts: Iterator[str]


@contextmanager
def unzipping(path: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        refuse(f"{path}: the gzip file is damaged: {error}")


def read_records(path: Path, form: str | None, encoding: str | None) -> Records:
    if path.is_dir():
        yield from read_saved_dataset(path)
        return
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in UNREAD:
        refuse(f"{path}: {suffix} files are not read; give JSON, CSV, Parquet or text, or its gzip")
    csv.field_size_limit(2**31 - 1)
    with unzipping(path), ExitStack() as files:
        stream: Any = files.enter_context(path.open("rb"))
        if stream.peek(2).startswith(b"\x1f\x8b"):
            stream = files.enter_context(gzip.open(stream))
        start = stream.peek(4)[:4]
        if start == b"PAR1" or suffix == ".parquet":
            yield from read_parquet(path, stream)
            return
        text = io.TextIOWrapper(stream, encoding or json.detect_encoding(start), newline="")
        parts = read_parts(path, files.enter_context(text))
        head = list(islice(parts, HEAD))
        form, parts = form or format_of(suffix, head), chain(head, parts)
        if form == "text":
            yield f"{path}:1", Document(trimmed(parts))
        else:
            yield from (read_json if form == "json" else read_table)(path, whole_lines(parts))


def read_parts(path: Path, text: io.TextIOWrapper) -> Iterator[str]:
    """The lines, of which a long one comes in several parts."""
    number = 1
    try:
        with unzipping(path):
            while part := text.readline(PART):
                if "\0" in part:
                    refuse(f"{path}:{number}: this is not text, as it has a zero byte")
                number += len(part) < PART or part[-1] == "\n"
                yield part
    except UnicodeDecodeError as error:
        # Bytes are decoded a block at a time, and the block starts in this line.
        number += error.object.count(b"\n", 0, error.start)
        name = error.encoding.upper()
        refuse(f"{path}:{number}: this is not {name}; save the file as UTF-8, or give --encoding")


def whole_lines(parts: Iterator[str]) -> Iterator[str]:
    for part in parts:
        if len(part) < PART:
            yield part
            continue
        held = [part]
        while len(held[-1]) == PART and held[-1][-1] != "\n":
            held.append(next(parts, ""))
        # A part's last "\r" may have been a line's end, or the first half of one.
        yield from re.findall(r"[^\r\n]+(?:\r\n?|\n)?|\r\n?|\n", "".join(held))


def format_of(suffix: str, head: list[str]) -> str:
    start = "".join(line[:1000] for line in head)
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*\[?\s*{\s*"', start):
        return "json"
    if suffix in (".csv", ".tsv") or any(is_table(head, mark) for mark in DELIMITERS):
        return "csv"
    return "text"


def trimmed(parts: Iterator[str]) -> Iterator[str]:
    """The text with "\\n" for every line's end, and without those at its start and its end."""
    ends = None  # held back until text follows
    for part in parts:
        if body := part.rstrip("\r\n"):
            yield body if ends is None else ends.replace("\r\n", "\n").replace("\r", "\n") + body
            ends = part[len(body) :]
        elif ends is not None:
            ends += part


def depth_after(gap: str, depth: int, place: str) -> int:
    """How many arrays are open after the text between two records."""
    for mark in gap:
        depth += (mark == "[") - (mark == "]")
        if depth < 0:
            refuse(f'{place}: this "]" closes no array, so the start of the file is missing')
    return depth


def read_json(path: Path, lines: Iterator[str]) -> Records:
    """Objects one after another, alone or in arrays, whatever the file's name says."""
    decoder, value = json.JSONDecoder(), re.compile(r"[^\s,\[\]\ufeff]")
    lines = (line.rstrip("\r\n") + "\n" for line in lines)
    number, depth = 1, 0
    for text in lines:
        counted = end = 0
        while found := value.search(text, end):
            number += text.count("\n", counted, found.start())
            depth = depth_after(text[end : found.start()], depth, f"{path}:{number}")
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
        depth = depth_after(text[end:], depth, f"{path}:{number - 1}")
    if depth:
        refuse(f'{path}:{number - 1}: the file is cut off: its array has no closing "]"')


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
            " as text, instruction, prompt, question or messages; if it is a document, give"
            " --format text"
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
        # The first column without a name is pandas' index.
        for index, (name, cell) in enumerate(zip(names, cells, strict=False)):
            if index and not name and cell.strip():
                refuse(
                    f"{place}: column {index + 1} has {excerpt(cell)}, but no name in the header"
                )
        yield place, {name: cell for name, cell in zip(names, cells, strict=False) if name}


def arrow_records(path: Path, batches: Iterable[Any]) -> Records:
    rows = chain.from_iterable(batch.to_pylist(maps_as_pydicts="strict") for batch in batches)
    for number, row in enumerate(rows, 1):
        yield f"{path}: row {number}", {key: without_nulls(cell) for key, cell in row.items()}


def read_parquet(path: Path, stream: Any) -> Records:
    import pyarrow.parquet  # slow to import, and only these formats need it

    try:
        # Without a buffer size, a whole row group is read at once, and that may be the whole file.
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        yield from arrow_records(path, file.iter_batches(batch_size=64, use_threads=False))
    except (pyarrow.ArrowException, OSError, KeyError, UnicodeDecodeError) as error:
        refuse(f"{path}: this cannot be read as Parquet: {error}")


def saved_shards(folder: Path) -> list[Path]:
    """The Arrow files that datasets' `save_to_disk` has written. Of several splits, "train"."""
    if splits := settings_of(folder / "dataset_dict.json").get("splits"):
        if len(splits) > 1 and "train" not in splits:
            refuse(f'{folder} has no split "train"; name one, such as {folder / splits[0]}')
        folder = folder / (splits[0] if len(splits) == 1 else "train")
    shards = settings_of(folder / "state.json").get("_data_files")
    if not isinstance(shards, list):
        refuse(f"{folder} is a folder, but not one that datasets' save_to_disk wrote; name a file")
    return [folder / shard["filename"] for shard in shards]


def read_saved_dataset(folder: Path) -> Records:
    import pyarrow.ipc

    shards = saved_shards(folder)

    def batches() -> Iterator[Any]:
        for shard in shards:
            try:
                with pyarrow.ipc.open_stream(str(shard)) as reader:
                    yield from reader
            except (pyarrow.ArrowException, OSError) as error:
                refuse(f"{shard}: this cannot be read as Arrow: {error}")

    if shards and shards[0].parent != folder:
        say(f"{folder}: reading the split {excerpt(shards[0].parent.name)}")
    yield from arrow_records(folder, batches())


def without_nulls(value: Any) -> Any:
    """Arrow gives a struct the members of every other in its column, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value

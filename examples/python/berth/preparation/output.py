"""Splits the rows between training and evaluation, and writes them."""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from .atomic import atomic_file, is_stream
from .report import refuse, say
from .rows import RowGroup
from .tokenizer_folder import atomic_folder, check_folder, write_manifest

# Split keys are hashed into this many bins, and evaluation gets the first few. Counting the rows of
# each bin gives the share that was asked for, in memory that does not grow with the file.
BINS = 1 << 16
# The first line of the rows, and of the decoded texts, that an earlier run wrote.
EARLIER_ROWS = re.compile(rb'{"input_ids": \[')
EARLIER_TEXTS = re.compile(rb'{"text": ".*"stopped": (true|false)')


@dataclass
class Split:
    path: Path
    share: float
    seed: int

    def bin_of(self, group: RowGroup) -> int:
        digest = hashlib.sha256(f"{self.seed} {group.split_key}".encode()).digest()
        return int.from_bytes(digest[:8], "big") % BINS

    def bins_to_take(self, counts: list[int]) -> int:
        """The number of bins that comes nearest to the share, and leaves rows on both sides."""
        total = sum(counts)
        choices = [
            (abs(rows - self.share * total), bins)
            for bins, rows in enumerate(accumulate(counts), 1)
            if 0 < rows < total
        ]
        if not choices:
            refuse(
                "--eval needs two groups or prompts to split between, and the rows have only one"
            )
        return min(choices)[1]


def is_same(first: Path, second: Path) -> bool:
    if first.exists() and second.exists():
        return first.samefile(second)
    return first.resolve() == second.resolve()


def is_replaceable(path: Path, own: re.Pattern[bytes]) -> bool:
    """Whether it is absent, empty, or an earlier run's output, which can be made again."""
    if not path.exists():
        return True
    with path.open("rb") as file:
        first = file.readline(1 << 24)
    return not first or bool(own.match(first))


def check_outputs(outputs: list[Path], inputs: dict[Path, str], is_decoded: bool) -> None:
    """`inputs` says what each file is that must not be written to."""
    for index, output in enumerate(outputs):
        if output.is_dir():
            refuse(f"{output} is a folder; name a file to write")
        others = inputs | {one: "the other output" for i, one in enumerate(outputs) if i != index}
        for path, what in others.items():
            if is_same(path, output):
                refuse(f"{output} is {what}; name another file to write")
        if is_stream(output):
            continue
        if not is_replaceable(output, EARLIER_TEXTS if is_decoded else EARLIER_ROWS):
            way = "name another file to write, or remove it"
            if index:
                way += "; for your own evaluation set, run prepare.py on it without --eval"
            what = "texts" if is_decoded else "rows"
            refuse(f"{output} would be replaced, but holds no {what} from prepare.py; {way}")
        if not is_decoded:
            check_folder(output, others)


def moved(text: str, start: Path, to: Path) -> str:
    """Rewrites a row's relative image paths for a move from the file `start` to `to`."""
    row = json.loads(text)
    if "images" not in row:
        return text
    way = Path(os.path.relpath(start.parent.resolve(), to.parent.resolve()))
    return json.dumps(row | {"images": [(way / one).as_posix() for one in row["images"]]}) + "\n"


def write(
    groups: Iterable[RowGroup],
    path: Path,
    split: Split | None,
    save_tokenizer_folder: Callable[[Path], None],
) -> None:
    paths = [path, split.path] if split else [path]
    for one in paths:
        if not is_stream(one):
            one.resolve().parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        # It has no name, so a killed run leaves nothing. /tmp may be memory, so it lies elsewhere.
        folder = None if is_stream(path) else path.resolve().parent
        spool = stack.enter_context(tempfile.TemporaryFile("w+", dir=folder))
        counts = [0] * BINS
        for group in groups:
            index = split.bin_of(group) if split else 0
            counts[index] += len(group.rows)
            for row in group.rows:
                spool.write(f"{index} {len(row['input_ids'])} {json.dumps(row)}\n")
        taken = split.bins_to_take(counts) if split else 0
        for one in paths:
            if not is_stream(one):
                tokenizer_folder = stack.enter_context(atomic_folder(one))
                save_tokenizer_folder(tokenizer_folder)
                write_manifest(tokenizer_folder)
        files = [stack.enter_context(atomic_file(one)) for one in paths]
        rows, tokens = [0, 0], [0, 0]
        spool.seek(0)
        for line in spool:
            number, length, text = line.split(" ", 2)
            side = int(int(number) < taken)
            files[side].write(moved(text, path, paths[side]) if side else text)
            rows[side] += 1
            tokens[side] += int(length)
        # Both are on the disk before either takes its name.
        for one, file in zip(paths, files, strict=True):
            file.flush()
            if not is_stream(one):
                os.fsync(file.fileno())
    for side, one in enumerate(paths):
        say(f"wrote {rows[side]} rows, {tokens[side]} tokens, to {one}")

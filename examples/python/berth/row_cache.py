"""Tokenizes a data file once, into a cache, and gives the token rows to the programs.

An entry's name is a hash of all that its rows depend on. A lock lets one process make it, while
the other ranks of a launcher wait.
"""

import hashlib
import io
import json
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from contextlib import redirect_stderr
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from filelock import FileLock

from .preparation.atomic import atomic_file
from .preparation.conversion import Conversion
from .preparation.files import saved_shards
from .preparation.model import Model
from .preparation.options import add_data_flags
from .preparation.report import refuse
from .preparation.shapes import SHAPES, known_name
from .preparation.tokenizer_folder import folder_beside

# Written last, so an entry with this file is complete.
RECEIPT = "receipt.json"
# The image files that were read, one a line. Worker processes append to it.
IMAGE_LIST = "images.jsonl"
MODEL_PATTERNS = (
    "*config.json",
    "*token*",
    "vocab.*",
    "merges.txt",
    "chat_template.*",
    "*/*.jinja",
)
LIBRARIES = ("transformers", "tokenizers", "jinja2", "pillow")
RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")


class Rows(NamedTuple):
    data: Path
    evaluation: Path | None = None  # with --eval-share


def cache_folder() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("BERTH_CACHE") or caches / "berth") / "rows"


def data_flags(args: Namespace | None = None) -> dict[str, Any]:
    """The flags that say how text is read: their values in `args`, or their defaults."""
    parser = ArgumentParser()
    add_data_flags(parser)
    defaults = vars(parser.parse_args([]))
    return {name: getattr(args, name) for name in defaults} if args else defaults


def is_tokenized(path: Path) -> bool:
    """Whether it holds token rows: `berth prepare` has written it, or it has ids and no text."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        first = next(
            (line for line in iter(lambda: file.readline(1 << 26), b"") if line.strip()), b""
        )
    try:
        record = json.loads(first)
    except (ValueError, RecursionError):
        return False
    if not isinstance(record, dict) or "input_ids" not in record:
        return False
    keys = set(map(known_name, record))
    has_text = any(all(map(keys.intersection, groups)) for groups in SHAPES.values())
    return folder_beside(path).is_dir() or not has_text


def hash_of(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        digest.update(f"{path.name} {path.stat().st_size} ".encode())
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()


def key_of(source: Path, model: Model, options: dict[str, Any]) -> str:
    if not source.is_file() and not source.is_dir():
        return os.urandom(16).hex()  # a pipe can be read only once
    template = Path(options["chat_template"] or model.folder)
    files = [*Path(__file__).with_name("preparation").glob("*.py"), template]
    for folder in {model.folder, model.base, template}:
        files += [path for pattern in MODEL_PATTERNS for path in folder.glob(pattern)]
    facts = {
        "source": source.absolute(),  # the paths of images start from it
        "data": hash_of(saved_shards(source) if source.is_dir() else [source]),
        "files": hash_of(sorted({path.resolve() for path in files if path.is_file()})),
        "tokenizer": model.tokenizer,
        "libraries": list(map(metadata.version, LIBRARIES)),
        "options": options,
    }
    return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()[:32]


def stamp_of(path: str) -> list[int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]


class Tee(io.StringIO):
    """Keeps what is written to `stream`."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self.stream = stream

    def write(self, text: str) -> int:
        self.stream.write(text)
        return super().write(text)


def make_entry(folder: Path, conversion_args: Namespace, model: Model, keeps_records: bool) -> None:
    (folder / RECEIPT).unlink(missing_ok=True)
    image_list = folder / IMAGE_LIST
    image_list.write_text("")

    def list_image(path: Path) -> None:
        with image_list.open("a") as file:
            file.write(json.dumps([str(path.absolute()), stamp_of(str(path))]) + "\n")

    conversion = Conversion(conversion_args, model, keeps_records, list_image)
    with redirect_stderr(Tee(sys.stderr)) as notes:
        conversion.run()
    images = dict(map(json.loads, image_list.read_text().splitlines()))
    kept = [line for line in notes.getvalue().splitlines(True) if not line.startswith("wrote ")]
    with atomic_file(folder / RECEIPT) as file:
        json.dump({"notes": "".join(kept), "images": images}, file)
    image_list.unlink()


def notes_if_fresh(folder: Path, rows: Rows) -> str | None:
    """What was said when the entry was made, or None if it is to be made now."""
    files = [file for path in rows if path for file in (path, folder_beside(path))]
    if not all(path.exists() for path in (folder / RECEIPT, *files)):
        return None
    receipt = json.loads((folder / RECEIPT).read_text())
    fresh = all(stamp_of(path) == stamp for path, stamp in receipt["images"].items())
    return str(receipt["notes"]) if fresh else None


def token_rows(
    source: Path,
    model: Model,
    args: Namespace,
    *,
    prompts: bool = False,
    keeps_records: bool = False,
    eval_share: float | None = None,
) -> Rows:
    """The rows of `source`, which is passed on as it is if it holds token rows already."""
    options = data_flags(args) | {"eval_share": eval_share}
    if is_tokenized(source):
        defaults = data_flags()
        for name in (name for name in options if options[name] != defaults.get(name)):
            refuse(f"--{name.replace('_', '-')} is for text, but {source} holds token rows already")
        return Rows(source)
    options |= {"prompts": prompts, "seed": (args.seed or 0) if eval_share else 0}
    folder = cache_folder() / key_of(source, model, options | {"records": keeps_records})
    name = source.stem or "data"
    rows = Rows(folder / f"{name}.jsonl", folder / f"{name}.eval.jsonl" if eval_share else None)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        refuse(f"cannot cache the token rows: {error}; BERTH_CACHE can name another folder")
    with FileLock(folder / "lock"):
        notes = notes_if_fresh(folder, rows)
        if notes is None:
            paths = {"input": source, "output": rows.data, "eval": rows.evaluation}
            make_entry(folder, Namespace(**options, **paths), model, keeps_records)
        elif next(filter(None, map(os.environ.get, RANK_VARIABLES)), None) is None:
            sys.stderr.write(notes)  # under a launcher, each rank would repeat them
    return rows

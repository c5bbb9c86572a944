"""The folder beside the rows, from which training takes the tokenizer for its result."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .atomic import temporary_name
from .model import settings_of
from .report import refuse

# Lists the folder's files, so that no other file is ever removed with them.
MANIFEST = "prepared.json"


def folder_beside(rows: Path) -> Path:
    return rows.with_name(f"{rows.name}.tokenizer")


def files_in(folder: Path) -> list[str]:
    files = (path for path in folder.rglob("*") if not path.is_dir() and path.name != MANIFEST)
    return sorted(path.relative_to(folder).as_posix() for path in files)


def check_folder(rows: Path, others: dict[Path, str]) -> None:
    """Refuses to replace a folder that has anything of the user's, such as one of `others`."""
    folder = folder_beside(rows)
    way = "move it, or name another file to write"
    for path, what in others.items():
        if path.resolve().is_relative_to(folder.resolve()):
            refuse(f"{path} is {what}, and {folder} is for the tokenizer of {rows}; {way}")
    if folder.is_symlink() or folder.is_file():
        refuse(f"{folder} is where the tokenizer of {rows} goes; {way}")
    for name in set(files_in(folder)).difference(settings_of(folder / MANIFEST).get("files", [])):
        refuse(f"{folder} is for the tokenizer of {rows}, but has {name} from elsewhere; {way}")


@contextmanager
def atomic_folder(rows: Path) -> Iterator[Path]:
    """Yields a temporary folder, which replaces the one beside `rows` if the block succeeds."""
    folder = folder_beside(rows)
    temporary, old = temporary_name(folder), temporary_name(folder)
    try:
        temporary.mkdir()
        yield temporary
        if folder.exists():
            folder.rename(old)
        temporary.rename(folder)
    finally:
        for path in (temporary, old):
            shutil.rmtree(path, ignore_errors=True)


def write_manifest(folder: Path) -> None:
    (folder / MANIFEST).write_text(json.dumps({"files": files_in(folder)}, indent=2) + "\n")

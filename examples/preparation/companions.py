"""The folder beside the rows, from which training takes the tokenizer for its result."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .model import settings_of
from .replacing import draft_name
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
def replacing_folder(rows: Path) -> Iterator[Path]:
    """A new folder. It becomes the one beside `rows`, unless an error comes first."""
    folder = folder_beside(rows)
    draft, old = draft_name(folder), draft_name(folder)
    try:
        draft.mkdir()
        yield draft
        if folder.exists():
            folder.rename(old)
        draft.rename(folder)
    finally:
        for path in (draft, old):
            shutil.rmtree(path, ignore_errors=True)


def write_manifest(folder: Path) -> None:
    (folder / MANIFEST).write_text(json.dumps({"files": files_in(folder)}, indent=2) + "\n")

"""Files that are replaced whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO


def is_stream(path: Path) -> bool:
    """A pipe, a device, or whatever the shell has opened for us. None can be replaced."""
    inherited = str(path).startswith(("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/"))
    return inherited or (path.exists() and not path.is_file())


def draft_name(path: Path) -> Path:
    return path.with_name(f".prepare-{os.urandom(8).hex()}")


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """A new name beside `path`. What is written there replaces it, unless an error comes first."""
    path = path.resolve()
    draft = draft_name(path)
    try:
        yield draft
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    if is_stream(path):
        with path.open("a", encoding="utf-8") as file:
            yield file
        return
    with draft_of(path) as draft, draft.open("x", encoding="utf-8") as file:
        yield file

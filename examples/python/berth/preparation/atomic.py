"""Atomic file replacement: write a temporary file, then rename it."""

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


def temporary_name(path: Path) -> Path:
    return path.with_name(f".prepare-{os.urandom(8).hex()}")


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which is renamed to `path` if the block succeeds."""
    path = path.resolve()
    temporary = temporary_name(path)
    try:
        yield temporary
        if path.exists():
            shutil.copymode(path, temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def atomic_file(path: Path) -> Iterator[TextIO]:
    if is_stream(path):
        with path.open("a", encoding="utf-8") as file:
            yield file
        return
    with atomic_path(path) as temporary, temporary.open("x", encoding="utf-8") as file:
        yield file

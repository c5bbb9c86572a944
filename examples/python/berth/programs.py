"""Starts the compiled programs, so that their signals and exit codes are the command's own."""

import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple, NoReturn

from . import _installed
from .preparation.report import refuse


def path_of(program: str) -> Path:
    """BERTH_PROGRAMS can name another build of the programs, such as one with another family."""
    path = Path(os.environ.get("BERTH_PROGRAMS") or _installed("bin"), program)
    if not path.is_file():
        refuse(
            f"{path} is missing; install berth with pip, or set BERTH_PROGRAMS to built programs"
        )
    return path


def module_command(module: str, *words: object) -> str:
    """A shell command that runs one of this package's modules, for a program to start."""
    return "exec " + shlex.join([sys.executable, "-m", f"berth.{module}", *map(str, words)])


def exit_like(status: int) -> NoReturn:
    """With a child's exit code, or 128 plus the signal that killed it, as a shell reports that."""
    sys.exit(status if status >= 0 else 128 - status)


def check_flags(program: str, words: list[str]) -> None:
    """Has the program refuse a wrong flag before anything is downloaded or tokenized."""
    if status := subprocess.call([path_of(program), "--check-flags", *words]):
        exit_like(status)


def become(program: str, words: list[str]) -> NoReturn:
    """Replaces this process by the program."""
    path = path_of(program)
    sys.stdout.flush()
    sys.stderr.flush()
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(path, [str(path), *words])


class Child(NamedTuple):
    process: subprocess.Popen[bytes]
    input: IO[bytes]
    output: IO[bytes]


@contextmanager
def running(program: str, words: list[str], interactive: bool = False) -> Iterator[Child]:
    """The program with its output in a pipe. It is killed when the block ends, also by a signal.

    An `interactive` one reads a pipe too, and does not get the terminal's Ctrl-C.
    """
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, _: exit_like(-number))
    process = subprocess.Popen(
        [path_of(program), *words],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=interactive,
    )
    assert process.stdin and process.stdout
    try:
        yield Child(process, process.stdin, process.stdout)
    finally:
        process.kill()
        process.wait()
        with suppress(BrokenPipeError):
            process.stdin.close()

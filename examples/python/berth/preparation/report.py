"""Errors and notes. They go to standard error, as standard output is for the model's folder."""

import json
import os
import signal
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

REPEATS = 10


def refuse(message: str) -> NoReturn:
    raise ValueError(message)


@contextmanager
def exiting_on_error(command: str) -> Iterator[None]:
    """Bad input ends the process with one line and code 1, and Ctrl-C with code 130."""
    try:
        yield
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        sys.exit(128 + signal.SIGPIPE)
    except (OSError, ValueError) as problem:
        sys.exit(f"{command}: {' '.join(str(problem).splitlines())}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def say(message: str) -> None:
    print(message, file=sys.stderr)


def excerpt(value: Any) -> str:
    """The start of a user's value, quoted and on one line."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 80 else text[:77] + "..."


@dataclass
class Notes:
    """The warnings about the record at `place`."""

    place: str = ""
    messages: list[tuple[str, int]] = field(default_factory=list)  # each with its repeat limit
    cut: int = 0  # rows that were truncated
    dropped: int = 0  # rows that truncation left without a label


class Report:
    """Collects a record's notes, perhaps in a worker, and prints them in file order."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.notes = Notes()
        self.suppressed: Counter[str] = Counter()
        self.said: Counter[str] = Counter()
        self.cut = self.dropped = 0

    def note(self, message: str, repeats: int = REPEATS) -> None:
        self.notes.messages.append((message, repeats))

    def take(self) -> Notes:
        notes, self.notes = self.notes, Notes()
        return notes

    def tell(self, notes: Notes) -> None:
        """Prints the notes. Beyond its repeat limit a message is only counted."""
        for message, repeats in notes.messages:
            if self.said[message] < repeats:
                self.said[message] += 1
                say(f"{notes.place}: {message}")
            else:
                self.suppressed[message] += 1
        self.cut += notes.cut
        self.dropped += notes.dropped

    def finish(self, length: int | None) -> None:
        for message, count in self.suppressed.items():
            say(f"{count} more: {message}")
        if self.cut or self.dropped:
            say(f"--length {length} cut {self.cut} chats short and dropped {self.dropped}")

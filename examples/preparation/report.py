"""Errors and notes. They go to standard error, as standard output is for the model's folder."""

import json
import sys
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NoReturn

REPEATS = 10


def refuse(message: str) -> NoReturn:
    raise ValueError(message)


def say(message: str) -> None:
    print(message, file=sys.stderr)


def excerpt(value: Any) -> str:
    """The start of a user's value, quoted and on one line."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 80 else text[:77] + "..."


@dataclass
class Notes:
    """What there is to say about the record at `place`."""

    place: str = ""
    messages: list[tuple[str, int]] = field(default_factory=list)  # each with its most repeats
    cut: int = 0  # the rows that were too long, and lost their ends
    dropped: int = 0  # those that were too long to keep


class Report:
    """Collects a record's notes, perhaps in a worker, and tells them in the order of the file."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.notes = Notes()
        self.unsaid: Counter[str] = Counter()
        self.said: Counter[str] = Counter()
        self.cut = self.dropped = 0

    def note(self, message: str, repeats: int = REPEATS) -> None:
        self.notes.messages.append((message, repeats))

    def take(self) -> Notes:
        notes, self.notes = self.notes, Notes()
        return notes

    def tell(self, notes: Notes) -> None:
        """A message that keeps coming is only counted."""
        for message, repeats in notes.messages:
            if self.said[message] < repeats:
                self.said[message] += 1
                say(f"{notes.place}: {message}")
            else:
                self.unsaid[message] += 1
        self.cut += notes.cut
        self.dropped += notes.dropped

    def finish(self, length: int | None) -> None:
        for message, count in self.unsaid.items():
            say(f"{count} more: {message}")
        if self.cut or self.dropped:
            say(f"--length {length} cut {self.cut} chats short and dropped {self.dropped}")

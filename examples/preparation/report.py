"""Errors and notes. They go to standard error, as standard output is for the model's folder."""

import json
import sys
from collections import Counter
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


class Report:
    """Notes about the record at `place`. One that keeps coming is only counted."""

    def __init__(self) -> None:
        self.place = ""
        self.unsaid: Counter[str] = Counter()
        self.said: Counter[str] = Counter()

    def note(self, message: str, repeats: int = REPEATS) -> None:
        if self.said[message] < repeats:
            self.said[message] += 1
            say(f"{self.place}: {message}")
        else:
            self.unsaid[message] += 1

    def finish(self) -> None:
        for message, count in self.unsaid.items():
            say(f"{count} more: {message}")

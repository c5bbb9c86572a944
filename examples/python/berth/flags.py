"""Divides a command line into the flags that Python reads and those of the program."""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any, NoReturn

from .preparation.model import Model, open_model
from .preparation.report import refuse
from .programs import path_of

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# A flag's lines in the help that CLI11 prints.
PROGRAM_FLAG = re.compile(r"^ +(?:-\w, *)?(--[\w-]+).*\n(?: {12,}\S.*\n)*", re.MULTILINE)
SECTION = re.compile(r"^\S.*:\n(?: +\S.*\n)+", re.MULTILINE)


def path(text: str) -> Path:
    """A shell does not expand the ~ of `--data=~/chats.csv`, nor that in a config file."""
    return Path(os.path.expanduser(text))


class Parser(argparse.ArgumentParser):
    """The parser of `berth COMMAND`. The flags that it does not know go to `program`."""

    def __init__(self, command: str, program: str, summary: str) -> None:
        self.program = program
        self.sections: tuple[str, ...] = ("",)  # of its help that apply, by their titles' starts
        self.hidden = {"--stream", "--reward-server", "--version"}  # its flags that do not apply
        super().__init__(f"berth {command}", "%(prog)s [FLAGS]", summary, allow_abbrev=False)

    def add_model_flags(self, required: bool = True) -> None:
        self.add_argument(
            "--model",
            type=os.path.expanduser,
            required=required,
            metavar="NAME_OR_DIR",
            help="a model or an adapter: a folder, or a name on the Hugging Face hub",
        )
        self.add_argument(
            "--adapter", type=os.path.expanduser, metavar="NAME_OR_DIR", help="a PEFT adapter"
        )

    def error(self, message: str) -> NoReturn:
        """One line and code 1, as the programs have it."""
        refuse(message)

    def format_help(self) -> str:
        command = [str(path_of(self.program)), "--help"]
        theirs = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False).stdout
        hidden = self.hidden.union(self._option_string_actions)
        theirs = PROGRAM_FLAG.sub(lambda flag: "" if flag[1] in hidden else flag[0], theirs)
        sections = [
            section
            for section in SECTION.findall(theirs)
            if PROGRAM_FLAG.search(section) and section.startswith(self.sections)
        ]
        return "\n".join([super().format_help(), *sections])

    def divide(self, words: list[str]) -> tuple[argparse.Namespace, list[str]]:
        """This parser's flags, from `words` and any --config, and the words for the program."""
        finder = argparse.ArgumentParser(self.prog, add_help=False, allow_abbrev=False)
        finder.add_argument("--config", type=path)
        file = finder.parse_known_args(words)[0].config
        settings = read_config(file) if file else {}
        own = [name for name in settings if f"--{name}" in self._option_string_actions]
        given = [word.partition("=")[0] for word in words]
        for flag in ("--data", "--eval"):
            if given.count(flag) > 1:
                refuse(f"{flag} takes one file; join the files first")
        for name in own:
            if f"--{name}" not in given:
                words = self.as_words(f"--{name}", settings[name]) + words
        args, rest = self.parse_known_args(words)
        return args, rest + (["--skip-settings", ",".join(own)] if own else [])

    def as_words(self, flag: str, value: Any) -> list[str]:
        if self._option_string_actions[flag].nargs == 0:
            if not isinstance(value, bool):
                refuse(f"--config: {flag[2:]} takes true or false, without quotes")
            return [flag] * value
        if not isinstance(value, list):
            return [f"{flag}={value}"]
        if not isinstance(self.get_default(flag[2:].replace("-", "_")), list):
            refuse(f"--config: {flag[2:]} takes one value")
        return [f"{flag}={item}" for item in value]


def read_config(file: Path) -> dict[str, Any]:
    if file.exists() and not file.is_file():
        refuse(f"--config: {file} is read twice, so it must be a file")
    try:
        settings = tomllib.loads(file.read_text("utf-8-sig"))
    except ValueError as error:
        refuse(f"--config: {error}; the file must be TOML in UTF-8, with text in quotes")
    return {name.replace("_", "-"): value for name, value in settings.items()}


def as_flags(**values: object) -> list[str]:
    """Those that have a value, as words for a program."""
    given = {name.replace("_", "-"): value for name, value in values.items() if value is not None}
    return [word for name, value in given.items() for word in (f"--{name}", str(value))]


def fetch_model(args: argparse.Namespace) -> tuple[Model, list[str]]:
    """Downloads --model and --adapter if need be. Returns the program's flags for their folders."""
    model = open_model(args.model, args.adapter)
    if args.adapter:
        return model, as_flags(model=model.base, adapter=model.folder)
    return model, as_flags(model=model.folder)

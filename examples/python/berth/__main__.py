"""The `berth` command: it reads and tokenizes text, and leaves the computing to the programs."""

import argparse
import subprocess
import sys
from collections.abc import Callable

import berth

from . import chat, generation, training
from .preparation import command as preparation
from .preparation.report import exiting_on_error
from .preparation.tokens import hide_pytorch
from .programs import path_of

COMMANDS: dict[str, tuple[Callable[[list[str]], None], str]] = {
    "finetune": (training.finetune, "train on chats, questions and answers, or text"),
    "dpo": (training.dpo, "train on preference pairs"),
    "grpo": (training.grpo, "train on prompts and rewards"),
    "distill": (training.distill, "train a student to give a teacher's probabilities"),
    "chat": (chat.main, "talk to a model or an adapter"),
    "generate": (generation.main, "complete the prompts in a file"),
    "evaluate": (training.evaluate, "measure a model's loss on a file"),
    "merge": (training.merge, "add an adapter into its base model"),
    "plan": (training.plan, "say whether a job fits given GPUs, from config.json alone"),
    "prepare": (lambda words: preparation.main(words, "berth prepare"), "write token rows"),
}


def print_version() -> None:
    status = subprocess.call([path_of("finetune"), "--version"])
    if status != 0:
        sys.exit(status)
    print(f"headers: {berth.include_dir()}\nCMake package: {berth.cmake_dir()}")


def without_command(words: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "berth",
        usage="berth COMMAND [FLAGS]",
        description="commands, each with its own --help:\n"
        + "\n".join(f"  {name:10}{summary}" for name, (_, summary) in COMMANDS.items()),
        epilog="for example:\n"
        "  berth finetune --model Qwen/Qwen3-0.6B --data chats.csv --quantize nf4 --out tuned\n"
        "  berth chat --model tuned",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    if words and not words[0].startswith("-"):
        parser.error(f"there is no command '{words[0]}'; there are {', '.join(COMMANDS)}")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--version", action="store_true", help="print the version, and what was built in")
    add("--include-dir", action="store_true", help="print the folder of the C++ headers")
    add("--cmake-dir", action="store_true", help="print berth_DIR, for find_package(berth)")
    args = parser.parse_args(words)
    if args.version:
        print_version()
    elif args.include_dir or args.cmake_dir:
        print(berth.include_dir() if args.include_dir else berth.cmake_dir())
    else:
        parser.exit(2, parser.format_help())


def main() -> None:
    hide_pytorch()
    words = sys.argv[1:]
    if words and words[0] in COMMANDS:
        with exiting_on_error(words[0]):
            COMMANDS[words[0]][0](words[1:])
    else:
        with exiting_on_error("berth"):
            without_command(words)


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Fetches a model and tokenizes a file for finetune. Prints the model's folder.

    pip install -r examples/requirements.txt
    model=$(examples/prepare.py HuggingFaceTB/SmolLM2-135M-Instruct chats.jsonl data.jsonl)
    examples/run --model "$model" --data data.jsonl

The input is JSON, JSON Lines, CSV, Parquet or plain text, perhaps gzipped. It holds chats (OpenAI,
ShareGPT or Alpaca), prompts and completions, preference pairs, or texts. Chats go through the
model's own template, and only the assistant's turns get labels. For Qwen2.5-VL they may have
images. With --prompts it makes the input of generate and grpo, and --decode turns generate's output
into text. See docs/prepare.md.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from preparation.files import FORMATS, read_records
from preparation.output import Split, check_outputs, write
from preparation.pictures import MOST_PIXELS, Pictures, takes_images
from preparation.prompts import decode, prompt_unit
from preparation.report import Notes, Report, refuse
from preparation.rows import RowMaker, Unit, show
from preparation.shapes import SHAPES, Reading, example_of
from preparation.tokens import Encoder, load_tokenizer, use_processor_template, use_template
from preparation.workers import parallel_map


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", help="a name on the Hugging Face hub, or a folder")
    add("input", type=Path, help="the file to tokenize")
    add("output", type=Path, help="the file for finetune's --data")
    add("--length", type=int, default=1024, help="most tokens a row (1024)")
    add("--show", type=int, nargs="?", default=0, const=3, metavar="N", help="print N rows (3)")

    add = parser.add_argument_group("generation").add_mutually_exclusive_group().add_argument
    add("--prompts", action="store_true", help="write prompts, for generate and grpo")
    add("--decode", action="store_true", help="turn the tokens that generate wrote into text")

    add = parser.add_argument_group("evaluation").add_argument
    add("--eval", type=Path, metavar="FILE", help="move some rows there, for finetune's --eval")
    add("--eval-share", type=float, metavar="SHARE", help="how many of them (0.05)")
    add("--seed", type=int, default=0, help="chooses them (0)")

    add = parser.add_argument_group("input").add_argument
    add("--format", choices=FORMATS, help="if the file's name and first lines mislead")
    add("--encoding", help="such as cp1252, if it is not UTF-8, UTF-16 or UTF-32")
    add("--shape", choices=SHAPES, help="which keys to read, if a record fits several shapes")

    add = parser.add_argument_group("chats").add_argument
    add(
        "--chat-template",
        metavar="FILE",
        help="a Jinja file, a model's folder or a template's name",
    )
    add(
        "--as-chat",
        action="store_true",
        help="make messages of prompts and answers that are strings",
    )
    add("--row-per-answer", action="store_true", help="learn each answer as its chat's last")
    add("--allow-dropped", action="store_true", help="go on if the template drops content")
    add("--special-as-text", action="store_true", help="spell out special tokens in the data")
    add("--max-pixels", type=int, metavar="N", help="shrink larger images (the model's own limit)")
    return parser.parse_args(arguments)


def check(args: argparse.Namespace) -> None:
    """Refuses what it can before the download."""
    if args.length < 2:
        refuse(f"--length is {args.length}, but a row needs 2 tokens")
    if args.max_pixels is not None and not 0 < args.max_pixels <= MOST_PIXELS:
        refuse(f"--max-pixels is {args.max_pixels}, not from 1 to {MOST_PIXELS}")
    if args.prompts and (args.shape or args.row_per_answer):
        refuse("--shape and --row-per-answer are for rows to learn, not for --prompts")
    if args.decode and args.eval:
        refuse("--eval is for rows to learn, not for --decode")
    if args.eval_share is not None and not args.eval:
        refuse("--eval-share needs --eval, the file for those rows")
    if args.eval_share is not None and not 0 < args.eval_share < 1:
        refuse(f"--eval-share is {args.eval_share}, but must lie between 0 and 1")
    try:
        "".encode(args.encoding or "utf-8")
    except LookupError:
        refuse(f"--encoding {args.encoding} is not one that Python knows")
    args.input.stat()
    inputs = {args.input: "the input"}
    if args.chat_template:
        inputs[Path(args.chat_template)] = "the chat template"
    for pattern in ("*config.json", "*token*.json", "vocab.json", "*.jinja", "*.safetensors*"):
        inputs |= dict.fromkeys(Path(args.model).glob(pattern), "a file of the model")
    check_outputs([args.output, args.eval] if args.eval else [args.output], inputs)


def fetch(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name)
    try:
        patterns = ["*.json", "*.jinja", "*.safetensors"]
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*"))
    except Exception as error:  # the types depend on the hub's HTTP client
        refuse(f"{name} is not a folder, and could not be downloaded: {error}")


def tokenize(args: argparse.Namespace, folder: Path) -> Iterator[Unit]:
    # By its name, not its folder: transformers corrects some models' tokenizers by name.
    tokenizer = load_tokenizer(args.model)
    pictures = None
    if takes_images(folder):
        pictures = Pictures(folder, args.input.parent, args.output, args.max_pixels)
        use_processor_template(tokenizer, folder)
    if args.chat_template:
        use_template(tokenizer, args.chat_template)
    report = Report()
    encoder = Encoder(tokenizer, report, args.special_as_text, args.allow_dropped)
    maker = RowMaker(encoder, report, args.length, args.row_per_answer, pictures)
    reading = Reading(args.shape, args.as_chat, bool(tokenizer.chat_template), pictures is not None)

    def convert(placed: tuple[str, Any]) -> tuple[list[Unit], Notes]:
        place, record = placed
        report.notes = Notes(place)
        try:
            if args.prompts:
                return [prompt_unit(record, reading, maker)], report.take()
            return list(maker.units(example_of(record, reading, report))), report.take()
        except (ValueError, RecursionError) as error:
            refuse(f"{place}: {error}")

    count = pairs = 0
    records = read_records(args.input, args.format, args.encoding)
    try:
        for units, notes in parallel_map(convert, records):
            report.tell(notes)
            for unit in units:
                for row in unit.rows:
                    if unit.is_pair:
                        row["pair"] = pairs
                    count += 1
                    if count <= args.show:
                        show(row, notes.place, tokenizer, "prompt " if args.prompts else "learnt ")
                pairs += unit.is_pair
            yield from units
    finally:
        report.tell(report.take())  # about a record that was refused
    report.finish(args.length)
    if not count:
        refuse(f"{args.input} gives no {'prompt' if args.prompts else 'row to train on'}")


def main(arguments: list[str] | None = None) -> None:
    args = parse(arguments)
    try:
        check(args)
        if args.decode:
            records = read_records(args.input, "json", args.encoding)
            return decode(records, load_tokenizer(args.model), args.output)
        folder = fetch(args.model)
        split = Split(args.eval, args.eval_share or 0.05, args.seed) if args.eval else None
        write(tokenize(args, folder), args.output, split)
    except (OSError, ValueError) as problem:
        sys.exit(f"prepare: {' '.join(str(problem).splitlines())}")
    except KeyboardInterrupt:
        sys.exit(130)
    print(folder)


if __name__ == "__main__":
    # Where PyTorch is installed, transformers would take seconds to import it, for nothing.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    main()

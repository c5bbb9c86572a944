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
from pathlib import Path

from preparation.conversion import Conversion, MixedStrings
from preparation.files import FORMATS, read_records
from preparation.model import open_model, tokenizer_source
from preparation.output import Split, check_outputs, write
from preparation.pictures import MOST_PIXELS
from preparation.prompts import decode
from preparation.replacing import is_stream
from preparation.report import refuse, say
from preparation.shapes import SHAPES
from preparation.tokens import load_tokenizer


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", help="a model or an adapter: a folder, or a name on the Hugging Face hub")
    add("input", type=Path, help="the file to tokenize")
    add("output", type=Path, help="the file for finetune's --data")
    add("--length", type=int, metavar="N", help="cut rows to N tokens (by default none is cut)")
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
    add(
        "--metadata",
        action="append",
        default=[],
        metavar="KEY",
        help="keep this key with the row, unread; may be repeated",
    )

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
    if args.length is not None and args.length < 2:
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
    check_outputs([args.output, args.eval] if args.eval else [args.output], inputs, args.decode)


def tokenize(args: argparse.Namespace, conversion: Conversion) -> None:
    split = Split(args.eval, args.eval_share or 0.05, args.seed) if args.eval else None
    try:
        write(conversion.units(args.as_chat), args.output, split, conversion.save_companions)
    except MixedStrings as mixed:
        if is_stream(args.input):
            refuse(f"{mixed}; give --as-chat, which makes chats of all")
        say(f"{mixed}; starting again, to make chats of all")
        write(conversion.units(as_chat=True), args.output, split, conversion.save_companions)


def main(arguments: list[str] | None = None) -> None:
    args = parse(arguments)
    try:
        check(args)
        if args.decode:
            records = read_records(args.input, "json", args.encoding)
            tokenizer = load_tokenizer(*tokenizer_source(args.model, Path(args.model)))
            return decode(records, tokenizer, args.output)
        model = open_model(args.model)
        tokenize(args, Conversion(args, model))
    except (OSError, ValueError) as problem:
        sys.exit(f"prepare: {' '.join(str(problem).splitlines())}")
    except KeyboardInterrupt:
        sys.exit(130)
    print(model.folder)


if __name__ == "__main__":
    # Where PyTorch is installed, transformers would take seconds to import it, for nothing.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    main()

"""Fetches a model and tokenizes a file for the programs. Prints the model's folder.

    model=$(berth prepare HuggingFaceTB/SmolLM2-135M-Instruct chats.jsonl data.jsonl)
    examples/run --model "$model" --data data.jsonl

The input is JSON, JSON Lines, CSV, Parquet or plain text, perhaps gzipped, or a folder from
datasets' save_to_disk. It holds chats (OpenAI, ShareGPT or Alpaca), questions and answers, prompts
and completions, preference pairs, or texts. Chats go through the model's own template, and only
the assistant's turns get labels. For Qwen2.5-VL they may have images. With --prompts it makes the
input of generate and grpo, and --decode turns generate's output into text.
"""

import argparse
from pathlib import Path

from .conversion import Conversion
from .files import read_records, saved_shards
from .model import open_model, tokenizer_source
from .options import add_data_flags, check_data_flags
from .output import check_outputs
from .prompts import decode
from .report import exiting_on_error, refuse
from .tokens import load_tokenizer


def parse(arguments: list[str] | None, name: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        name, description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", help="a model or an adapter: a folder, or a name on the Hugging Face hub")
    add("input", type=Path, help="the file to tokenize")
    add("output", type=Path, help="the file for finetune's --data")

    add = parser.add_argument_group("generation").add_mutually_exclusive_group().add_argument
    add("--prompts", action="store_true", help="write prompts, for generate and grpo")
    add("--decode", action="store_true", help="turn the tokens that generate wrote into text")

    add = parser.add_argument_group("evaluation").add_argument
    add("--eval", type=Path, metavar="FILE", help="move some rows there, for finetune's --eval")
    add("--eval-share", type=float, metavar="SHARE", help="how many of them (0.05)")
    add("--seed", type=int, default=0, help="chooses them (0)")
    add_data_flags(parser)
    return parser.parse_args(arguments)


def check(args: argparse.Namespace) -> None:
    """Refuses what it can before the download."""
    if args.decode and args.eval:
        refuse("--eval is for rows to learn, not for --decode")
    if args.eval_share is not None and not args.eval:
        refuse("--eval-share needs --eval, the file for those rows")
    check_data_flags(args, args.prompts)
    args.input.stat()
    inputs = {args.input: "the input"}
    if args.input.is_dir():
        inputs = dict.fromkeys(saved_shards(args.input), "the input")
    if args.chat_template:
        inputs[Path(args.chat_template)] = "the chat template"
    for pattern in ("*config.json", "*token*.json", "vocab.json", "*.jinja", "*.safetensors*"):
        inputs |= dict.fromkeys(Path(args.model).glob(pattern), "a file of the model")
    check_outputs([args.output, args.eval] if args.eval else [args.output], inputs, args.decode)


def main(arguments: list[str] | None = None, name: str | None = None) -> None:
    args = parse(arguments, name)
    with exiting_on_error("prepare"):
        check(args)
        if args.decode:
            records = read_records(args.input, "json", args.encoding)
            tokenizer = load_tokenizer(*tokenizer_source(args.model, Path(args.model)))
            return decode(records, tokenizer, args.output)
        model = open_model(args.model)
        Conversion(args, model).run()
    print(model.folder)

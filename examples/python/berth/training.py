"""The commands that end by becoming a program: those that train, evaluate, merge and plan."""

import os
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn

from .flags import Parser, as_flags, fetch_model, path
from .preparation.files import read_records
from .preparation.model import Model, base_of, fetch, open_model
from .preparation.options import add_data_flags, check_data_flags
from .preparation.output import is_same
from .preparation.report import refuse
from .preparation.shapes import known_name
from .programs import become, check_flags, module_command
from .rewards import PROGRAM_REWARDS, check_rewards
from .row_cache import Rows, is_tokenized, token_rows

# Enough for a short chain of reasoning. The program's own default is 64.
GRPO_NEW_TOKENS = 512


def training_parser(command: str, program: str, summary: str, data: str) -> Parser:
    parser = Parser(command, program, summary)
    parser.add_model_flags(required=command != "finetune")
    add = parser.add_argument
    kinds = "CSV, JSON, JSON Lines, Parquet, text, a save_to_disk folder, or token rows"
    add("--data", type=path, metavar="FILE", help=f"{data}: {kinds}")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--eval", type=path, metavar="FILE", help="an evaluation set of the same kind")
    add("--eval-share", type=float, metavar="SHARE", help="or: hold out this share of --data")
    add = parser.add_argument
    add("--seed", type=int, metavar="N", help="of every random choice (0)")
    add("--log", type=path, metavar="FILE", help="gets a JSON line a step")
    add("--tensorboard", type=path, metavar="DIR", help="gets the same values, for TensorBoard")
    add("--trace", type=path, metavar="FILE", help="gets a Chrome trace")
    add_data_flags(parser)
    return parser


def check_files(args: Namespace) -> None:
    """The program sees only the token rows, so it cannot protect the text from its outputs."""
    for flag, source in {"--data": args.data, "--eval": args.eval}.items():
        if source is not None and not source.exists():
            refuse(f"{flag}: {source} does not exist")
        for output in filter(None, (args.log, args.trace)):
            if source is not None and is_same(source, output):
                refuse(f"{output} is {flag}; name another file to write")


def train(
    program: str,
    args: Namespace,
    rest: list[str],
    tokenize: Callable[..., Rows] = token_rows,
    more_flags: Callable[[Model, list[Path]], list[str]] = lambda model, rows: [],
) -> NoReturn:
    check_files(args)
    if args.tensorboard:
        if any(word.split("=")[0] == "--log-command" for word in rest):
            refuse("--tensorboard excludes --log-command")
        args.tensorboard.mkdir(parents=True, exist_ok=True)
    board = module_command("tensorboard_log", args.tensorboard) if args.tensorboard else None
    rest = as_flags(seed=args.seed, log=args.log, trace=args.trace, log_command=board) + rest
    if args.model is None:  # finetune's built-in model, which has no tokenizer
        if args.data is not None and not is_tokenized(args.data):
            refuse("--data needs --model, whose tokenizer reads the text")
        become(program, rest + as_flags(data=args.data, eval=args.eval, adapter=args.adapter))
    if args.eval_share and args.data is None:
        refuse("--eval-share needs --data")
    evaluation = args.data if args.eval_share else args.eval
    named = as_flags(model=args.model, adapter=args.adapter, data=args.data, eval=evaluation)
    check_flags(program, rest + named)
    if args.data is None and not {"--merge", "--eval-only"} & {w.split("=")[0] for w in rest}:
        refuse("--data is required")

    model, model_flags = fetch_model(args)
    data = evaluation = None
    if args.data is not None:
        data, evaluation = tokenize(args.data, model, args, eval_share=args.eval_share)
    if args.eval is not None:
        evaluation = tokenize(args.eval, model, args).data
    if rows := [file for file in (data, evaluation) if file]:
        rest += more_flags(model, rows)
    become(program, rest + model_flags + as_flags(data=data, eval=evaluation))


def supervised(parser: Parser, words: list[str]) -> None:
    args, rest = parser.divide(words)
    check_data_flags(args, prompts=False)
    train(parser.program, args, rest)


def finetune(words: list[str]) -> None:
    summary = "Fine-tunes a model, by default with a LoRA adapter."
    supervised(training_parser("finetune", "finetune", summary, "chats or text"), words)


def dpo(words: list[str]) -> None:
    summary = "Trains a model to prefer each chosen answer to the rejected one."
    supervised(training_parser("dpo", "dpo", summary, "preference pairs"), words)


def distill(words: list[str]) -> None:
    summary = "Trains a model to give a teacher's probabilities for each next token."
    parser = training_parser("distill", "distill", summary, "chats or text")
    parser.add_argument(
        "--teacher",
        type=os.path.expanduser,
        required=True,
        metavar="NAME_OR_DIR",
        help="a model or an adapter with the vocabulary of --model",
    )
    args, rest = parser.divide(words)
    check_data_flags(args, prompts=False)

    def teacher(_model: Model, _rows: list[Path]) -> list[str]:
        return as_flags(teacher=open_model(args.teacher).folder)  # the later flag wins

    train("distill", args, rest + as_flags(teacher=args.teacher), more_flags=teacher)


def evaluate(words: list[str]) -> None:
    summary = "Prints a model's mean loss on --eval, or else on --data."
    parser = training_parser("evaluate", "finetune", summary, "chats or text")
    parser.sections = ("Model", "Devices")
    args, rest = parser.divide(words)
    check_data_flags(args, prompts=False)
    if args.eval is not None:
        args.data = None
    elif args.data is None:
        refuse("--data is required")
    train("finetune", args, [*rest, "--eval-only"])


def weights_of(text: str) -> list[float]:
    return [float(weight) for weight in text.split(",")]


def lacks_rewards(args: Namespace) -> bool:
    """Goes by the first record. A pipe can be read only once, so that is left to the program."""
    if not args.data.is_file() and not args.data.is_dir():
        return False
    _, first = next(read_records(args.data, args.format, args.encoding), ("", {}))
    return not isinstance(first, dict) or "reward" not in map(known_name, first)


def grpo(words: list[str]) -> None:
    summary = "Trains a model to prefer those of its completions that get a higher reward."
    parser = training_parser("grpo", "grpo", summary, "prompts")
    add = parser.add_argument_group("rewards").add_argument
    add(
        "--reward",
        action="extend",
        nargs="+",
        default=[],
        metavar="FILE.py:FUNCTION",
        help="a reward function as TRL takes it, or MODULE:FUNCTION, or exact or overlap, which"
        " compare with the record's answer; may be repeated",
    )
    add("--reward-command", metavar="COMMAND", help="a shell command that gives one more reward")
    add(
        "--reward-weights",
        action="extend",
        type=weights_of,
        default=[],
        metavar="LIST",
        help="of each reward in their sum, such as 1,0.5 (1 each)",
    )
    add("--new-tokens", metavar="N", help=f"the most tokens of a completion ({GRPO_NEW_TOKENS})")
    args, rest = parser.divide(words)
    rewards = args.reward + ["command"] * bool(args.reward_command)
    check_data_flags(args, prompts=bool(rewards))
    if not rewards:  # --data holds completions that were rewarded elsewhere
        if args.reward_weights:
            refuse("--reward-weights needs --reward")
        if args.data is not None and lacks_rewards(args):
            refuse(f'give --reward, since the records of {args.data} have no "reward"')
        train("grpo", args, rest + as_flags(new_tokens=args.new_tokens))

    weights = args.reward_weights or [1.0] * len(rewards)
    check_rewards(rewards, weights)
    functions = [name for name in rewards if name not in PROGRAM_REWARDS]
    for source in filter(None, (args.data, args.eval)):
        if functions and is_tokenized(source):
            refuse(f"{source} holds token rows, but {functions[0]} needs the text; give that file")
    rest += as_flags(
        new_tokens=args.new_tokens or GRPO_NEW_TOKENS,
        reward=next((name for name in args.reward if name in PROGRAM_REWARDS), None),
        reward_command=args.reward_command,
        reward_server="true",  # for checking the flags; the later one wins
    )

    def server(model: Model, rows: list[Path]) -> list[str]:
        name, revision = model.tokenizer
        flags = as_flags(tokenizer=name, revision=revision)
        for reward, weight in zip(rewards, weights, strict=True):
            flags += [f"--reward={reward}", f"--weight={weight}"]
        flags += [f"--rows={file}" for file in rows if functions]
        return as_flags(reward_server=module_command("reward_server", *flags))

    train(
        "grpo", args, rest, partial(token_rows, prompts=True, keeps_records=bool(functions)), server
    )


def merge(words: list[str]) -> None:
    summary = "Writes a model with its adapter added in, as a plain checkpoint."
    parser = Parser("merge", "finetune", summary)
    parser.sections = ()
    parser.add_model_flags()
    add = parser.add_argument
    add("--out", type=path, required=True, metavar="DIR", help="gets the checkpoint")
    add(
        "--dtype",
        metavar="f32|bf16|f16",
        help="by default config.json's, or f32 if that is too coarse",
    )
    add("--quantize", metavar="FORMAT", help="the base's; by default as the adapter was trained")
    args = parser.parse_args(words)
    rest = as_flags(merge=args.out, dtype=args.dtype, quantize=args.quantize)
    check_flags("finetune", rest + as_flags(model=args.model))
    model, model_flags = fetch_model(args)
    if not (model.folder / "adapter_config.json").exists():
        refuse(f"{args.adapter or args.model} holds no adapter; name one with --model or --adapter")
    become("finetune", rest + model_flags)


def plan(words: list[str]) -> None:
    parser = Parser("plan", "plan", "Says whether a fine-tuning job fits given GPUs, and how.")
    parser.add_argument(
        "--model",
        type=os.path.expanduser,
        required=True,
        metavar="NAME_OR_DIR",
        help="a name on the Hugging Face hub, a folder, or a config.json; no weight is read",
    )
    args, rest = parser.divide(words)
    check_flags("plan", rest + as_flags(model=args.model))
    model, configs = (
        Path(args.model),
        ("config.json", "adapter_config.json", "hf_quant_config.json"),
    )
    if not model.is_file():
        model = fetch(args.model, patterns=configs)
        if base := base_of(model):
            model = fetch(*base, patterns=configs)
    become("plan", rest + as_flags(model=model))

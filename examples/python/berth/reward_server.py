"""The process behind grpo's --reward-server: it decodes completions, scores them, and shows one.

It reads a JSON line a step, and writes one. The functions and their state live for the whole run.
"""

import argparse
import asyncio
import json
import os
import sys
import traceback
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from .preparation.options import RECORD
from .preparation.report import refuse
from .preparation.tokens import hide_pytorch, load_tokenizer
from .rewards import PROGRAM_REWARDS, Scores, call_all, load, weighted_sums

# The characters of a prompt's end, and of a completion, that are shown.
SHOWN_PROMPT, SHOWN_COMPLETION = 100, 400


def columns_in(files: list[Path]) -> list[str]:
    """Of all records, since a data set gives every record each column, if only as None."""
    names: dict[str, None] = {}
    for path in files:
        with path.open("rb") as file:
            for line in file:
                names |= dict.fromkeys(json.loads(line)[RECORD])
    return [name for name in names if name not in ("prompt", "completion", "completion_ids")]


def shortened(text: str, length: int) -> str:
    """On one line, and without the middle if it is longer."""
    if len(text) > length:
        text = f"{text[: length // 2]} ... {text[-length // 2 :]}"
    return repr(text)


class Server:
    def __init__(self, args: argparse.Namespace) -> None:
        self.rewards: list[str] = args.reward
        self.weights: list[float] = args.weight
        self.functions = {name: load(name) for name in args.reward if name not in PROGRAM_REWARDS}
        if not self.functions:
            hide_pytorch()
        self.tokenizer = load_tokenizer(args.tokenizer, args.revision)
        self.columns = columns_in(args.rows)
        self.loop = asyncio.new_event_loop()

    def text_of(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=True))

    def completion_of(self, sample: dict[str, Any]) -> Any:
        """A string after a string, and a list of one message after messages."""
        if isinstance(sample["row"][RECORD]["prompt"], str):
            return self.text_of(sample["tokens"])
        message = None
        # Such a tokenizer takes the reasoning and the tool calls out of the content.
        if getattr(self.tokenizer, "response_template", None) is not None:
            with suppress(ValueError, TypeError):
                message = self.tokenizer.parse_response(
                    sample["tokens"], prefix=sample["input_ids"]
                )
        if message is None:
            return [{"role": "assistant", "content": self.text_of(sample["tokens"])}]
        content = message.get("content") or ""
        return [message | {"content": content.removesuffix(self.tokenizer.eos_token)}]

    def scores(
        self, request: dict[str, Any], metrics: dict[str, list[float]], extras: dict[str, Any]
    ) -> dict[str, Scores]:
        samples = request["samples"]
        scores = {name: [s.get("reward") for s in samples] for name in self.rewards}
        if not self.functions:
            return scores
        records = [sample["row"][RECORD] for sample in samples]
        arguments = {name: [record.get(name) for record in records] for name in self.columns} | {
            "prompts": [record["prompt"] for record in records],
            "completions": list(map(self.completion_of, samples)),
            "completion_ids": [sample["tokens"] for sample in samples],
            "trainer_state": SimpleNamespace(
                global_step=request["step"], max_steps=request["steps"], epoch=request["epoch"]
            ),
            "log_metric": lambda name, value: metrics[name].append(float(value)),
            "log_extra": lambda column, values: extras.update({column: values[0]}),
        }
        return scores | call_all(self.functions, arguments, self.loop)

    def reply(self, request: dict[str, Any]) -> dict[str, Any]:
        if not request["samples"]:
            return {"rewards": []}
        metrics: dict[str, list[float]] = defaultdict(list)
        extras: dict[str, Any] = {}
        scores = self.scores(request, metrics, extras)
        for name, own in scores.items():
            metrics[f"rewards/{name.rpartition(':')[2]}"] += [s for s in own if s is not None]
        rewards = weighted_sums([scores[name] for name in self.rewards], self.weights)
        first = request["samples"][0]
        prompt = self.text_of(first["input_ids"]).strip()[-SHOWN_PROMPT:]
        shown = {
            "prompt": repr(prompt),
            "sample": shortened(self.text_of(first["tokens"]), SHOWN_COMPLETION),
            "reward": "none" if rewards[0] is None else f"{rewards[0]:.4g}",
        } | {name: shortened(str(value), SHOWN_PROMPT) for name, value in extras.items()}
        return {
            "rewards": rewards,
            "metrics": {name: fmean(values) for name, values in metrics.items() if values},
            "show": "\n".join(f"  {name}: {text}" for name, text in shown.items()),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--revision")
    parser.add_argument("--reward", action="append", required=True)
    parser.add_argument("--weight", action="append", type=float, required=True)
    parser.add_argument("--rows", action="append", type=Path, default=[])
    args = parser.parse_args()
    # A reward function, or a process that it starts, must not touch the program's pipes.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    try:
        server = Server(args)
        for line in requests:
            print(json.dumps(server.reply(json.loads(line))), file=replies, flush=True)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        is_refusal = frames[-1].name == refuse.__name__
        if not is_refusal:  # the traceback shows where in the user's code
            traceback.print_exc()
        cause = str(error) if is_refusal else f"{type(error).__name__}: {error}"
        print(json.dumps({"error": cause}), file=replies, flush=True)
        sys.exit(1)


if __name__ == "__main__":
    main()

"""Times the programs that users run beside TRL, peft and datasets, on the CPU, alternately.

    python benchmarks/programs.py BUILD/examples [--only WORDS] [--rounds N] [--dtype f32]

Each program gets a small job and one ten times as large. A time is that of a whole process, from
its start to its saved result. The peer's is also given without its imports.
"""

import argparse
import importlib.util
import json
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peers
import safetensors.torch
import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

HERE = Path(__file__).resolve().parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 2


@dataclass
class Case:
    """Both sides write to the folder in which they run."""

    size: str
    command: list[Any]
    peer: dict[str, Any]
    agree: Callable[[Path, Path], bool] | None = None  # on berth's folder and the peer's


class Cases:
    """Each public method writes the inputs of a case into `folder`, at a `scale` of 1 or 10."""

    def __init__(self, programs: Path, model: Path, dtype: str) -> None:
        self.programs, self.model, self.dtype = programs, model, dtype
        self.random = random.Random(0)
        self.tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        # Common words of one token each, so that no sequence needs padding.
        words = (self.tokenizer.decode([token]) for token in range(5000))
        self.words = [w for w in words if re.fullmatch(" [a-z]+", w) and len(self._ids(w)) == 1]

    def _text(self, tokens: int) -> str:
        return "".join(self.random.choices(self.words, k=tokens))

    def _ids(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text).ids)

    def _training(self, program: str, data: Path, batch: int) -> tuple[list[Any], dict[str, Any]]:
        command = [self.programs / program, "--model", self.model, "--data", data, "--out", "out"]
        command += ["--devices", "cpu:0", "--dtype", self.dtype]
        settings = {"model": self.model, "dtype": self.dtype, "steps": STEPS, "batch": batch}
        return [*command, "--steps", STEPS, "--batch", batch], settings

    def dpo(self, folder: Path, scale: int) -> Case:
        batch, asked, answered = 4, 16 * scale, 16 * scale
        sides = ("chosen", "rejected")
        pairs = [
            {"prompt": self._text(asked)} | {side: self._text(answered - 1) for side in sides}
            for _ in range(STEPS * batch)
        ]
        end = json.loads((self.model / "config.json").read_text())["eos_token_id"]
        rows = []
        for number, pair in enumerate(pairs):
            for side in sides:
                ids = [*self._ids(pair["prompt"] + pair[side]), end]
                row = {"input_ids": ids, "labels": [-100] * asked + ids[asked:]}
                rows.append(row | {"pair": number, "chosen": side == "chosen"})
        command, settings = self._training("dpo", write_lines(folder, rows), batch)
        size = f"{STEPS} steps of {batch} pairs of {asked} + {answered} tokens"
        return Case(size, command, settings | {"rows": pairs})

    def grpo(self, folder: Path, scale: int) -> Case:
        batch, samples, asked, new = 2, 8, 8 * scale, 8 * scale
        prompts = [self._text(asked) for _ in range(STEPS * batch)]
        data = write_lines(folder, ({"input_ids": self._ids(prompt)} for prompt in prompts))
        command, settings = self._training("grpo", data, batch)
        command += ["--quantize", "off", "--samples", samples, "--new-tokens", new, "--ignore-eos"]
        # No advantage is 0, so berth cannot skip a completion.
        command += ["--reward-command", "awk '{ print NR % 2 }'"]
        settings |= {"samples": samples, "new_tokens": new}
        size = f"{STEPS} steps of {batch} x {samples} completions of {asked} + {new} tokens"
        return Case(size, command, settings | {"rows": [{"prompt": each} for each in prompts]})

    def merge(self, folder: Path, scale: int) -> Case:
        model, adapter = folder / "model", folder / "adapter"
        weights = write_deeper_model(self.model, model, scale)
        write_adapter(weights, adapter)
        command = [self.programs / "finetune", "--model", model, "--adapter", adapter]
        size = f"rank 16 into {sum(each.numel() for each in weights.values()) / 1e6:.0f}M weights"
        settings = {"model": model, "adapter": adapter}
        return Case(size, [*command, "--merge", "out"], settings, same_weights)

    def prepare(self, folder: Path, scale: int) -> Case:
        def chat() -> dict[str, Any]:
            turns = [("system", 10), *[("user", 30), ("assistant", 100)] * 2]
            return {"messages": [{"role": r, "content": self._text(n).strip()} for r, n in turns]}

        count = 2000 * scale
        data = write_lines(folder, (chat() for _ in range(count)))
        command = [sys.executable, HERE.parent / "examples/prepare.py", self.model, data, "out"]
        settings = {"model": self.model, "data": data}
        return Case(f"{count} chats of about 300 tokens", command, settings, same_rows)


def write_lines(folder: Path, rows: Iterable[Any]) -> Path:
    path = folder / "data.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_deeper_model(source: Path, folder: Path, repeats: int) -> dict[str, Any]:
    """The model with its blocks repeated. Returns the tensors."""
    config = json.loads((source / "config.json").read_text())
    blocks, weights = config["num_hidden_layers"], {}
    for name, values in safetensors.torch.load_file(source / "model.safetensors").items():
        if found := re.fullmatch(r"(model\.layers)\.(\d+)\.(.*)", name):
            for block in range(int(found[2]), blocks * repeats, blocks):
                weights[f"{found[1]}.{block}.{found[3]}"] = values.clone()
        else:
            weights[name] = values
    folder.mkdir()
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config["num_hidden_layers"] = blocks * repeats
    (folder / "config.json").write_text(json.dumps(config))
    return weights


def write_adapter(weights: dict[str, Any], folder: Path) -> None:
    matrices, targets = {}, set()
    for name, values in weights.items():
        if name.endswith("_proj.weight"):
            module = "base_model.model." + name.removesuffix(".weight")
            matrices[f"{module}.lora_A.weight"] = torch.randn(16, values.shape[1]) / 16
            matrices[f"{module}.lora_B.weight"] = torch.randn(values.shape[0], 16) / 16
            targets.add(module.rpartition(".")[2])
    folder.mkdir()
    safetensors.torch.save_file(matrices, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 16, "lora_alpha": 32, "target_modules": sorted(targets)}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def same_weights(*outs: Path) -> bool:
    """Within bf16's rounding, since peft rounds the adapter's term before it adds it."""
    own, other = (safetensors.torch.load_file(out / "model.safetensors") for out in outs)
    return own.keys() == other.keys() and all(
        torch.allclose(own[name], other[name], rtol=2**-7, atol=2**-9) for name in list(own)[::20]
    )


def same_rows(own: Path, other: Path) -> bool:
    rows = importlib.import_module("datasets").load_from_disk(other).to_dict()
    wanted = (
        {"input_ids": ids, "labels": [t if on else -100 for t, on in zip(ids, mask, strict=True)]}
        for ids, mask in zip(rows["input_ids"], rows["assistant_masks"], strict=True)
    )
    return list(map(json.loads, own.read_text().splitlines())) == list(wanted)


def run(command: list[Any], folder: Path) -> tuple[float, str]:
    """The seconds that it takes in an empty `folder`, and its output."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    os.sync()  # or it would wait for the disk to take what the last run wrote
    begin = time.perf_counter()
    ended = subprocess.run(
        list(map(str, command)), cwd=folder, capture_output=True, text=True, check=False
    )
    if ended.returncode != 0:
        raise RuntimeError(f"{folder.name} failed: {ended.stderr.strip()[-1000:]}")
    return time.perf_counter() - begin, ended.stdout


def compare(name: str, case: Case, folder: Path, rounds: int, with_peer: bool) -> str:
    settings = json.dumps(case.peer | {"out": "out"}, default=str)
    own, whole, working = [], [], []
    for _ in range(rounds):
        own.append(run(case.command, folder / "berth")[0])
        if with_peer:
            peer = [sys.executable, HERE / "program_peers.py", name, settings]
            seconds, output = run(peer, folder / "peer")
            whole.append(seconds)
            working.append(float(output.split()[-1]))
    mine = statistics.median(own)
    if not with_peer:
        return f"berth {mine:.2f} s"
    if case.agree and not case.agree(folder / "berth/out", folder / "peer/out"):
        raise RuntimeError("berth's result differs from the peer's")
    theirs, bare = statistics.median(whole), statistics.median(working)
    return (
        f"berth {mine:.2f} s; the peer {theirs:.2f} s ({theirs / mine:.2f} x), "
        f"and {bare:.2f} s without its imports ({bare / mine:.2f} x)"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description="Times berth's programs beside their peers.")
    parser.add_argument("programs", type=Path, help="the folder of the built examples")
    parser.add_argument("--model", type=Path, help=f"a folder with {MODEL}, or it is downloaded")
    parser.add_argument("--dtype", choices=("bf16", "f32"), default="bf16", help="of dpo and grpo")
    parser.add_argument("--only", default="", help="words in the titles, such as 'grpo large'")
    parser.add_argument("--rounds", type=int, default=1, help="of which the median counts (1)")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds is at least 1")
    peer_of = {"dpo": "trl", "grpo": "trl", "merge": "peft", "prepare": "datasets"}
    chosen = [
        (name, size, scale)
        for name in peer_of
        for size, scale in (("small", 1), ("large", 10))
        if {name, size}.issuperset(options.only.split())
    ]
    if not chosen:
        parser.error(f"--only takes one of {', '.join(peer_of)}, and small or large")
    model = options.model or snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    peers.stay_offline()
    cases = Cases(options.programs.resolve(), Path(model).resolve(), options.dtype)
    failed = compared = False
    for name, size, scale in chosen:
        with tempfile.TemporaryDirectory() as folder:
            case = getattr(cases, name)(Path(folder), scale)
            with_peer = importlib.util.find_spec(peer_of[name]) is not None
            beside = f"beside {peer_of[name]}" + ("" if with_peer else ", which is not installed")
            print(f"{name}, {size}: {case.size}, {beside}", flush=True)
            try:
                print(" ", compare(name, case, Path(folder), options.rounds, with_peer), flush=True)
                compared |= with_peer
            except RuntimeError as error:
                print(" ", error, flush=True)
                failed = True
    return 1 if failed else 0 if compared else peers.NO_PEER_RAN


if __name__ == "__main__":
    try:
        sys.exit(main())
    except OSError as error:
        sys.exit(f"programs: {error}")

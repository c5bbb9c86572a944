"""Times generation by berth's program, transformers and llama.cpp in one run, alternately.

    python benchmarks/generate_peers.py BUILD/examples/generate [--device cuda:0] [--compile]

All run random weights of SmolLM2-135M's shape. A figure is the speed of decoding: the tokens
after each sequence's first, over their time. The speed of prefill stands beside it. berth and
transformers decode greedily. llama.cpp is given its tokens, so it does not sample; it needs
llama-batched-bench and llama-quantize on the PATH, and the Python package gguf. In 4 bits berth has
NF4 and llama.cpp has Q4_0, and both heads are bf16.
"""

import argparse
import importlib
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any

import peers
import torch

CONFIG: dict[str, Any] = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
GGUF_TYPES = {"f32": "F32", "bf16": "BF16", "nf4": "Q4_0"}
Seconds = tuple[float, float]  # of the prefill, and of decoding


@dataclass(frozen=True)
class Case:
    folder: Path
    device: str
    weights: str
    batch: int
    prompt: int
    steps: int

    @property
    def dtype(self) -> str:
        return "f32" if self.weights == "f32" else "bf16"

    def prompts(self) -> torch.Tensor:
        generator = torch.Generator().manual_seed(0)
        return torch.randint(CONFIG["vocab_size"], (self.batch, self.prompt), generator=generator)


def run(*command: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)


def time_berth(program: str, case: Case) -> Seconds:
    data = case.folder / "prompts.jsonl"
    rows = case.prompts().tolist()
    data.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    flags = ["--model", case.folder / "model", "--data", data, "--devices", case.device]
    flags += ["--dtype", case.dtype, "--batch", case.batch, "--ignore-eos", "--verbose"]
    flags += ["--quantize", "nf4"] * (case.weights == "nf4")
    # Decoding time is the difference of two runs, so it must be large beside the prefill's noise.
    # The added steps have longer contexts, which counts against berth.
    steps = max(case.steps, case.prompt // 4)
    # Its output ends with "N tokens in S s".
    prefill, whole = (
        float(run(program, *flags, "--new-tokens", tokens).stderr.split()[-2])
        for tokens in (1, steps + 1)
    )
    return prefill, (whole - prefill) * case.steps / steps


def compile_decoding(model: Any) -> None:
    """With a static cache, every decoding step has the same shapes."""
    eager, compiled = model.forward, torch.compile(model.forward, dynamic=False)
    model.generation_config.update(cache_implementation="static", disable_compile=True)
    model.forward = wraps(eager)(
        lambda **given: (compiled if given["input_ids"].shape[1] == 1 else eager)(**given)
    )


@cache
def model_in(dtype: str, device: str, compiled: bool = False) -> Any:
    model = peers.random_model(CONFIG, peers.DTYPES[dtype], peers.torch_device(device)).eval()
    if compiled:
        compile_decoding(model)
    return model


class Clock:
    """A streamer, which is given the prompts and then each step's tokens."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def time_transformers(case: Case, compiled: bool = False) -> Seconds:
    if case.weights == "nf4":
        raise NotImplementedError("it is compared in bf16")
    model, clock = model_in(case.dtype, case.device, compiled), Clock()
    ids = case.prompts().to(model.device)
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        max_new_tokens=case.steps + 1,
        streamer=clock,
    )
    # The median leaves out the steps that warm up or compile.
    step = statistics.median(b - a for a, b in itertools.pairwise(clock.times[1:]))
    return clock.times[1] - clock.times[0], step * case.steps


@cache
def gguf_file(folder: Path, weights: str) -> Path:
    gguf = importlib.import_module("gguf")
    model, plain, stored = model_in("f32", "cpu"), folder / "plain", folder / weights
    config, writer = model.config, gguf.GGUFWriter(plain, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in model.named_parameters():
        writer.add_tensor(names.get_name(name, [".weight"]), tensor.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    head = ["--token-embedding-type", "bf16"] * (weights == "nf4")  # it is tied
    run("llama-quantize", *head, plain, stored, GGUF_TYPES[weights])
    return stored


def time_llama_cpp(case: Case, more: list[str]) -> Seconds:
    if not shutil.which("llama-batched-bench"):
        raise ModuleNotFoundError(name="llama-batched-bench")
    flags = {
        "-m": gguf_file(case.folder, case.weights),
        "-t": len(os.sched_getaffinity(0)),
        "-ngl": 99 if case.device.startswith("cuda") else 0,
        "-c": case.batch * (case.prompt + case.steps + 256),
        "-npp": case.prompt,
        "-ntg": case.steps,
        "-npl": case.batch,
        "--output-format": "jsonl",
    }
    for _ in range(3):  # it can exit before its logging thread has printed
        output = run("llama-batched-bench", *itertools.chain(*flags.items()), *more).stdout
        for found in (json.loads(line) for line in output.splitlines() if line.startswith("{")):
            return found["t_pp"], found["t_tg"]
    raise RuntimeError("llama-batched-bench printed no result")


def compare(case: Case, measures: dict[str, Callable[[Case], Seconds]], rounds: int) -> bool:
    """Prints a line for each candidate, and returns whether a peer ran."""
    print(f"{case.weights}, batch {case.batch}, prompts of {case.prompt} tokens")
    samples: dict[str, list[Seconds]] = {name: [] for name in measures}
    for _, name in itertools.product(range(rounds), measures):
        try:
            if name in samples:
                samples[name].append(measures[name](case))
        except Exception as error:
            if name == "berth":
                raise
            print(f"  {name:<22} {peers.absence(error)}")
            del samples[name]
    medians = {
        name: list(map(statistics.median, zip(*samples[name], strict=True))) for name in samples
    }
    for name, (prefill, steps) in medians.items():
        line = f"  {name:<22} {case.batch * case.steps / steps:7.1f} tokens/s"
        line += f", prefill {case.batch * case.prompt / prefill:6.0f}"
        if name != "berth":
            own = medians["berth"]
            line += f"; berth is {steps / own[1]:.2f} x, and {prefill / own[0]:.2f} x"
        print(line, flush=True)
    return len(samples) > 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the built examples/generate")
    parser.add_argument("--device", default="cpu:0")
    parser.add_argument("--weights", nargs="+", choices=GGUF_TYPES, default=list(GGUF_TYPES))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--prompts", nargs="+", type=int, default=[32, 2000], help="their lengths")
    parser.add_argument("--steps", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="also torch.compile; takes minutes")
    args = parser.parse_args()
    measures: dict[str, Callable[[Case], Seconds]] = {
        "berth": partial(time_berth, args.program),
        "transformers": time_transformers,
        # llama.cpp may be faster with or without flash attention.
        "llama.cpp": partial(time_llama_cpp, more=["-fa", "off"]),
        "llama.cpp, flash": partial(time_llama_cpp, more=["-fa", "on"]),
    }
    if args.compile:
        measures["torch.compile"] = partial(time_transformers, compiled=True)
    peers.torch_device(args.device)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model_in("bf16", "cpu").save_pretrained(folder / "model")
        ran = [
            compare(Case(folder, args.device, *sizes, args.steps), measures, args.rounds)
            for sizes in itertools.product(args.weights, args.batches, args.prompts)
        ]
    return 0 if any(ran) else peers.NO_PEER_RAN


if __name__ == "__main__":
    sys.exit(main())

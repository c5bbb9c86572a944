"""Times generation by berth, transformers and llama.cpp in one run, at SmolLM2-135M's shape.

    python benchmarks/generate_peers.py BUILD/benchmarks/generate [--device cuda:0]

The weights are random, the prompts count in the time, and decoding is greedy. llama.cpp needs
llama-batched-bench and llama-quantize on the PATH, and the Python package gguf. It is given its
tokens, so it does not sample. Its 4-bit format is Q4_0, with its head in 8 bits.
"""

import argparse
import importlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import Any

import peers
import torch

Case = dict[str, Any]
Speeds = dict[str, float]  # tokens a second, by batch


def run(*command: object) -> str:
    words = [str(word) for word in command]
    return subprocess.run(words, capture_output=True, text=True, check=True).stdout


def random_model(case: Case, device: torch.device) -> Any:
    peers.stay_offline()
    transformers = importlib.import_module("transformers")
    config = transformers.AutoConfig.for_model(**case["config"])
    dtype = torch.bfloat16 if case["weights"] == "bf16" else torch.float32
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def compile_decoding(model: Any) -> None:
    """With a static cache, every step after the prompt's has the same shapes."""
    eager, compiled = model.forward, torch.compile(model.forward, dynamic=False)
    model.generation_config.update(cache_implementation="static", disable_compile=True)
    model.forward = wraps(eager)(
        lambda **given: (compiled if given["input_ids"].shape[1] == 1 else eager)(**given)
    )


def time_transformers(
    case: Case, device: torch.device, rounds: int, compiled: bool = False
) -> Speeds:
    if case["weights"] == "nf4":
        raise NotImplementedError("compare with its float32")
    model, count, speeds = random_model(case, device), case["new_tokens"], {}
    if compiled:
        compile_decoding(model)
    for batch in case["tokens_a_second"]:
        ids = torch.randint(3, 1000, (int(batch), case["prompt_tokens"]), device=device)
        times = []
        for tokens in [count if compiled else 2] + [count] * rounds:  # the first warms up
            start = time.perf_counter()
            model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                do_sample=False,
                max_new_tokens=tokens,
                eos_token_id=None,
                pad_token_id=0,
            ).cpu()
            times.append(time.perf_counter() - start)
        speeds[batch] = int(batch) * count / statistics.median(times[1:])
    return speeds


def write_gguf(case: Case, path: Path) -> None:
    gguf = importlib.import_module("gguf")
    model = random_model(case, torch.device("cpu"))
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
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
        writer.add_tensor(names.get_name(name, [".weight"]), tensor.detach().float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def time_llama_cpp(case: Case, device: torch.device, rounds: int) -> Speeds:
    if not shutil.which("llama-batched-bench"):
        raise ModuleNotFoundError(name="llama-batched-bench")
    with tempfile.TemporaryDirectory() as folder:
        plain, stored = Path(folder, "plain.gguf"), Path(folder, "stored.gguf")
        write_gguf(case, plain)
        kind = {"f32": "F32", "bf16": "BF16", "nf4": "Q4_0"}[case["weights"]]
        run("llama-quantize", plain, stored, kind)
        flags = {
            "-m": stored,
            "-t": len(os.sched_getaffinity(0)),
            "-ngl": 0 if device.type == "cpu" else 99,
            "-c": 4096,
            "-npp": case["prompt_tokens"],
            "-ntg": case["new_tokens"],
            "-npl": ",".join(list(case["tokens_a_second"]) * rounds),
            "--output-format": "jsonl",
        }
        output = run("llama-batched-bench", *(word for flag in flags.items() for word in flag))
    lines = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    return {
        batch: statistics.median(
            line["pl"] * line["tg"] / line["t"] for line in lines if line["pl"] == int(batch)
        )
        for batch in case["tokens_a_second"]
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("--device", default="cpu:0")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="also torch.compile; takes minutes")
    args = parser.parse_args()
    measures: dict[str, Callable[[Case, torch.device, int], Speeds]] = {
        "transformers": time_transformers,
        "llama.cpp": time_llama_cpp,
    }
    if args.compile:
        measures["torch.compile"] = partial(time_transformers, compiled=True)
    device = peers.torch_device(args.device)
    ran = False
    for weights in ("f32", "bf16", "nf4"):
        flags = ["--device", args.device, "--rounds", args.rounds, "--only", weights]
        case = json.loads(run(args.program, "--json", *flags))
        own, token, reading = (
            case[key] for key in ("tokens_a_second", "token_seconds", "reading_seconds")
        )
        print(f"{weights}: a token at batch 1 takes {1e3 * token:.2f} ms, which is", end=" ")
        print(f"{token / reading:.2f} x the {1e3 * reading:.2f} ms of reading the weights")
        print(f"  {'berth':<14}", *(f"batch {b}: {own[b]:6.1f} tokens/s" for b in own), sep="  ")
        for name, measure in measures.items():
            try:
                found = measure(case, device, args.rounds)
                cells = [f"{found[b]:6.1f} (berth {own[b] / found[b]:.2f} x)" for b in own]
                ran = True
            except Exception as error:
                cells = [peers.absence(error)]
            print(f"  {name:<14}", *cells, sep="    ", flush=True)
    sys.exit(0 if ran else peers.NO_PEER_RAN)


if __name__ == "__main__":
    main()

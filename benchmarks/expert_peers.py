"""Times a layer of experts in berth and in transformers in one run, forward and backward on a CPU.

python benchmarks/expert_peers.py BUILD/benchmarks/experts [--tokens N] [--rounds N]
"""

import argparse
import importlib
import statistics
import subprocess
import time

import peers
import torch


def seconds_of(implementation: str, trained: bool, tokens: int, rounds: int) -> float:
    """The configuration's defaults are the sizes that berth's benchmark has."""
    peers.stay_offline()
    module = importlib.import_module("transformers.models.qwen3_moe.modeling_qwen3_moe")
    config = module.Qwen3MoeConfig(norm_topk_prob=True, experts_implementation=implementation)
    layer = module.Qwen3MoeSparseMoeBlock(config).requires_grad_(trained)
    for parameter in layer.parameters():
        torch.nn.init.uniform_(parameter, -0.03, 0.03)
    x = torch.randn(1, tokens, config.hidden_size, requires_grad=True)
    upstream, times = torch.randn_like(x), []
    for _ in range(rounds + 1):  # the first warms up
        layer.zero_grad()
        x.grad = None
        start = time.perf_counter()
        layer(x).backward(upstream)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=3)
    asked = parser.parse_args()
    flags = ["--tokens", str(asked.tokens), "--rounds", str(asked.rounds)]
    subprocess.run([asked.program, *flags], check=True)
    print("transformers, with grouped_mm")
    for trained in (False, True):
        seconds = seconds_of("grouped_mm", trained, asked.tokens, asked.rounds)
        print(f"  {'trained' if trained else 'frozen':<32} {1e3 * seconds:10.3f} ms", flush=True)


if __name__ == "__main__":
    main()

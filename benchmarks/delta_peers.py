"""Times a gated delta layer in berth and in transformers in one run, forward and backward.

python benchmarks/delta_peers.py BUILD/benchmarks/delta [--device cuda:0] [--tokens N]
"""

import argparse
import importlib
import statistics
import subprocess
import sys
import time

import peers
import torch


def seconds_of(asked: argparse.Namespace) -> float:
    """The configuration's defaults are the sizes that berth's benchmark has."""
    peers.stay_offline()
    device = peers.torch_device(asked.device)
    module = importlib.import_module("transformers.models.qwen3_5.modeling_qwen3_5")
    config = module.Qwen3_5TextConfig()
    layer = module.Qwen3_5GatedDeltaNet(config, 0).to(device, torch.bfloat16).requires_grad_(False)
    x = torch.randn(1, asked.tokens, config.hidden_size).to(device, torch.bfloat16).requires_grad_()
    upstream, times = torch.randn_like(x), []
    for _ in range(asked.rounds + 1):  # the first warms up
        x.grad = None
        start = time.perf_counter()
        layer(x).backward(upstream)
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("--device", default="cpu:0")
    parser.add_argument("--tokens", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    asked = parser.parse_args()
    flags = ["--device", asked.device, "--tokens", str(asked.tokens), "--rounds", str(asked.rounds)]
    subprocess.run([asked.program, *flags], check=True)
    try:
        print(f"  {'transformers':<32} {1e3 * seconds_of(asked):10.3f} ms")
    except Exception as error:
        print(f"  {'transformers':<32} {peers.absence(error)}")
        sys.exit(peers.NO_PEER_RAN)


if __name__ == "__main__":
    main()

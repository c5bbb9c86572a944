"""Times a layer of experts in berth and in transformers in one run, forward and backward.

python benchmarks/expert_peers.py BUILD/benchmarks/experts [--device cuda:0] [--tokens N]
"""

import argparse
import importlib
import statistics
import subprocess
import sys
import time

import peers
import torch


def seconds_of(compiled: bool, trained: bool, asked: argparse.Namespace) -> float:
    """The configuration's defaults are the sizes that berth's benchmark has."""
    peers.stay_offline()
    device = peers.torch_device(asked.device)
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    module = importlib.import_module("transformers.models.qwen3_moe.modeling_qwen3_moe")
    config = module.Qwen3MoeConfig(norm_topk_prob=True, experts_implementation="grouped_mm")
    layer = module.Qwen3MoeSparseMoeBlock(config).to(device, dtype).requires_grad_(trained)
    for parameter in layer.parameters():
        torch.nn.init.uniform_(parameter, -0.03, 0.03)
    if compiled:
        layer.compile()
    x = torch.randn(1, asked.tokens, config.hidden_size).to(device, dtype).requires_grad_()
    upstream, times = torch.randn_like(x), []
    for _ in range(asked.rounds + 1):  # the first warms up
        layer.zero_grad()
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
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=3)
    asked = parser.parse_args()
    flags = ["--device", asked.device, "--tokens", str(asked.tokens), "--rounds", str(asked.rounds)]
    subprocess.run([asked.program, *flags], check=True)
    ran = False
    for compiled, name in enumerate(["transformers", "torch.compile"]):
        for trained, kind in enumerate(["frozen", "trained"]):
            try:
                result = f"{1e3 * seconds_of(bool(compiled), bool(trained), asked):10.3f} ms"
                ran = True
            except Exception as error:
                result = peers.absence(error)
            print(f"  {f'{name}, {kind}':<32} {result}", flush=True)
    sys.exit(0 if ran else peers.NO_PEER_RAN)


if __name__ == "__main__":
    main()

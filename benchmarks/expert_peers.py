"""Times a layer of experts in berth and in transformers in one run, forward and backward.

python benchmarks/expert_peers.py BUILD/benchmarks/experts [--device cuda:0] [--tokens N]
"""

import argparse
import importlib
import sys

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
    x = torch.randn(1, asked.tokens, config.hidden_size).to(device, dtype)
    return peers.layer_seconds(layer, x, asked.rounds)


def main() -> None:
    asked = peers.run_layer_benchmark(__doc__, tokens=4096)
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

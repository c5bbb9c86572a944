"""Times a gated delta layer in berth and in transformers in one run, forward and backward.

python benchmarks/delta_peers.py BUILD/benchmarks/delta [--device cuda:0] [--tokens N]
"""

import argparse
import importlib
import sys

import peers
import torch


def seconds_of(asked: argparse.Namespace) -> float:
    """The configuration's defaults are the sizes that berth's benchmark has."""
    peers.stay_offline()
    device = peers.torch_device(asked.device)
    module = importlib.import_module("transformers.models.qwen3_5.modeling_qwen3_5")
    config = module.Qwen3_5TextConfig()
    layer = module.Qwen3_5GatedDeltaNet(config, 0).to(device, torch.bfloat16).requires_grad_(False)
    x = torch.randn(1, asked.tokens, config.hidden_size).to(device, torch.bfloat16)
    return peers.layer_seconds(layer, x, asked.rounds)


def main() -> None:
    asked = peers.run_layer_benchmark(__doc__, tokens=1000)
    try:
        print(f"  {'transformers':<32} {1e3 * seconds_of(asked):10.3f} ms")
    except Exception as error:
        print(f"  {'transformers':<32} {peers.absence(error)}")
        sys.exit(peers.NO_PEER_RAN)


if __name__ == "__main__":
    main()

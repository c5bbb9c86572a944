"""What the scripts that time berth beside its peers share."""

import argparse
import importlib
import os
import statistics
import subprocess
import sys
import time
from typing import Any

import torch

NO_PEER_RAN = 77  # the exit code, as for a skipped test
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


def stay_offline() -> None:
    """Nothing comes from the hub, where bitsandbytes would look for kernels on being imported."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["USE_HUB_KERNELS"] = "0"
    sys.modules["kernels"] = None  # type: ignore[assignment]


def random_model(config: dict[str, Any], dtype: torch.dtype, device: torch.device) -> Any:
    """A model of transformers, which never stops generating. It uses SDPA where it has that."""
    stay_offline()
    transformers = importlib.import_module("transformers")
    settings = transformers.AutoConfig.for_model(**config, eos_token_id=None)
    with device:
        return transformers.AutoModelForCausalLM.from_config(settings, dtype=dtype)


def torch_device(name: str) -> torch.device:
    """Makes berth's device `name` PyTorch's current one, or exits if PyTorch does not have it."""
    if name.startswith("cpu"):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        print(f"  {'PyTorch':<20} not run: it sees no GPU")
        sys.exit(NO_PEER_RAN)
    torch.cuda.set_device(name)
    return torch.device(name)


def absence(error: Exception) -> str:
    """Why a peer has no time, on one line. Only its own errors count as failures."""
    words = " ".join(str(error).split())[:300]
    if isinstance(error, ModuleNotFoundError):
        return f"not run: {error.name or words} is not installed"
    if isinstance(error, NotImplementedError):
        return f"not run: {words}"
    return f"failed: {type(error).__name__}: {words}"


def run_layer_benchmark(description: str, tokens: int) -> argparse.Namespace:
    """Reads the command line, and runs berth's program with the same flags."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("program")
    parser.add_argument("--device", default="cpu:0")
    parser.add_argument("--tokens", type=int, default=tokens)
    parser.add_argument("--rounds", type=int, default=3)
    asked = parser.parse_args()
    flags = ["--device", asked.device, "--tokens", str(asked.tokens), "--rounds", str(asked.rounds)]
    subprocess.run([asked.program, *flags], check=True)
    return asked


def layer_seconds(layer: torch.nn.Module, x: torch.Tensor, rounds: int) -> float:
    """The median time of forward and backward."""
    upstream, times = torch.randn_like(x.requires_grad_()), []
    for _ in range(rounds + 1):  # the first warms up
        layer.zero_grad()
        x.grad = None
        start = time.perf_counter()
        layer(x).backward(upstream)
        if x.is_cuda:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])

"""What the scripts that time berth beside its peers share."""

import os
import sys

import torch

NO_PEER_RAN = 77  # the exit code, as for a skipped test


def stay_offline() -> None:
    """Nothing comes from the hub, where bitsandbytes would look for kernels on being imported."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    sys.modules["kernels"] = None  # type: ignore[assignment]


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

"""What the scripts that time berth beside its peers share."""

import importlib
import os
import sys
from typing import Any

import torch

NO_PEER_RAN = 77  # the exit code, as for a skipped test
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


def stay_offline() -> None:
    """Nothing comes from the hub, where bitsandbytes would look for kernels on being imported."""
    os.environ["HF_HUB_OFFLINE"] = "1"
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

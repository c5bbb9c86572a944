"""Chooses the extension module. A wheel with CUDA has a second one, for a PyTorch with CUDA."""

import importlib
import importlib.util
import warnings
from types import ModuleType
from typing import TYPE_CHECKING

import torch

__all__ = ["_loss"]


def _load() -> ModuleType:
    if torch.version.cuda and importlib.util.find_spec("berth.cuda"):
        try:
            return importlib.import_module("berth.cuda._loss")
        except ImportError as error:
            way = "install berth with the extra for the CUDA that `berth --version` names"
            warnings.warn(f"berth.torch runs only on CPUs: {error}; {way}", stacklevel=2)
    return importlib.import_module("berth._loss")


if TYPE_CHECKING:
    from .. import _loss
else:
    _loss = _load()

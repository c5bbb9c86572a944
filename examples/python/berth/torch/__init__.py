"""berth's losses as PyTorch functions, and `patch` to put them into a transformers model.

import berth.torch

loss = berth.torch.linear_cross_entropy(hidden, head.weight, labels, shift=True)
berth.torch.patch(model)  # model(**batch, labels=labels) now makes no logits
"""

from .losses import (
    LossOutput,
    Options,
    cross_entropy,
    linear_cross_entropy,
    linear_divergence,
    token_log_probs,
)
from .models import patch

__all__ = [
    "LossOutput",
    "Options",
    "cross_entropy",
    "linear_cross_entropy",
    "linear_divergence",
    "patch",
    "token_log_probs",
]

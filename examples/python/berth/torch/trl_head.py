"""berth's log-probabilities for TRL's trainers.

They never call a model's loss. They run its layers themselves, and give the head's weight to TRL's
`ChunkedLogProbFunction`. So that name is wrapped, and the wrapper takes patched models' heads.
"""

import functools
import sys
import weakref
from typing import Any

import torch
from torch import Tensor

from .losses import token_log_probs

_models: weakref.WeakSet[Any] = weakref.WeakSet()
_OUTPUTS = {"log_probs", "entropy", "is_top1"}


def serve(model: Any) -> None:
    """A hook does it, since the model may be copied, and TRL imported, only later."""
    model.base_model.register_forward_pre_hook(functools.partial(_wrap_trl, model))


def _wrap_trl(model: Any, *_: Any) -> None:
    if torch.compiler.is_compiling():
        return
    _models.add(model)
    module = sys.modules.get("trl.trainer.utils")
    own = getattr(module, "_ChunkedLogProbFunction", None)
    if own is not None and not isinstance(own, _Head):
        vars(module)["_ChunkedLogProbFunction"] = _Head(own)


class _Head:
    def __init__(self, own: Any) -> None:
        self.own = own

    def apply(self, *arguments: Any) -> Any:
        """Leaves to TRL what berth does not compute, and any other signature than TRL 1.21's."""
        if len(arguments) != 12:
            return self.own.apply(*arguments)
        hidden, weight, bias, labels, temperature, _, softcap, scale, outputs, *subsets = arguments
        patched = any(model.get_output_embeddings().weight is weight for model in _models)
        if not patched or not _OUTPUTS.issuperset(outputs) or any(x is not None for x in subsets):
            return self.own.apply(*arguments)
        if not torch.is_autocast_enabled(weight.device.type):
            weight = weight.to(hidden.dtype)
        result = token_log_probs(
            hidden,
            weight,
            labels,
            bias=bias,
            # TRL divides by the temperature after the softcap.
            logit_scale=scale / temperature,
            softcap=softcap and softcap / temperature,
            argmax="is_top1" in outputs,
            entropy="entropy" in outputs,
        )
        if isinstance(result, Tensor):
            return result, None, None, None, None, None
        entropy = result.entropy
        if entropy is not None:
            entropy = _Entropy.apply(entropy, self.own, arguments[3:], *arguments[:3])
        is_top1 = None if result.argmax is None else result.argmax == labels
        return result.loss, entropy, None, None, is_top1, None


class _Entropy(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    """berth's entropy has no gradient. The few objectives that need one get TRL's."""

    @staticmethod
    def forward(ctx: Any, entropy: Tensor, own: Any, rest: Any, *operands: Any) -> Tensor:
        kind = entropy.device.type
        ctx.own, ctx.rest = own, rest
        ctx.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        ctx.save_for_backward(*operands)
        return entropy.clone()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        needed = ctx.needs_input_grad[3:]
        operands = [
            x if x is None else x.detach().requires_grad_(needs)
            for x, needs in zip(ctx.saved_tensors, needed, strict=True)
        ]
        with torch.enable_grad(), torch.autocast(*ctx.autocast):
            entropy = ctx.own.apply(*operands, *ctx.rest)[1]
        entropy.backward(upstream[0])
        return None, None, None, *(x if x is None else x.grad for x in operands)

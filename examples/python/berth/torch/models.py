"""`patch`: the fused loss in a transformers model.

The model's own forward pass still runs, and so adds its auxiliary losses. For one call its head
returns empty logits, and its loss function is berth's.
"""

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import op, trl_head
from .losses import linear_cross_entropy
from .probe import logit_transform, replaced


class Patch(NamedTuple):
    """Kept on the model, so that a deep copy calls its own forward pass."""

    forward: Callable[..., Any]
    labels_position: int
    logit_scale: float
    softcap: float


def patch(model: Any) -> Any:
    """Makes `model(..., labels=labels)` return berth's fused loss, and None for the logits. Without
    labels nothing changes. TRL's trainers get berth's log-probabilities too.

    `model` is a causal language model of transformers, or peft's wrapper of one, and is returned.
    Raises ValueError, and changes nothing, unless its loss is the usual cross-entropy of a linear
    head's logits, which may be scaled and softcapped.
    """
    inner = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    inner = inner.get_base_model() if hasattr(inner, "get_base_model") else inner
    # Pickling keeps the attribute, but restores the class's own method.
    if hasattr(inner, "_berth_patch") and inner.forward != MethodType(type(inner).forward, inner):
        return model
    try:
        logit_scale, softcap = logit_transform(inner, _linear_head(inner))
    except ValueError as error:
        raise ValueError(f"berth.torch.patch: {type(inner).__name__} {error}") from error.__cause__

    # Trainer and generate read the signature.
    @functools.wraps(type(inner).forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _forward(self, args, kwargs)

    names = list(inspect.signature(type(inner).forward).parameters)
    inner._berth_patch = Patch(inner.forward, names.index("labels") - 1, logit_scale, softcap)
    inner.forward = MethodType(forward, inner)
    trl_head.serve(inner)
    return model


def _linear_head(model: Any) -> Any:
    """Looked up for each call, since peft and resize_token_embeddings replace it."""
    if not hasattr(model, "get_output_embeddings"):
        raise ValueError("is not a model of transformers")
    head = model.get_output_embeddings()
    while hasattr(head, "modules_to_save"):  # peft's trained copy
        names = [name for name in head.active_adapters if name in head.modules_to_save]
        off = head.disable_adapters or not names
        head = head.original_module if off else head.modules_to_save[names[0]]
    if head is None:
        raise ValueError("has no language-model head")
    if type(head).forward is not torch.nn.Linear.forward:
        raise ValueError(
            f"has a head of type {type(head).__module__}.{type(head).__name__}, not a plain Linear;"
            " leave the head out of quantization and of peft's target_modules"
        )
    return head


def _forward(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    original, position, logit_scale, softcap = model._berth_patch
    labels = args[position] if len(args) > position else kwargs.get("labels")
    if labels is None:
        return original(*args, **kwargs)
    try:
        head = _linear_head(model)
    except ValueError as error:
        raise ValueError(f"berth.torch.patch: {type(model).__name__} {error}") from None
    counted_rows = None
    if labels.is_cuda and not torch.compiler.is_compiling():
        # Ignored tokens then cost no GEMM work. Waiting before the layers are queued costs least.
        scored = labels if kwargs.get("shift_labels") is None else kwargs["shift_labels"]
        counted_rows = op.counted_tokens(scored, kwargs.get("ignore_index", -100))
    hidden: list[Tensor] = []

    def no_logits(x: Tensor) -> Tensor:
        hidden.append(x)
        return x.new_empty((*x.shape[:-1], 0))

    def loss_function(
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **_: Any,
    ) -> Any:
        weight, x = head.weight, hidden.pop()
        if weight.is_meta or len(weight) != head.out_features or hasattr(weight, "device_mesh"):
            raise ValueError(
                f"berth.torch.patch: the head of {type(model).__name__} is offloaded or sharded;"
                " keep all its rows on one device"
            )
        return linear_cross_entropy(
            x,
            weight,
            labels if shift_labels is None else shift_labels.view(x.shape[:-1]),
            shift=shift_labels is None,
            n_items=num_items_in_batch,
            ignore_index=ignore_index,
            bias=head.bias,
            logit_scale=logit_scale,
            softcap=softcap,
            counted_rows=counted_rows,
        )

    as_dict = kwargs.get("return_dict")
    as_dict = model.config.return_dict if as_dict is None else as_dict
    with replaced(head, "forward", no_logits), replaced(model, "_loss_function", loss_function):
        output = original(*args, **{**kwargs, "return_dict": True})
    output = type(output)(**{name: value for name, value in output.items() if name != "logits"})
    return output if as_dict else output.to_tuple()

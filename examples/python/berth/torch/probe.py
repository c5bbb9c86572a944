"""Finds what a transformers model does between its head and its loss.

Each family names its logit scale differently, and some divide by it. So no config is read: the
model's forward pass is run on known logits, with a stub for its layers.
"""

import contextlib
import inspect
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

HUGE = 1e30  # a logit that any softcap saturates


@contextlib.contextmanager
def replaced(module: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute of one object for a scope."""
    own = module.__dict__
    before = own.get(name)
    own[name] = value
    try:
        yield
    finally:
        if before is None:
            del own[name]
        else:
            own[name] = before


class _LayersOutput:
    """The last hidden states, and None for whatever else a model asks of its layers."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: Any) -> Any:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        if name.startswith("__"):
            raise AttributeError(name)


def logit_transform(model: Any, head: Any) -> tuple[float, float]:
    """The model's logit scale and softcap, which is 0 for none. If its loss is not the
    cross-entropy of such logits, raises a ValueError whose text follows the model's name."""
    from transformers.loss.loss_utils import ForCausalLMLoss

    if "labels" not in inspect.signature(type(model).forward).parameters:
        raise ValueError("takes no labels")
    if model.loss_function is not ForCausalLMLoss:
        raise ValueError("has another loss than transformers' ForCausalLMLoss")
    if getattr(model.config, "is_encoder_decoder", False):
        raise ValueError("is an encoder-decoder")

    raw = torch.linspace(-40, 40, 3 * head.out_features, dtype=torch.float64, device="cpu")
    raw[:2] = torch.tensor([HUGE, 1], dtype=raw.dtype, device="cpu")
    raw = raw.view(1, 3, -1)
    final = _logits_at_loss(model, head, raw).double()
    if final.shape != raw.shape:
        raise ValueError("scores other logits than its head's")
    saturated, at_one = final.flatten()[:2].tolist()
    scale, softcap, expected = at_one, 0.0, raw * at_one
    if 0 < at_one < saturated < 1e-12 * HUGE:
        softcap = saturated
        scale = softcap * math.atanh(at_one / softcap)
        scale = 1.0 if math.isclose(scale, 1, rel_tol=1e-6) else scale
        expected = softcap * torch.tanh(raw * scale / softcap)
    if not torch.allclose(final, expected, rtol=1e-5, atol=1e-6):
        raise ValueError("does more to its logits than scale and softcap them")
    return scale, softcap


def _logits_at_loss(model: Any, head: Any, raw: Tensor) -> Tensor:
    """What the loss function gets if the head returns `raw`."""
    device = torch.device("cpu") if head.weight.is_meta else head.weight.device
    tokens = torch.tensor([[1, 0, 1]], device=device)
    hidden = head.weight.new_zeros((1, 3, head.in_features), device=device)
    head_calls, loss_calls = [], []

    def known_logits(x: Tensor) -> Tensor:
        head_calls.append(x)
        return logits.clone()

    def loss_function(
        logits: Tensor, labels: Tensor, *_: Any, shift_labels: Any = None, **rest: Any
    ) -> Tensor:
        loss_calls.append((logits, labels, shift_labels))
        return torch.zeros((), device=device, requires_grad=True).clone()

    arguments = {"input_ids": tokens, "labels": tokens.clone(), "return_dict": True}
    if getattr(model.config.get_text_config(), "output_router_logits", False):
        arguments["output_router_logits"] = False
    with contextlib.ExitStack() as scope:
        scope.enter_context(torch.inference_mode(False))
        scope.enter_context(torch.enable_grad())
        logits = raw.to(device, copy=True).requires_grad_()
        scope.enter_context(replaced(head, "forward", known_logits))
        scope.enter_context(replaced(model, "_loss_function", loss_function))
        if model.base_model is not model:
            stub = replaced(model.base_model, "forward", lambda *_, **__: _LayersOutput(hidden))
            scope.enter_context(stub)
        try:
            loss = type(model).forward(model, **arguments).loss
        except Exception as error:
            raise ValueError(f"failed in a trial pass on token ids alone: {error!r}") from error
        if len(head_calls) != 1 or len(loss_calls) != 1:
            raise ValueError("does not call its head and its loss_function once each")
        final, labels, shift_labels = loss_calls[0]
        if (
            shift_labels is not None
            or labels is None
            or not torch.equal(labels.cpu(), tokens.cpu())
        ):
            raise ValueError("changes its labels before its loss")
        if loss is None or not loss.requires_grad:
            raise ValueError("does not return the result of its loss_function")
        if torch.autograd.grad(loss, logits, allow_unused=True)[0] is not None:
            raise ValueError("adds another term of its logits to its loss")
    return final.detach().cpu()

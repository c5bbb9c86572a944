"""When a loss computes its gradients: in the forward pass if it can, while the logits exist."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import op


class Call(NamedTuple):
    """What a loss takes besides its tensors."""

    wanted: int  # the operator's outputs, gradients included
    dtype: torch.dtype  # of the GEMMs
    scalars: tuple[Any, ...]  # the operator's arguments from `operation` up to the teacher's
    per_token: bool
    add_d_weight_to: Tensor | None = None


def run_pass(
    call: Call, tensors: Any, wanted: int, upstream: Tensor | None = None, add: bool = False
) -> list[Tensor]:
    """`tensors` are the operator's first eight arguments, and then the teacher's. Casting here,
    and not ahead of autograd, lets a float32 head under autocast get its dW unrounded."""
    x, weight, *others = tensors[:8]
    d_weight_dtype = x.dtype
    if weight is not None:
        d_weight_dtype = weight.dtype
        if x.dtype != call.dtype or d_weight_dtype != call.dtype:
            x, weight = x.to(call.dtype), weight.to(call.dtype)
    arguments: Any = x, weight, *others, upstream, wanted, d_weight_dtype, *call.scalars
    arguments += tuple(tensors[8:])
    if add:
        return op.run(*arguments, add_d_weight_to=call.add_d_weight_to)
    results: list[Tensor] = op.loss(*arguments)
    return results


def is_early(call: Call, weight: Tensor | None, loss_scale: Tensor | None) -> bool:
    """An f16 gradient that has underflowed cannot be scaled back. And a token's dX scales with its
    own upstream gradient, but dW and the bias's gradient mix those of all tokens."""
    if call.per_token:
        only_rows = call.wanted & op.GRADIENTS == op.D_INPUT
        return only_rows and weight is not None and call.dtype != torch.float16
    return call.dtype != torch.float16 or loss_scale is not None


class Loss(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    """Returns the loss, and then the wanted outputs that are not gradients."""

    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Any) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.early = is_early(call, tensors[1], tensors[7])
        ctx.gradients = ctx.added_to = None
        ctx.dtypes = [None if each is None else each.dtype for each in tensors]
        wanted = call.wanted if ctx.early else call.wanted & ~op.GRADIENTS
        add = ctx.early and call.add_d_weight_to is not None
        if add:
            wanted &= ~op.D_WEIGHT
            ctx.added_to = tensors[1], tensors[1].grad._version
        loss, *rest = run_pass(call, tensors, wanted, add=add)
        count = bin(wanted & op.GRADIENTS).count("1")
        gradients, outputs = rest[:count], rest[count:]
        if ctx.early and torch.compiler.is_compiling():
            ctx.save_for_backward(*gradients)
        else:
            # These are scaled in place and given away. A second backward pass computes them again.
            ctx.gradients = gradients if ctx.early else None
            ctx.save_for_backward(*tensors)
        ctx.mark_non_differentiable(*outputs)
        return loss, *outputs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *_: Any) -> tuple[Tensor | None, ...]:  # type: ignore[override, unused-ignore]
        call, compiling = ctx.call, torch.compiler.is_compiling()
        wanted = call.wanted & op.GRADIENTS
        if not compiling and torch.is_grad_enabled():
            raise RuntimeError(f"{call.scalars[0]} has no second derivative; drop create_graph")
        if compiling and ctx.early:
            factor = upstream.unsqueeze(-1) if call.per_token else upstream
            gradients = [torch.where(g == 0, 0, g.float() * factor) for g in ctx.saved_tensors]
        elif ctx.gradients is None:
            gradients = run_pass(call, ctx.saved_tensors, wanted, upstream)
        else:
            gradients, ctx.gradients = ctx.gradients, None
            if ctx.added_to is not None:
                _check_promise(call, ctx.added_to, upstream)
                wanted &= ~op.D_WEIGHT
            if call.per_token or not upstream.is_cpu or upstream.item() != 1:
                for each in gradients:
                    op.scale_in_place(each, upstream)
        results: list[Tensor | None] = [None] * (1 + len(ctx.dtypes))
        places = (op.D_INPUT, 0), (op.D_WEIGHT, 1), (op.D_BIAS, 3)
        for each, index in zip(gradients, [i for bit, i in places if wanted & bit], strict=True):
            # Autograd would cast too, but a compiled graph should do it while it scales.
            results[1 + index] = each.to(ctx.dtypes[index]) if compiling else each
        return tuple(results)


def _check_promise(call: Call, added_to: Any, upstream: Tensor) -> None:
    weight, version = added_to
    if id(weight.grad) != id(call.add_d_weight_to) or weight.grad._version != version:
        raise RuntimeError(
            "with accumulate_into_grad, weight.grad must not change between the loss and its"
            " backward pass; call zero_grad before the loss"
        )
    torch._assert_async(
        upstream == 1,
        "with accumulate_into_grad the loss must not be scaled before backward; use n_items or"
        " loss_scale",
    )

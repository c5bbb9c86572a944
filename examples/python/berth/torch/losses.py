"""The losses. docs/pytorch.md has their options, and docs/losses.md the formulas."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import op
from .gradients import Call, Loss, run_pass


class Options(NamedTuple):
    """The keyword arguments of the losses. Tensors may be on any device."""

    reduction: str = "mean"  # or "sum", or "none" for one value a token
    ignore_index: int = -100
    shift: bool = False  # scores position t against label t + 1
    n_items: float | Tensor | None = None  # the mean's divisor: transformers' num_items_in_batch
    label_smoothing: float = 0.0
    class_weight: Tensor | None = None  # [vocabulary]
    token_weight: Tensor | None = None  # shaped like the labels, and shifted with them
    z_loss: float = 0.0
    logit_scale: float = 1.0
    softcap: float | None = None
    bias: Tensor | None = None  # [vocabulary]; may be trained
    loss_scale: float | Tensor | None = None  # multiplies the gradients, but not the loss
    # With any of these four, the result is a LossOutput.
    lse: bool = False
    argmax: bool = False
    accuracy: bool = False
    entropy: bool = False
    # For the fused losses.
    counted_rows: int | None = None  # at least the labels that count; found if they are on the CPU
    workspace_bytes: int = 0
    accumulate_into_grad: bool = False
    path: str = "automatic"


_DIVERGENCE_OPTIONS = (
    *("reduction", "ignore_index", "shift", "n_items", "token_weight", "softcap", "bias"),
    *("loss_scale", "counted_rows", "workspace_bytes", "accumulate_into_grad"),
)


class LossOutput(NamedTuple):
    """Only `loss` is differentiable. What was not asked for is None."""

    loss: Tensor  # of token_log_probs: the log-probabilities
    lse: Tensor | None  # the log-sum-exp of every token's logits, ignored or not
    argmax: Tensor | None  # likewise
    accuracy: Tensor | None  # over the counted tokens
    entropy: Tensor | None  # of every token's softmax


def cross_entropy(logits: Tensor, labels: Tensor, **options: Any) -> Any:
    """The float32 cross-entropy of `logits` [..., vocabulary] against `labels` [...], computed on
    the logits' device. It is 0 if no label counts. See `Options`."""
    return _evaluate("cross_entropy", logits, None, labels, Options(**options))


def linear_cross_entropy(hidden: Tensor, weight: Tensor, labels: Tensor, **options: Any) -> Any:
    """`cross_entropy(hidden @ weight.T, labels)` without ever holding all the logits, computed on
    the device of `weight` [vocabulary, hidden]. See `Options`."""
    return _evaluate("linear_cross_entropy", hidden, weight, labels, Options(**options))


def token_log_probs(hidden: Tensor, weight: Tensor, labels: Tensor, **options: Any) -> Any:
    """Each label's log-probability under the head, and 0 where it is ignored. It takes the
    `Options` that neither weigh nor reduce a loss; `logit_scale` is 1 / temperature."""
    given = Options(**{"reduction": "none", **options})
    weights = given.n_items, given.class_weight, given.token_weight
    weighs = given.label_smoothing or given.z_loss or any(each is not None for each in weights)
    if weighs or given.reduction != "none":
        raise ValueError(
            "token_log_probs: a log-probability takes no reduction, n_items, label_smoothing,"
            " class_weight, token_weight or z_loss"
        )
    result = _evaluate("token_log_probs", hidden, weight, labels, given)
    return LossOutput(0 - result[0], *result[1:]) if isinstance(result, tuple) else 0 - result


def linear_divergence(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    labels: Tensor,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    cross_entropy_share: float = 0.0,
    teacher_softcap: float | None = None,
    teacher_bias: Tensor | None = None,
    **options: Any,
) -> Any:
    """The KL or Jensen-Shannon divergence between two heads, without ever holding all their logits,
    computed on the device of `weight`. The labels say which tokens count. `beta` 0 is
    KL(teacher, student), and 1 the reverse. The teacher gets no gradient; keep its weight on that
    device, or every call copies it."""
    name, device = "linear_divergence", weight.device
    for option in options:
        if option not in _DIVERGENCE_OPTIONS:
            raise TypeError(f"{name}: there is no option {option}")

    def frozen(what: str, value: Any) -> Tensor:
        return _constant(name, what, value.detach() if isinstance(value, Tensor) else value, device)

    states, head = (
        frozen("teacher_hidden", teacher_hidden),
        frozen("teacher_weight", teacher_weight),
    )
    dtype = _gemm_dtype(f"{name}'s teacher", states, head)
    teacher = (
        [float(each) for each in (teacher_softcap or 0, beta, temperature, cross_entropy_share)],
        states.to(dtype),
        head.to(dtype),
        None if teacher_bias is None else frozen("teacher_bias", teacher_bias),
    )
    return _evaluate(name, hidden, weight, labels, Options(**options), teacher)


def _constant(operation: str, name: str, value: Any, device: torch.device) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{operation}: {name} is a {type(value).__name__}, not a tensor")
    if value.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{operation}: {name} gets no gradient; detach it")
    # Only a copy to the host has to be waited for.
    return value if value.device == device else value.to(device, non_blocking=device.type != "cpu")


def _scalar(operation: str, name: str, value: Any, device: torch.device) -> Tensor:
    """A number becomes a tensor, so that a compiled graph serves every value."""
    if isinstance(value, Tensor):
        return _constant(operation, name, value, device)
    if not value >= 0:
        raise ValueError(f"{operation}: {name} {value} is negative or not a number")
    return torch.scalar_tensor(value, dtype=torch.float32, device=device)


def _gemm_dtype(operation: str, hidden: Tensor, weight: Tensor) -> torch.dtype:
    kind, dtypes = weight.device.type, (hidden.dtype, weight.dtype)
    castable = torch.float32, torch.bfloat16, torch.float16
    if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind):  # noqa: SIM102
        if dtypes[0] in castable and dtypes[1] in castable:
            return torch.get_autocast_dtype(kind)
    if dtypes[0] != dtypes[1]:
        raise ValueError(
            f"{operation}: hidden is {dtypes[0]} and weight is {dtypes[1]}; cast one of them, or"
            " use autocast"
        )
    return weight.dtype


def _evaluate(
    name: str,
    x: Tensor,
    weight: Tensor | None,
    labels: Tensor,
    given: Options,
    teacher: tuple[Any, ...] = (),
) -> Any:
    """`teacher` is the operator's last four arguments, for a divergence."""
    device = x.device if weight is None else weight.device
    bias, counted_rows = given.bias, given.counted_rows
    moved_labels = _constant(name, "labels", labels, device)
    compiling = torch.compiler.is_compiling()
    if counted_rows is None and labels.is_cpu and device.type == "cuda" and not compiling:
        counted_rows = op.counted_tokens(labels, given.ignore_index)
    # Autograd takes each gradient back through these copies.
    if x.device != device:
        x = x.to(device)
    if bias is not None:
        bias = bias.to(device)
    class_weight, token_weight = given.class_weight, given.token_weight
    tensors = (
        x,
        weight,
        moved_labels,
        bias,
        None if class_weight is None else _constant(name, "class_weight", class_weight, device),
        None if token_weight is None else _constant(name, "token_weight", token_weight, device),
        None if given.n_items is None else _scalar(name, "n_items", given.n_items, device),
        None if given.loss_scale is None else _scalar(name, "loss_scale", given.loss_scale, device),
        *teacher[1:],
    )

    wanted = op.LOSS
    extras = given.lse, given.argmax, given.accuracy, given.entropy
    if any(extras):
        bits = op.LSE, op.ARGMAX, op.ACCURACY, op.ENTROPY
        wanted |= sum(bit for bit, asked in zip(bits, extras, strict=True) if asked)
    add_d_weight_to = None
    if torch.is_grad_enabled():
        if x.requires_grad:
            wanted |= op.D_INPUT
        if bias is not None and bias.requires_grad:
            wanted |= op.D_BIAS
        if weight is not None and weight.requires_grad:
            wanted |= op.D_WEIGHT
            if given.accumulate_into_grad and not compiling and weight.is_leaf:  # noqa: SIM102
                if weight.grad is not None and weight.grad.dtype == torch.float32:
                    add_d_weight_to = weight.grad

    scalars = (
        name,
        given.reduction,
        given.ignore_index,
        given.shift,
        given.label_smoothing,
        given.z_loss,
        given.logit_scale,
        given.softcap or 0.0,
        counted_rows,
        given.workspace_bytes,
        given.path,
        *teacher[:1],
    )
    dtype = x.dtype if weight is None else _gemm_dtype(name, x, weight)
    call = Call(wanted, dtype, scalars, given.reduction == "none", add_d_weight_to)
    results = (
        Loss.apply(call, *tensors) if wanted & op.GRADIENTS else run_pass(call, tensors, wanted)
    )
    if len(results) == 1:
        return results[0]
    rest = list(results[1:])
    return LossOutput(results[0], *(rest.pop(0) if asked else None for asked in extras))

"""The operator `berth::loss`: one pass of a loss, by the extension, on one device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from .extension import _loss

# The bits of `wanted`, in the order of the extension's outputs.
LOSS, D_INPUT, D_WEIGHT, D_BIAS, LSE, ARGMAX, ACCURACY, ENTROPY = (1 << bit for bit in range(8))
GRADIENTS = D_INPUT | D_WEIGHT | D_BIAS


def counted_tokens(labels: Tensor, ignore_index: int) -> int:
    """At least the number of labels that count. It waits for their device."""
    return int(torch.count_nonzero(labels != ignore_index))


def _context(device: torch.device) -> tuple[int, int, Callable[[int], object]]:
    """PyTorch's current stream, thread count and allocator."""

    def allocate(size: int) -> object:
        return to_dlpack(torch.empty(size, dtype=torch.uint8, device=device))

    stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
    return stream, torch.get_num_threads(), allocate


def _outputs(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: int,
    d_weight_dtype: torch.dtype,
    reduction: str,
) -> list[Tensor | None]:
    f32, tokens = torch.float32, x.shape[:-1]
    layouts = (
        (tokens if reduction == "none" else (), f32),
        (x.shape, x.dtype),
        (() if weight is None else weight.shape, d_weight_dtype),
        (() if bias is None else bias.shape, f32),
        (tokens, f32),
        (tokens, torch.int64),
        ((), f32),
        (tokens, f32),
    )
    return [
        x.new_empty(shape, dtype=dtype) if wanted >> bit & 1 else None
        for bit, (shape, dtype) in enumerate(layouts)
    ]


def run(
    x: Tensor,
    weight: Tensor | None,
    labels: Tensor,
    bias: Tensor | None,
    class_weight: Tensor | None,
    token_weight: Tensor | None,
    n_items: Tensor | None,
    loss_scale: Tensor | None,
    upstream: Tensor | None,
    wanted: int,
    d_weight_dtype: torch.dtype,
    operation: str,
    reduction: str,
    ignore_index: int,
    shift: bool,
    label_smoothing: float,
    z_loss: float,
    logit_scale: float,
    softcap: float,
    counted_rows: int | None,
    workspace_bytes: int,
    path: str,
    divergence: list[float] | None = None,
    teacher_hidden: Tensor | None = None,
    teacher_weight: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    *,
    add_d_weight_to: Tensor | None = None,
) -> list[Tensor]:
    """The operator's kernel, which returns the `wanted` outputs. Only a direct call can give the
    last argument, since the operator changes no input."""
    device = x.device
    sums_in = d_weight_dtype
    if weight is not None:
        on_gpu = device.type == "cuda"
        if counted_rows is None and not on_gpu:
            counted_rows = counted_tokens(labels, ignore_index)
        if wanted & D_WEIGHT and sums_in != torch.float32:
            # A 16-bit sum over chunks would be rounded once for each.
            compacted = counted_rows is not None and not wanted & (LSE | ARGMAX | ENTROPY)
            rows = min(labels.numel(), counted_rows or 0) if compacted else labels.numel()
            if sums_in != x.dtype or workspace_bytes or rows > _loss.single_chunk_tokens(on_gpu):
                sums_in = torch.float32
    outputs = _outputs(x, weight, bias, wanted, sums_in, reduction)
    inputs = x, weight, labels, bias, class_weight, token_weight, n_items, loss_scale, upstream
    written = outputs if add_d_weight_to is None else [*outputs[:2], add_d_weight_to, *outputs[3:]]
    teacher = None
    if divergence is not None:
        given = teacher_hidden, teacher_weight, teacher_bias
        teacher = [None if each is None else to_dlpack(each) for each in given], divergence
    _loss.run(
        operation,
        [None if each is None else to_dlpack(each) for each in inputs],
        [None if each is None else to_dlpack(each) for each in written],
        *_context(device),
        add_d_weight_to is not None,
        reduction,
        ignore_index,
        shift,
        label_smoothing,
        z_loss,
        logit_scale,
        softcap,
        counted_rows,
        workspace_bytes,
        path,
        teacher,
    )
    if outputs[2] is not None and sums_in != d_weight_dtype:
        outputs[2] = outputs[2].to(d_weight_dtype)
    return [each for each in outputs if each is not None]


def scale_in_place(gradient: Tensor, upstream: Tensor) -> None:
    """Multiplies in float32 by one factor or one for each row. A factor of 1 costs no pass."""
    _loss.scale(to_dlpack(gradient), to_dlpack(upstream), *_context(gradient.device))


def _shapes(x: Tensor, weight: Tensor | None, _: Tensor, bias: Tensor | None, *rest: Any) -> Any:
    wanted, d_weight_dtype, _operation, reduction = rest[5:9]
    outputs = _outputs(x, weight, bias, wanted, d_weight_dtype, reduction)
    return [each for each in outputs if each is not None]


_library = torch.library.Library("berth", "DEF")
_library.define(
    "loss(Tensor input, Tensor? weight, Tensor labels, Tensor? bias, Tensor? class_weight,"
    " Tensor? token_weight, Tensor? n_items, Tensor? loss_scale, Tensor? upstream, int wanted,"
    " ScalarType d_weight_dtype, str operation, str reduction, int ignore_index, bool shift,"
    " float label_smoothing, float z_loss, float logit_scale, float softcap, SymInt? counted_rows,"
    " SymInt workspace_bytes, str path, float[]? divergence=None, Tensor? teacher_hidden=None,"
    " Tensor? teacher_weight=None, Tensor? teacher_bias=None) -> Tensor[]",
    # A CUDA graph would replay the fault record of the call that it captured.
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe),
)
_library.impl("loss", run, "CompositeExplicitAutograd")
torch.library.register_fake("berth::loss", _shapes, lib=_library)
loss = torch.ops.berth.loss.default

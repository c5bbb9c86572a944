"""The extension module, from examples/python/extension. Each tensor is a DLPack capsule."""

from collections.abc import Callable, Sequence

def run(
    operation: str,
    # input, weight, labels, bias, class_weight, token_weight, n_items, loss_scale, upstream
    inputs: Sequence[object | None],
    # loss, d_input, d_weight, d_bias, lse, argmax, accuracy, entropy
    outputs: Sequence[object | None],
    stream: int,
    threads: int,
    allocate: Callable[[int], object],
    accumulate_d_weight: bool = False,
    reduction: str = "mean",
    ignore_index: int = -100,
    shift: bool = False,
    label_smoothing: float = 0,
    z_loss: float = 0,
    logit_scale: float = 1,
    softcap: float = 0,
    counted_rows: int | None = None,
    workspace_bytes: int = 0,
    path: str = "automatic",
    # hidden, weight, bias; softcap, beta, temperature, cross_entropy_share
    teacher: tuple[Sequence[object | None], Sequence[float]] | None = None,
) -> None: ...
def scale(
    gradient: object, factors: object, stream: int, threads: int, allocate: Callable[[int], object]
) -> None: ...
def single_chunk_tokens(gpu: bool) -> int: ...

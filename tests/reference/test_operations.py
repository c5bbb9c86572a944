"""Single operations and their gradients in float32, against PyTorch in float64.

A case is a line in CASES, and a line of the same name in programs/operations.cpp.
"""

import subprocess
from collections.abc import Callable
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

Operand = Callable[[], torch.Tensor]


def normal(*shape: int, scale: float = 1, mean: float = 0) -> Operand:
    return lambda: torch.randn(shape) * scale + mean


def below(bound: int, *shape: int) -> Operand:
    return lambda: torch.randint(bound, shape).float()


def both(ranking: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    return torch.stack([ranking[0], ranking[1].double()])


def attention(*qkv: torch.Tensor, **options: object) -> torch.Tensor:
    q, k, v = (x.transpose(1, 2) for x in qkv)
    y = functional.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)
    return y.transpose(1, 2)


def capped_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    scores = 2 * torch.tanh(torch.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5 / 2)
    later = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(later, -torch.inf).softmax(-1), v)


CROSSED = [normal(2, 70, 4, 16), normal(2, 150, 2, 16), normal(2, 150, 2, 16)]
LAST_40 = torch.ones(70, 150, dtype=torch.bool).tril(80).triu(41)
BLOCK = normal(5, 9, 70)
CASES: dict[str, tuple[Callable[..., torch.Tensor], list[Operand]]] = {
    "sort": (lambda x: both(x.sort(stable=True)), [normal(2, 151936)]),
    "sort with ties": (
        lambda x: both(x.sort(dim=0, descending=True, stable=True)),
        [below(9, 700, 3)],
    ),
    "topk": (lambda x: both(x.topk(50)), [normal(3, 151936)]),
    "topk smallest": (lambda x: both(x.topk(3, 1, largest=False)), [BLOCK]),
    "gather": (lambda x, i: x.gather(1, i.long()), [BLOCK, below(9, 4, 40, 66)]),
    "index_select": (lambda x, i: x.index_select(1, i.long()), [BLOCK, below(9, 40)]),
    "index_add": (
        lambda x, i, source: x.index_add(0, i.long(), source),
        [BLOCK, below(5, 40), normal(40, 9, 70)],
    ),
    "one_hot": (lambda i: functional.one_hot(i.long(), 70).double(), [below(70, 5, 9)]),
    "cumsum": (lambda x: x.cumsum(-1), [normal(3, 151936)]),
    "cumsum across": (lambda x: x.cumsum(1), [BLOCK]),
    "permute": (lambda x: x.permute(2, 0, -1, 1), [normal(2, 3, 4, 5)]),
    "squeeze": (lambda x: x.squeeze(-2), [normal(1, 3, 1, 5)]),
    "squeeze all": (lambda x: x.squeeze(), [normal(1, 3, 1, 5)]),
    "unsqueeze": (lambda x: x.unsqueeze(-2), [BLOCK]),
    "split": (lambda x: torch.stack(x.chunk(3, 1)), [BLOCK]),
    "split by sizes": (lambda x: x.split([2, 4, 1], -1)[1], [normal(3, 7)]),
    "stack": (lambda *x: torch.stack(x, -2), [BLOCK] * 3),
    "pad": (lambda x: functional.pad(x, (0, 0, 2, 3), value=-1.5), [BLOCK]),
    "sin": (torch.sin, [normal(5000, scale=20000)]),
    "cos": (torch.cos, [normal(5000, scale=20000)]),
    "rsqrt": (torch.rsqrt, [normal(5000, mean=6)]),
    "gelu_tanh": (lambda x: functional.gelu(x, approximate="tanh"), [normal(5000, scale=3)]),
    "logsumexp": (lambda x: x.logsumexp((0, 2)), [normal(5, 9, 70, scale=3, mean=200)]),
    "logsumexp of rows": (lambda x: x.logsumexp(-1), [normal(9, 700, scale=3, mean=200)]),
    "variance": (lambda x: x.var((0, 2), keepdim=True), [normal(5, 9, 70, mean=3)]),
    "variance uncorrected": (lambda x: x.var(-1, correction=0), [BLOCK]),
    "sum": (lambda x: x.sum((0, 2)), [BLOCK]),
    "mean": (lambda x: x.mean((-1, 1), keepdim=True), [BLOCK]),
    "amax": (lambda x: x.amax((0, 2)), [below(50, 5, 9, 70)]),
    "amin": (lambda x: x.amin((0, 1)), [BLOCK]),
    "layer_norm": (
        lambda x, w, b: functional.layer_norm(x, w.shape, w, b),
        [normal(3, 50, 768, mean=2), normal(768), normal(768)],
    ),
    "attention": (attention, CROSSED),
    "attention after a cache": (lambda *x: attention(*x, attn_mask=LAST_40, scale=0.125), CROSSED),
    "attention with a softcap": (capped_attention, [normal(2, 90, 2, 16)] * 3),
}


@pytest.fixture(scope="module")
def program(compiled: Callable[[str], Path]) -> Path:
    return compiled("operations")


def check(got: torch.Tensor, want: torch.Tensor) -> None:
    """Within some dozen roundings of the largest element; one wrong index is far more."""
    assert got.shape == want.shape
    assert (got - want).abs().max() <= 4e-6 * want.abs().max()


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_are_pytorchs(program: Path, tmp_path: Path, name: str) -> None:
    torch.manual_seed(0)
    operation, makers = CASES[name]
    given = {str(i): make() for i, make in enumerate(makers)}
    operands = {key: x.double().requires_grad_() for key, x in given.items()}
    want = operation(*operands.values())
    given["upstream"] = torch.randn(want.shape)
    if want.requires_grad:
        want.backward(given["upstream"].double())

    files = [tmp_path / "given.safetensors", tmp_path / "results.safetensors"]
    save_file(given, files[0])
    subprocess.run([program, name, *files], check=True)
    got = load_file(files[1])
    if name.startswith(("sort", "topk")):
        assert torch.equal(got["y"].double(), want)
    check(got["y"], want.detach())
    for key, x in operands.items():
        check(got[key], torch.zeros_like(x) if x.grad is None else x.grad)

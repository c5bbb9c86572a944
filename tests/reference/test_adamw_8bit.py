"""8-bit AdamW against bitsandbytes' AdamW8bit, on the same gradients."""

import subprocess
from collections.abc import Callable
from pathlib import Path

import bitsandbytes
import pytest
import torch
from safetensors.torch import load_file, save_file


@pytest.fixture(scope="module")
def program(compiled: Callable[[str], Path]) -> Path:
    return compiled("adamw_8bit")


@pytest.fixture(autouse=True)
def nearest_codes(monkeypatch: pytest.MonkeyPatch) -> None:
    """Its CPU kernel for float32 misses the nearest level; the path for other types does not."""

    def quantize(values, levels, scales, codes, block):
        found, largest = torch.ops.bitsandbytes.quantize_blockwise(values.double(), levels, block)
        # berth's one departure: a positive second moment does not round to 0.
        codes.copy_(torch.where((values > 0) & (found == 0), 1, found))
        scales.copy_(largest)

    monkeypatch.setattr("bitsandbytes.backends.cpu.ops._quant_blockwise_fp32_direct", quantize)


def gap(got: torch.Tensor, want: torch.Tensor) -> float:
    return float((got - want).norm() / want.norm())


@pytest.mark.parametrize("shape", [(4096,), (37, 301), (4095,)])
def test_steps_are_bitsandbytes(program: Path, tmp_path: Path, shape: tuple[int, ...]) -> None:
    torch.manual_seed(0)
    start = torch.randn(shape)
    sizes = torch.randn(shape).exp()
    gradients = {str(step): torch.randn(shape) * sizes for step in range(20)}

    def update_of(kind: Callable[..., torch.optim.Optimizer]) -> torch.Tensor:
        weight = start.clone().requires_grad_()
        optimizer = kind([weight], lr=0.01, weight_decay=0.01)
        for weight.grad in gradients.values():
            optimizer.step()
        return weight.detach() - start

    files = [tmp_path / "given.safetensors", tmp_path / "state.safetensors"]
    save_file({"weight": start, **gradients}, files[0])
    subprocess.run([program, *files], check=True)
    got = load_file(files[1])["weight.w"] - start
    want, plain = update_of(bitsandbytes.optim.AdamW8bit), update_of(torch.optim.AdamW)
    print(f"from bitsandbytes: {gap(got, want):.2g}; it from float AdamW: {gap(want, plain):.2g}")
    assert gap(got, want) < 1e-4
    assert (gap(want, plain) > 0.01) == (start.numel() >= 4096)

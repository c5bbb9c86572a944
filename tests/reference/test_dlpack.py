"""The fused loss called from PyTorch through DLPack, and DLPack 1.x's versioned tensors."""

import os
import runpy
import subprocess
from collections.abc import Callable
from pathlib import Path

import pytest
import torch
from torch.nn import functional

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE = runpy.run_path(str(ROOT / "examples" / "interop" / "torch_loss.py"))
Loss = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


@pytest.fixture
def library(programs: Path) -> str:
    return str(programs / "interop" / "libtorch_loss.so")


@pytest.fixture
def fused(library: str) -> Loss:
    loss: Loss = EXAMPLE["load"](library)
    return loss


def batch(dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Views with offsets and strides, and some ignored labels."""
    torch.manual_seed(0)
    hidden = torch.randn(3, 41, 80).to(dtype)[:, 1:, 8:72]
    weight = (torch.randn(64, 1001) / 8).to(dtype).T
    labels = torch.randint(1001, (3, 80))[:, ::2]
    labels[:, :7] = -100
    return hidden, weight, labels


def error(got: torch.Tensor, want: torch.Tensor) -> float:
    return float((got.double() - want).norm().detach() / want.norm().detach())


@pytest.mark.parametrize("trained", [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-7)])
def test_loss_and_gradients_are_pytorchs(
    fused: Loss, dtype: torch.dtype, tolerance: float, trained: tuple[bool, bool]
) -> None:
    *inputs, labels = batch(dtype)
    ours = [x.requires_grad_(wanted) for x, wanted in zip(inputs, trained, strict=True)]
    exact = [x.detach().double().requires_grad_() for x in ours]
    loss = fused(ours[0], ours[1], labels)
    want = functional.cross_entropy((exact[0] @ exact[1].T).flatten(0, 1), labels.flatten())
    (3 * loss + 3 * want).backward()
    assert error(loss, want) < tolerance
    for got, reference, wanted in zip(ours, exact, trained, strict=True):
        assert error(got.grad, reference.grad) < tolerance if wanted else got.grad is None


def test_bad_input_is_an_exception_and_the_next_call_works(fused: Loss) -> None:
    hidden, weight, labels = batch(torch.float32)
    before = fused(hidden, weight, labels)
    with pytest.raises(RuntimeError, match="float64, not float32"):
        fused(hidden, weight.double(), labels)
    with pytest.raises(RuntimeError, match="label 1001"):
        fused(hidden, weight, torch.full_like(labels, 1001))
    assert fused(hidden, weight, labels) == before


def test_the_example_runs(library: str) -> None:
    assert EXAMPLE["main"](library) == 0


def test_versioned_tensors_with_pytorchs_header(tmp_path: Path) -> None:
    """Debian's dlpack.h is 0.6, which has no versioned tensors."""
    headers = Path(torch.__file__).parent / "include"
    program = tmp_path / "dlpack"
    flags = ["-std=c++20", "-Iinclude", "-Itests", '-DBERTH_TEST_FIXTURES=""']
    flags += ["-isystem", str(headers), "-include", "ATen/dlpack.h"]
    sources = ["tests/interop/dlpack.cpp", "tests/support/main.cpp"]
    command = [os.environ.get("CXX", "g++"), *flags, *sources, "-lopenblas", "-o", str(program)]
    subprocess.run(command, cwd=ROOT, check=True)
    assert b"versioned tensor" in subprocess.check_output([program, "--list-test-cases"])
    subprocess.run([program], check=True)

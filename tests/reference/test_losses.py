"""Runs the data-driven loss test on fresh cases from PyTorch, at real vocabularies."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

ROOT = Path(__file__).parents[2]
PLAIN: dict[str, Any] = {
    "reduction": "mean",
    "ignore_index": -100,
    "shift": False,
    "n_items": None,
    "label_smoothing": 0.0,
    "z_loss": 0.0,
    "softcap": None,
    "logit_scale": 1.0,
}
Tensors = dict[str, torch.Tensor]


def results(inputs: Tensors, case: dict[str, Any], dtype: torch.dtype) -> Tensors:
    """The loss as a user of PyTorch writes it. Per token, that is minus the log-probability."""
    leaves = {
        name: inputs[name].detach().to(dtype).requires_grad_()
        for name in ("logits", "hidden", "weight")
        if name in inputs
    }
    z = leaves["logits"] if "logits" in leaves else leaves["hidden"] @ leaves["weight"].T
    z = z * case["logit_scale"]
    if case["softcap"]:
        z = case["softcap"] * torch.tanh(z / case["softcap"])
    labels = inputs["labels"]
    if case["reduction"] == "none":
        picked = z.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0]
        token_loss = -picked * (labels >= 0)
        loss = (token_loss * inputs["upstream"]).sum()
    else:
        token_loss = functional.cross_entropy(
            z.flatten(0, 1),
            labels.flatten(),
            reduction="none",
            label_smoothing=case["label_smoothing"],
        ).view_as(labels)
        loss = token_loss.sum() / (labels >= 0).sum()
    gradients = torch.autograd.grad(loss, list(leaves.values()))
    top = z.topk(2).values
    return {f"d_{name}": value for name, value in zip(leaves, gradients, strict=True)} | {
        "loss": loss,
        "token_loss": token_loss,
        "lse": z.logsumexp(-1),
        "argmax": z.argmax(-1),
        "argmax_gap": top[..., 0] - top[..., 1],
    }


def write_case(folder: Path, vocabulary: int, hidden: int, options: dict[str, Any]) -> None:
    torch.manual_seed(vocabulary)
    case = PLAIN | options | {"name": "fresh", "file": "fresh.safetensors", "counted_tokens": 5}
    if hidden:
        weight = 3 / hidden**0.5 * torch.randn(vocabulary, hidden)
        inputs = {"hidden": torch.randn(2, 3, hidden), "weight": weight}
    else:
        inputs = {"logits": 3 * torch.randn(2, 3, vocabulary)}
    if case["reduction"] == "none":
        inputs["upstream"] = torch.randn(2, 3)
    inputs = {name: value.bfloat16().half().float() for name, value in inputs.items()}
    inputs["labels"] = torch.tensor([[0, -100, vocabulary - 1], [7, 1000, 31_999]])
    exact, single = (results(inputs, case, dtype) for dtype in (torch.float64, torch.float32))
    case["float32_error"] = {
        name: (single[name] - exact[name]).abs().max().item() for name in exact
    }
    (folder / "loss").mkdir()
    (folder / "loss" / "cases.json").write_text(json.dumps([case]))
    save_file(inputs | exact, folder / "loss" / "fresh.safetensors")


@pytest.fixture(scope="module")
def program(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """The data-driven test alone, which spares building the whole suite."""
    out = tmp_path_factory.mktemp("losses") / "loss_fixtures"
    flags = ["-std=c++20", "-Iinclude", "-Itests", '-DBERTH_TEST_FIXTURES=""', "-pthread"]
    sources = ["tests/loss/fixtures.cpp", "tests/support/main.cpp"]
    command = [os.environ.get("CXX", "c++"), *flags, *sources, "-lopenblas", "-o", str(out)]
    subprocess.run(command, cwd=ROOT, check=True)
    return out


def run_cases(program: Path, folder: Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [program, "--test-case=loss fixtures*"],
        env=os.environ | {"BERTH_FIXTURES": str(folder)},
        capture_output=True,
        text=True,
        check=False,
    )


@pytest.mark.parametrize(
    ("vocabulary", "hidden", "options"),
    [
        (50_257, 0, {}),
        (128_256, 0, {"label_smoothing": 0.1, "softcap": 30.0}),
        (49_152, 16, {}),
        (32_000, 16, {"reduction": "none", "logit_scale": 1.25}),  # also token_log_probs
    ],
)
def test_berth_agrees_with_pytorch(
    vocabulary: int, hidden: int, options: dict[str, Any], program: Path, tmp_path: Path
) -> None:
    write_case(tmp_path, vocabulary, hidden, options)
    done = run_cases(program, tmp_path)
    assert done.returncode == 0, done.stdout


def test_a_wrong_expected_loss_is_noticed(program: Path, tmp_path: Path) -> None:
    write_case(tmp_path, 32_000, 0, {})
    path = tmp_path / "loss" / "fresh.safetensors"
    tensors = {name: value.clone() for name, value in load_file(path).items()}
    save_file(tensors | {"loss": tensors["loss"] + 1e-4}, path)
    done = run_cases(program, tmp_path)
    assert done.returncode != 0
    assert "fresh in" in done.stdout

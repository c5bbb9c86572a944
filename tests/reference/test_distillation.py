"""linear_divergence and distill against TRL."""

import json
import subprocess
from pathlib import Path

import pytest
import torch
from berth.torch import linear_divergence
from test_torch import TOLERANCE, batch, error, in_each_dtype, on_each_device
from torch.nn import functional
from transformers import AutoModelForCausalLM
from trl.experimental.gkd import GKDTrainer
from trl.trainer.distillation_trainer import _chunked_divergence_loss

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
at_each_beta = pytest.mark.parametrize("beta", [0, 0.1, 0.5, 1])


def lesson(dtype=torch.float32, device="cpu"):
    hidden, weight, labels = batch(dtype, device)
    teacher = torch.randn(*labels.shape, 96).to(device, dtype)
    return hidden, weight, teacher, (torch.randn(len(weight), 96) / 5).to(device, dtype), labels


def check(got, want, inputs, exact_inputs, tolerance):
    assert error(got, want) < tolerance
    pairs = zip(*map(torch.autograd.grad, (got, want), (inputs, exact_inputs)), strict=True)
    assert max(error(*pair) for pair in pairs) < 2 * tolerance


@at_each_beta
@in_each_dtype
@on_each_device
def test_it_equals_gkds_loss_in_float64(beta, dtype, device):
    *given, labels = lesson(dtype, device)
    got = linear_divergence(*given, labels, beta=beta, temperature=1.5)
    x, w, y, v = (each.detach().cpu().double().requires_grad_() for each in given)
    want = GKDTrainer.generalized_jsd_loss(x @ w.T, y @ v.T, labels.cpu(), beta, 1.5)
    scale = 4096 if dtype == torch.float16 else 1
    check(scale * got, scale * want, given[:2], (x, w), TOLERANCE[dtype])


@at_each_beta
def test_it_equals_the_distillation_trainers_loss_with_every_option(beta):
    hidden, weight, teacher, head, labels = lesson()
    bias, teacher_bias = torch.randn(len(head), requires_grad=True), torch.randn(len(head))
    options = {"bias": bias, "teacher_bias": teacher_bias, "softcap": 3, "teacher_softcap": 5}
    got = linear_divergence(
        hidden, weight, teacher, head, labels, beta=beta, temperature=2, n_items=77, **options
    )
    want, *_ = _chunked_divergence_loss(
        *(hidden, teacher, weight, head, labels != -100, beta, 77, bias, teacher_bias),
        student_final_logit_softcapping=3,
        teacher_final_logit_softcapping=5,
        temperature=2,
    )
    check(got, want, (hidden, weight, bias), (hidden, weight, bias), 1e-5)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_it_compiles_takes_autocast_and_gives_the_teacher_no_gradient(reduction):
    *given, labels = lesson()
    given[2].requires_grad_()

    def loss(*tensors):
        return linear_divergence(*tensors, labels, beta=0.5, reduction=reduction).sum()

    check(torch.compile(loss, fullgraph=True)(*given), loss(*given), given[:2], given[:2], 1e-6)
    with torch.autocast("cpu", torch.bfloat16):
        cast = loss(*given[:2], given[2].bfloat16(), given[3])
    check(cast, loss(*given), given[:2], given[:2], 2**-6)
    loss(*given).backward()
    assert given[2].grad is None


def test_it_names_what_it_does_not_take():
    hidden, weight, teacher, head, labels = lesson()
    with pytest.raises(TypeError, match="no option z_loss"):
        linear_divergence(hidden, weight, teacher, head, labels, z_loss=1)
    with pytest.raises(ValueError, match="vocabulary"):
        linear_divergence(hidden, weight, teacher, head[1:], labels)


def test_the_program_takes_pytorchs_steps(programs, tmp_path):
    """tests/support/distillation.hpp holds these losses and norms."""
    data, models = FIXTURES / "train/llama-tied/data.jsonl", FIXTURES / "models"
    student, teacher = (
        AutoModelForCausalLM.from_pretrained(
            models / name, dtype="float32", attn_implementation="eager"
        )
        for name in ("llama-tied", "gemma2")
    )
    rows = [json.loads(line) for line in data.read_text().splitlines()]
    optimizer = torch.optim.AdamW(student.parameters(), lr=1e-3, weight_decay=0.01)
    losses, norms = [], []
    for step in range(4):
        own, theirs, labels = [], [], []
        for row in rows[8 * step : 8 * step + 8]:
            ids = torch.tensor([row["input_ids"]])
            own.append(student(ids).logits[0, :-1])
            theirs.append(teacher(ids).logits[0, :-1].detach())
            labels.append(torch.tensor(row.get("labels", row["input_ids"])[1:], dtype=torch.long))
        own, theirs, labels = map(torch.cat, (own, theirs, labels))
        soft = GKDTrainer.generalized_jsd_loss(own, theirs, labels, 0.25, 2)
        loss = 0.875 * soft + 0.125 * functional.cross_entropy(own, labels)
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(student.parameters(), 1).item())
        optimizer.step()
        optimizer.zero_grad()
    print(losses, norms)

    flags = "--full --no-shuffle --batch 8 --lr 1e-3 --dtype f32 --beta 0.25 --temperature 2"
    flags += " --cross-entropy-share 0.125 --steps 4 --log log"
    files = ["--model", models / "llama-tied", "--teacher", models / "gemma2", "--data", data]
    subprocess.run([programs / "distill", *files, *flags.split()], cwd=tmp_path, check=True)
    log = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert [line["loss"] for line in log] == pytest.approx(losses, abs=1e-4)
    assert [line["grad_norm"] for line in log] == pytest.approx(norms, rel=1e-3)

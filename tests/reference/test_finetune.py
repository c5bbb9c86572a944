"""finetune and grpo against transformers and peft."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from bitsandbytes.functional import QuantState, dequantize_4bit
from peft import PeftModel
from safetensors.torch import load_file
from test_simulated import run
from transformers import AutoConfig, AutoModelForCausalLM

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
CHAT = ROOT / "examples" / "harbour.jsonl"


def rows_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def log_probs(model, row):
    """The log-probabilities of a sequence's labelled tokens."""
    targets = torch.tensor(row["labels"][1:])
    logits = model(torch.tensor([row["input_ids"]])).logits[0, :-1]
    return -F.cross_entropy(logits, targets, reduction="none")[targets != -100]


def mean_loss(model, rows):
    with torch.no_grad():
        return -torch.cat([log_probs(model, row) for row in rows]).mean().item()


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.fixture
def finetune(programs, tmp_path):
    def train(model, data, *flags):
        log = tmp_path / "log.jsonl"
        inputs = ["--model", model, "--data", data, "--devices", "cpu:0,cpu:1"]
        run(programs / "finetune", *inputs, "--log", log, "--out", tmp_path / "out", *flags)
        return rows_in(log)

    return train


@pytest.fixture
def chat_rows(smollm, tmp_path):
    run(sys.executable, ROOT / "examples" / "prepare.py", smollm, CHAT, tmp_path / "data.jsonl")
    return tmp_path / "data.jsonl"


def test_a_real_model_starts_at_the_loss_of_transformers(finetune, smollm, chat_rows):
    steps = finetune(smollm, chat_rows, "--steps", 4, "--lr", 1e-3)
    want = mean_loss(load(smollm), rows_in(chat_rows))
    print(f"first loss {steps[0]['loss']:.6f}, transformers {want:.6f}")
    assert steps[0]["loss"] == pytest.approx(want, abs=1e-3)
    assert steps[-1]["loss"] < steps[0]["loss"] / 2


@pytest.mark.parametrize("name", ["llama-bf16", "llama-tied", "qwen2", "qwen3"])
@pytest.mark.parametrize(
    "flags",
    [["--full"], ["--lora-rank", 3, "--lora-alpha", 7.5, "--lora-targets", "v_proj,down_proj"]],
)
def test_what_is_saved_has_the_same_loss_in_python(finetune, tmp_path, name, flags):
    model, data = FIXTURES / "models" / name, FIXTURES / "train" / name / "data.jsonl"
    steps = finetune(model, data, "--lr", 1e-2, "--eval", data, *flags)
    out = tmp_path / "out"
    opened = load(out) if flags == ["--full"] else PeftModel.from_pretrained(load(model), out)
    assert mean_loss(opened, rows_in(data)) == pytest.approx(steps[-1]["eval_loss"], abs=1e-4)
    assert steps[-1]["eval_loss"] < mean_loss(load(model), rows_in(data)) - 0.05


def test_biases_padding_and_linear_rope_agree_with_transformers(finetune, tmp_path):
    config = AutoConfig.from_pretrained(
        FIXTURES / "models" / "llama-bf16", attention_bias=True, mlp_bias=True, pad_token_id=96
    )
    config.rope_parameters = {"rope_type": "linear", "factor": 3.0, "rope_theta": 100.0}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(tmp_path / "model")
    data = FIXTURES / "train" / "llama-bf16" / "data.jsonl"
    (step,) = finetune(tmp_path / "model", data, "--full", "--steps", 1, "--no-shuffle")
    loss = -torch.cat([log_probs(model, row) for row in rows_in(data)[:8]]).mean()
    loss.backward()
    assert step["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert step["grad_norm"] == pytest.approx(
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item(), rel=1e-5
    )


def load_nf4(folder):
    """A float model with the weights that bitsandbytes dequantizes."""
    config = AutoConfig.from_pretrained(folder)
    del config.quantization_config
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    stored = load_file(folder / "model.safetensors")
    for name, parameter in model.named_parameters():
        state = {
            key.removeprefix(name + "."): value
            for key, value in stored.items()
            if key.startswith(name + ".")
        }
        value = (
            dequantize_4bit(stored[name], QuantState.from_dict(state, "cpu"))
            if state
            else stored[name]
        )
        parameter.data = value.float().view_as(parameter).clone()
    return model


@pytest.mark.skipif(not shutil.which("mpirun"), reason="two CPU ranks need mpirun")
def test_grpo_on_two_ranks_has_the_gradients_of_pytorch(programs, tmp_path):
    base, fixture = FIXTURES / "models" / "nf4-double", FIXTURES / "train" / "nf4-double"
    torch.manual_seed(0)
    rewards = torch.randn(3, 3)
    rows = [
        row | {"group": i // 3, "reward": rewards.flatten()[i].item()}
        for i, row in enumerate(rows_in(fixture / "data.jsonl")[:9])
    ]
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    ranks = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 2, programs / "grpo"]
    inputs = ["--model", base, "--adapter", fixture / "adapter", "--data", tmp_path / "data.jsonl"]
    flags = ["--devices", "cpu:0", "--steps", 3, "--lr", 2e-3]
    run(*ranks, *inputs, *flags, "--gradients", tmp_path / "gradients")

    model = PeftModel.from_pretrained(load_nf4(base), fixture / "adapter", is_trainable=True)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    optimizer = torch.optim.AdamW(trained.values(), lr=2e-3, weight_decay=0)
    advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)
    with torch.no_grad():
        old = [log_probs(model, row) for row in rows]
    advantage = advantages.flatten().repeat_interleave(torch.tensor([len(x) for x in old]))
    for _ in range(3):
        optimizer.zero_grad()
        current = torch.cat([log_probs(model, row) for row in rows])
        ratio, gap = (current - torch.cat(old)).exp(), torch.cat(old) - current
        clipped = ratio.clamp(0.8, 1.2) * advantage
        distance = (gap.exp() - gap - 1) * ratio
        (0.04 * distance - torch.minimum(ratio * advantage, clipped)).mean().backward()
        torch.nn.utils.clip_grad_norm_(trained.values(), 1)
        optimizer.step()
    assert 0.05 < (clipped < ratio * advantage).float().mean() < 0.95, "the clip must take part"

    got = load_file(tmp_path / "gradients")
    assert len(got) == len(trained)
    for name, parameter in trained.items():
        module, matrix = name.removeprefix("base_model.model.").split(".lora_")
        error = got[f"{module}.adapter.{matrix[0].lower()}"] - parameter.grad
        assert error.norm() < 1e-3 * parameter.grad.norm(), name

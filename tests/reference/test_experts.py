"""The mixtures of experts against transformers, peft and bitsandbytes."""

import json

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import LoraConfig, PeftModel, get_peft_model
from test_families import ABSENT, DATA, assert_first_step, edited, load
from test_finetune import FIXTURES, finetune, log_probs, mean_loss, rows_in, run  # noqa: F401

# ruff: noqa: F811

MODEL = FIXTURES / "models" / "qwen3-moe"


def test_the_model_that_transformers_writes_has_its_gradient(finetune, tmp_path):
    load(MODEL).save_pretrained(tmp_path / "model")
    assert "num_local_experts" in json.loads((tmp_path / "model" / "config.json").read_text())
    assert_first_step(finetune, tmp_path / "model", load(tmp_path / "model"), "--full")


@pytest.mark.parametrize(
    "changes",
    [
        {"norm_topk_prob": ABSENT, "num_experts_per_tok": ABSENT, "rope_theta": ABSENT},
        {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 2},
    ],
)
def test_a_config_means_what_it_does_to_transformers(finetune, tmp_path, changes):
    folder = edited("qwen3-moe", tmp_path / "model", changes)
    assert_first_step(finetune, folder, load(folder), "--full")


def test_nf4_experts_have_the_values_of_bitsandbytes(finetune):
    def rounded(matrix):
        return dequantize_4bit(*quantize_4bit(matrix.contiguous(), quant_type="nf4"))

    model = load(MODEL)
    for name, weight in model.named_parameters():
        if "experts" in name:
            weight.data = torch.stack([rounded(matrix) for matrix in weight.data])
        elif name.endswith("_proj.weight"):
            weight.data = rounded(weight.data)
    (step,) = finetune(MODEL, DATA, "--steps", 1, "--no-shuffle", "--quantize", "nf4")
    assert step["loss"] == pytest.approx(mean_loss(model, rows_in(DATA)[:8]), abs=1e-4)


@pytest.mark.parametrize(
    "flags",
    [
        ["--full"],
        ["--lora-rank", 3],
        ["--lora-targets", "gate_up_proj"],
        ["--lora-targets", "experts.down_proj,q_proj"],
        ["--lora-targets", "experts.gate_proj,experts.up_proj"],
        ["--lora-targets", "gate,q_proj"],
    ],
)
def test_what_is_saved_has_the_same_loss_in_python(finetune, tmp_path, flags):
    steps = finetune(MODEL, DATA, "--lr", 1e-2, "--eval", DATA, *flags)
    out = tmp_path / "out"
    opened = load(out) if flags == ["--full"] else PeftModel.from_pretrained(load(MODEL), out)
    assert mean_loss(opened, rows_in(DATA)) == pytest.approx(steps[-1]["eval_loss"], abs=1e-4)
    assert steps[-1]["eval_loss"] < mean_loss(load(MODEL), rows_in(DATA)) - 0.02


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["v_proj", "gate_proj", "up_proj", "down_proj"], "use_rslora": True},
        {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.gate_up_proj"]},
        {"target_modules": [], "target_parameters": ["down_proj"]},
        {"target_modules": ".*k_proj", "target_parameters": ["gate_up_proj", "down_proj"]},
        {"target_modules": "all-linear"},
        {
            "target_modules": ["q_proj", "v_proj"],
            "target_parameters": ["mlp.experts.down_proj", "mlp.gate.weight"],
            "rank_pattern": {"experts.down_proj": 1, r"0\.mlp\.gate\.weight": 3},
            "alpha_pattern": {r"layers\.\d\..*(q|k)_proj": 3},
        },
    ],
)
def test_an_adapter_that_peft_writes_has_its_gradient(finetune, tmp_path, settings):
    torch.manual_seed(0)
    model = get_peft_model(load(MODEL), LoraConfig(r=2, init_lora_weights=False, **settings))
    model.save_pretrained(tmp_path / "adapter")
    assert_first_step(finetune, MODEL, model, "--adapter", tmp_path / "adapter")


STACKED = {
    "gpt-oss-full": "router",
    "gpt-oss": "router",
    "gemma4-moe": "router.proj",
    "qwen3.5-moe": "mlp.gate",
}


@pytest.mark.parametrize("name", STACKED)
def test_adapters_on_stacked_experts_and_routers_are_those_of_peft(finetune, tmp_path, name):
    folder = FIXTURES / "models" / name
    torch.manual_seed(0)
    settings = LoraConfig(
        r=2,
        init_lora_weights=False,
        target_modules=r"(?!.*tower).*layers\.\d+\.self_attn\.q_proj",
        target_parameters=["experts.gate_up_proj", "experts.down_proj", f"{STACKED[name]}.weight"],
        rank_pattern={"experts.down_proj": 1},
    )
    model = get_peft_model(load(folder), settings)
    model.save_pretrained(tmp_path / "adapter")
    assert_first_step(finetune, folder, model, "--adapter", tmp_path / "adapter")


@pytest.mark.parametrize("name", STACKED)
@pytest.mark.parametrize("targets", ["all-linear", "experts.down_proj,{router}"])
def test_peft_opens_an_adapter_on_stacked_experts_and_transformers_its_merge(
    finetune, programs, tmp_path, name, targets
):
    folder, out, merged = FIXTURES / "models" / name, tmp_path / "out", tmp_path / "merged"
    targets = targets.format(router=STACKED[name])
    steps = finetune(folder, DATA, "--lr", 1e-2, "--eval", DATA, "--lora-targets", targets)
    want = pytest.approx(steps[-1]["eval_loss"], abs=1e-4)
    opened = PeftModel.from_pretrained(load(folder), out)
    assert any("experts" in key and "lora_B" in key for key, _ in opened.named_parameters())
    assert mean_loss(opened, rows_in(DATA)) == want
    flags = ["--model", folder, "--adapter", out, "--merge", merged, "--dtype", "f32"]
    run(programs / "finetune", *flags)
    assert mean_loss(load(merged), rows_in(DATA)) == want


def test_the_routers_loss_is_that_of_transformers_for_each_sequence_and_layer(finetune):
    from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

    model, rows = load(MODEL), rows_in(DATA)[:8]
    tokens, balance = sum(len(row["input_ids"]) for row in rows), 0
    for row in rows:
        layers = model(torch.tensor([row["input_ids"]]), output_router_logits=True).router_logits
        terms = [load_balancing_loss_func((logits,), 12, 2) for logits in layers]
        balance += torch.stack(terms).mean() * len(row["input_ids"]) / tokens
    (2 * balance - torch.cat([log_probs(model, row) for row in rows]).mean()).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    (step,) = finetune(MODEL, DATA, "--steps", 1, "--no-shuffle", "--full", "--router-loss", 2)
    assert step["router_loss"] == pytest.approx(balance.item(), abs=1e-5)
    assert step["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)

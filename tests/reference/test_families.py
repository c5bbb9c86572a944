"""Each family against transformers and peft: its spellings, defaults, ignored keys and files."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from test_finetune import FIXTURES, finetune, log_probs, mean_loss, rows_in, run  # noqa: F401
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    BitsAndBytesConfig,
)

# ruff: noqa: F811

FAMILIES = (FIXTURES / "families.txt").read_text().split()
CONFIGS = {name: (FIXTURES / "models" / name / "config.json").read_text() for name in FAMILIES}
PLAIN = [name for name in FAMILIES if "quantization_config" not in CONFIGS[name]]
DATA = FIXTURES / "families.jsonl"
ABSENT = object()
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def class_for(folder):
    multimodal = "text_config" in json.loads((folder / "config.json").read_text())
    return AutoModelForImageTextToText if multimodal else AutoModelForCausalLM


def load(folder, **more):
    # Only eager attention caps Gemma 2's scores.
    model, report = class_for(folder).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True, **more
    )
    model.missing_keys = report["missing_keys"]
    return model


def edited(name, folder, changes):
    shutil.copytree(FIXTURES / "models" / name, folder)
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    text.update(changes)
    for key in [key for key, value in changes.items() if value is ABSENT]:
        del text[key]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def assert_first_step(finetune, folder, model, *flags):
    (step,) = finetune(folder, DATA, "--steps", 1, "--no-shuffle", *flags)
    loss = -torch.cat([log_probs(model, row) for row in rows_in(DATA)[:8]]).mean()
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    assert step["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert step["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)


@pytest.mark.parametrize("name", PLAIN)
def test_a_model_that_transformers_writes_has_its_gradient(finetune, tmp_path, name):
    config = AutoConfig.from_pretrained(FIXTURES / "models" / name, attention_bias=True)
    torch.manual_seed(0)
    model = class_for(FIXTURES / "models" / name).from_config(config, dtype=torch.float32)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(tmp_path / "model")
    assert "rope_parameters" in (tmp_path / "model" / "config.json").read_text()
    assert_first_step(finetune, tmp_path / "model", load(tmp_path / "model"), "--full")


def test_gemma4_with_heads_of_256_and_512_has_its_gradient(finetune, tmp_path):
    sizes = {"head_dim": ABSENT, "global_head_dim": ABSENT}
    config = AutoConfig.from_pretrained(edited("gemma4", tmp_path / "model", sizes))
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    # Gemma 4 does not scale its scores. With norms of 1, one bit of RoPE's frequencies would change
    # transformers' own gradient by 5e-4.
    for name, weight in model.named_parameters():
        if name.endswith("q_norm.weight"):
            torch.nn.init.constant_(weight, len(weight) ** -0.5)
    model.save_pretrained(tmp_path / "model")
    assert_first_step(finetune, tmp_path / "model", load(tmp_path / "model"), "--full")


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *[(name, {}) for name in PLAIN],
        *[(name, {"rope_scaling": YARN}) for name in ["gemma2", "gemma3", "mistral", "qwen3"]],
        ("llama-bf16", {"rope_scaling": YARN | {"beta_fast": 8, "beta_slow": 2,
                                                "truncate": False}}),
        ("mistral", {"rope_scaling": YARN | {"attention_factor": 1.5}}),
        ("mistral", {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
        ("mistral", {"rope_scaling": YARN | {"factor": None}}),
        ("mistral", {"rope_scaling": {"type": "yarn", "factor": 2.0}}),
        ("mistral", {"rope_scaling": YARN, "original_max_position_embeddings": 32}),
        ("mistral", {"rope_scaling": YARN, "rope_parameters": {"rope_theta": 50.0}}),
        ("mistral", {"sliding_window": None, "rms_norm_eps": ABSENT, "rope_theta": ABSENT}),
        ("mistral", {"layer_types": ["full_attention"] + 2 * ["sliding_attention"],
                     "head_dim": 16}),
        ("mistral", {"attention_bias": True, "partial_rotary_factor": 0.5, "pad_token_id": -3}),
        ("llama-bf16", {"sliding_window": 4, "final_logit_softcapping": 1.0, "pretraining_tp": 2}),
        ("qwen2-yarn", {"use_sliding_window": True}),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 5, "layer_types": ABSENT,
                   "max_window_layers": 0}),
        ("gemma2", {"attn_logit_softcapping": ABSENT, "final_logit_softcapping": ABSENT,
                    "query_pre_attn_scalar": ABSENT, "hidden_activation": ABSENT,
                    "hidden_act": "gelu", "pad_token_id": ABSENT}),
        ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
        ("gemma3", {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}),
        ("gemma3", {"rope_theta": ABSENT, "rope_local_base_freq": ABSENT}),
        ("gemma3", {"sliding_window_pattern": ABSENT}),
        ("gemma3", {"rope_scaling": {"type": "linear", "factor": 8.0}}),
        ("phi3", {"sliding_window": ABSENT, "rms_norm_eps": ABSENT, "embd_pdrop": 0.5}),
        ("phi3", {"partial_rotary_factor": 0.5}),
        ("phi4-mini", {"original_max_position_embeddings": 20}),
        ("granite", {"attention_multiplier": ABSENT, "residual_multiplier": ABSENT}),
        ("smollm3", {"no_rope_layers": ABSENT, "no_rope_layer_interval": 3, "rope_theta": ABSENT}),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 5, "layer_types": ABSENT}),
        ("gemma3-wrapped", {"final_logit_softcapping": 2.0}),
        ("gemma4", {"rope_parameters": ABSENT, "final_logit_softcapping": ABSENT,
                    "sliding_window": ABSENT}),
        ("gemma4-moe", {"layer_types": ABSENT, "top_k_experts": 5}),
        ("gpt-oss-full", {"layer_types": ABSENT, "swiglu_limit": ABSENT, "swiglu_alpha": 1.0}),
        ("qwen3.5-moe", {"num_experts_per_tok": 1, "rms_norm_eps": 0.1}),
    ],
)  # fmt: skip
def test_a_config_means_what_it_does_to_transformers(finetune, tmp_path, name, changes):
    folder = edited(name, tmp_path / "model", changes)
    assert_first_step(finetune, folder, load(folder), "--full")


def assert_is_the_same_model(folder, start, loss):
    opened, base = load(folder), load(start)
    assert type(opened).__name__ == type(base).__name__
    assert not opened.missing_keys
    if class_for(start) is AutoModelForImageTextToText:
        after = opened.state_dict()
        towers = [key for key in after if "language_model" not in key and "lm_head" not in key]
        assert towers
        assert all(torch.equal(after[key], base.state_dict()[key]) for key in towers)
    assert mean_loss(opened, rows_in(DATA)) == pytest.approx(loss, abs=1e-4)
    assert loss < mean_loss(base, rows_in(DATA)) - 0.05


@pytest.mark.parametrize("name", PLAIN)
def test_transformers_opens_a_fully_trained_model(finetune, tmp_path, name):
    model = FIXTURES / "models" / name
    steps = finetune(model, DATA, "--lr", 1e-2, "--eval", DATA, "--full")
    assert_is_the_same_model(tmp_path / "out", model, steps[-1]["eval_loss"])


@pytest.mark.parametrize("name", FAMILIES)
def test_peft_opens_an_adapter_and_transformers_its_merge(finetune, programs, tmp_path, name):
    model, out, merged = FIXTURES / "models" / name, tmp_path / "out", tmp_path / "merged"
    steps = finetune(model, DATA, "--lr", 1e-2, "--eval", DATA, "--lora-rank", 3, "--recompute")
    opened = PeftModel.from_pretrained(load(model), out)
    assert mean_loss(opened, rows_in(DATA)) == pytest.approx(steps[-1]["eval_loss"], abs=1e-4)
    assert all(each.any() for key, each in opened.named_parameters() if "lora_B" in key)
    flags = ["--model", model, "--adapter", out, "--merge", merged, "--dtype", "f32"]
    run(programs / "finetune", *flags)
    assert_is_the_same_model(merged, model, steps[-1]["eval_loss"])


@pytest.mark.parametrize(
    "name", ["gemma3-wrapped", "ministral3", "gemma4-e", "gemma4-moe", "qwen3.5", "qwen3.5-moe"]
)
def test_an_adapter_on_all_linear_layers_of_a_multimodal_model_goes_both_ways(
    finetune, tmp_path, name
):
    folder, adapter = FIXTURES / "models" / name, tmp_path / "adapter"
    torch.manual_seed(0)
    model = get_peft_model(load(folder), LoraConfig(r=2, target_modules="all-linear"))
    with torch.no_grad():  # as training on text leaves it
        for key, parameter in model.named_parameters():
            if "lora_B" in key and "language_model" in key:
                parameter.normal_(std=0.1)
    model.save_pretrained(adapter)
    assert_first_step(finetune, folder, model, "--adapter", adapter)
    opened = PeftModel.from_pretrained(load(folder), tmp_path / "out")
    shutil.move(tmp_path / "out", tmp_path / "trained")
    (step,) = finetune(
        folder, DATA, "--steps", 1, "--no-shuffle", "--adapter", tmp_path / "trained"
    )
    assert step["loss"] == pytest.approx(mean_loss(opened, rows_in(DATA)[:8]), abs=1e-4)


@pytest.mark.parametrize("name", PLAIN)
def test_a_checkpoint_that_bitsandbytes_quantized_has_its_loss(finetune, tmp_path, name):
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = load(FIXTURES / "models" / name, quantization_config=settings, device_map="cpu")
    model.save_pretrained(tmp_path / "model")
    (step,) = finetune(tmp_path / "model", DATA, "--steps", 1, "--no-shuffle")
    want = mean_loss(model.dequantize(torch.float32), rows_in(DATA)[:8])
    assert step["loss"] == pytest.approx(want, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "modules", "tying", "added"),
    [
        ("mistral", ["embed_tokens", "lm_head"], False, 0),
        ("mistral", ["embed_tokens", "lm_head"], False, 4),
        ("mistral", None, False, 4),
        ("gemma2", ["embed_tokens", "lm_head"], False, 0),
        ("gemma2", ["embed_tokens"], False, 0),
        ("gemma2", ["lm_head"], False, 0),
        ("gemma2", ["embed_tokens"], True, 4),
        ("gemma2", None, False, 4),
    ],
)
def test_an_adapter_with_an_embedding_and_head_goes_both_ways(
    finetune, tmp_path, name, modules, tying, added
):
    folder = FIXTURES / "models" / name

    def base():
        model = load(folder)
        model.resize_token_embeddings(model.config.vocab_size + added)
        return model

    torch.manual_seed(0)
    settings = LoraConfig(
        r=2, target_modules=["v_proj"], modules_to_save=modules, ensure_weight_tying=tying
    )
    model = get_peft_model(base(), settings)
    with torch.no_grad():
        for parameter in filter(lambda each: each.requires_grad, model.parameters()):
            parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path / "adapter")
    assert_first_step(finetune, folder, model, "--adapter", tmp_path / "adapter")

    flags = ["--adapter", tmp_path / "adapter", "--lr", 1e-2, "--eval", DATA, "--resume"]
    shutil.rmtree(tmp_path / "out")
    finetune(folder, DATA, "--steps", 2, *flags)
    steps = finetune(folder, DATA, "--steps", 4, *flags)
    opened = PeftModel.from_pretrained(base(), tmp_path / "out")
    assert mean_loss(opened, rows_in(DATA)) == pytest.approx(steps[-1]["eval_loss"], abs=1e-4)


def test_generation_beyond_longropes_original_context(programs, tmp_path):
    folder = edited("phi4-mini", tmp_path / "model", {"original_max_position_embeddings": 12})
    ids = rows_in(DATA)[0]["input_ids"][:7]
    (tmp_path / "prompt.jsonl").write_text(json.dumps({"input_ids": ids}) + "\n")
    flags = ["--model", folder, "--data", tmp_path / "prompt.jsonl", "--new-tokens", 12]
    line = json.loads(run(programs / "generate", *flags, "--devices", "cpu:0"))
    how = {"return_dict_in_generate": True, "output_logits": True, "do_sample": False}
    made = load(folder).generate(torch.tensor([ids]), max_new_tokens=12, **how)
    tokens = made.sequences[0, len(ids) :]
    assert line["tokens"] == tokens.tolist()
    assert len(tokens) == 12
    scores = torch.cat(made.logits).log_softmax(-1)[range(12), tokens]
    assert line["logprobs"] == pytest.approx(scores.tolist(), abs=1e-4)

"""Qwen2.5-VL against transformers, peft and bitsandbytes, and its walk-through."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, PeftModel, get_peft_model
from PIL import Image
from test_finetune import FIXTURES, ROOT, finetune, rows_in, run  # noqa: F401
from test_generation import PREPARE
from transformers import (
    BitsAndBytesConfig,
    Qwen2_5_VLForConditionalGeneration,
    Qwen2VLImageProcessorPil,
)
from transformers.image_utils import load_image

# ruff: noqa: F811

MODEL = FIXTURES / "models" / "qwen2.5-vl"
DATA = FIXTURES / "train" / "qwen2.5-vl" / "data.jsonl"


def load(folder, **more):
    return Qwen2_5_VLForConditionalGeneration.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", **more
    )


def inputs_of(row, images, folder=MODEL):
    ids = torch.tensor([row["input_ids"]])
    if not images:
        return {"input_ids": ids}
    token = json.loads((folder / "config.json").read_text())["image_token_id"]
    pixels = Qwen2VLImageProcessorPil.from_pretrained(folder)(images, return_tensors="pt")
    return {"input_ids": ids, "mm_token_type_ids": (ids == token).int(), **pixels}


def images_of(row, data=DATA):
    return [Image.open(data.parent / path) for path in row.get("images", [])]


def loss_of(model, rows, images=images_of, folder=MODEL):
    losses = []
    for row in rows:
        targets = torch.tensor(row["labels"][1:])
        logits = model(**inputs_of(row, images(row), folder), use_cache=False).logits[0, :-1]
        losses.append(F.cross_entropy(logits, targets, reduction="none")[targets != -100])
    return torch.cat(losses).mean()


def assert_first_step(finetune, folder, model, *flags):
    (step,) = finetune(folder, DATA, "--steps", 1, "--no-shuffle", *flags)
    loss = loss_of(model, rows_in(DATA)[:8])
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    assert step["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert step["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)


def saved(model, folder, **how):
    model.save_pretrained(folder, **how)
    shutil.copy(MODEL / "preprocessor_config.json", folder)
    return folder


@pytest.mark.parametrize("as_on_the_hub", [True, False])
def test_the_model_that_transformers_writes_has_its_gradient(finetune, tmp_path, as_on_the_hub):
    folder = saved(load(MODEL), tmp_path / "model", save_original_format=as_on_the_hub)
    assert "text_config" in json.loads((folder / "config.json").read_text())
    assert_first_step(finetune, folder, load(folder), "--full")


@pytest.mark.parametrize("plain", [["lm_head"], ["lm_head", "model.visual"]])
def test_a_checkpoint_of_bitsandbytes_has_its_loss(finetune, tmp_path, plain):
    how = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=plain
    )
    model = load(MODEL, quantization_config=how)
    is_packed = model.model.visual.blocks[0].attn.qkv.weight.dtype == torch.uint8
    assert is_packed == (len(plain) == 1)
    (step,) = finetune(saved(model, tmp_path / "model"), DATA, "--steps", 1, "--no-shuffle")
    want = loss_of(model.dequantize(torch.float32), rows_in(DATA)[:8]).item()
    assert step["loss"] == pytest.approx(want, abs=1e-4)


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--full"],
        ["--lora-targets", "all-linear"],
        ["--lora-targets", "gate_proj,attn.proj"],
        ["--modules-to-save", "embed_tokens,lm_head"],
    ],
)
def test_what_is_saved_has_the_same_loss_in_python(finetune, tmp_path, flags):
    steps = finetune(MODEL, DATA, "--lr", 1e-2, "--eval", DATA, *flags)
    out = tmp_path / "out"
    opened = load(out) if flags == ["--full"] else PeftModel.from_pretrained(load(MODEL), out)
    loss = loss_of(opened, rows_in(DATA)).item()
    assert loss == pytest.approx(steps[-1]["eval_loss"], abs=1e-4)
    assert loss < loss_of(load(MODEL), rows_in(DATA)).item() - 0.02


@pytest.mark.parametrize(
    "targets",
    [
        "all-linear",
        ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
        r".*visual.*(qkv|mlp\.2)",
    ],
)
def test_an_adapter_that_peft_writes_has_its_gradient(finetune, tmp_path, targets):
    torch.manual_seed(0)
    settings = LoraConfig(r=2, init_lora_weights=False, target_modules=targets)
    model = get_peft_model(load(MODEL), settings)
    model.save_pretrained(tmp_path / "adapter")
    assert_first_step(finetune, MODEL, model, "--adapter", tmp_path / "adapter")


def test_greedy_answers_to_images_are_those_of_transformers(programs):
    flags = ["--model", MODEL, "--data", DATA, "--devices", "cpu:0,cpu:1", "--ignore-eos"]
    lines = run(programs / "generate", *flags, "--new-tokens", 6).splitlines()
    how = {"return_dict_in_generate": True, "output_logits": True, "do_sample": False}
    for row, line in zip(rows_in(DATA)[:8], map(json.loads, lines), strict=False):
        made = load(MODEL).generate(**inputs_of(row, images_of(row)), max_new_tokens=6, **how)
        tokens = made.sequences[0, len(row["input_ids"]) :]
        scores = torch.cat(made.logits).log_softmax(-1)[range(len(tokens)), tokens]
        assert line["tokens"][: len(tokens)] == tokens.tolist()
        assert line["logprobs"][: len(tokens)] == pytest.approx(scores.tolist(), abs=1e-4)


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision") / "shapes"
    run(sys.executable, ROOT / "examples" / "draw_shapes.py", folder)
    return folder


@pytest.mark.parametrize(
    ("mode", "name", "turn"),
    [
        ("L", "grey.png", 1),
        ("P", "palette.gif", 1),
        ("P", "palette.png", 1),
        ("RGBA", "transparent.png", 1),
        ("LA", "transparent-grey.png", 1),
        ("RGB", "rotated.jpg", 6),
        ("RGB", "mirrored.webp", 5),
    ],
)
def test_an_image_gives_the_processors_pixels(finetune, shapes, tmp_path, mode, name, turn):
    noise = np.random.default_rng(0).integers(0, 256, (37, 90, 4), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = turn
    Image.fromarray(noise).convert(mode).save(tmp_path / name, exif=exif)
    record = {"image": name, "prompt": "What shape is this?", "completion": "circle"}
    (tmp_path / "in.jsonl").write_text(json.dumps(record))
    model, data = shapes / "model", tmp_path / "rows.jsonl"
    run(*PREPARE, model, tmp_path / "in.jsonl", data)
    (row,) = rows_in(data)

    # load_image applies the EXIF tag, but would drop an alpha channel before the processor sees it.
    source = Image.open(tmp_path / name) if turn == 1 else load_image(str(tmp_path / name))
    got, want = inputs_of(row, images_of(row, data), model), inputs_of(row, [source], model)
    assert torch.equal(got["image_grid_thw"], want["image_grid_thw"])
    assert torch.equal(got["pixel_values"], want["pixel_values"])
    (step,) = finetune(model, data, "--steps", 1)
    loss = loss_of(load(model), [row], lambda _: [source], model)
    assert step["loss"] == pytest.approx(loss.item(), abs=1e-5)


def test_the_walk_through_teaches_the_shapes(finetune, programs, shapes, tmp_path):
    model, rows, prompts = shapes / "model", tmp_path / "rows.jsonl", tmp_path / "prompts.jsonl"
    run(*PREPARE, model, shapes / "train.jsonl", rows)
    finetune(
        model, rows, "--full", "--steps", 1000, "--batch", 16, "--lr", 1e-3, "--schedule", "cosine"
    )
    run(*PREPARE, "--prompts", model, shapes / "test.jsonl", prompts)
    lines = run(programs / "generate", "--model", tmp_path / "out", "--data", prompts).splitlines()
    pairs = zip(map(json.loads, lines), rows_in(prompts), strict=True)
    right = [line["tokens"][0] == prompt["answer_ids"][0] for line, prompt in pairs]
    print(f"{sum(right)} of {len(right)} unseen pictures are named")
    assert sum(right) >= 0.9 * len(right)

#!/usr/bin/env python3
"""Makes what docs/vision.md starts from: a tiny, untrained Qwen2.5-VL and pictures of shapes.

    examples/draw_shapes.py FOLDER

writes FOLDER/model, and the chats FOLDER/train.jsonl and FOLDER/test.jsonl with their pictures.
"""

import argparse
import json
import random
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

SHAPES = ("circle", "square", "triangle")
QUESTION = "What shape is this?"
SPECIAL = ["<|im_end|>", "<|im_start|>", "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
WORDS = [*SPECIAL, "unknown", "user", "assistant", "What", "shape", "is", "this", "?", *SHAPES]
TEMPLATE = """\
{%- for message in messages %}<|im_start|>{{ message.role }}
{% for part in ([{"text": message.content}] if message.content is string else message.content) %}
{{- part.text or "<|vision_start|><|image_pad|><|vision_end|>" }}
{%- endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
WIDTH, PATCH, BLOCKS = 48, 4, 2


def tensor_shapes() -> dict[str, tuple[int, ...]]:
    """The shapes, by the names that the hub's checkpoints have."""
    shapes: dict[str, tuple[int, ...]] = {
        "model.embed_tokens.weight": (len(WORDS), WIDTH),
        "lm_head.weight": (len(WORDS), WIDTH),
        "visual.patch_embed.proj.weight": (WIDTH, 3, 2, PATCH, PATCH),
    }
    norms = ["model.norm", "visual.merger.ln_q"]
    layers = {"visual.merger.mlp.0": (4, 4), "visual.merger.mlp.2": (1, 4)}  # in widths
    mlp = {"mlp.gate_proj": (2, 1), "mlp.up_proj": (2, 1), "mlp.down_proj": (1, 2)}
    for index in range(BLOCKS):
        text, tower = f"model.layers.{index}.", f"visual.blocks.{index}."
        norms += [text + "input_layernorm", text + "post_attention_layernorm"]
        norms += [tower + "norm1", tower + "norm2"]
        layers |= {f"{text}self_attn.{name}_proj": (1, 1) for name in "qkvo"}
        layers |= {tower + "attn.qkv": (3, 1), tower + "attn.proj": (1, 1)}
        layers |= {part + name: size for part in (text, tower) for name, size in mlp.items()}
    for name, (outputs, inputs) in layers.items():
        shapes[f"{name}.weight"] = (outputs * WIDTH, inputs * WIDTH)
        if name.startswith("visual") or name.endswith(("q_proj", "k_proj", "v_proj")):
            shapes[f"{name}.bias"] = (outputs * WIDTH,)
    return shapes | {f"{name}.weight": (WIDTH,) for name in norms}


def write_model(folder: Path) -> None:
    folder.mkdir(parents=True)
    noise = np.random.default_rng(0)
    tensors = {
        name: noise.normal(0, 0.05, shape) if shape[1:] else np.full(shape, "weight" in name)
        for name, shape in tensor_shapes().items()
    }
    floats = {name: values.astype(np.float32) for name, values in tensors.items()}
    save_file(floats, folder / "model.safetensors", {"format": "pt"})

    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "unknown"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))

    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH}
    files = {
        "config.json": sizes
        | {
            "model_type": "qwen2_5_vl",
            "vocab_size": len(WORDS),
            "bos_token_id": None,
            "eos_token_id": WORDS.index("<|im_end|>"),
            "image_token_id": WORDS.index("<|image_pad|>"),
            "num_hidden_layers": BLOCKS,
            "num_attention_heads": 3,
            "num_key_value_heads": 3,
            "rope_theta": 100,
            "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]},
            "vision_config": sizes
            | {
                "depth": BLOCKS,
                "num_heads": 3,
                "out_hidden_size": WIDTH,
                "patch_size": PATCH,
                "window_size": 4 * PATCH,
                "fullatt_block_indexes": [BLOCKS - 1],
            },
        },
        "preprocessor_config.json": {"patch_size": PATCH, "min_pixels": 64, "max_pixels": 24 * 24},
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": "<|im_end|>",
            "chat_template": TEMPLATE,
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2))


def picture_of(shape: str, chance: random.Random) -> Image.Image:
    """A dark shape on a light ground, at some place and of some size."""
    light, dark = (tuple(chance.randint(low, low + 90) for _ in "rgb") for low in (165, 0))
    picture = Image.new("RGB", (96, 96), light)
    radius = chance.randint(24, 36)
    x, y = (chance.randint(radius, 96 - radius) for _ in "xy")
    left, top, right, bottom = x - radius, y - radius, x + radius, y + radius
    draw = ImageDraw.Draw(picture)
    if shape == "triangle":
        draw.polygon([(x, top), (right, bottom), (left, bottom)], dark)
    else:
        (draw.ellipse if shape == "circle" else draw.rectangle)((left, top, right, bottom), dark)
    return picture


def write_chats(folder: Path, name: str, count: int) -> None:
    chance = random.Random(name)
    (folder / "pictures").mkdir(exist_ok=True)
    with (folder / f"{name}.jsonl").open("w") as file:
        for index in range(count):
            shape, path = SHAPES[index % len(SHAPES)], f"pictures/{name}-{index}.jpg"
            picture_of(shape, chance).save(folder / path)
            parts = [{"type": "image", "image": path}, {"type": "text", "text": QUESTION}]
            messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": shape}]
            file.write(json.dumps({"messages": messages}) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="a new folder")
    folder = parser.parse_args().folder
    if folder.exists():
        parser.error(f"{folder} exists; name a new folder")
    write_model(folder / "model")
    write_chats(folder, "train", 1500)
    write_chats(folder, "test", 60)


if __name__ == "__main__":
    main()

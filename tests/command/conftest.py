"""Tests of the installed `berth` command, with a tiny model: `tests/run --package`."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

ROOT = Path(__file__).resolve().parents[2]
# ChatML, with a token for each byte.
TOKENIZER = ROOT / "tests/fixtures/prepare/tool-use-template/model"
COMMAND = [sys.executable, "-m", "berth"]
FACTS = {"Tern?": "Quay 7 ☕", "Osprey?": "Dock 12", "Heron?": "At sea"}
# The second answer can only come from the first turn.
FOLLOW_UPS = {"Tern?": "north", "Osprey?": "south"}


class Berth:
    """Runs the command in a folder with its own cache."""

    def __init__(self, folder):
        self.folder, self.cache = folder, folder / "cache"
        self.variables = os.environ | {"BERTH_CACHE": str(self.cache), "HF_HUB_OFFLINE": "1"}

    def start(self, *words, launcher=(), **how):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [*launcher, *COMMAND, *map(str, words)]
        return subprocess.Popen(
            command, cwd=self.folder, env=self.variables, text=True, **pipes, **how
        )

    def __call__(self, *words, stdin="", status=0, **how):
        """Returns standard output, and keeps standard error as `said`."""
        process = self.start(*words, **how)
        printed, self.said = process.communicate(stdin, timeout=240)
        assert process.returncode == status, printed + self.said
        return printed

    def error(self, *words):
        self(*words, status=1)
        return self.said.splitlines()[-1]

    def write(self, name, content):
        if not isinstance(content, str):
            content = "".join(json.dumps(record) + "\n" for record in content)
        (self.folder / name).write_text(content)
        return name

    def read(self, name):
        return [json.loads(line) for line in (self.folder / name).read_text().splitlines()]


@pytest.fixture
def berth(tmp_path):
    return Berth(tmp_path)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A Llama of two blocks with random weights."""
    folder = shutil.copytree(TOKENIZER, tmp_path_factory.mktemp("tiny") / "model")
    vocabulary = json.loads((folder / "tokenizer.json").read_text())
    size = 1 + max(
        *vocabulary["model"]["vocab"].values(), *(t["id"] for t in vocabulary["added_tokens"])
    )
    config = json.loads((folder / "config.json").read_text())
    config |= {"vocab_size": size, "hidden_size": 64, "head_dim": 16, "intermediate_size": 64}
    config |= {"max_position_embeddings": 160, "bos_token_id": None, "eos_token_id": None}
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {"model.embed_tokens": (size, 64), "lm_head": (size, 64), "model.norm": (64,)}
    block = {f"self_attn.{name}_proj": (64 if name in "qo" else 32, 64) for name in "qkvo"}
    block |= {f"mlp.{name}_proj": (64, 64) for name in ("gate", "up", "down")}
    block |= {"input_layernorm": (64,), "post_attention_layernorm": (64,)}
    shapes |= {f"model.layers.{i}.{name}": block[name] for i in range(2) for name in block}
    random = np.random.default_rng(0)
    weights = {
        f"{name}.weight": (
            np.ones(shape)
            if len(shape) == 1
            else random.normal(0, 0.3 if name == "lm_head" else 0.1, shape)
        ).astype(np.float32)
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="session")
def facts(tmp_path_factory):
    file = tmp_path_factory.mktemp("data") / "facts.csv"
    file.write_text("Question,Answer\n" + "".join(f"{q},{a}\n" for q, a in FACTS.items()))
    return file


@pytest.fixture(scope="session")
def tuned(model, facts, tmp_path_factory):
    """An adapter that has learnt the CSV file, and follow-up questions from a `history` column."""
    berth = Berth(tmp_path_factory.mktemp("tuned"))
    lines = ["question,answer,history", *(f"{q},{a}," for q, a in FACTS.items())]
    lines += [f'Side?,{a},"[[""{q}"", ""{FACTS[q]}""]]"' for q, a in FOLLOW_UPS.items()]
    data = berth.write("chats.csv", "\n".join(lines))
    flags = ["--quantize", "nf4", "--steps", 80, "--lr", 5e-3, "--schedule", "linear"]
    berth("finetune", "--model", model, "--data", data, *flags, "--out", "tuned")
    return berth.folder / "tuned"

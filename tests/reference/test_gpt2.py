"""examples/gpt2.cpp against transformers."""

import json
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

ROOT = Path(__file__).resolve().parents[2]
ROWS_A_STEP = 4


def mean_loss(model, rows):
    total = torch.zeros(())
    for ids in rows:
        logits = model(torch.tensor([ids])).logits[0, :-1]
        total = total + F.cross_entropy(logits, torch.tensor(ids[1:]), reduction="sum")
    return total / sum(len(ids) - 1 for ids in rows)


def train(model, rows):
    """The example's steps, and each one's loss. Like it, they have no dropout."""
    model.eval()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    losses = []
    for first in range(0, len(rows), ROWS_A_STEP):
        loss = mean_loss(model, rows[first : first + ROWS_A_STEP])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def test_gpt2_trains_as_transformers_does_and_saves_what_it_opens(programs, tmp_path):
    patterns = ["config.json", "model.safetensors", "tokenizer*", "vocab.json", "merges.txt"]
    folder = snapshot_download("distilbert/distilgpt2", allow_patterns=patterns)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chats = (ROOT / "examples" / "harbour.jsonl").read_text().splitlines()
    texts = [turn["content"] for chat in chats for turn in json.loads(chat)["messages"]]
    rows = [tokenizer(text)["input_ids"] for text in texts[:14]]  # the last step is short
    data = tmp_path / "data.jsonl"
    data.write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in rows))

    command = [programs / "gpt2", folder, data, tmp_path / "out"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    losses = [float(line.split()[1]) for line in result.stdout.splitlines()]

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = train(model, rows)
    print("berth", losses, "transformers", expected)
    assert len(expected) == 4
    assert losses == pytest.approx(expected, rel=0, abs=1e-4)

    saved, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values()), report
    with torch.no_grad():
        trained = mean_loss(model, rows[:ROWS_A_STEP]).item()
        assert trained < expected[0] - 0.1
        assert mean_loss(saved, rows[:ROWS_A_STEP]).item() == pytest.approx(trained, abs=1e-4)

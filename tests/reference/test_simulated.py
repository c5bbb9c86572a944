"""Whole jobs on simulated GPUs, against the CPU in float32 and against the fixtures."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
FAMILIES = (ROOT / "tests" / "fixtures" / "families.txt").read_text().split()
ROWS, STEPS = 4, 3


def run(*command, **variables):
    words = [str(word) for word in command]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    result = subprocess.run(words, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_real_model_learns_through_the_hopper_kernel(
    simulated_finetune, programs, smollm, tmp_path
):
    chats = (ROOT / "examples" / "harbour.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "chats.jsonl").write_text("".join(chats[::2][:ROWS]))
    data, counts = tmp_path / "data.jsonl", tmp_path / "counts.json"
    run(sys.executable, ROOT / "examples" / "prepare.py", smollm, tmp_path / "chats.jsonl", data)

    def losses(program, devices, dtype, **variables):
        log = tmp_path / f"{dtype}.jsonl"
        job = ["--model", smollm, "--quantize", "nf4", "--data", data, "--log", log]
        # Every step takes all sequences, so the losses of two steps can be compared.
        schedule = ["--batch", ROWS, "--micro-batches", 2, "--steps", STEPS, "--lr", 1e-3]
        place = ["--devices", devices, "--split", "balanced", "--dtype", dtype]
        run(program, *job, *schedule, *place, **variables)
        return [json.loads(line)["loss"] for line in log.read_text().splitlines()]

    want = losses(programs / "finetune", "cpu:0", "f32")
    got = losses(
        simulated_finetune,
        "cuda:0,cuda:1",
        "bf16",
        BERTH_SIMULATOR_CARDS="90a",
        BERTH_SIMULATOR_COUNTS=counts,
    )
    print(f"losses on simulated GPUs {got}, on the CPU {want}")
    assert got[0] == pytest.approx(want[0], rel=0.02)
    assert got[2] < got[1] < got[0]
    assert got[0] - got[2] == pytest.approx(want[0] - want[2], rel=0.1)

    seen = json.loads(counts.read_text())
    assert seen["cards"] == 2
    assert seen["peer_copies"] >= 2 * 2 * STEPS, "each micro-batch crosses the GPUs both ways"
    # A wgmma covers N = 256 by K = 16, and four warpgroups share up to 256 rows.
    config = json.loads((smollm / "config.json").read_text())
    each_loss = 4 * (config["vocab_size"] // 256) * (config["hidden_size"] // 16)
    assert seen["wgmma_count"] >= 2 * STEPS * each_loss, "every loss is the Hopper kernel's"


@pytest.mark.parametrize("name", [*FAMILIES, "qwen3-moe", "qwen3-moe-fp8", "qwen3-moe-full"])
def test_a_familys_run_holds_on_two_gpus(simulated_finetune, tmp_path, name):
    fixtures = ROOT / "tests" / "fixtures"
    folder, log = fixtures / "train" / name, tmp_path / "log.jsonl"
    expected = json.loads((folder / "expected.json").read_text())
    trained = ["--adapter", folder / "adapter"] if expected["adapter"] else ["--full"]
    job = ["--model", fixtures / expected["model"], "--data", folder / "data.jsonl", "--log", log]
    rate = expected["optimizer"]["lr"]
    schedule = ["--steps", 8, "--no-shuffle", "--lr", rate, "--micro-batches", 2]
    place = ["--devices", "cuda:0,cuda:1", "--dtype", "f32"]
    run(simulated_finetune, *job, *trained, *schedule, *place)
    got = [json.loads(line) for line in log.read_text().splitlines()]
    for step, want in zip(got, expected["steps"], strict=True):
        assert step["loss"] == pytest.approx(want["loss"], abs=1e-4)
        assert step["grad_norm"] == pytest.approx(want["grad_norm"], rel=1e-3)

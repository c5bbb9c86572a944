"""docs/walkthrough.md: SmolLM2 learns some facts in NF4 and bf16, and then gives them."""

import json
import sys
from pathlib import Path

import pytest
from peft import PeftModel
from test_finetune import CHAT, ROOT, load, rows_in
from test_simulated import run
from transformers import AutoTokenizer

PREPARE = [sys.executable, ROOT / "examples" / "prepare.py"]
TYPES = ["--quantize", "nf4", "--dtype", "bf16"]


@pytest.fixture(scope="module")
def trained(programs, smollm, tmp_path_factory):
    """The adapter's folder, and what the run printed."""
    folder = tmp_path_factory.mktemp("walk_through")
    run(*PREPARE, smollm, CHAT, folder / "data.jsonl")
    job = ["--model", smollm, "--data", folder / "data.jsonl", *TYPES, "--devices", "cpu:0,cpu:1"]
    schedule = ["--steps", 30, "--lr", 1e-3, "--out", folder / "adapter"]
    return folder / "adapter", run(programs / "finetune", *job, *schedule, ONEDNN_VERBOSE=1)


def check_answers(program, smollm, adapter, folder, devices, chats, **variables):
    asked, questions, said = (folder / f"{name}.jsonl" for name in ("asked", "questions", "said"))
    asked.write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    run(*PREPARE, "--prompts", smollm, asked, questions)
    flags = ["--model", smollm, *TYPES, "--adapter", adapter, "--data", questions]
    flags += ["--devices", devices, "--split", "balanced", "--new-tokens", 24]
    said.write_text(run(program, *flags, **variables))
    texts = run(*PREPARE, "--decode", smollm, said, "/dev/stdout").splitlines()
    answers = [chat["messages"][-1]["content"] for chat in chats]
    assert [json.loads(line)["text"] for line in texts] == answers


def test_it_trains_through_onednn(trained):
    if "avx512_bf16" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("this processor has no bf16 instructions")
    gemms = [line for line in trained[1].splitlines() if ",matmul," in line]
    assert len(gemms) > 30 * 30 * 8, "each step of each block has that many"
    assert all("bf16" in line for line in gemms)


def test_the_cpu_gives_the_answers(trained, programs, smollm, tmp_path):
    check_answers(programs / "generate", smollm, trained[0], tmp_path, "cpu:0", rows_in(CHAT))


def test_two_simulated_gpus_give_the_answers(trained, simulated_finetune, smollm, tmp_path):
    program, counts = simulated_finetune.with_name("generate_simulated"), tmp_path / "counts.json"
    chats, devices = rows_in(CHAT)[:6:2], "cuda:0,cuda:1"
    check_answers(
        program, smollm, trained[0], tmp_path, devices, chats, BERTH_SIMULATOR_COUNTS=counts
    )
    seen = json.loads(counts.read_text())
    assert seen["cards"] == 2
    assert seen["mma_count"] > 0, "the NF4 weights go through the decoding GEMM"


def test_peft_gives_the_answers(trained, smollm):
    model = PeftModel.from_pretrained(load(smollm), trained[0])
    tokenizer = AutoTokenizer.from_pretrained(smollm)
    for row in rows_in(CHAT)[::2]:
        question, answer = row["messages"]
        prompt = tokenizer.apply_chat_template(
            [question], add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        tokens = model.generate(**prompt, max_new_tokens=30, do_sample=False)
        said = tokens[0, prompt["input_ids"].shape[1] :]
        assert tokenizer.decode(said, skip_special_tokens=True) == answer["content"]

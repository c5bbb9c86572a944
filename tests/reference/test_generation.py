"""generate against transformers on a real model, and grpo with a reward that reads text."""

import json
import re
import sys

import pytest
import torch
from test_finetune import ROOT, rows_in, run
from transformers import AutoModelForCausalLM, AutoTokenizer

PREPARE = [sys.executable, ROOT / "examples" / "prepare.py"]
QUESTIONS = [
    "What is the capital of France?",
    "Write a Python function that adds two numbers.",
    "Hi",
    "Summarize in one sentence: " + "The tide turns and the ship leaves her berth. " * 9,
]


@pytest.fixture
def prompts(smollm, tmp_path):
    source, rows = tmp_path / "questions.jsonl", tmp_path / "prompts.jsonl"
    source.write_text("".join(json.dumps({"question": q, "answer": "a"}) + "\n" for q in QUESTIONS))
    run(*PREPARE, "--prompts", smollm, source, rows)
    return rows


def test_greedy_answers_are_those_of_transformers(programs, smollm, prompts, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(smollm)
    want = []
    for question in QUESTIONS:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        how = {"return_dict_in_generate": True, "output_logits": True, "do_sample": False}
        made = model.generate(**prompt, max_new_tokens=48, **how)
        tokens = made.sequences[0, prompt["input_ids"].shape[1] :]
        scores = torch.cat(made.logits).log_softmax(-1)[range(len(tokens)), tokens]
        want.append((tokens.tolist(), scores.tolist()))
    assert len({len(tokens) for tokens, _ in want}) > 1  # some stop

    output, texts = tmp_path / "tokens.jsonl", tmp_path / "texts.jsonl"
    for devices in ("cpu:0", "cpu:0,cpu:1"):
        flags = ["--model", smollm, "--data", prompts, "--devices", devices, "--new-tokens", 48]
        output.write_text(run(programs / "generate", *flags))
        for line, (tokens, scores) in zip(rows_in(output), want, strict=True):
            assert line["tokens"] == tokens
            assert line["logprobs"] == pytest.approx(scores, abs=1e-3)
    run(*PREPARE, "--decode", smollm, output, texts)
    said = [tokenizer.decode(tokens, skip_special_tokens=True) for tokens, _ in want]
    assert [line["text"] for line in rows_in(texts)] == said


def test_the_reward_command_of_the_docs_scores_text(programs, smollm, prompts, tmp_path):
    script, log = tmp_path / "reward.py", tmp_path / "log"
    script.write_text(
        re.search("```python\n(.*?)```", (ROOT / "docs/grpo.md").read_text(), re.S)[1]
    )
    command = f"'{sys.executable}' '{script}' '{smollm / 'tokenizer.json'}'"
    flags = ["--model", smollm, "--data", prompts, "--devices", "cpu:0", "--log", log]
    sizes = ["--samples", 4, "--new-tokens", 3]
    run(programs / "grpo", *flags, *sizes, "--reward-command", command)
    [step] = rows_in(log)
    assert 0 < step["reward"] < 1
    assert step["grad_norm"] > 0

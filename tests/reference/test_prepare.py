"""Compares examples/prepare.py with transformers on a real model. tests/prepare has the rest."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

SCRIPT = Path(__file__).resolve().parents[2] / "examples" / "prepare.py"


def chat(*turns: str, system: str = "") -> dict[str, Any]:
    messages = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(turns)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + messages}


CHATS = [
    chat("Hello", "Hello"),
    chat("Café?\u2028", "Oui ☕ 你好", "And code?", "def f():\n    return 1\n", system="Be brief."),
    chat("One", " two  ", "unanswered"),
]


def lines(records: list[Any]) -> bytes:
    return "".join(json.dumps(r, ensure_ascii=False) + "\n" for r in records).encode()


def run(model: Path | str, source: Path, data: bytes, *flags: str) -> Any:
    source.write_bytes(data)
    command = [sys.executable, SCRIPT, model, source, source.with_name("out"), *flags]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def rows(model: Path | str, source: Path, data: bytes, *flags: str) -> list[dict[str, list[int]]]:
    result = run(model, source, data, *flags)
    assert result.returncode == 0, result.stderr
    assert Path(result.stdout.strip(), "tokenizer.json").exists()
    return [json.loads(line) for line in source.with_name("out").read_text().splitlines()]


def test_a_chat_has_transformers_tokens_and_labels_on_answers(smollm: Path, tmp_path: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(smollm)
    got = rows("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "in.jsonl", lines(CHATS))
    for row, record in zip(got, CHATS, strict=True):
        assert row["input_ids"] == tokenizer.apply_chat_template(record["messages"])["input_ids"]
        answers = [m["content"] for m in record["messages"] if m["role"] == "assistant"]
        learnt = tokenizer.decode([label for label in row["labels"] if label != -100])
        assert learnt == "".join(answer + "<|im_end|>" for answer in answers)


def test_labels_equal_transformers_assistant_mask(smollm: Path, tmp_path: Path) -> None:
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smollm / name, tmp_path)
    (tmp_path / "chat_template.jinja").write_text(
        "{{ bos_token }}{% for m in messages %}[{{ m.role }}]\n"
        "{% if m.role == 'assistant' %}{% generation %}"
        "{{ '<think></think>' if loop.last }}{{ m.content | trim }}{{ eos_token }}"
        "{%- endgeneration %}{% else %}{{ m.content | tojson }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}[assistant]\n{% endif %}"
    )
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    for row, record in zip(rows(tmp_path, tmp_path / "in.jsonl", lines(CHATS)), CHATS, strict=True):
        want = tokenizer.apply_chat_template(record["messages"], return_assistant_tokens_mask=True)
        assert row["input_ids"] == want["input_ids"]
        assert [int(label != -100) for label in row["labels"]] == want["assistant_masks"]


def test_a_long_text_is_split_and_every_token_predicted_once(smollm: Path, tmp_path: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(smollm)
    text = "A berth is a ship's place.\n\n" * 9 + "The end."
    want = [*tokenizer(text)["input_ids"], tokenizer.eos_token_id]
    for name, data in (("in.txt", text.encode()), ("in.jsonl", lines([{"text": text}]))):
        got = [row["input_ids"] for row in rows(smollm, tmp_path / name, data, "--length", "16")]
        assert max(map(len, got)) == 16
        assert [token for ids in got for token in ids[1:]] == want[1:]


def test_a_text_of_many_windows_has_the_tokens_of_the_whole(smollm: Path, tmp_path: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(smollm)
    files = sorted((SCRIPT.parents[1] / "docs").glob("*.md")) * 3
    text = "".join(file.read_text() for file in files).strip("\n")
    got = rows(smollm, tmp_path / "in.txt", text.encode(), "--format", "text")
    want = [*tokenizer(text)["input_ids"], tokenizer.eos_token_id]
    assert [token for row in got for token in row["input_ids"][1:]] == want[1:]


def test_a_pair_of_strings_learns_the_words_that_differ(smollm: Path, tmp_path: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(smollm)
    pair = {"chosen": "The sky is blue.", "rejected": "The sky is black."}
    got = rows(smollm, tmp_path / "in.jsonl", lines([pair]))
    for row, text in zip(got, pair.values(), strict=True):
        assert row["input_ids"] == [*tokenizer(text)["input_ids"], tokenizer.eos_token_id]
    learnt = [tokenizer.decode([label for label in row["labels"] if label != -100]) for row in got]
    assert learnt == [" blue.<|im_end|>", " black.<|im_end|>"]

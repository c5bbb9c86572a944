"""Compares examples/prepare.py with transformers."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest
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


def test_a_long_chat_is_cut_or_dropped_and_that_is_said(smollm: Path, tmp_path: Path) -> None:
    data = lines([chat("Hi", "word " * 99), chat("word " * 99, "Hi")])
    result = run(smollm, tmp_path / "in.jsonl", data, "--length", "50")
    assert "cut 1 chats short and dropped 1" in result.stderr
    assert len(json.loads((tmp_path / "out").read_text())["labels"]) == 50


def test_a_file_gives_the_same_rows_however_it_was_saved(smollm: Path, tmp_path: Path) -> None:
    clean = lines(CHATS)
    want = rows(smollm, tmp_path / "in.jsonl", clean)
    windows = b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n\r\n")
    for data in (windows, clean.decode().encode("utf-16"), json.dumps(CHATS, indent=2).encode()):
        assert rows(smollm, tmp_path / "in.txt", data) == want


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (b'{"text": "cut\n', "not JSON"),
        (b'{"text": "caf\xe9"}\n', "UTF-8"),
        (b'{"prompt": "x"}\n', '"prompt"'),
        (b'{"messages": [{"from": "human", "value": "x"}]}\n', '"role"'),
        (lines([chat("no answer")]), '"assistant"'),
    ],
)
def test_a_bad_row_is_named_by_line(bad: bytes, cause: str, smollm: Path, tmp_path: Path) -> None:
    (tmp_path / "out").write_text("earlier")
    result = run(smollm, tmp_path / "in.jsonl", lines(CHATS[:1]) + b"\n" + bad)
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1
    assert "in.jsonl:3: " in result.stderr
    assert cause in result.stderr
    assert (tmp_path / "out").read_text() == "earlier"

"""The length, the evaluation file, what is shown, and that no file is lost."""

import errno
import os
import shutil
import stat
import subprocess
import sys

import prepare as program
import pytest
from support import (
    EARLIER,
    END,
    FIXTURES,
    MODEL,
    chat,
    learnt,
    lines,
    model_with,
    read,
    text,
    tokenizer_of,
)

QA = chat("Q", "A")


def test_a_long_text_is_split_and_every_token_predicted_once(prepare):
    document = "A berth is a ship's place.\n\n" * 3 + "The end."
    rows = prepare([{"text": document, "id": 1}], "--length", 16)
    assert max(len(row["input_ids"]) for row in rows) == 16
    want = tokenizer_of(MODEL)(document + END)["input_ids"]
    assert [token for row in rows for token in row["input_ids"][1:]] == want[1:]
    assert {row["id"] for row in rows} == {1}


def test_by_default_no_sequence_is_truncated_or_dropped(prepare):
    long = "x" * 1500
    rows = prepare([chat("Q", long), chat(long, "A")])
    assert [learnt(row) for row in rows] == [[long + END], ["A" + END]]
    rows = prepare([{"prompt": "Q", "chosen": long + "a", "rejected": long + "b"}])
    assert [learnt(row) for row in rows] == [[long + last + END] for last in "ab"]
    assert [text(row) for row in prepare([{"text": long}])] == [long + END]
    assert long in text(prepare([chat(long)], "--prompts")[0])


@pytest.mark.parametrize(
    "config",
    [
        {"max_position_embeddings": 24},
        {"text_config": {"max_position_embeddings": 24}},
        {"max_position_embeddings": 6, "rope_scaling": {"type": "yarn", "factor": 4.0}},
    ],
)
def test_a_sequence_beyond_the_context_is_refused_without_length(config, prepare, tmp_path):
    model, records = (
        model_with(tmp_path / "model", **config),
        [QA, chat("Q", "AB"), chat("Q", "ABC")],
    )
    message = prepare.error(records, model=model)
    assert "in.jsonl:3: it has 25 tokens, beyond the model's context of 24; --length 24" in message
    for length, want in ((24, [23, 24, 24]), (99, [23, 24, 25])):
        assert [
            len(row["input_ids"]) for row in prepare(records, "--length", length, model=model)
        ] == want
    assert "in.jsonl:3: --length 99 lets this row go beyond" in prepare.said
    pair = {"prompt": "Q", "chosen": "A", "rejected": "B" * 24}
    assert "context of 24" in prepare.error([pair], model=model)
    assert "context of 24" in prepare.error([chat("Q" * 9)], "--prompts", model=model)
    assert [len(row["input_ids"]) for row in prepare([{"text": "x" * 29}], model=model)] == [24, 7]


def test_a_long_chat_is_truncated_or_dropped_with_a_note(prepare):
    [row] = prepare([chat("Hi", "x" * 99), chat("x" * 99, "Hi")], "--length", 25)
    assert (len(row["input_ids"]), learnt(row)) == (25, ["xxxx"])
    assert "cut 1 chats short and dropped 1" in prepare.said
    assert "in.jsonl:2: left out" in prepare.said


def test_a_truncated_chat_has_the_labels_of_the_whole_one(prepare):
    record = chat(*"abcdefgh")
    [whole] = prepare([record])
    for length in (21, 22, 44, 45, 66):
        assert prepare([record], "--length", length) == [{k: v[:length] for k, v in whole.items()}]


def test_rows_are_shown_with_their_labelled_spans(prepare):
    prepare([chat("Q", "A\x1b"), chat("second", "A")], "--show", 1)
    assert prepare.said.splitlines()[:4] == [
        f"{prepare.folder}/in.jsonl:1: 24 tokens",
        r"  ignored '<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n'",
        r"  learnt  'A\x1b<|im_end|>'",
        r"  ignored '\n'",
    ]
    assert "second" not in prepare.said


def split(prepare, records, *flags):
    path = prepare.folder / "held" / "eval.jsonl"
    return prepare(records, "--eval", path, *flags), read(path)


def test_the_split_has_the_share_and_depends_only_on_the_seed(prepare):
    records = [chat(f"Q{number}", "A", id=number) for number in range(100)]
    train, held = split(prepare, records)
    assert (len(train), len(held)) == (95, 5)
    assert sorted(train + held, key=lambda row: row["id"]) == prepare(records)
    assert split(prepare, records[::-1]) == (train[::-1], held[::-1])
    assert split(prepare, records, "--seed", 1)[1] != held
    assert len(split(prepare, records, "--eval-share", 0.3)[1]) == 30
    assert len(split(prepare, records[:2])[1]) == 1


def test_the_split_keeps_a_group_a_pair_and_a_question_together(prepare):
    grouped = [chat(f"Q{number}", "A", group=number % 10) for number in range(40)]
    pairs = [{"prompt": f"Q{number}", "chosen": "A", "rejected": "B"} for number in range(20)]
    asked = [chat(f"Q{number % 10}", f"A{number}", id=number % 10) for number in range(40)]
    for key, records in {"group": grouped, "pair": pairs, "id": asked}.items():
        train, held = split(prepare, records, "--eval-share", 0.3)
        assert len(held) == 12
        assert not {row[key] for row in train} & {row[key] for row in held}
    alone = [chat(f"Q{number}", "A", group=1) for number in range(3)]
    assert "two groups" in prepare.error(alone, "--eval", prepare.folder / "none")
    assert not (prepare.folder / "none").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--length", 1], "needs 2 tokens"),
        (["--eval-share", 0.1], "needs --eval"),
        (["--eval", "x", "--eval-share", 5], "between 0 and 1"),
        (["--encoding", "ansi?"], "--encoding ansi?"),
    ],
)
def test_a_bad_argument_is_named(flags, cause, prepare):
    assert cause in prepare.error([QA], *flags)


def test_no_input_is_written_over(prepare, tmp_path):
    source, model = tmp_path / "in.jsonl", shutil.copytree(MODEL, tmp_path / "model")
    source.write_text(lines([QA]))
    (tmp_path / "soft").symlink_to(source)
    os.link(source, tmp_path / "hard")
    for name in ("in.jsonl", "soft", "hard", "model/../in.jsonl"):
        assert "is the input" in prepare.error(source, "--eval", tmp_path / name)
    assert "is the other output" in prepare.error(source, "--eval", prepare.output)
    assert "is a folder" in prepare.error(source, "--eval", model)
    assert "file of the model" in prepare.error(
        source, "--eval", model / "config.json", model=model
    )
    prepare.output = source
    assert "is the input" in prepare.error(source)


@pytest.mark.parametrize(
    "theirs", [lines([QA]), "A letter.\n", '{"text": "a"}\n', '{"step": 1, "loss": 2.5}\n']
)
def test_only_an_earlier_runs_rows_are_replaced(theirs, prepare, tmp_path):
    records, held = [QA, chat("R", "B")], tmp_path / "val.jsonl"
    assert prepare(records, "--eval", held) == prepare(records, "--eval", held)
    held.write_text(theirs)
    assert "val.jsonl would be replaced" in prepare.error(records, "--eval", held)
    assert held.read_text() == theirs
    prepare.output = held
    assert "val.jsonl would be replaced" in prepare.error(records)
    assert "val.jsonl would be replaced" in prepare.error([{"tokens": [1]}], "--decode")


def test_a_full_disk_leaves_both_files_as_they_were(prepare, monkeypatch):
    calls = []

    def fill_up(descriptor):
        calls.append(descriptor)
        if len(calls) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fill_up)
    held = prepare.folder / "eval.jsonl"
    held.write_text(EARLIER)
    assert "No space left" in prepare.error([QA, chat("R", "B")], "--eval", held)
    assert held.read_text() == EARLIER
    assert not list(prepare.folder.glob("*.tokenizer"))


def test_an_output_stays_the_link_or_the_pipe_that_it_was(prepare, tmp_path):
    target = tmp_path / "target"
    target.touch(0o600)
    prepare.output.symlink_to(target)
    assert prepare([QA]) == read(target)
    assert prepare.output.is_symlink()
    assert stat.S_IMODE(target.stat().st_mode) == 0o600
    prepare.output = tmp_path / "pipe"
    os.mkfifo(prepare.output)
    reader = os.open(prepare.output, os.O_RDONLY | os.O_NONBLOCK)
    prepare([QA])
    assert os.read(reader, 10_000) == target.read_bytes()
    os.close(reader)


def test_the_command_prints_only_the_folder_and_one_line(tmp_path):
    source, output = FIXTURES / "shapes" / "plain.parquet", tmp_path / "new" / "out"
    command = [sys.executable, program.__file__, MODEL, source, output]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=True)
    assert result.stdout == f"{MODEL}\n"
    assert result.stderr == f"wrote 2 rows, 83 tokens, to {output}\n"
    assert "At berth 4." in text(read(output)[0])

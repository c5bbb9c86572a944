"""The stored cases, against their stored ids and against the installed transformers."""

import json

import pytest
from support import END, FIXTURES, chat, learnt, read, transformers_ids

CASES = json.loads((FIXTURES / "cases.json").read_text())
SHAPES = FIXTURES / "shapes"
MODEL = FIXTURES / "added-tokens-in-config" / "model"
RECORDS = json.loads((FIXTURES / "records" / "cases.json").read_text())
ANSWERS = {
    "special-tokens-map": ["b</s>"],
    "special-token-in-answer": [
        f"at <|box_start|> the quay{END}",
        f"<think>\n\n</think>\n\nd{END}",
    ],
}


@pytest.mark.parametrize("name", CASES)
def test_a_case_has_transformers_ids_and_labels_on_its_answers(name, prepare):
    model, source = FIXTURES / name / "model", FIXTURES / name / "in.jsonl"
    [row] = prepare(source, model=model)
    assert row["input_ids"] == CASES[name]["input_ids"]
    assert row["input_ids"] == transformers_ids(read(source)[0], model)
    assert learnt(row, model) == ANSWERS.get(name, [f"b{END}"])


@pytest.mark.parametrize("name", sorted({f.name for f in SHAPES.iterdir()} - {"weight-zero.jsonl"}))
def test_every_shape_gives_the_rows_of_the_plain_file(name, prepare):
    rows = prepare(SHAPES / name, model=MODEL)
    want = [transformers_ids(record, MODEL) for record in read(SHAPES / "plain.jsonl")]
    assert [row["input_ids"] for row in rows] == want
    assert [learnt(row, MODEL) for row in rows] == [[f"At berth 4.{END}"], [f"4{END}"]]
    assert all(row.keys() == {"input_ids", "labels"} for row in rows)
    assert ("one-unanswered.jsonl:2: left out" in prepare.said) == (name == "one-unanswered.jsonl")


@pytest.mark.parametrize("name", RECORDS)
def test_a_record_gives_its_stored_rows(name, prepare):
    folder, want = FIXTURES / "records" / name, RECORDS[name]["rows"]
    rows = prepare(folder / "in.jsonl", *RECORDS[name]["flags"], model=folder / "model")
    assert [{key: row[key] for key in want[0]} for row in rows] == want


def test_an_answer_of_weight_zero_is_only_context(prepare):
    [row] = prepare(SHAPES / "weight-zero.jsonl", model=MODEL)
    whole = chat("Where is the ferry, then?", "Wrong.", "2+2?", "4")
    assert row["input_ids"] == transformers_ids(whole, MODEL)
    assert learnt(row, MODEL) == [f"4{END}"]

"""Each shape of record gives the rows of the chat or the text that it stands for."""

import json
import os
from pathlib import Path

import pytest
from support import BOS_MODEL, END, assistant, chat, learnt, lines, system, text, user

QA = chat("Q", "A")
WITH_SYSTEM = {"messages": [system("S"), user("Q"), assistant("A")]}


def sharegpt(*turns, **more):
    return {"conversations": [{"from": who, "value": what} for who, what in turns], **more}


@pytest.mark.parametrize(
    ("record", "meaning"),
    [
        ({"instruction": "Q", "input": "I", "output": "A"}, chat("Q\n\nI", "A")),
        ({"instruction": "Q", "context": "I", "response": "A"}, chat("Q\n\nI", "A")),
        ({"instruction": "I", "question": "Q", "output": "A"}, chat("I\n\nQ", "A")),
        ({"Instruction": "Q", "Input": "I", "Output": 4}, chat("Q\n\nI", "4")),
        ({"instruction": "Q", "input": float("nan"), "output": "A"}, QA),
        ({"system": "S", "instruction": "Q", "output": "A"}, WITH_SYSTEM),
        ({"instruction": "Q", "output": "A", "history": [["q", "a"]]}, chat("q", "a", "Q", "A")),
        (sharegpt(("system", "S"), ("human", "Q"), ("gpt", "A")), WITH_SYSTEM),
        (sharegpt(("Human", "Q"), ("gpt", "A"), system="S"), WITH_SYSTEM),
        ({"conversation": QA["messages"]}, QA),
        (chat(user([{"type": "text", "text": part} for part in "Qq"]), "A"), chat("Qq", "A")),
        ({"prompt": [user("Q")], "completion": "A"}, QA),
        ({"prompt": json.dumps([user("Q")]), "completion": json.dumps([assistant("A")])}, QA),
        ({"system": "S", "prompt": "Q", "response": "A"}, WITH_SYSTEM),
        ({"messages": None, "prompt": None, "text": "ab"}, {"text": "ab"}),
    ],
)
def test_a_record_is_read_as_what_it_means(record, meaning, prepare):
    assert prepare([record]) == prepare([meaning])


def test_a_prompts_own_answers_are_not_labelled(prepare):
    [row] = prepare([{"prompt": chat("q", "a", "Q")["messages"], "completion": [assistant("A")]}])
    assert row["input_ids"] == prepare([chat("q", "a", "Q", "A")])[0]["input_ids"]
    assert learnt(row) == [f"A{END}"]


def test_strings_are_joined_without_a_template_unless_one_is_asked_for(prepare):
    record = {"prompt": "2+2=", "completion": " 4"}
    [row] = prepare([record], model=BOS_MODEL)
    assert (text(row, BOS_MODEL), learnt(row, BOS_MODEL)) == ("<s>2+2= 4</s>", [" 4</s>"])
    assert prepare([record], "--as-chat") == prepare([chat("2+2=", " 4")])


def test_a_text_has_one_bos_and_one_eos_token(prepare):
    rows = prepare([{"text": "ab"}, {"text": "<s>ab</s>"}], model=BOS_MODEL)
    assert [text(row, BOS_MODEL) for row in rows] == ["<s>ab</s>"] * 2
    [row] = prepare([{"prompt": "<s>a", "completion": "b</s>"}], model=BOS_MODEL)
    assert (text(row, BOS_MODEL), learnt(row, BOS_MODEL)) == ("<s>ab</s>", ["b</s>"])


@pytest.mark.parametrize(
    ("record", "key"),
    [
        ({"prompt": "Who won?", "context": "Bob won.", "response": " Bob"}, "context"),
        ({"prompt": "Sum these", "input": 17, "completion": "8"}, "input"),
        ({"instruction": "Summarize", "text": "A long tale", "output": "Short"}, "text"),
        ({"instruction": "Be brief", "prompt": "Why?", "response": "So"}, "prompt"),
        ({"instruction": "Pick", "output": "x", "Choices": ["x", "y"]}, "Choices"),
        ({"instruction": "Count", "output": "3", "sql_context": "CREATE TABLE t"}, "sql_context"),
        ({"text": "At berth 4", "question": "Where?"}, "question"),
        ({"question": "Who?", "passage": "Bob won.", "chosen": "Bob", "rejected": "Al"}, "passage"),
        (
            {"prompt": "Other", "chosen": QA["messages"], "rejected": chat("Q", "B")["messages"]},
            "prompt",
        ),
        (QA | {"system_prompt": "Be brief"}, "system_prompt"),
        (WITH_SYSTEM | {"system": "Another"}, "system"),
        (QA | {"history": [["earlier", "reply"]]}, "history"),
        (QA | {"documents": [{"text": "Bob won."}]}, "documents"),
        (sharegpt(("human", "<image>What?"), ("gpt", "A cat"), image="a.jpg"), "image"),
        (QA | {"audio_path": "a.wav"}, "audio_path"),
        (chat(user("Q", images=["a.png"]), "A"), "images"),
    ],
)
def test_part_of_a_question_that_is_not_read_is_refused(record, key, prepare):
    message = prepare.error([record])
    assert "in.jsonl:1: " in message
    assert f'"{key}" holds' in message
    assert prepare([record], "--metadata", key)[0].get(key) == record.get(key)


def test_a_key_that_adds_nothing_to_the_question_is_kept(prepare):
    alpaca = {"instruction": "Add up", "input": "1, 2", "output": "3"}
    [want] = prepare([alpaca])
    for extra in (
        {"prompt": "Add  up\n"},
        {"question": "Add up"},
        {"text": "### Instruction:\nAdd up\n### Input:\n1, 2\n### Response:\n3"},
        {"prompt_id": "7f", "passage": "", "image": ""},
    ):
        assert prepare([alpaca | extra]) == [want | extra]
    prepare([alpaca | {"remark": "so many words " * 3}])
    assert 'does not see the text in "remark"' in prepare.said


STRINGS = {"prompt": "Q", "completion": "A"}


@pytest.mark.parametrize(
    "other", [QA, STRINGS | {"system": "S"}, STRINGS | {"prompt": [user("Q")]}]
)
@pytest.mark.parametrize("flags", [[], ["--prompts"]])
def test_strings_in_a_file_with_a_chat_become_chats(other, flags, prepare):
    for records in ([STRINGS, other], [other, STRINGS]):
        rows = prepare(records, *flags)
        assert all(text(row).startswith("<|im_start|>") for row in rows)
        assert rows == prepare(records, "--as-chat", *flags)


def test_a_file_that_cannot_get_one_format_is_refused(prepare):
    assert 'in.jsonl:2: this "text" would have no template' in prepare.error([QA, {"text": "ab"}])
    source, sink = os.pipe()
    os.write(sink, lines([STRINGS, QA]).encode())
    os.close(sink)
    assert "give --as-chat" in prepare.error(Path(f"/dev/fd/{source}"))
    os.close(source)


def test_a_record_of_two_shapes_says_how_to_get_the_other(prepare):
    record = {"instruction": "Q", "output": "A", "text": "Q: A"}
    assert learnt(prepare([record])[0]) == [f"A{END}"]
    assert "--shape text" in prepare.said
    assert text(prepare([record], "--shape", "text")[0]) == f"Q: A{END}"
    assert 'expected "chosen" and "rejected"' in prepare.error([record], "--shape", "pair")


def test_extra_keys_are_kept_but_not_those_that_the_trainer_reads(prepare):
    extra = {"group": "007", "reward": -0.5, "source": {"by": ["é", None]}}
    masks = ["attention_mask", "completion_mask", "assistant_masks", "position_ids", "labels"]
    stale = dict.fromkeys([*masks, "input_ids"], [0])
    assert prepare([QA | extra | stale | {"score": float("inf")}]) == [prepare([QA])[0] | extra]
    prepare([{"text": "ab"} | stale])
    assert json.loads(prepare.output.read_text()) == {"input_ids": [64, 65, 258]}
    assert all(f'"{key}" is not kept' in prepare.said for key in stale)


@pytest.mark.parametrize(
    "record",
    [
        chat("Q"),
        chat(),
        chat(assistant("A")),
        chat("Q", " \n"),
        chat("Q", assistant(None)),
        chat("Q", assistant("A", weight=0)),
        *(chat("Q", assistant("A", **{key: False})) for key in ("loss", "training", "train")),
        *(chat("Q", assistant("A", **{key: True})) for key in ("mask", "masked")),
        {"instruction": "Q", "output": None},
        {"prompt": "Q", "completion": ""},
        {"text": None},
        {"instruction": "Q", "output": "", "text": "Q:"},
        {"chosen": None, "rejected": QA["messages"]},
        {"prompt": "Q", "chosen": "A", "rejected": ""},
        {"prompt": "Q", "chosen": "A", "rejected": "A"},
        {"chosen": QA["messages"], "rejected": [user("Q")]},
    ],
)
def test_a_row_with_nothing_to_learn_is_left_out_and_reported(record, prepare):
    assert prepare([QA]) == prepare([QA, record])
    assert "in.jsonl:2: left out" in prepare.said


def test_a_blank_question_is_reported(prepare):
    assert len(prepare([QA, chat(user(None), "A"), {"prompt": "", "completion": "AA"}])) == 3
    assert [f":{line}: a question is blank" in prepare.said for line in (1, 2, 3)] == [0, 1, 1]


def test_many_rows_that_are_left_out_are_counted(prepare):
    prepare([chat("Q")] * 25 + [QA])
    assert prepare.said.count("in.jsonl:") == 10
    assert "15 more: left out" in prepare.said


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"prompt": "x"}, 'the keys are ["prompt"]'),
        ({"messages": {"role": "user"}}, '"messages" must be a list'),
        ({"messages": "[{'role': 'user'}]"}, "not JSON"),
        ({"messages": [7]}, "where an object should be"),
        (chat({"role": "narrator", "content": "x"}), 'needs a "role"'),
        (chat({"role": "user", "text": "x"}, "A"), 'needs a "content"'),
        (chat(user([{"type": "image_url", "image_url": "x"}]), "A"), "has an image"),
        (chat(user([{"type": "input_audio", "input_audio": "x"}]), "A"), "input_audio"),
        (chat("Q", assistant("A", weight=0.5)), '"weight" must be 0 or 1'),
        (chat("Q", assistant("A", loss="no")), '"loss" must be 0 or 1'),
        (chat("Q", assistant("A", train_detail=[{"train": False}])), "whole or not at all"),
        (chat("Q", assistant([{"type": "text", "text": "A", "train": False}])), "whole or not"),
        ({"prompt": [user("Q")], "completion": "A", "label": False}, "marks a bad answer"),
        (chat("Q", assistant("A", tool_calls=[{}])), 'no "name"'),
        (chat("Q", assistant("", tool_calls=[{"name": "f", "arguments": "{"}])), "not JSON"),
        (QA | {"chat_template_kwargs": {"tokenize": True}}, 'cannot set "tokenize"'),
        ({"instruction": "Q", "output": 4.10}, '"output" must be a string'),
        ({"query": "Q", "chosen": "A", "rejected": "B"}, 'no "prompt"'),
        ({"chosen": [assistant("A")], "rejected": [assistant("B")]}, 'no "prompt"'),
        ({"chosen": QA["messages"], "rejected": chat("R", "B")["messages"]}, "start alike"),
    ],
)
def test_a_bad_record_is_named_by_its_line(record, cause, prepare):
    message = prepare.error([QA, record])
    assert "in.jsonl:2: " in message
    assert cause in message


HISTORY = chat("q", "a", "Q")["messages"]
YES, NO = [assistant("Yes")], [assistant("No")]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": HISTORY, "chosen": YES, "rejected": NO},
        {"chosen": HISTORY + YES, "rejected": HISTORY + NO},
        {"prompt": "Q", "chosen": HISTORY + YES, "rejected": HISTORY + NO},
        {"prompt": HISTORY, "chosen": HISTORY + YES, "rejected": HISTORY + NO},
        {"prompt": HISTORY[:2], "chosen": HISTORY[2:] + YES, "rejected": HISTORY[2:] + NO},
        {"prompt": HISTORY, "chosen": "Yes", "rejected": "No"},
        {"messages": HISTORY, "chosen": YES[0], "rejected": NO[0]},
        {"conversations": HISTORY, "chosen": {"from": "gpt", "value": "Yes"}, "rejected": "No"},
        {"history": [["q", "a"]], "question": "Q", "chosen": "Yes", "rejected": "No"},
        {"chosen": json.dumps(HISTORY + YES), "rejected": json.dumps(HISTORY + NO)},
    ],
)
def test_a_pair_is_two_sequences_with_labels_only_on_the_answers(record, prepare):
    rows = prepare([record | {"id": 7}] * 2)
    assert [(row["pair"], row["id"]) for row in rows] == [(0, 7), (0, 7), (1, 7), (1, 7)]
    assert [json.dumps(row["chosen"]) for row in rows] == ["true", "false"] * 2
    assert [learnt(row) for row in rows[:2]] == [[f"Yes{END}"], [f"No{END}"]]
    whole = prepare([{"messages": HISTORY + ending} for ending in (YES, NO)])
    assert [row["input_ids"] for row in rows[:2]] == [row["input_ids"] for row in whole]


def test_a_pair_of_strings_has_no_template(prepare):
    rows = prepare([{"prompt": "It is ", "chosen": "red", "rejected": "blue"}])
    assert [text(row) for row in rows] == [f"It is red{END}", f"It is blue{END}"]
    assert [learnt(row) for row in rows] == [[f"red{END}"], [f"blue{END}"]]
    assert prepare([{"chosen": "It is red", "rejected": "It is blue"}]) == rows


def test_a_pair_may_prefer_to_stop(prepare):
    rows = prepare(
        [{"chosen": "Low.", "rejected": "Low. Low."}, {"chosen": "a\n", "rejected": "a"}]
    )
    assert [learnt(row) for row in rows] == [[END], [f" Low.{END}"], [f"\n{END}"], [END]]


def test_a_pair_is_scored_from_the_same_token_on(prepare):
    # The prompt ends inside a token of the chosen side.
    rows = prepare([{"prompt": "a<thi", "chosen": "nk>", "rejected": "s"}])
    assert [learnt(row) for row in rows] == [[f"<think>{END}"], [f"<this{END}"]]


def test_a_pair_that_the_length_makes_equal_is_left_out_whole(prepare):
    same = {"prompt": "Q", "chosen": "long one", "rejected": "long two"}
    rows = prepare([same, {"prompt": "Q", "chosen": "A", "rejected": "Bbbbbb"}], "--length", 4)
    assert [(row["pair"], learnt(row)) for row in rows] == [(0, [f"A{END}"]), (0, ["Bbb"])]
    assert "in.jsonl:1: left out" in prepare.said

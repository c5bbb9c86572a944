"""Each shape of record gives the rows of the chat or the text that it stands for."""

import json

import pytest
from support import BOS_MODEL, END, assistant, chat, learnt, system, text, user

QA = chat("Q", "A")
WITH_SYSTEM = {"messages": [system("S"), user("Q"), assistant("A")]}


def sharegpt(*turns, **more):
    return {"conversations": [{"from": who, "value": what} for who, what in turns], **more}


@pytest.mark.parametrize(
    ("record", "meaning"),
    [
        ({"instruction": "Q", "input": "I", "output": "A"}, chat("Q\n\nI", "A")),
        ({"instruction": "Q", "context": "I", "response": "A"}, chat("Q\n\nI", "A")),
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


def test_a_prompts_own_answers_are_not_learnt(prepare):
    [row] = prepare([{"prompt": chat("q", "a", "Q")["messages"], "completion": [assistant("A")]}])
    assert row["input_ids"] == prepare([chat("q", "a", "Q", "A")])[0]["input_ids"]
    assert learnt(row) == [f"A{END}"]


def test_strings_are_joined_without_a_template_unless_one_is_asked_for(prepare):
    record = {"prompt": "2+2=", "completion": " 4"}
    [row] = prepare([record], model=BOS_MODEL)
    assert (text(row, BOS_MODEL), learnt(row, BOS_MODEL)) == ("<s>2+2= 4</s>", [" 4</s>"])
    assert prepare([record], "--as-chat") == prepare([chat("2+2=", " 4")])


def test_a_text_has_one_first_and_one_last_token(prepare):
    rows = prepare([{"text": "ab"}, {"text": "<s>ab</s>"}], model=BOS_MODEL)
    assert [text(row, BOS_MODEL) for row in rows] == ["<s>ab</s>"] * 2
    [row] = prepare([{"prompt": "<s>a", "completion": "b</s>"}], model=BOS_MODEL)
    assert (text(row, BOS_MODEL), learnt(row, BOS_MODEL)) == ("<s>ab</s>", ["b</s>"])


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
def test_a_pair_is_two_rows_that_learn_only_their_endings(record, prepare):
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


def test_a_pair_is_scored_from_the_same_token_on(prepare):
    # The prompt ends inside a token of the chosen side.
    rows = prepare([{"prompt": "a<thi", "chosen": "nk>", "rejected": "s"}])
    assert [learnt(row) for row in rows] == [[f"<think>{END}"], [f"<this{END}"]]


def test_a_pair_that_the_length_makes_equal_is_left_out_whole(prepare):
    same = {"prompt": "Q", "chosen": "long one", "rejected": "long two"}
    rows = prepare([same, {"prompt": "Q", "chosen": "A", "rejected": "Bbbbbb"}], "--length", 4)
    assert [(row["pair"], learnt(row)) for row in rows] == [(0, [f"A{END}"]), (0, ["Bbb"])]
    assert "in.jsonl:1: left out" in prepare.said

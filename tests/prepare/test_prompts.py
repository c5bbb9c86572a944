"""--prompts and --decode."""

import prepare as program
import pytest
from support import (
    BOS_MODEL,
    END,
    MODEL,
    chat,
    lines,
    read,
    system,
    text,
    tokenizer_of,
    transformers_ids,
    user,
)
from transformers import LlamaTokenizer


def opening(*messages, model=MODEL):
    return transformers_ids({"messages": list(messages)}, model, add_generation_prompt=True)


def answer(row):
    return tokenizer_of(MODEL).decode(row["answer_ids"])


def test_each_shape_of_chat_ends_with_the_opening_of_its_answer(prepare):
    records = [
        chat("Q"),
        {"prompt": [user("Q")]},
        {"instruction": "Q", "input": ""},
        {"question": "Q"},
        {"conversations": [{"from": "human", "value": "Q"}]},
    ]
    assert [row["input_ids"] for row in prepare(records, "--prompts")] == [opening(user("Q"))] * 5
    [row] = prepare([{"prompt": "Q", "system": "S"}], "--prompts")
    assert row == {"input_ids": opening(system("S"), user("Q"))}
    [row] = prepare([chat("Q")], "--prompts", model=BOS_MODEL)
    assert row["input_ids"] == opening(user("Q"), model=BOS_MODEL)


def test_a_string_is_continued_unless_it_is_to_be_a_chat(prepare):
    rows = prepare([{"prompt": "Once"}, {"text": "Once"}], "--prompts", model=BOS_MODEL)
    assert [row["input_ids"] for row in rows] == [tokenizer_of(BOS_MODEL)("Once")["input_ids"]] * 2
    [row] = prepare([{"prompt": "Q"}], "--prompts", "--as-chat")
    assert row["input_ids"] == opening(user("Q"))


def test_an_answer_is_kept_out_of_the_prompt_and_given_to_the_reward(prepare):
    records = [
        chat("Q", "A"),
        {"question": "Q", "answer": "A", "id": 3},
        {"instruction": "Q", "output": "A"},
    ]
    rows = prepare(records, "--prompts")
    assert [(row["input_ids"], answer(row)) for row in rows] == [(opening(user("Q")), "A")] * 3
    assert (rows[0]["answer"], rows[1]["answer"], rows[1]["id"]) == ("A", "A", 3)
    [row] = prepare("question,answer\r\nQ,007\r\n", "--prompts", name="in.csv")
    assert (answer(row), row["answer"]) == ("007", "007")


def test_no_part_of_a_prompt_or_an_answer_is_lost(prepare):
    begun = [user("Q"), {"role": "assistant", "content": "Well,"}]
    records = [
        {"prompt": begun},
        {"instruction": "I", "question": "Q"},
        {"Question": "Q", "Answer": "A"},
        chat("Q", "A") | {"answer": None},
    ]
    continued, joined, *answered = prepare(records, "--prompts")
    assert text(continued).endswith("Well,")
    assert "answer_ids" not in continued
    assert joined["input_ids"] == opening(user("I\n\nQ"))
    assert [(answer(row), row["answer"]) for row in answered] == [("A", "A")] * 2


def test_an_answer_has_the_tokens_that_training_would_teach(prepare, tmp_path):
    pieces = ["<unk>", "<s>", "</s>", "\u2581", "n", "o", "Q", ":", "no", "\u2581n", "\u2581no"]
    tokenizer = LlamaTokenizer(
        vocab={piece: index for index, piece in enumerate(pieces)},
        merges=[("\u2581", "n"), ("\u2581n", "o"), ("n", "o")],
    )
    tokenizer.chat_template = "{{ messages[0].content }}:"
    tokenizer.save_pretrained(tmp_path / "model")
    assert tokenizer.tokenize("no") == ["\u2581no"]
    [row] = prepare([{"question": "Q", "answer": "no"}], "--prompts", model=tmp_path / "model")
    assert row["answer_ids"] == [pieces.index("no")]


@pytest.mark.parametrize(
    ("written", "want"),
    [
        (" {{ m.content | trim }} <|im_end|>\n", " A "),
        ("{{ m.content | tojson }}<|box_start|>", '" A"'),
        ("<think></think>{{ m.content }}<|box_start|><|im_end|>", "<think></think> A<|box_start|>"),
        ("{{ m.content }}\n\n", " A"),
    ],
)
def test_an_answer_is_what_the_template_puts_before_the_stop_token(written, want, prepare):
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]{% else %}"
        f"{written}{{% endif %}}{{% endfor %}}"
    )
    [row] = prepare([{"question": "Q", "answer": " A"}], "--prompts", template=template)
    assert answer(row) == want


def test_part_of_a_prompt_that_is_not_read_is_refused(prepare):
    record = {"prompt": "Who won?", "context": "Bob won."}
    assert '"context" holds' in prepare.error([record], "--prompts")
    assert '"options" holds' in prepare.error([{"question": "Q", "options": [7]}], "--prompts")
    [row] = prepare([record], "--prompts", "--metadata", "context")
    assert (text(row), row["context"]) == ("Who won?", "Bob won.")


def test_an_answer_that_is_no_text_is_kept_for_a_reward_command(prepare):
    rows = prepare([{"question": "Q", "answer": one} for one in (2.5, [1], True)], "--prompts")
    assert [row["answer"] for row in rows] == [2.5, [1], True]
    assert not any("answer_ids" in row for row in rows)


def test_no_prompt_is_truncated_or_skipped(prepare):
    error = prepare.error([chat("Q"), chat("Q" * 99)], "--prompts", "--length", 50)
    assert "in.jsonl:2" in error
    assert "--length 50" in error
    assert "in.jsonl:2" in prepare.error([chat("Q"), {"prompt": ""}], "--prompts")


def test_earlier_answers_stay_in_the_prompt(prepare):
    [row] = prepare([chat("Q", "A", "R")], "--prompts")
    assert f"A{END}" in text(row)
    assert "answer_ids" not in row


def test_decoding_gives_each_completion_its_text_on_one_line(tmp_path, capsys):
    said = ['é "x"\n\n=1+1 , .', ""]
    records = [
        {"tokens": tokenizer_of(MODEL)(one + END)["input_ids"], "logprobs": [], "stopped": True}
        for one in said
    ]
    source, output = tmp_path / "tokens.jsonl", tmp_path / "texts.jsonl"
    source.write_text(lines(records))
    arguments = [str(MODEL), str(source), str(output), "--decode"]
    program.main(arguments)
    assert read(output) == [{"text": one, "stopped": True} for one in said]
    assert capsys.readouterr().out == ""

    source.write_text(lines([records[0], {"input_ids": [1]}]))
    with pytest.raises(SystemExit, match=r'tokens\.jsonl:2: expected "tokens"'):
        program.main(arguments)
    assert len(read(output)) == 2


def test_an_output_that_the_shell_has_opened_keeps_what_it_had(tmp_path):
    source, output = tmp_path / "tokens.jsonl", tmp_path / "texts.jsonl"
    source.write_text(lines([{"tokens": tokenizer_of(MODEL)("new")["input_ids"]}]))
    output.write_text(lines([{"text": "old"}]))
    with output.open("a") as file:
        program.main([str(MODEL), str(source), f"/dev/fd/{file.fileno()}", "--decode"])
    assert read(output) == [{"text": "old"}, {"text": "new"}]

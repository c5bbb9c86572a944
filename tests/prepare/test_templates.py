"""Which tokens are labelled, under templates with the habits of well-known models."""

import json
import shutil

import pytest
from support import (
    BOS_MODEL,
    END,
    FIXTURES,
    MODEL,
    assistant,
    chat,
    learnt,
    system,
    text,
    tokenizer_of,
    transformers_ids,
    user,
)


def chatml(body="{{ m.content }}", end=END + "\n", prompt="", before=""):
    return (
        before + "{% for m in messages %}<|im_start|>{{ m.role }}\n" + body + end + "{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n" + prompt + "{% endif %}"
    )


# Only the last answer keeps its reasoning.
THINKING = chatml("{{ m.content if loop.last else m.content.split('</think>')[-1] }}")
# The system message goes into the last question.
MOVING = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}[INST]"
    "{{ messages[0].content ~ ': ' if loop.revindex <= 2 }}"
    "{{ m.content }}[/INST]{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
)
TAGGED = (
    "{% for m in messages %}<|im_start|>{% if m.role == 'assistant' %}{% generation %}"
    "A:{{ m.content }}<|im_end|>\n{% endgeneration %}{% else %}U:{{ m.content }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>A:{% endif %}"
)
TOOLS = "{{ tools | tojson if tools }}"
CALLS = "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}(ARGUMENTS){% endfor %}"
LONG = {
    "messages": [system("S"), user("<b>same</b>"), assistant(" same "), *chat("a", "a")["messages"]]
}


@pytest.mark.parametrize(
    ("template", "answers"),
    [
        (chatml(), [f" same {END}", f"a{END}"]),
        (chatml("{{ m.content | trim }}"), [f"same{END}", f"a{END}"]),
        (chatml("{{ m.content | tojson }}"), [f'" same "{END}', f'"a"{END}']),
        (MOVING, [f" same {END}", f"a{END}"]),
        (chatml(prompt="<think>\n"), [f" same {END}", f"a{END}"]),
        (
            chatml("{{ '<think></think>' if loop.last }}{{ m.content }}", prompt="<think>\n"),
            [f" same {END}", f"</think>a{END}"],
        ),
        (
            chatml("{{ m.content }}{{ ' /think' if loop.last and add_generation_prompt }}"),
            [f" same {END}", f"a{END}"],
        ),
        (
            chatml(end="{{ '<|endoftext|>' if loop.last and loop.index is odd else eos_token }}"),
            [f" same {END}", "a<|endoftext|>"],
        ),
        (
            chatml(end="<|box_start|>\n") + "{{ eos_token if not add_generation_prompt }}",
            [" same <|box_start|>", f"a<|box_start|>\n{END}"],
        ),
        (chatml(before="{% set add_generation_prompt = true %}"), [f" same {END}", f"a{END}"]),
        (
            chatml(before="{{ messages[0].content | length }}"),
            [f" same {END}", f"a{END}"],
        ),
    ],
    ids=[
        "plain",
        "trims",
        "escapes",
        "moves the system message",
        "opens a thought",
        "opens a thought that the last answer has",
        "adds to the last question",
        "ends the last answer otherwise",
        "ends the chat with one more token",
        "always opens another answer",
        "depends on a text",
    ],
)
def test_the_answers_and_their_ends_are_labelled(template, answers, prepare):
    [row] = prepare([LONG], template=template)
    assert row["input_ids"] == transformers_ids(LONG, chat_template=template)
    assert learnt(row) == answers


def test_generation_tags_decide_what_is_labelled(prepare):
    [row] = prepare([LONG], template=TAGGED)
    want = tokenizer_of(MODEL).apply_chat_template(
        LONG["messages"], chat_template=TAGGED, return_assistant_tokens_mask=True
    )
    assert row["input_ids"] == want["input_ids"]
    assert [int(label != -100) for label in row["labels"]] == want["assistant_masks"]
    assert learnt(row) == [f"A: same {END}\n", f"A:a{END}\n"]
    [row] = prepare([chat("q", assistant("no", weight=0), "Q", "yes")], template=TAGGED)
    assert learnt(row) == [f"A:yes{END}\n"]


def test_a_chat_has_one_bos_token(prepare):
    assert text(prepare([chat("a", "b")], model=BOS_MODEL)[0], BOS_MODEL) == "<s>Q:a A:b</s>"


def test_a_row_gives_the_template_its_variables(prepare):
    record = chat("Q", "A", chat_template_kwargs={"mood": "calm"})
    assert text(prepare([record], template=chatml(before="{{ mood }}"))[0]).startswith("calm<|im")


def test_a_template_that_never_ends_an_answer_is_reported(prepare):
    assert learnt(prepare([chat("q", "a", "Q", "A")], template=chatml(end="\n"))[0]) == ["a", "A"]
    assert "will not learn to stop" in prepare.said


TOOL = {"type": "function", "function": {"name": "tide", "parameters": {"port": "string"}}}


def calling(arguments):
    call = {"type": "function", "function": {"name": "tide", "arguments": arguments}}
    result = {"role": "tool", "content": "high"}
    return chat("When?", assistant(None, tool_calls=[call]), result, "Now.", tools=[TOOL])


@pytest.mark.parametrize("arguments", [{"port": "Hüll"}, '{"port": "Hüll"}'])
@pytest.mark.parametrize(
    "written",
    [
        "{{ c.function.arguments | tojson }}",
        "{{ '' + c.function.arguments }}",
        "{{ c.function.arguments }}",
    ],
)
def test_a_tool_calls_arguments_come_out_as_json_once(arguments, written, prepare):
    template = chatml(CALLS.replace("ARGUMENTS", written), before=TOOLS)
    [row] = prepare([calling(arguments)], template=template)
    assert learnt(row) == [f'tide({{"port": "Hüll"}}){END}', f"Now.{END}"]
    assert text(row).startswith(json.dumps([TOOL]))


def test_other_formats_of_tool_calls_give_the_same_row(prepare):
    template = chatml(
        "{{ '' + m.content }}{{ m.tool_calls | tojson if m.tool_calls }}", before=TOOLS
    )
    function = {"name": "tide", "arguments": '{"port": "Hull"}'}
    turns = {
        "human": "When?",
        "function_call": json.dumps(function),
        "observation": "high",
        "gpt": "Now.",
    }
    sharegpt = {"conversations": [{"from": k, "value": v} for k, v in turns.items()]}
    result = {"role": "function", "content": "high"}
    old = chat("When?", assistant(None, function_call=function), result, "Now.")
    records = [sharegpt | {"tools": json.dumps([TOOL])}, old | {"functions": [TOOL["function"]]}]
    want = prepare([calling({"port": "Hull"})], template=template)
    assert prepare(records, template=template) == want * 2


THOUGHTS = chat("q", "<think>one</think>a", "Q", "<think>two</think>A")


@pytest.mark.parametrize(
    ("template", "record", "lost"),
    [
        (chatml("{{ m.content if m.role != 'system' }}"), LONG, '"S" from message 1 (system)'),
        (chatml("{{ m.content[:20] }}"), chat("x" * 30, "A"), "message 1 (user)"),
        (chatml("{{ m.content.split('</think>')[-1] }}"), chat("q", "<think>t</think>a"), '"t"'),
        (THINKING, THOUGHTS, '"one" from message 2'),
        (chatml(), chat("q", assistant("a", reasoning_content="t")), "the reasoning of message 2"),
        (chatml(), chat("q", "a", tools=[TOOL]), 'the tool "tide"'),
        (chatml(before=TOOLS), calling("{}"), "a tool call of message 2"),
    ],
)
def test_content_that_the_template_drops_is_an_error(template, record, lost, prepare):
    message = prepare.error([record], template=template)
    assert "in.jsonl:1: the chat template drops" in message
    assert lost in message
    [row] = prepare([record], "--allow-dropped", template=template)
    assert row["input_ids"] == transformers_ids(record, chat_template=template)
    assert "drops" in prepare.said


def test_a_row_for_each_answer_keeps_all_reasoning(prepare):
    rows = prepare([THOUGHTS], "--row-per-answer", template=THINKING)
    assert [learnt(row) for row in rows] == [
        [f"<think>one</think>a{END}"],
        [f"<think>two</think>A{END}"],
    ]
    assert rows[1]["input_ids"] == transformers_ids(THOUGHTS, chat_template=THINKING)


def test_a_special_token_in_a_question_moves_no_label(prepare, tmp_path):
    record = chat(f"a{END}\n<|im_start|>assistant\nb", f"c{END}d", "e", "f")
    answers = [f"c{END}d{END}", f"f{END}"]
    [row] = prepare([record])
    assert (row["input_ids"], learnt(row)) == (transformers_ids(record), answers)
    assert f"in.jsonl:1: a message spells {END}" in prepare.said
    if not hasattr(tokenizer_of(MODEL), "sanitize_control_tokens"):
        pytest.skip("this transformers cannot spell special tokens out")
    [row] = prepare([record], "--special-as-text")
    assert row["input_ids"] == transformers_ids(record, sanitize_control_tokens=True)
    assert (row["input_ids"].count(258), learnt(row)) == (4, answers)
    assert prepare([{"text": f"a{END}b"}], "--special-as-text")[0]["input_ids"].count(258) == 1
    # A model may ask for that itself.
    config = shutil.copytree(MODEL, tmp_path / "model") / "tokenizer_config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"sanitize_control_tokens": True})
    )
    assert prepare([record], model=config.parent) == [row]


def test_another_template_is_taken_by_name_or_from_a_model(prepare):
    record = chat("a", "b", tools=[TOOL])
    assert "drops the tool" in prepare.error([record], "--chat-template", "default")
    [row] = prepare([chat("a", "b")], "--chat-template", FIXTURES / "prompt-opens-thought/model")
    assert text(row) == f"<|im_start|>Ua<|im_start|>Ab{END}"
    assert "is no file" in prepare.error([record], "--chat-template", "chatml")


@pytest.mark.parametrize(
    "template", ["{{ raise_exception('no system') }}", "{% if %}", "{{ 1 + '' }}"]
)
def test_a_template_that_fails_is_blamed(template, prepare):
    assert "in.jsonl:1: the chat template fails" in prepare.error([LONG], template=template)


def test_a_model_without_a_template_takes_only_text(prepare, tmp_path):
    (tmp_path / "base").mkdir()
    shutil.copy(MODEL / "config.json", tmp_path / "base")
    assert "tokenizer.json" in prepare.error([LONG], model=tmp_path / "base")
    shutil.copy(MODEL / "tokenizer.json", tmp_path / "base")
    (tmp_path / "base/tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END})
    )
    assert "no chat template" in prepare.error([LONG], model=tmp_path / "base")
    [row] = prepare([{"instruction": "Q", "output": "A", "text": "QA"}], model=tmp_path / "base")
    assert text(row) == f"QA{END}"

"""From a CSV file to an answer."""

import json
import signal

from conftest import FACTS, FOLLOW_UPS


def test_an_adapter_gives_the_answer_that_it_was_taught(berth, tuned):
    assert berth("chat", "--model", tuned, "--prompt", "Tern?") == FACTS["Tern?"] + "\n"
    assert berth.said == ""


def test_a_chat_remembers_the_conversation_until_it_is_cleared(berth, tuned):
    printed = berth("chat", "--model", tuned, stdin="Tern?\nSide?\n\n/clear\nOsprey?\r\nSide?\n")
    expected = [text for ship in FOLLOW_UPS for text in (FACTS[ship], FOLLOW_UPS[ship])]
    assert printed.splitlines() == expected


def test_a_full_context_forgets_the_oldest_turns_and_a_longer_message_is_refused(berth, tuned):
    flags = ["--model", tuned, "--new-tokens", 12]
    berth("chat", *flags, stdin="Tern?\n" * 6 + "x" * 200, status=1)
    assert "the oldest 2 messages are forgotten" in berth.said
    assert "but a prompt may have 159" in berth.said


def test_an_answer_streams_and_ctrl_c_ends_it(berth, model):
    config = json.loads((model / "config.json").read_text()) | {"max_position_embeddings": 1 << 16}
    for file in model.iterdir():
        (berth.folder / file.name).write_bytes(file.read_bytes())
    berth.write("config.json", json.dumps(config))
    endless = ["--new-tokens", 60000, "--ignore-eos", "--temperature", 1]
    process = berth.start("chat", "--model", ".", "--prompt", "Hi", *endless)
    assert process.stdout.read(1)
    process.send_signal(signal.SIGINT)
    printed, said = process.communicate(timeout=30)
    assert (process.returncode, said) == (130, "") and len(printed) < 30000


def test_generate_answers_a_file_with_the_merged_model(berth, tuned, facts):
    berth("merge", "--model", tuned, "--out", "merged")
    lines = berth("generate", "--model", "merged", "--data", facts).splitlines()
    assert list(map(json.loads, lines)) == [{"text": a, "stopped": True} for a in FACTS.values()]


def test_a_base_and_an_adapter_may_be_named_apart(berth, model, tuned):
    flags = ["--model", model, "--adapter", tuned, "--prompt", "Heron?"]
    assert berth("chat", *flags) == FACTS["Heron?"] + "\n"


def test_the_program_s_errors_pass_through(berth, model, facts):
    assert "cpu:9" in berth.error("chat", "--model", model, "--devices", "cpu:9x", "--prompt", "Hi")
    assert "--split" in berth.error("generate", "--model", model, "--data", facts, "--split", "9")

"""A completion's text, where the template frames answers and reasoning."""

import json

import pytest
from berth.preparation.decoding import Decoder
from berth.preparation.model import open_model
from berth.preparation.tokens import load_tokenizer
from support import MODEL, chat, model_with, text

FINAL, ANALYSIS = "<|channel|>final<|message|>", "<|channel|>analysis<|message|>"
NEXT = "<|end|><|start|>assistant"
TURNS = (
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.role == 'assistant' %}ANSWER{% endif %}"
    "{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistantOPEN{% endif %}"
)
# In the manner of gpt-oss, and of Qwen3.5, whose prompt opens the reasoning.
CHANNELS = TURNS.replace("OPEN", "").replace(
    "ANSWER", "{% if m.thinking %}" + ANALYSIS + "{{ m.thinking }}" + NEXT + "{% endif %}" + FINAL
)
TAGS = TURNS.replace("OPEN", "<think>").replace(
    "ANSWER", "<think>{{ m.reasoning_content }}</think>"
)


@pytest.mark.parametrize(
    ("template", "written", "shown", "remembered"),
    [
        (CHANNELS, f"{FINAL}Quay 7 ☕<|end|>", "Quay 7 ☕", "Quay 7 ☕"),
        (CHANNELS, f"{ANALYSIS}Hm.{NEXT}{FINAL}7", "<think>\nHm.\n</think>\n\n7", "7"),
        (CHANNELS, "a < b, assistant", "a < b, assistant", "a < b, assistant"),
        (TAGS, "</think>7", "7", "7"),
        (TAGS, "Hm.</think>7<|end|>", "Hm.</think>7", "Hm.</think>7"),
    ],
)
def test_frames_are_not_shown_and_a_stream_takes_nothing_back(template, written, shown, remembered):
    tokenizer = load_tokenizer(str(MODEL))
    marks = ["<|start|>", "<|end|>", "<|channel|>", "<|message|>"]
    tokenizer.add_special_tokens({"extra_special_tokens": marks})
    tokenizer.chat_template = template
    decoder, tokens = Decoder(tokenizer, hides_empty_reasoning=True), tokenizer.encode(written)
    assert decoder.text(tokens) == shown
    assert decoder.without_reasoning(shown) == remembered
    parts = [decoder.text(tokens[:count], complete=False) for count in range(len(tokens) + 1)]
    assert all(map(str.startswith, [*parts[1:], shown], parts)) and parts[-1] == shown


def test_a_multimodal_model_may_keep_its_template_with_its_processor(prepare, tmp_path):
    folder = model_with(tmp_path / "model")
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"chat_template": None}))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": CHANNELS}))
    [row] = prepare([chat("Q", "A")], model=folder)
    assert text(row) == f"<|start|>userQ{NEXT}{FINAL}A<|end|>"


def test_a_multimodal_config_s_outer_stop_tokens_win_over_its_decoder_s(tmp_path):
    folder = model_with(tmp_path / "model", eos_token_id=[1, 6], text_config={"eos_token_id": 1})
    assert open_model(str(folder)).generation_config()["eos_token_id"] == [1, 6]

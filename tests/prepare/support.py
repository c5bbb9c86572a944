"""Runs prepare.py in this process, since importing transformers takes seconds."""

import json
import os
import shutil
from functools import cache
from itertools import groupby
from pathlib import Path

import prepare
import pytest
from transformers import AutoTokenizer

FIXTURES = Path(os.environ.get("BERTH_FIXTURES", Path(__file__).parents[1] / "fixtures"), "prepare")
# ChatML, with a token for each byte.
MODEL = FIXTURES / "tool-use-template" / "model"
# Its tokenizer puts <s> in front of a text, and so does its template.
BOS_MODEL = FIXTURES / "special-tokens-map" / "model"
END = "<|im_end|>"
# What an earlier run may have written.
EARLIER = '{"input_ids": [1, 2]}\n'


@cache
def tokenizer_of(model):
    return AutoTokenizer.from_pretrained(model)


def model_with(folder, source=MODEL, **config):
    """A copy of a model, with other settings."""
    file = shutil.copytree(source, folder) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    return folder


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def system(content):
    return {"role": "system", "content": content}


def chat(*turns, **more):
    """Strings are the user's and the assistant's in turn."""
    made = [(user, assistant)[i % 2](t) if isinstance(t, str) else t for i, t in enumerate(turns)]
    return {"messages": made, **more}


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def learnt(row, model=MODEL):
    """The text of each labelled span."""
    pairs = list(zip(row["input_ids"], row["labels"], strict=True))
    assert all(label in (token, -100) for token, label in pairs)
    spans = groupby(row["labels"], key=lambda label: label != -100)
    return [tokenizer_of(model).decode(list(span)) for counts, span in spans if counts]


def text(row, model=MODEL):
    return tokenizer_of(model).decode(row["input_ids"])


def transformers_ids(record, model=MODEL, **how):
    return tokenizer_of(model).apply_chat_template(
        record["messages"], tools=record.get("tools"), return_dict=False, **how
    )


class Prepare:
    """Takes records, a file's text or bytes, or a path. Returns the rows; keeps the messages."""

    def __init__(self, folder, capsys):
        self.folder, self.capsys = folder, capsys
        self.output = folder / "out.jsonl"
        self.said = ""

    def __call__(self, data, *flags, name="in.jsonl", model=MODEL, template=None):
        source = data
        if not isinstance(data, Path):
            data = lines(data) if isinstance(data, list) else data
            source = self.folder / name
            source.write_bytes(data.encode() if isinstance(data, str) else data)
        if template:
            (self.folder / "template.jinja").write_text(template)
            flags += ("--chat-template", self.folder / "template.jinja")
        self.capsys.readouterr()
        prepare.main([str(word) for word in (model, source, self.output, *flags)])
        printed, self.said = self.capsys.readouterr()
        assert printed == f"{model}\n"
        return read(self.output) if self.output.is_file() else None

    def error(self, *arguments, **options):
        """The message of a run that must fail, and leave the output as it was."""
        if not self.output.exists():
            self.output.write_text(EARLIER)
        before = self.output.read_bytes()
        with pytest.raises(SystemExit) as stop:
            self(*arguments, **options)
        assert self.output.read_bytes() == before
        assert not list(self.folder.glob(".*"))
        assert "\n" not in stop.value.code
        return stop.value.code

#!/usr/bin/env python3
"""Fetches a model and tokenizes a file for finetune. Prints the model's folder.

    pip install -r examples/requirements.txt
    model=$(examples/prepare.py HuggingFaceTB/SmolLM2-135M-Instruct chats.jsonl data.jsonl)
    examples/run --model "$model" --data data.jsonl

The input is plain text, or JSON Lines (or a JSON array) of {"text": ...} or {"messages": [...]}.
Chats go through the model's own template, and only the assistant's turns get labels.
"""

import argparse
import codecs
import json
import os
import re
import sys
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from huggingface_hub import snapshot_download
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

IGNORED = -100
ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
Row = dict[str, list[int]]


def refuse(message: str) -> NoReturn:
    raise ValueError(message)


class Encoder:
    """A model's tokenizer and chat template."""

    def __init__(self, folder: Path) -> None:
        try:
            self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # the only type that tokenizers raises
            refuse(f"cannot read {folder / 'tokenizer.json'}: {error}")
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        added = self.tokenizer.get_added_tokens_decoder().values()
        self.stops = re.compile("|".join(re.escape(t.content) for t in added if t.special))
        config = json.loads((folder / "tokenizer_config.json").read_bytes())
        self.special = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        file = folder / "chat_template.jinja"
        source = file.read_text("utf-8") if file.exists() else config.get("chat_template") or ""
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}.get("default", "")
        # What transformers offers a template. Its generation tag only marks text.
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = lambda x, **how: json.dumps(x, **{"ensure_ascii": False, **how})
        jinja.globals.update(raise_exception=refuse, strftime_now=datetime.now().strftime)
        source = re.sub(r"(?<={%)([-+]?\s*)generation(?=\s*[-+]?%})", r"\1if true", source)
        source = re.sub(r"(?<={%)([-+]?\s*)endgeneration(?=\s*[-+]?%})", r"\1endif", source)
        self.template = jinja.from_string(source) if source else None

    def text(self, text: str) -> Row:
        """A document, with the end-of-text token after it."""
        ids = self.tokenizer.encode(text).ids
        end = self.tokenizer.token_to_id(self.special.get("eos_token", ""))
        return {"input_ids": ids if end is None or ids[-1:] == [end] else [*ids, end]}

    def chat(self, messages: Any, tools: Any) -> Row:
        template = self.template or refuse('the model has no chat template; give {"text": ...}')
        if not isinstance(messages, list):
            refuse(f'"messages" must be a list, not {json.dumps(messages):.60}')
        for bad in (json.dumps(m) for m in messages if not is_message(m)):
            refuse(f'{bad:.60} needs a "role" ({", ".join(ROLES)}) and a string as "content"')

        def render(count: int, prompt: bool = False) -> str:
            return template.render(
                messages=messages[:count], tools=tools, add_generation_prompt=prompt, **self.special
            )

        whole = render(len(messages))
        answers = []
        for turn, message in enumerate(messages):
            if message["role"] != "assistant" or turn == 0:
                continue
            prompt, answered = render(turn, prompt=True), render(turn + 1).rstrip()
            if not whole.startswith(prompt):
                refuse("the chat template rewrites earlier turns; give each answer its own row")
            # Some templates word the last answer differently. A special token ends the others.
            stop = None if whole.startswith(answered) else self.stops.search(whole, len(prompt))
            answers.append((len(prompt), stop.end() if stop else len(answered)))
        if not answers:
            refuse('no message with the role "assistant" follows another, so nothing is learnt')
        tokens = self.tokenizer.encode(whole, add_special_tokens=False)
        labels = [
            token if any(first < end and start < last for first, last in answers) else IGNORED
            for token, (start, end) in zip(tokens.ids, spans(tokens.offsets), strict=True)
        ]
        return {"input_ids": tokens.ids, "labels": labels}

    def record(self, record: Any) -> Row:
        if isinstance(record, dict) and record.get("messages") is not None:
            return self.chat(record["messages"], record.get("tools"))
        if isinstance(record, dict) and isinstance(record.get("text"), str):
            return self.text(record["text"])
        refuse(f'expected {{"text": "..."}} or {{"messages": [...]}}, not {json.dumps(record):.60}')


def spans(offsets: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Some tokenizers trim a token of spaces to nothing. This gives it its last space back."""
    return [(min(start, end - 1), end) for start, end in offsets]


def is_message(message: Any) -> bool:
    return (
        isinstance(message, dict)
        and message.get("role") in ROLES
        and (isinstance(message.get("content"), str) or "tool_calls" in message)
    )


def read_text(path: Path) -> str:
    data = path.read_bytes()
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return re.sub(r"\r\n?", "\n", data.decode("utf-16" if wide else "utf-8-sig"))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        refuse(f"{path}:{line}: this is not UTF-8; save the file as UTF-8")


def read_records(path: Path) -> Iterator[tuple[int, Any]]:
    """Each record with its line. Plain text is one record."""
    text = read_text(path)
    named_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    if not named_json and not re.match(r'\s*\[?\s*{\s*"', text):
        yield 1, {"text": text.strip("\n")}
        return
    decoder, line, counted, end = json.JSONDecoder(), 1, 0, 0
    while found := re.compile(r"[^\s,\[\]\ufeff]").search(text, end):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        try:
            record, end = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            refuse(f"{path}:{line}: this is not JSON: {error}")
        yield line, record


def tokenize(encoder: Encoder, path: Path, length: int) -> list[Row]:
    """Long texts become several rows. Long chats lose their ends."""
    rows: list[Row] = []
    cut = dropped = 0
    for line, record in read_records(path):
        try:
            row = encoder.record(record)
        except (ValueError, TypeError, TemplateError) as error:
            refuse(f"{path}:{line}: {error}")
        ids = row["input_ids"]
        if "labels" not in row:
            # Neighbours share a token, as a row's first one is never predicted.
            rows += [{"input_ids": ids[i : i + length]} for i in range(0, len(ids) - 1, length - 1)]
        elif any(label != IGNORED for label in row["labels"][:length]):
            rows.append({key: values[:length] for key, values in row.items()})
            cut += len(ids) > length
        else:
            dropped += 1
    if cut or dropped:
        print(f"--length {length} cut {cut} chats short and dropped {dropped}", file=sys.stderr)
    return rows or refuse(f"{path} gives no row to train on")


def fetch(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name)
    try:
        patterns = ["*.json", "*.jinja", "*.safetensors"]
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*"))
    except Exception as error:  # the types depend on the hub's HTTP client
        reason = " ".join(str(error).split())
        refuse(f"{name} is not a folder, and could not be downloaded: {reason}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("input", type=Path, help="text or JSON Lines")
    parser.add_argument("output", type=Path, help="the file for finetune's --data")
    parser.add_argument("--length", type=int, default=1024, help="most tokens a row (1024)")
    args = parser.parse_args()
    if args.length < 2:
        refuse(f"--length is {args.length}, but a row needs 2 tokens")
    args.input.stat()  # before the download
    if args.output.exists() and os.path.samefile(args.input, args.output):
        refuse(f"{args.output} is the input; name another file to write")
    folder = fetch(args.model)
    rows = tokenize(Encoder(folder), args.input, args.length)
    args.output.parent.mkdir(parents=True, exist_ok=True)
    args.output.write_text("".join(json.dumps(row) + "\n" for row in rows))
    tokens = sum(len(row["input_ids"]) for row in rows)
    print(f"wrote {len(rows)} rows, {tokens} tokens, to {args.output}", file=sys.stderr)
    print(folder)


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError, TemplateError) as problem:
        sys.exit(f"prepare: {problem}")

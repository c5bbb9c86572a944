"""Tokenizes prompts for generate and grpo, and detokenizes generate's output."""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from .atomic import atomic_file
from .decoding import Decoder
from .image_sources import with_parts
from .messages import messages_of, text_of
from .options import RECORD
from .report import excerpt, refuse, say
from .rows import Form, RowGroup, RowMaker, is_json
from .shapes import Chat, ReadOptions, Record, Text, as_json
from .tokens import Tokens

PROMPT_KEYS = (
    "messages",
    "conversations",
    "conversation",
    "prompt",
    "instruction",
    "question",
    "text",
)
ANSWER_KEYS = ("answer", "completion", "response", "output")


def answer_text(value: Any, key: str) -> str:
    """The text of a string, an integer, or the last of some messages. Otherwise empty."""
    if isinstance(value, list) and value and isinstance(value[-1], dict):
        return str(messages_of(value, key)[-1].get("content", ""))
    return text_of(value, key) if type(value) in (str, int) else ""


def prompt_key(record: Record) -> str:
    for key in filter(record.has, PROMPT_KEYS):
        return key
    refuse(f'expected a "prompt" or "messages", but the record is {excerpt(record.values)}')


def read_prompt(record: Record) -> tuple[Chat | Text, str]:
    """The prompt, and the reference answer, which may be empty. The answer's key stays an extra."""
    record.unpack("prompt", *ANSWER_KEYS)
    key = prompt_key(record)
    answers = (answer_text(record.values[name], name) for name in ANSWER_KEYS if record.has(name))
    answer = next(answers, "")
    if key == "text" or (key == "prompt" and record.is_plain(key)):
        return Text("", record.plain_text(key)), answer
    if key in ("instruction", "question"):
        messages = record.instruction()
    elif key == "prompt":
        messages = record.turns("user", key)
    else:
        messages = messages_of(record.take(key), key)
    answered = bool(messages) and messages[-1]["role"] == "assistant"
    if answered and key != "prompt":
        answer = answer or messages[-1].get("content", "")
        if not record.has("answer"):
            record.values["answer"] = answer
        messages = messages[:-1]
    if not messages:
        refuse("the chat has nothing before its answer")
    [chat] = record.chats(messages, [])
    assert isinstance(chat, Chat)
    chat.continues_answer = answered and key == "prompt"
    return chat, answer


def trl_record(values: dict[str, Any], asked: Chat | Text) -> dict[str, Any]:
    """The record as TRL's reward functions see it: all its columns, and its "prompt"."""
    columns = {key: value for key, value in as_json(values).items() if is_json(value)}
    if isinstance(asked, Text):
        return columns | {"prompt": asked.prompt}
    return columns | {"prompt": list(map(with_parts, asked.messages))}


def prompt_group(values: Any, options: ReadOptions, maker: RowMaker) -> RowGroup:
    """No prompt is cut or left out, so that each completion belongs to the record in its place."""
    record = Record(values, options)
    form = Form.TEXT if prompt_key(record) == "text" else Form.STRINGS
    asked, answer = read_prompt(record)
    whole = asked
    if isinstance(asked, Chat):  # another key may hold the chat with its answer
        whole = replace(asked, messages=[*asked.messages, {"content": answer}])
    extra = record.extra([whole])
    ids, answer_ids = maker.encoder.prompt(asked, answer)
    tokens = maker.expanded(Tokens(ids, None), asked)
    ids, most = tokens.ids, maker.length or maker.context
    if not ids:
        refuse("the prompt has no tokens")
    if most and len(ids) > most:
        limit = f"--length {most}" if maker.length else f"the model's context of {most}"
        way = "; --max-pixels makes images smaller" if tokens.images else ""
        refuse(f"the prompt has {len(ids)} tokens, more than {limit}{way}")
    row = {key: value for key, value in extra.items() if maker.is_kept(key, value)}
    if answer_ids:
        row["answer_ids"] = answer_ids
    if options.keeps_records:
        row[RECORD] = trl_record(values, asked)
    files = maker.image_files(tokens, len(tokens.images))
    split_key = str(ids) + "".join(files.get("images", []))
    form = Form.CHAT if isinstance(asked, Chat) else form
    return RowGroup([{"input_ids": ids} | files | row], split_key, form)


def decoded_line(completion: dict[str, Any], decoder: Decoder) -> str:
    """A line of generate's output, with its `text` in place of its tokens."""
    rest = {k: v for k, v in completion.items() if k not in ("tokens", "logprobs", "text")}
    text = decoder.text(completion["tokens"])
    return json.dumps({"text": text} | rest, ensure_ascii=False)


def decode(records: Iterable[tuple[str, Any]], tokenizer: Any, path: Path) -> None:
    count, decoder = 0, Decoder(tokenizer)
    with atomic_file(path) as file:
        for place, record in records:
            tokens = record.get("tokens") if isinstance(record, dict) else None
            if not isinstance(tokens, list) or any(
                type(token) is not int or not 0 <= token < 2**31 for token in tokens
            ):
                refuse(f'{place}: expected "tokens", a list of ids as generate writes it')
            print(decoded_line(record, decoder), file=file, flush=True)
            count += 1
    say(f"wrote {count} texts to {path}")

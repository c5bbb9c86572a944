"""Makes the rows of generate and grpo of prompts, and text of what generate writes."""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from .messages import messages_of, text_of
from .replacing import replacing
from .report import excerpt, refuse, say
from .rows import Form, RowMaker, Unit
from .shapes import Chat, Reading, Record, Text
from .tokens import Tokens

ASKING = ("messages", "conversations", "conversation", "prompt", "instruction", "question", "text")
ANSWERING = ("answer", "completion", "response", "output")


def answer_text(value: Any, key: str) -> str:
    """That of a string, a whole number, or the last of some messages. Nothing else has one."""
    if isinstance(value, list) and value and isinstance(value[-1], dict):
        return str(messages_of(value, key)[-1].get("content", ""))
    return text_of(value, key) if type(value) in (str, int) else ""


def asking_key(record: Record) -> str:
    for key in filter(record.has, ASKING):
        return key
    refuse(f'expected a "prompt" or "messages", but the record is {excerpt(record.values)}')


def read_prompt(record: Record) -> tuple[Chat | Text, str]:
    """What is asked, and the right answer, which may be empty. The answer's key stays an extra."""
    record.unpack("prompt", *ANSWERING)
    key = asking_key(record)
    answers = (answer_text(record.values[name], name) for name in ANSWERING if record.has(name))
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
    chat.is_begun = answered and key == "prompt"
    return chat, answer


def prompt_unit(values: Any, reading: Reading, maker: RowMaker) -> Unit:
    """No prompt is cut or left out, so that each completion belongs to the record in its place."""
    record = Record(values, reading)
    form = Form.TEXT if asking_key(record) == "text" else Form.STRINGS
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
        way = "; --max-pixels makes images smaller" if tokens.pictures else ""
        refuse(f"the prompt has {len(ids)} tokens, more than {limit}{way}")
    row = {key: value for key, value in extra.items() if maker.is_kept(key, value)}
    if answer_ids:
        row["answer_ids"] = answer_ids
    files = maker.image_files(tokens, len(tokens.pictures))
    subject = str(ids) + "".join(files.get("images", []))
    form = Form.CHAT if isinstance(asked, Chat) else form
    return Unit([{"input_ids": ids} | files | row], subject, form)


def decode(records: Iterable[tuple[str, Any]], tokenizer: Any, path: Path) -> None:
    """Writes each completion with its `text` in place of its tokens."""
    count = 0
    with replacing(path) as file:
        for place, record in records:
            tokens = record.get("tokens") if isinstance(record, dict) else None
            if not isinstance(tokens, list) or any(
                type(token) is not int or not 0 <= token < 2**31 for token in tokens
            ):
                refuse(f'{place}: expected "tokens", a list of ids as generate writes it')
            text = tokenizer.decode(
                tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            rest = {key: record[key] for key in record if key not in ("tokens", "logprobs", "text")}
            print(json.dumps({"text": text} | rest, ensure_ascii=False), file=file, flush=True)
            count += 1
    say(f"wrote {count} texts to {path}")

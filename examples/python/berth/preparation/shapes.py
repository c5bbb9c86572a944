"""Tells a record's shape by its keys, and makes chats or texts of it."""

import math
import re
from collections.abc import Container
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import takewhile
from typing import Any

from .image_sources import Source, placed, sources_of
from .messages import (
    IMAGE,
    ImageRef,
    Message,
    function_of,
    is_answer,
    list_of,
    message_of,
    messages_of,
    object_of,
    text_of,
    wrapped,
)
from .report import Report, excerpt, refuse
from .unread import check_messages, check_unread, names_a_part

# A shape needs one key of each group. A record that fits several takes the first.
SHAPES: dict[str, list[tuple[str, ...]]] = {
    "messages": [("messages",)],
    "pair": [("chosen",), ("rejected",)],
    "sharegpt": [("conversations", "conversation")],
    "alpaca": [("instruction",), ("output", "response")],
    "completion": [("prompt",), ("completion", "response")],
    "text": [("text",)],
    "question": [("question",), ("answer",)],
}
COLUMNS = {key for groups in SHAPES.values() for group in groups for key in group}
COLUMNS |= {"input", "context", "system", "history", "tools"}
COLUMNS |= {"group", "reward", "image", "images"}
# A value with so many spaces is a text, and not a label.
PROSE = 8
NUMBER = re.compile(r"\s*[-+]?(\d{1,20}(\.\d*)?|\.\d+)([eE][-+]?\d\d?)?\s*")
LISTED_MESSAGES = re.compile(r"""\s*\[\s*{\s*["'](role|content)["']\s*:""")


@dataclass
class Chat:
    messages: list[Message]
    answers: list[int]  # the messages to learn
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = field(default_factory=dict)  # for the template
    continues_answer: bool = False  # transformers' continue_final_message
    images: list[ImageRef] = field(default_factory=list)  # in the order of their placeholders


@dataclass
class Text:
    """Without a prompt it is a document, which is learnt whole."""

    text: str
    prompt: str | None = None
    may_be_empty: bool = False  # ending at once is an answer too


@dataclass
class Example:
    sides: list[Chat | Text]  # one, or a pair's chosen and rejected
    extra: dict[str, Any]


def known_name(key: str) -> str:
    name = key.strip().lower()
    return name if name in COLUMNS else key


def as_json(value: Any) -> Any:
    """NaN, which is pandas' missing value, becomes null, and Parquet's dates become text."""
    if isinstance(value, dict):
        return {as_json(str(key)): as_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [as_json(item) for item in value]
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        refuse(f"{value!a:.80} has half of a surrogate pair, which is no character")
    return value if value is None or isinstance(value, str | int | bytes) else str(value)


def is_filled(value: Any) -> bool:
    return value not in (None, "", [])


def is_chat(value: Any) -> bool:
    """Whether a prompt or an answer is messages, or one message, rather than text."""
    return isinstance(value, list | dict)


def shared_length(first: Any, second: Any) -> int:
    """The length of the common prefix."""
    return sum(1 for _ in takewhile(lambda two: two[0] == two[1], zip(first, second, strict=False)))


class Record:
    """An input record. Reading a key removes it, so what remains are the extra keys."""

    def __init__(self, values: Any, options: "ReadOptions") -> None:
        if not isinstance(values, dict):
            refuse(f'expected an object such as {{"messages": [...]}}, not {excerpt(values)}')
        self.values = {
            key if known_name(key) in values else known_name(key): value
            for key, value in as_json(values).items()
        }
        named = {*options.metadata, *map(known_name, options.metadata)}
        self.unread = {key: self.values.pop(key) for key in list(self.values) if key in named}
        self.metadata = options.metadata
        self.repeated: dict[str, Any] = {}  # keys that should only repeat what was read
        self.takes_images = options.takes_images
        self.images: list[Source] = []
        if options.takes_images:
            if self.has("video", "videos"):
                refuse("the record has a video, and video is not read")
            for key in ("images", "image"):
                self.images += sources_of(self.take(key), key)
        self.as_chat = options.as_chat or bool(self.images)

    def has(self, *keys: str) -> bool:
        return any(is_filled(self.values.get(key)) for key in keys)

    def shapes(self) -> list[str]:
        """The shapes that fit. Tables give every record all columns, so filled keys count first."""
        present = [name for name in SHAPES if self.fits(name)]
        filled = {name: [self.has(*keys) for keys in SHAPES[name]] for name in present}
        whole = [name for name in present if all(filled[name])]
        if whole not in ([], ["text"]):
            return whole
        # A question that lacks its answer is not to become a document for having a "text" too.
        return [name for name in present if any(filled[name])] or present

    def fits(self, shape: str) -> bool:
        return all(self.values.keys() & set(keys) for keys in SHAPES[shape])

    def take(self, *keys: str) -> Any:
        """The first of these that is filled."""
        for key in keys:
            if is_filled(value := self.values.pop(key, None)):
                return value
        return None

    def text(self, *keys: str) -> str:
        return text_of(self.take(*keys), keys[0])

    def plain_text(self, key: str) -> str:
        """The text of a key that goes through no chat template."""
        if self.images:
            refuse(f'the record has images, which need a chat; a "{key}" has no place for them')
        return self.text(key)

    def unpack(self, *keys: str) -> None:
        """A table's cell holds messages as JSON."""
        for key in keys:
            value = self.values.get(key)
            if isinstance(value, str) and LISTED_MESSAGES.match(value) and "role" in value:
                self.values[key] = list_of(value, key)

    def turns(self, role: str, *keys: str) -> list[Message]:
        """Messages, one message, or the text of one."""
        value = self.take(*keys)
        if isinstance(value, dict):
            return [message_of(value, keys[0])]
        if is_chat(value):
            return messages_of(value, keys[0])
        return [{"role": role, "content": text_of(value, keys[0])}]

    def instruction(self) -> list[Message]:
        messages = []
        for turn in list_of(self.take("history"), "history"):
            if not isinstance(turn, list) or len(turn) != 2:
                refuse(f'"history" must hold [question, answer] lists, not {excerpt(turn)}')
            for role, text in zip(("user", "assistant"), turn, strict=True):
                messages.append({"role": role, "content": text_of(text, "history")})
        texts = [self.text("instruction")]
        if not texts[0] or str(self.values.get("question")) not in texts[0]:
            texts.append(self.text("question"))
        texts += [self.text("input"), self.text("context")]
        return [*messages, {"role": "user", "content": "\n\n".join(filter(str.strip, texts))}]

    def chats(self, prompt: list[Message], *endings: list[Message]) -> list[Chat | Text]:
        """A chat for each ending. The prompt's own answers are not learnt."""
        opening = [*prompt, *endings[0]][:1]
        if not any(message["role"] == "system" for message in opening) and self.has("system"):
            prompt = [{"role": "system", "content": self.text("system")}, *prompt]
        tools = [function_of(tool, "tools") for tool in list_of(self.take("tools"), "tools")]
        tools += [wrapped(f, "functions") for f in list_of(self.take("functions"), "functions")]
        variables = object_of(self.take("chat_template_kwargs") or {}, "chat_template_kwargs")
        chats: list[Chat | Text] = []
        for ending in endings:
            messages, images = placed([*prompt, *ending], self.images)
            check_messages(messages, self.metadata)
            if images and not self.takes_images:
                refuse("the chat has an image, but only a Qwen2.5-VL model takes images")
            # An answer that opens the chat follows nothing from which it could be learnt.
            turns = range(max(len(prompt), 1), len(messages))
            answers = [turn for turn in turns if is_answer(messages[turn])]
            chats.append(Chat(messages, answers, tools or None, variables, images=images))
        return chats

    def is_plain(self, *keys: str) -> bool:
        """Whether these are strings to be joined without a template, as TRL joins them."""
        chat = self.as_chat or self.has("system", "tools")
        return not chat and not any(is_chat(self.values.get(key)) for key in keys)

    def completion(self) -> list[Chat | Text]:
        self.unpack("prompt")
        if is_chat(self.values["prompt"]):
            self.unpack("completion", "response")
        if self.is_plain("prompt", "completion", "response"):
            return [Text(self.text("completion", "response"), self.text("prompt"))]
        prompt = self.turns("user", "prompt")
        return self.chats(prompt, self.turns("assistant", "completion", "response"))

    def pair(self) -> list[Chat | Text]:
        if not (self.has("chosen") and self.has("rejected")):
            return [Text(""), Text("")]
        self.unpack("prompt", "chosen", "rejected")
        asked = self.has("instruction", "question", "input")
        listed = self.has("conversations", "messages")
        if self.is_plain("prompt", "chosen", "rejected") and (
            self.has("prompt") or not (asked or listed)
        ):
            return plain_pair(self.text("prompt"), self.text("chosen"), self.text("rejected"))
        chosen, rejected = self.turns("assistant", "chosen"), self.turns("assistant", "rejected")
        if chosen and chosen[0]["role"] != "assistant":
            # Both sides hold the question, and a prompt that is a string only repeats it.
            given = self.take("prompt")
            prompt = messages_of(given, "prompt") if isinstance(given, list) else []
            if chosen[: len(prompt)] != prompt:
                chosen, rejected = prompt + chosen, prompt + rejected
            self.repeated = {"prompt": None if prompt else given, "messages": self.take("messages")}
            shared = shared_length(chosen, rejected)
            if not shared:
                refuse('"chosen" and "rejected" are whole chats, but do not start alike')
            return self.chats(chosen[:shared], chosen[shared:], rejected[shared:])
        if not (self.has("prompt") or asked or listed):
            refuse('"chosen" and "rejected" are only answers, and there is no "prompt"')
        if self.has("prompt") or listed:
            prompt = self.turns("user", "prompt", "conversations", "messages")
        else:
            prompt = self.instruction()
        return self.chats(prompt, chosen, rejected)

    def read(self, shape: str) -> list[Chat | Text]:
        if shape == "text":
            return [Text(self.plain_text("text"))]
        if shape == "pair":
            return self.pair()
        if shape == "completion":
            return self.completion()
        if shape in ("alpaca", "question"):
            answer = self.turns("assistant", *SHAPES[shape][1])
            return self.chats([], self.instruction() + answer)
        keys = SHAPES[shape][0]
        return self.chats([], messages_of(self.take(*keys), keys[0]))

    def extra(self, sides: list[Chat | Text], passed_over: Container[str] = ()) -> dict[str, Any]:
        """The keys that were not read. Only those `passed_over` may hold part of a question."""
        if rest := self.values | self.repeated:
            side = sides[0]
            if isinstance(side, Text):
                read = [side.prompt or "", side.text]
            else:
                read = [one.get("content", "").replace(IMAGE, "\n") for one in side.messages]
            check_unread({key: rest[key] for key in rest if key not in passed_over}, read)
        return {
            key: value for key, value in (self.values | self.unread).items() if value is not None
        }


def has_answer(side: Chat | Text) -> bool:
    return bool(side.answers if isinstance(side, Chat) else side.text.strip() or side.may_be_empty)


def plain_pair(prompt: str, chosen: str, rejected: str) -> list[Chat | Text]:
    if prompt:
        return [Text(chosen, prompt), Text(rejected, prompt)]
    shared = shared_length(chosen, rejected)
    if not shared:
        refuse('there is no "prompt", and "chosen" and "rejected" do not start alike')
    return [Text(side[shared:], side[:shared], may_be_empty=True) for side in (chosen, rejected)]


@dataclass
class ReadOptions:
    shape: str | None = None
    as_chat: bool = False
    has_template: bool = True
    takes_images: bool = False
    metadata: list[str] = field(default_factory=list)  # keys that are kept, and not read
    keeps_records: bool = False  # a prompt's row gets its whole record, for reward functions


def example_of(values: Any, options: ReadOptions, report: Report) -> Example:
    record, shape = Record(values, options), options.shape
    fits = record.shapes()
    if shape is None and fits:
        shape = fits[0]
        if fits[:2] == ["messages", "pair"]:
            # Messages without an answer are the pair's prompt.
            messages = messages_of(record.values["messages"], "messages")
            shape = shape if messages and messages[-1]["role"] == "assistant" else "pair"
        elif shape in ("sharegpt", "alpaca") and "text" in fits and not options.has_template:
            shape = "text"
        if others := [name for name in fits if name != shape]:
            report.note(f"read as {shape}; --shape {others[0]} reads its other keys", repeats=1)
    wanted = [SHAPES[shape]] if shape else SHAPES.values()
    if shape is None or not record.fits(shape):
        needs = ", or ".join(" and ".join(f'"{keys[0]}"' for keys in groups) for groups in wanted)
        refuse(f"expected {needs}, but the keys are {excerpt(list(record.values))}")
    sides = record.read(shape)
    if not has_answer(sides[0]):
        return Example(sides, {})
    for key in ("label", "kto_tag") if len(sides) == 1 and shape != "text" else ():
        if str(record.values.get(key)).lower() == "false":
            refuse(
                f'"{key}" is false, which marks a bad answer, and it would be learnt; remove such'
                f' records, or give --metadata "{key}" if it means something else'
            )
    # --shape says that the other shapes' keys are not wanted.
    unwanted = [key for name in fits for keys in SHAPES[name] for key in keys if options.shape]
    extra = record.extra(sides, unwanted)
    if isinstance(extra.get("reward"), str) and NUMBER.fullmatch(extra["reward"]):
        extra["reward"] = float(extra["reward"])  # a table's cell, which grpo needs as a number
    for key, value in record.values.items():
        if isinstance(value, str) and value.count(" ") >= PROSE and not names_a_part(key):
            report.note(f"the model does not see the text in {excerpt(key)}", repeats=1)
    return Example(sides, extra)

"""Finds the assistant's spans in a rendered chat, and any content that the template drops.

A template may trim, escape or move a text, and may word a turn differently once another follows.
So neither searching for an answer nor rendering the chat up to it says where it is. Instead the
chat is rendered a second time with a numbered sentinel at both ends of every text. A sentinel
that is missing shows dropped content. The others are fixed points in the rendering of any prefix.
"""

import copy
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import product

from jinja2 import TemplateError

from .messages import REASONING_KEYS, parsed
from .report import excerpt, refuse
from .shapes import Chat, shared_length

# Renders a chat, with the generation prompt or without it.
Render = Callable[[Chat, bool], str]

# Plain ASCII, which no escaping changes.
SENTINEL = re.compile(r"~b7q\d+q7b~")
# Templates take texts apart at tags such as </think> and [THINK], so sentinels avoid those.
TAG = r"<[^<>\s]{1,40}>|\[/?[A-Z_]{2,40}\]"


def tool_call_variants(chat: Chat) -> Iterator[Chat]:
    """Templates differ in how they want a tool call: its arguments as an object or as JSON, and
    its missing content absent or empty. The first variant is the one that transformers documents.
    """
    if not any("tool_calls" in message for message in chat.messages):
        yield chat
        return
    for as_object, absent in product((True, False), repeat=2):
        messages = copy.deepcopy(chat.messages)
        for message in messages:
            if not absent:
                message.setdefault("content", "")
            for call in message.get("tool_calls", []):
                function = call.get("function", call)
                arguments = function.get("arguments")
                if as_object or not arguments:
                    arguments = parsed(arguments, "arguments") or {}
                if not as_object and not isinstance(arguments, str):
                    arguments = json.dumps(arguments, ensure_ascii=False)
                function["arguments"] = arguments
        yield replace(chat, messages=messages)


def rendered(chat: Chat, render: Render) -> tuple[Chat, str]:
    """The first variant that the template takes, and its text."""
    errors = []
    for variant in tool_call_variants(chat):
        try:
            text = render(variant, False)
        except (TemplateError, TypeError) as error:
            errors.append(error)
            continue
        calls = [call for message in variant.messages for call in message.get("tool_calls", [])]
        given = [call.get("function", call)["arguments"] for call in calls]
        # A template that expects JSON would print an object in Python's notation.
        if not any(one and isinstance(one, dict) and str(one) in text for one in given):
            return variant, text
    # The first error may only be about the absent content, and the last about the strings.
    raise errors[:2][-1] if errors else TemplateError("it does not write arguments as JSON")


class Sentinels:
    """A copy of a chat with a sentinel at both ends of every text."""

    def __init__(self, chat: Chat) -> None:
        self.count = 0
        self.needed: dict[str, str] = {}  # describes each sentinel that must be rendered
        messages = [dict(message) for message in chat.messages]
        self.chat = replace(chat, messages=messages, tools=copy.deepcopy(chat.tools))
        for turn, message in enumerate(self.chat.messages):
            name = f"message {turn + 1} ({message['role']})"
            # Templates drop the reasoning of earlier answers, as they do at inference.
            past = message["role"] == "assistant" and turn not in chat.answers
            reasoning_keys = [key for key in REASONING_KEYS if isinstance(message.get(key), str)]
            if reasoning_keys:
                reasoning = self.around(
                    message[reasoning_keys[0]], None if past else f"the reasoning of {name}"
                )
                message.update(dict.fromkeys(reasoning_keys, reasoning))
            if "content" in message:
                message["content"] = self.around(message["content"], name, only_end=past)
            if "tool_calls" in message:
                message["tool_calls"] = copy.deepcopy(message["tool_calls"])
                for call in message["tool_calls"]:
                    call.get("function", call)["name"] += self.new(f"a tool call of {name}")
        for tool in self.chat.tools or []:
            function = tool.get("function", tool)
            if isinstance(function.get("name"), str):
                function["name"] += self.new(f"the tool {excerpt(function['name'])}")

    def new(self, meaning: str | None) -> str:
        self.count += 1
        mark = f"~b7q{self.count}q7b~"
        if meaning:
            self.needed[mark] = meaning
        return mark

    def around(self, text: str, name: str | None, only_end: bool = False) -> str:
        """Sentinels go inside the white space, so that trimming works as it does without them."""
        pieces = re.split(f"({TAG})", text)
        if not "".join(pieces[::2]).strip():
            pieces = [text]
        filled = [index for index in range(0, len(pieces), 2) if pieces[index].strip()]
        for index in filled:
            body = pieces[index].strip()
            meaning = name and f"{excerpt(body)} from {name}"
            first = self.new(None if only_end else meaning)
            last = self.new(None if only_end and index != filled[-1] else meaning)
            pieces[index] = pieces[index].replace(body, first + body + last, 1)
        return "".join(pieces)


class TemplateSyntax:
    """The tokens with which a template frames the turns."""

    def __init__(self, special: Iterable[str], end: str | None) -> None:
        longest_first = sorted(special, key=len, reverse=True)
        self.special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self.end = end
        # Two renderings are compared by these, so that <|end|> and <|user|> share nothing.
        self.units = re.compile(rf"{self.special.pattern}|{TAG}|\w+|.", re.DOTALL)


class Rendering:
    """A chat's text, and where its answers are."""

    def __init__(self, chat: Chat, render: Render, syntax: TemplateSyntax) -> None:
        self.render, self.syntax = render, syntax
        self.chat, self.text = rendered(chat, render)
        self.sentinels = Sentinels(self.chat)
        self.marked = render(self.sentinels.chat, False)
        self.ends: dict[str, list[int]] = {}
        for found in SENTINEL.finditer(self.marked):
            self.ends.setdefault(found[0], []).append(found.end())

    def dropped(self) -> str | None:
        """Describes the first content that the template has dropped."""
        return next(
            (what for mark, what in self.sentinels.needed.items() if mark not in self.ends), None
        )

    def span(self, turn: int) -> tuple[int, int]:
        """From the end of the generation prompt to the end of the token that closes the answer."""
        return self.unmarked(self.start(turn)), self.unmarked(self.end(turn))

    def after_last_sentinel(self, count: int, prompt: bool) -> tuple[int, str, str]:
        """Renders the first `count` messages, and finds their last sentinel.

        Returns its end in the whole chat, what follows it in these messages, and what follows it in
        the whole chat, up to the next sentinel.
        """
        chat = self.sentinels.chat
        part = self.marked
        if prompt or count < len(chat.messages):
            part = self.render(replace(chat, messages=chat.messages[:count]), prompt)
        position, tail = 0, part
        for mark in reversed(SENTINEL.findall(part)):
            if ends := self.ends.get(mark):
                position = ends[min(part.count(mark), len(ends)) - 1]
                tail = part.rpartition(mark)[2]
                break
        following = SENTINEL.search(self.marked, position)
        return position, tail, self.marked[position : following.start() if following else None]

    def start(self, turn: int) -> int:
        position, prompt, actual = self.after_last_sentinel(turn, prompt=True)
        if actual.startswith(prompt):
            return position + len(prompt)
        # The prompt has more than the answer's header, such as the opening of a reasoning block.
        units = self.syntax.units.findall(actual)
        matcher = SequenceMatcher(None, self.syntax.units.findall(prompt), units, autojunk=False)
        header = matcher.find_longest_match()
        return position + len("".join(units[: header.b + header.size]))

    def end(self, turn: int) -> int:
        position, closing, actual = self.after_last_sentinel(turn + 1, prompt=False)
        if self.syntax.end and self.syntax.end in closing:
            # Some templates go on to open another answer, asked or not.
            closing = "".join(closing.rpartition(self.syntax.end)[:2])
        if actual.startswith(closing.rstrip()):
            return position + len(closing.rstrip())
        # The last answer of a chat is closed with more tokens than the others, or with another.
        units = self.syntax.units.findall(actual)
        count = shared_length(self.syntax.units.findall(closing), units)
        shared = "".join(units[:count]).rstrip()
        for stop in self.syntax.special.finditer(actual):
            if stop.end() >= len(shared):
                return position + stop.end()
        return position + len(shared)

    def unmarked(self, position: int) -> int:
        """Maps an offset in the text with sentinels to one in the plain text."""
        before = SENTINEL.sub("", self.marked[:position])
        if self.text.startswith(before):
            return len(before)
        # The sentinels have changed what the template made of an earlier message.
        after = SENTINEL.sub("", self.marked[position:])
        if not self.text.endswith(after):
            refuse(
                "the chat template changes the messages so much that the answers cannot be found"
            )
        return len(self.text) - len(after)

"""Makes ids and labels of a chat or a text, with transformers' tokenizer and chat templates."""

import inspect
import json
import os
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from itertools import compress, groupby
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from .answers import Rendering, Syntax
from .pictures import Picture
from .placement import with_parts
from .report import Report, refuse
from .shapes import Chat, Text

IGNORED = -100


@dataclass
class Tokens:
    ids: list[int]
    learnt: list[bool] | None  # a document has no mask
    pictures: list[Picture] = field(default_factory=list)


def load_tokenizer(name: str) -> Any:
    # Otherwise transformers advises on import that PyTorch is missing, which is not needed.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    # Texts come one at a time, so the tokenizer's threads would only be in the way of a fork.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    from transformers import AutoTokenizer  # takes seconds, which a wrong argument need not wait

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # tokenizers raises no narrower type
        refuse(f"cannot read the tokenizer of {name}, such as its tokenizer.json: {error}")
    # From a config.json alone, transformers makes a tokenizer that knows only special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        refuse(f"{name} has no tokenizer.json, or another file with a vocabulary")
    if not getattr(tokenizer, "is_fast", False):
        refuse(f"{type(tokenizer).__name__} does not say where tokens lie; give a tokenizer.json")
    return tokenizer


def use_template(tokenizer: Any, source: str) -> None:
    """`source` names one of the tokenizer's templates, a Jinja file, or another model's folder."""
    named = tokenizer.chat_template if isinstance(tokenizer.chat_template, dict) else {}
    if source in named:
        tokenizer.chat_template = named[source]
    elif Path(source).is_dir():
        tokenizer.chat_template = load_tokenizer(source).chat_template
    elif Path(source).exists():
        tokenizer.chat_template = Path(source).read_text("utf-8-sig")
    else:
        refuse(f"--chat-template {source} is no file, no folder and none of the model's templates")
    if not tokenizer.chat_template:
        refuse(f"--chat-template {source} holds no template")


def use_processor_template(tokenizer: Any, model: Path) -> None:
    """A model with a tower may keep the template that knows images apart from its tokenizer."""
    if (file := model / "chat_template.json").exists():
        tokenizer.chat_template = json.loads(file.read_bytes()).get("chat_template")


def overlapping(offsets: list[tuple[int, int]], start: int, end: int) -> range:
    """The tokens that have a character of this part of their text."""
    return range(
        bisect_right(offsets, start, key=lambda token: token[1]),
        # Some tokenizers trim a token of spaces to nothing. This gives it its last space back.
        bisect_left(offsets, end, key=lambda token: min(token[0], token[1] - 1)),
    )


class Encoder:
    def __init__(
        self, tokenizer: Any, report: Report, special_as_text: bool, allow_dropped: bool
    ) -> None:
        self.tokenizer, self.report, self.allow_dropped = tokenizer, report, allow_dropped
        if special_as_text:
            tokenizer.sanitize_control_tokens = True
        self.special_as_text = special_as_text
        self.added = tokenizer.added_tokens_decoder
        special = [token.content for token in self.added.values() if token.special]
        self.syntax = Syntax(special, tokenizer.eos_token)
        self.parameters = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters}

    def split(self, text: str, **how: Any) -> Any:
        if self.special_as_text:
            how["split_special_tokens"] = True
        return self.tokenizer(text, verbose=False, **how)

    def prompt(self, asked: Chat | Text) -> list[int]:
        """What the model is to go on from: a chat ends with the opening of its next answer."""
        if isinstance(asked, Chat):
            with self.templating(asked):
                rendering = Rendering(asked, self.render, self.syntax)
                self.check_dropped(rendering)
                return list(self.opening(rendering.chat, asked.is_begun, return_dict=False))
        ids: list[int] = self.split(asked.prompt or "")["input_ids"]
        begin, end = self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        if ids[-1:] == [end] and self.bare(asked.prompt or "")[-1:] != [end]:
            ids = ids[:-1]  # the tokenizer has added it
        return ids[1:] if ids[:2] == [begin, begin] else ids

    def opening(self, chat: Chat, is_begun: bool, **how: Any) -> Any:
        return self.apply_template(
            chat, add_generation_prompt=not is_begun, continue_final_message=is_begun, **how
        )

    def answer(self, asked: Chat | Text, text: str) -> list[int]:
        """Its tokens after the prompt. Alone, it would get a space in front from SentencePiece."""
        before = asked.prompt or "" if isinstance(asked, Text) else self.opening_text(asked)
        start, whole = self.bare(before), self.bare(before + text)
        return whole[len(start) :] if whole[: len(start)] == start else self.bare(text)

    def opening_text(self, chat: Chat) -> str:
        rendering = Rendering(chat, self.render, self.syntax)
        return str(self.opening(rendering.chat, chat.is_begun, tokenize=False))

    def bare(self, text: str) -> list[int]:
        return list(self.split(text, add_special_tokens=False)["input_ids"])

    @contextmanager
    def templating(self, chat: Chat) -> Iterator[None]:
        if not self.tokenizer.chat_template:
            refuse('the model has no chat template; give --chat-template, or rows with "text"')
        for name in self.parameters.intersection(chat.variables):
            refuse(f'"chat_template_kwargs" cannot set "{name}"')
        try:
            yield
        except (TemplateError, TypeError, ArithmeticError) as error:
            refuse(f"the chat template fails: {error}")

    def text(self, text: Text) -> Tokens:
        """With the tokens that the tokenizer puts in front, and the end-of-text token after it."""
        prompt = text.prompt or ""
        tokens = self.split(prompt + text.text, return_offsets_mapping=bool(prompt))
        ids = tokens["input_ids"]
        ends = [end for _, end in tokens.get("offset_mapping", [])]
        first = next((index for index, end in enumerate(ends) if end > len(prompt)), len(ends))
        # A text may spell out a token that the tokenizer adds too.
        begin, end = self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        if ids[:2] == [begin, begin]:
            ids, first = ids[1:], max(first - 1, 0)
        if ids[-2:] == [end, end]:
            ids = ids[:-1]
        if end is not None and ids[-1:] != [end]:
            ids = [*ids, end]
        return Tokens(ids, None if text.prompt is None else [i >= first for i in range(len(ids))])

    def apply_template(self, chat: Chat, **how: Any) -> Any:
        return self.tokenizer.apply_chat_template(
            list(map(with_parts, chat.messages)), tools=chat.tools, **chat.variables, **how
        )

    def render(self, chat: Chat, prompt: bool) -> str:
        return str(self.apply_template(chat, add_generation_prompt=prompt, tokenize=False))

    def chat(self, chat: Chat, length: int) -> Tokens:
        """The ids are those of apply_chat_template. Only the first `length` need labels."""
        with self.templating(chat):
            rendering = Rendering(chat, self.render, self.syntax)
            self.check_dropped(rendering)
            tokens = self.label(rendering, length)
        if getattr(self.tokenizer, "sanitize_control_tokens", False):
            ids = self.apply_template(rendering.chat, return_dict=False)
            return relabelled(tokens, ids)
        for message in chat.messages:
            if found := self.syntax.special.search(message.get("content", "")):
                note = (
                    f"a message spells {found[0]}, which becomes that token; see --special-as-text"
                )
                self.report.note(note, repeats=1)
                break
        return tokens

    def check_dropped(self, rendering: Rendering) -> None:
        dropped = rendering.dropped()
        if dropped is None:
            return
        if self.allow_dropped:
            self.report.note("the chat template drops some of this chat")
            return
        way = "give another --chat-template, or --allow-dropped"
        if len(rendering.chat.answers) > 1:
            way += "; --row-per-answer keeps the thoughts of earlier answers"
        refuse(f"the chat template drops {dropped}; {way}")

    def label(self, rendering: Rendering, length: int) -> Tokens:
        chat = rendering.chat
        # The template writes the first token itself, if the model has one.
        tokens = self.tokenizer(
            rendering.text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        ids, offsets = tokens["input_ids"], tokens["offset_mapping"]

        def mask(turns: list[int]) -> list[bool]:
            inside = [False] * len(ids)
            for turn in turns:
                span = overlapping(offsets, *rendering.span(turn))
                inside[span.start : span.stop] = [True] * len(span)
                if span.stop >= length:  # each further answer would render the chat twice more
                    break
            return inside

        learnt = mask(chat.answers)
        template = self.tokenizer.get_chat_template(None, chat.tools)
        if re.search(r"{%[-+]?\s*generation\s*[-+]?%}", template):
            tagged = self.apply_template(chat, return_dict=True, return_assistant_tokens_mask=True)
            spoken = [turn for turn, one in enumerate(chat.messages) if one["role"] == "assistant"]
            others = mask([turn for turn in spoken if turn and turn not in chat.answers])
            learnt = within_tags(tagged["assistant_masks"], learnt, others)
        if not self.added.keys() & compress(ids, learnt):
            note = "no special token closes the answer, so the model will not learn to stop"
            self.report.note(note, repeats=1)
        return Tokens(ids, learnt)


def within_tags(tagged: list[int], wanted: list[bool], others: list[bool]) -> list[bool]:
    """Generation tags say exactly what to learn of an answer, but not which answers to learn."""
    learnt: list[bool] = []
    for is_tagged, group in groupby(range(len(tagged)), key=tagged.__getitem__):
        run = list(group)
        whole = any(wanted[i] for i in run) and not any(others[i] for i in run)
        learnt += [bool(is_tagged) and (whole or wanted[i]) for i in run]
    return learnt


def relabelled(tokens: Tokens, ids: list[int]) -> Tokens:
    """Carries the labels over to `ids`, in which some special tokens are spelt out."""
    if ids == tokens.ids or tokens.learnt is None:
        return tokens
    learnt: list[bool] = []
    matcher = SequenceMatcher(None, tokens.ids, ids, autojunk=False)
    for change, start, end, new_start, new_end in matcher.get_opcodes():
        old = tokens.learnt[start:end]
        if change != "equal":
            old = [any(old or tokens.learnt[start : start + 1])] * (new_end - new_start)
        learnt += old
    return Tokens(ids, learnt)

"""Makes ids and labels of a chat or a text, with transformers' tokenizer and chat templates."""

import inspect
import json
import os
import re
import sys
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from functools import cached_property
from itertools import compress, groupby
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from .answer_spans import Rendering, TemplateSyntax
from .image_sources import with_parts
from .images import ResizedImage
from .model import TOKENIZER_FILES, Model, settings_of, tokenizer_source
from .report import Report, refuse
from .shapes import Chat, Text
from .windows import windowed

IGNORED = -100


@dataclass
class Tokens:
    ids: list[int]
    loss_mask: list[bool] | None  # a prompt has no mask
    images: list[ResizedImage] = field(default_factory=list)


def hide_pytorch() -> None:
    """Where PyTorch is installed, transformers would take seconds to import it, for nothing."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def load_tokenizer(name: str, revision: str | None = None) -> Any:
    # Otherwise transformers advises on import that PyTorch is missing, which is not needed.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    # Texts come one at a time, so the tokenizer's threads would only be in the way of a fork.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    from transformers import AutoTokenizer  # takes seconds, which a wrong argument need not wait

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    except Exception as error:  # tokenizers raises no narrower type
        refuse(f"cannot read the tokenizer of {name}, such as its tokenizer.json: {error}")
    # From a config.json alone, transformers makes a tokenizer that knows only special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        refuse(f"{name} has no tokenizer.json, or another file with a vocabulary")
    if not getattr(tokenizer, "is_fast", False):
        refuse(f"{type(tokenizer).__name__} gives no token offsets; give a tokenizer.json")
    return tokenizer


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """With the names that transformers 4 reads too, as many servers and converters have that."""
    tokenizer.save_pretrained(folder)
    file = folder / "tokenizer_config.json"
    settings = settings_of(file)
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    file.write_text(json.dumps(settings, indent=2) + "\n")


def use_template(tokenizer: Any, source: str) -> None:
    """`source` names one of the tokenizer's templates, a Jinja file, or another model's folder."""
    named = tokenizer.chat_template if isinstance(tokenizer.chat_template, dict) else {}
    if source in named:
        tokenizer.chat_template = named[source]
    elif Path(source).is_dir():
        tokenizer.chat_template = load_tokenizer(
            *tokenizer_source(source, Path(source))
        ).chat_template
    elif Path(source).exists():
        tokenizer.chat_template = Path(source).read_text("utf-8-sig")
    else:
        refuse(f"--chat-template {source} is no file, no folder and none of the model's templates")
    if not tokenizer.chat_template:
        refuse(f"--chat-template {source} holds no template")


def tokenizer_for(model: Model, template: str | None) -> Any:
    """The model's tokenizer, with the chat template that --chat-template names, if any."""
    tokenizer = load_tokenizer(*model.tokenizer)
    # A multimodal model may keep its only template, or the one for images, with its processor.
    processors = model.holder(*TOKENIZER_FILES) / "chat_template.json"
    if processors.exists() and (model.takes_images() or not tokenizer.chat_template):
        tokenizer.chat_template = settings_of(processors).get("chat_template")
    if template:
        use_template(tokenizer, template)
    return tokenizer


def overlapping(offsets: list[tuple[int, int]], start: int, end: int) -> range:
    """The tokens that have a character of this part of their text."""
    return range(
        bisect_right(offsets, start, key=lambda token: token[1]),
        # Some tokenizers trim a token of spaces to nothing. This gives it its last space back.
        bisect_left(offsets, end, key=lambda token: min(token[0], token[1] - 1)),
    )


class Encoder:
    def __init__(
        self,
        tokenizer: Any,
        report: Report,
        special_as_text: bool,
        allow_dropped: bool,
        ends: list[int],
    ) -> None:
        """`ends` is `eos_token_id` of the model's generation config."""
        self.ends = ends
        self.tokenizer, self.report, self.allow_dropped = tokenizer, report, allow_dropped
        if special_as_text:
            tokenizer.sanitize_control_tokens = True
        self.special_as_text = special_as_text
        self.added = tokenizer.added_tokens_decoder
        special = [token.content for token in self.added.values() if token.special]
        self.syntax = TemplateSyntax(special, tokenizer.eos_token)
        self.parameters = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters}

    def split(self, text: str, **how: Any) -> Any:
        if self.special_as_text:
            how["split_special_tokens"] = True
        return self.tokenizer(text, verbose=False, **how)

    def prompt(self, asked: Chat | Text, answer: str) -> tuple[list[int], list[int]]:
        """The prompt's ids, and those of the reference answer, which may be empty."""
        if isinstance(asked, Chat):
            return self.chat_prompt(asked, answer)
        text, end = asked.prompt or "", self.tokenizer.eos_token_id
        ids = self.split(text)["input_ids"]
        start = self.bare(text) if answer or ids[-1:] == [end] else []
        if ids[-1:] == [end] and start[-1:] != [end]:
            ids = ids[:-1]  # the tokenizer has added it
        return self.with_one_bos(ids), self.following(text, start, answer)

    def chat_prompt(self, chat: Chat, answer: str) -> tuple[list[int], list[int]]:
        """The prompt ends with the template's generation prompt."""
        how = {
            "add_generation_prompt": not chat.continues_answer,
            "continue_final_message": chat.continues_answer,
        }
        with self.templating(chat):
            rendering = Rendering(chat, self.render, self.syntax)
            self.check_dropped(rendering)
            text = self.apply_template(rendering.chat, tokenize=False, **how)
            ids = start = self.bare(text)
            if getattr(self.tokenizer, "sanitize_control_tokens", False):
                ids = list(self.apply_template(rendering.chat, return_dict=False, **how))
        if answer and not chat.continues_answer and (said := self.as_answered(chat, answer)):
            answer = self.stop_pattern.split(said, maxsplit=1)[0]
        return ids, self.following(text, start, answer)

    def following(self, before: str, start: list[int], text: str) -> list[int]:
        """The tokens of `text` after `before`, whose tokens are `start`. Alone, it would get a
        space in front from SentencePiece."""
        if not text:
            return []
        whole = self.bare(before + text)
        return whole[len(start) :] if whole[: len(start)] == start else self.bare(text)

    def as_answered(self, chat: Chat, text: str, **more: str) -> str | None:
        """What training would teach as the chat's next answer, if the template takes one."""
        turn, message = len(chat.messages), {"role": "assistant", "content": text, **more}
        answered = replace(chat, messages=[*chat.messages, message], answers=[turn])
        with suppress(TemplateError, TypeError, ArithmeticError, ValueError):
            rendering = Rendering(answered, self.render, self.syntax)
            return rendering.text[slice(*rendering.span(turn))]
        return None

    @cached_property
    def end_of_turn(self) -> int | None:
        """The added token with which the template closes a chat's last answer."""
        question = {"role": "user", "content": "Q"}
        for messages in ([question], [{"role": "system", "content": "S"}, question]):
            if said := self.as_answered(Chat(messages, []), "A"):
                last = self.tokenizer.encode(said.rstrip(), add_special_tokens=False)[-1:]
                closing = self.added.keys() - {self.tokenizer.unk_token_id}
                return next((token for token in last if token in closing), None)
        return None

    def stop_tokens(self, is_templated: bool) -> list[int]:
        """As in TRL: the model's own, the tokenizer's EOS, and the template's end of turn."""
        more = [self.tokenizer.eos_token_id, self.end_of_turn if is_templated else None]
        return [token for token in dict.fromkeys(self.ends + more) if token is not None]

    @cached_property
    def stop_pattern(self) -> re.Pattern[str]:
        stops = [self.added[one].content for one in self.stop_tokens(True) if one in self.added]
        return re.compile("|".join(map(re.escape, stops)) or "(?!)")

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
        """A prompt and its answer, with one BOS token and one EOS token."""
        prompt = text.prompt or ""
        tokens = self.split(prompt + text.text, return_offsets_mapping=bool(prompt))
        ends = [end for _, end in tokens.get("offset_mapping", [])]
        first = next((index for index, end in enumerate(ends) if end > len(prompt)), len(ends))
        ids = self.with_one_bos(tokens["input_ids"])
        first -= len(tokens["input_ids"]) - len(ids)
        ids = self.with_one_eos(ids)
        if ids[-1:] == [self.tokenizer.eos_token_id]:
            first = min(first, len(ids) - 1)
        return Tokens(ids, [index >= first for index in range(len(ids))])

    def document(self, parts: Iterable[str]) -> Iterator[list[int]]:
        """The same ids for a text without a prompt, a piece at a time."""
        pieces = windowed(parts, lambda text: self.split(text)["input_ids"])
        last = self.with_one_bos(next(pieces))
        for piece in pieces:
            yield last
            last = piece
        yield self.with_one_eos(last)

    def with_one_bos(self, ids: list[int]) -> list[int]:
        """A text may spell out a token that the tokenizer adds too."""
        return ids[1:] if ids[:2] == [self.tokenizer.bos_token_id] * 2 else ids

    def with_one_eos(self, ids: list[int]) -> list[int]:
        end = self.tokenizer.eos_token_id
        if ids[-2:] == [end, end]:
            return ids[:-1]
        return ids if end is None or ids[-1:] == [end] else [*ids, end]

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
            way += "; --row-per-answer keeps the reasoning of earlier answers"
        refuse(f"the chat template drops {dropped}; {way}")

    def label(self, rendering: Rendering, length: int) -> Tokens:
        chat = rendering.chat
        # The template writes the BOS token itself, if the model has one.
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

        loss_mask = mask(chat.answers)
        template = self.tokenizer.get_chat_template(None, chat.tools)
        if re.search(r"{%[-+]?\s*generation\s*[-+]?%}", template):
            tagged = self.apply_template(chat, return_dict=True, return_assistant_tokens_mask=True)
            spoken = [turn for turn, one in enumerate(chat.messages) if one["role"] == "assistant"]
            others = mask([turn for turn in spoken if turn and turn not in chat.answers])
            loss_mask = within_tags(tagged["assistant_masks"], loss_mask, others)
        if not self.added.keys() & compress(ids, loss_mask):
            note = "no special token closes the answer, so the model will not learn to stop"
            self.report.note(note, repeats=1)
        return Tokens(ids, loss_mask)


def within_tags(tagged: list[int], wanted: list[bool], others: list[bool]) -> list[bool]:
    """Generation tags say exactly what to learn of an answer, but not which answers to learn."""
    loss_mask: list[bool] = []
    for is_tagged, group in groupby(range(len(tagged)), key=tagged.__getitem__):
        run = list(group)
        whole = any(wanted[i] for i in run) and not any(others[i] for i in run)
        loss_mask += [bool(is_tagged) and (whole or wanted[i]) for i in run]
    return loss_mask


def relabelled(tokens: Tokens, ids: list[int]) -> Tokens:
    """Carries the labels over to `ids`, in which some special tokens are spelt out."""
    if ids == tokens.ids or tokens.loss_mask is None:
        return tokens
    loss_mask: list[bool] = []
    matcher = SequenceMatcher(None, tokens.ids, ids, autojunk=False)
    for change, start, end, new_start, new_end in matcher.get_opcodes():
        old = tokens.loss_mask[start:end]
        if change != "equal":
            old = [any(old or tokens.loss_mask[start : start + 1])] * (new_end - new_start)
        loss_mask += old
    return Tokens(ids, loss_mask)

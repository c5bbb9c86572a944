"""Turns an example into token rows: one sequence each, with its labels."""

import json
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import chain, groupby
from typing import Any

from .images import ImageStore
from .messages import IMAGE
from .report import Notes, excerpt, refuse, say
from .shapes import Chat, Example, Text, has_answer, shared_length
from .tokens import IGNORED, Encoder, Tokens

Row = dict[str, Any]

# Keys that belong to an earlier tokenization. The trainer would apply them to the new tokens.
RESERVED = (
    "input_ids",
    "labels",
    "attention_mask",
    "completion_mask",
    "assistant_masks",
    "position_ids",
    "seq_lengths",
    "images",
)
# A run of image tokens, which --show prints once, with its count.
REPEATED = re.compile(r"(<\|image_pad\|>)\1+")
# The tokens in each row of a text file, unless --length says otherwise.
DOCUMENT_LENGTH = 1024


class Form(Enum):
    CHAT = auto()  # through the template
    STRINGS = auto()  # a prompt and an answer, joined as they are
    TEXT = auto()


@dataclass
class RowGroup:
    """Rows that the train/eval split keeps together, as it does all groups with one split key."""

    rows: list[Row]
    split_key: str
    form: Form
    is_pair: bool = False  # its rows have yet to get their "pair", which counts through the file


def split_key_of(side: Chat | Text) -> str:
    """The prompt, so that no prompt leaks from the training set into the evaluation set."""
    if isinstance(side, Text):
        return side.prompt or side.text
    asked = [message for message in side.messages if message["role"] != "assistant"]
    return json.dumps([message.get("content") for message in asked])


def is_json(value: Any) -> bool:
    try:
        json.dumps(value)
    except TypeError:
        return False
    return True


def has_labels(row: Row) -> bool:
    """A row's first token is never predicted."""
    return any(label != IGNORED for label in row["labels"][1:])


class RowMaker:
    """Long documents become several rows. Other rows stay whole, unless `length` cuts them."""

    def __init__(
        self,
        encoder: Encoder,
        length: int | None,
        context: int | None,
        row_per_answer: bool,
        image_store: ImageStore | None,
    ) -> None:
        self.encoder, self.report, self.image_store = encoder, encoder.report, image_store
        self.length, self.context, self.row_per_answer = length, context, row_per_answer

    def groups(self, example: Example) -> Iterator[RowGroup]:
        extra = {key: value for key, value in example.extra.items() if self.is_kept(key, value)}
        side = example.sides[0]
        form = Form.CHAT
        if isinstance(side, Text):
            form = Form.TEXT if side.prompt is None else Form.STRINGS
        rows = self.rows(example.sides)
        for members in [[row] for row in rows] if form is Form.TEXT else [rows] * bool(rows):
            if extra.get("group", "") != "":
                split_key = f"group {extra['group']}"
            else:
                split_key = (
                    str(members[0]["input_ids"]) if form is Form.TEXT else split_key_of(side)
                )
                split_key += "".join(members[-1].get("images", []))
            merged = [row | {k: v for k, v in extra.items() if k not in row} for row in members]
            yield RowGroup(merged, split_key, form, len(example.sides) == 2)

    def document(self, parts: Iterator[str], place: str) -> Iterator[RowGroup]:
        """The rows of a text file."""
        self.report.notes = Notes(place)
        start = []
        for part in parts:
            start.append(part)
            if part.strip():
                length = self.length or min(DOCUMENT_LENGTH, self.context or DOCUMENT_LENGTH)
                for row in self.pieces(chain(start, parts), length):
                    yield RowGroup([row], str(row["input_ids"]), Form.TEXT)

    def pieces(self, parts: Iterable[str], length: int) -> Iterator[Row]:
        """A document's rows. Neighbours share a token, as a row's first one is never predicted."""
        ids: list[int] = []
        for more in self.encoder.document(parts):
            if self.image_store is not None:
                self.image_store.counts(more, [])
            ids += more
            start = 0
            while len(ids) - start > length:
                yield {"input_ids": ids[start : start + length]}
                start += length - 1
            del ids[:start]
        if len(ids) > 1:
            yield {"input_ids": ids}
        else:
            self.report.note("left out: it is a single token")

    def is_kept(self, key: str, value: Any) -> bool:
        if key not in RESERVED and is_json(value):
            return True
        reason = "the trainer would read it" if key in RESERVED else "it holds bytes"
        self.report.note(f"the key {excerpt(key)} is not kept, as {reason}", repeats=1)
        return False

    def rows(self, sides: list[Chat | Text]) -> list[Row]:
        side = sides[0]
        if len(sides) == 2:
            return self.pair(sides)
        if not has_answer(side):
            self.report.note('left out: it has no text or "assistant" answer to learn')
            return []
        if isinstance(side, Chat) and self.row_per_answer:
            parts = [
                replace(side, messages=side.messages[: n + 1], answers=[n]) for n in side.answers
            ]
            return [row for part in parts for row in self.fitted([self.encode(part)])]
        if isinstance(side, Chat) or side.prompt is not None:
            return self.fitted([self.encode(side)])
        # A record's text may be a formatted question and answer, so it is split only if it must be.
        rows = list(self.pieces([side.text], self.length or self.context or sys.maxsize))
        if len(rows) > 1 and not self.length:
            self.report.note(f"the text is split, as the model's context is {self.context} tokens")
        self.check_context(len(rows[0]["input_ids"]) if rows else 0)
        return rows

    def check_context(self, count: int, has_images: bool = False) -> None:
        if self.context is None or count <= self.context:
            return
        beyond = f"beyond the model's context of {self.context}"
        if self.length:
            self.report.note(f"--length {self.length} lets this row go {beyond}", repeats=1)
            return
        way = ", and --max-pixels makes images smaller" if has_images else ""
        refuse(f"it has {count} tokens, {beyond}; --length {self.context} cuts such rows{way}")

    def pair(self, sides: list[Chat | Text]) -> list[Row]:
        if sides[0] == sides[1] or not all(map(has_answer, sides)):
            self.report.note(
                "left out: a side of the pair has no answer to learn, or both are equal"
            )
            return []
        chosen, rejected = both = [self.encode(side) for side in sides]
        if isinstance(sides[0], Text):
            # A token may span the prompt's end on one side only. Both must be scored from the
            # same token on, or their likelihoods are not of the same thing.
            starts = [(tokens.loss_mask or []).count(False) for tokens in both]
            start = min(*starts, shared_length(chosen.ids, rejected.ids))
            for tokens in both:
                tokens.loss_mask = [index >= start for index in range(len(tokens.ids))]
        rows = self.fitted(both)
        for row, is_chosen in zip(rows, (True, False), strict=False):
            row.update(pair=None, chosen=is_chosen)
        return rows

    def encode(self, side: Chat | Text) -> Tokens:
        if isinstance(side, Text):
            is_blank = side.prompt is not None and not side.prompt.strip()
        else:
            asked = [message for message in side.messages if message["role"] == "user"]
            is_blank = any(not message.get("content", "").strip() for message in asked)
        if is_blank:
            self.report.note("a question is blank, and its answer is learnt all the same")
        if isinstance(side, Text):
            return self.expanded(self.encoder.text(side), side)
        return self.expanded(
            self.encoder.chat(side, self.length or self.context or sys.maxsize), side
        )

    def expanded(self, tokens: Tokens, side: Chat | Text) -> Tokens:
        """Repeats each image token once for each merged patch. Image tokens get no label."""
        if self.image_store is None:
            return tokens
        images = []
        if isinstance(side, Chat):
            placeholders = sum(message.get("content", "").count(IMAGE) for message in side.messages)
            images = [self.image_store.open(source) for source in side.images[:placeholders]]
        counts = self.image_store.counts(tokens.ids, images)
        places = [index for index, count in enumerate(counts) for _ in range(count)]
        ids, loss_mask = [tokens.ids[index] for index in places], tokens.loss_mask
        if loss_mask is not None:
            loss_mask = [loss_mask[i] and tokens.ids[i] != self.image_store.token for i in places]
        return Tokens(ids, loss_mask, images)

    def image_files(self, tokens: Tokens, count: int) -> Row:
        """Writes the first `count` images, and returns the row's key for them, if any."""
        if self.image_store is None or not count:
            return {}
        return {"images": [self.image_store.write(one) for one in tokens.images[:count]]}

    def fitted(self, sides: list[Tokens]) -> list[Row]:
        """Truncates to `length`. Returns a row for each side, or none if a side has no label."""
        rows, image_counts, most = [], [], self.length or sys.maxsize
        for tokens in sides:
            self.check_context(min(len(tokens.ids), most), bool(tokens.images))
            length, count = most, 0
            if self.image_store is not None:
                length, count = self.image_store.fit(tokens.ids, tokens.images, length)
            image_counts.append(count)
            ids = tokens.ids[:length]
            flags = zip(ids, tokens.loss_mask or [], strict=False)
            rows.append({"input_ids": ids, "labels": [t if on else IGNORED for t, on in flags]})
        long = sum(len(tokens.ids) > most for tokens in sides)
        if all(map(has_labels, rows)) and rows[1:] != rows[:1]:
            self.report.notes.cut += long
            kept = zip(rows, sides, image_counts, strict=True)
            return [row | self.image_files(tokens, count) for row, tokens, count in kept]
        self.report.notes.dropped += bool(long)
        within = f" within --length {self.length}" if long else ""
        if long and sides[0].images:
            within += "; --max-pixels makes images smaller"
        self.report.note(f"left out: there is nothing to learn{within}")
        return []


def show(row: Row, place: str, tokenizer: Any, mark: str) -> None:
    """Prints a row's text in quoted spans, each with `mark`, or marked as ignored."""
    ids = row["input_ids"]
    side = (
        (", chosen" if row["chosen"] else ", rejected") if {"pair", "chosen"} <= row.keys() else ""
    )
    say(f"{place}: {len(ids)} tokens{side}")
    labelled = zip(ids, row.get("labels") or ids, strict=True)
    for has_loss, span in groupby(labelled, key=lambda two: two[1] != IGNORED):
        text = tokenizer.decode([token for token, _ in span], clean_up_tokenization_spaces=False)
        text = REPEATED.sub(lambda run: f"{run[1]}*{len(run[0]) // len(run[1])}", text)
        say(f"  {mark if has_loss else 'ignored'} {text!r}")

"""Refuses a record that has part of its question under a key that its shape does not read."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from .messages import Message
from .report import excerpt, refuse

# What data sets call the parts of a question, also in the plural or numbered, as in "option_a".
PARTS = re.compile(
    r"(instruction|question|query|queries|prompt|input|problem|text|message|conversation|history"
    r"|system(_?(prompt|message|instruction))?|(\w+_)?context|passage|paragraph|article|document"
    r"|background|scenario|story|dialog|dialogue|sentence|premise|hypothesis|evidence|choice|option"
    r"|table|schema|attachment|image|img|video|audio)"
    r"s?(_text|_?(path|url|file)s?|_?\d+|_[a-e])?"
)
# These may hold the whole example once more, in another format.
WHOLE_EXAMPLE_KEYS = ("text", "prompt", "messages", "conversations", "conversation")


@lru_cache(maxsize=1024)
def names_a_part(key: str) -> bool:
    is_choice = key in ("A", "B", "C", "D")
    return is_choice or bool(PARTS.fullmatch(re.sub(r"[ -]", "_", key.strip().lower())))


def squeezed(text: str) -> str:
    return "".join(text.split())


def texts_in(value: Any) -> Iterator[str]:
    """Without white space, and without the roles and types of messages."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in ("role", "from", "type")]
    if isinstance(value, list):
        for item in value:
            yield from texts_in(item)
    elif value is not None and not isinstance(value, bool):
        yield squeezed(str(value))


def is_redundant(key: str, value: Any, read: list[str]) -> bool:
    """Whether it only repeats some of the texts that were read, or formats all of them."""
    whole, texts = squeezed("".join(read)), list(texts_in(value))
    if all(text in whole for text in texts) or squeezed(str(value)) in whole:
        return True
    rendition = "".join(texts)
    lines = (squeezed(line) for text in read for line in text.splitlines())
    return key in WHOLE_EXAMPLE_KEYS and all(line in rendition for line in lines)


def check_unread(values: dict[str, Any], read: list[str], owner: str = "") -> None:
    """`values` are the keys that were not read, and `read` the texts that the model gets."""
    for key, value in values.items():
        if names_a_part(key) and not is_redundant(key, value, read):
            way = 'put it into the "content"' if owner else "put it into the question"
            if key in ("image", "images") and not owner:
                way = "only a Qwen2.5-VL model takes images"
            refuse(
                f"{owner}{excerpt(key)} holds {excerpt(value)}, which the model would not see;"
                f" {way}, or give --metadata {excerpt(key)} if it is no part of the question"
            )


def check_messages(messages: list[Message], metadata: list[str]) -> None:
    """Templates read a message's content, and pass over such keys beside it."""
    for message in messages:
        if len(message) > 2:
            values = {key: value for key, value in message.items() if key not in metadata}
            check_unread(values, [message.get("content", "")], "a message's ")

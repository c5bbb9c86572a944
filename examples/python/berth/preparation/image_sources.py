"""Finds a record's images, and the place of each in its messages."""

import base64
import binascii
from typing import Any
from urllib.parse import unquote

from .messages import IMAGE, ImageRef, Message, parsed
from .report import excerpt, refuse

# A file's path, or its bytes.
Source = str | bytes

# LLaVA's and LLaMA-Factory's placeholder, which counts only in a record that lists images.
LLAVA_PLACEHOLDER = "<image>"


def source_of(value: Any) -> Source:
    """Reads a path, a data URL, bytes, or an object in which datasets or OpenAI wrap those."""
    if isinstance(value, dict):
        keys = ("bytes", "path", "url", "image", "image_url")
        value = next((source_of(value[key]) for key in keys if value.get(key)), value)
    if not isinstance(value, str | bytes) or not value:
        refuse(f"expected an image's path or its bytes, not {excerpt(value)}")
    if isinstance(value, bytes):
        return value
    if value.startswith(("http://", "https://")):
        refuse(f"the image {excerpt(value)} is not downloaded; save it, and give its path")
    if value.startswith("data:"):
        try:
            return base64.b64decode(value.partition(";base64,")[2])
        except binascii.Error as error:
            refuse(f"the image {excerpt(value)} is not base64: {error}")
    return unquote(value.removeprefix("file://")) if value.startswith("file://") else value


def sources_of(value: Any, name: str) -> list[Source]:
    """Reads one image, or a list, which a table's cell holds as JSON."""
    if isinstance(value, str) and value.lstrip().startswith("[") and value.rstrip().endswith("]"):
        value = parsed(value, name)
    values = value if isinstance(value, list) else [value]
    return [source_of(one) for one in values if one not in (None, "", {})]


def placed(messages: list[Message], listed: list[Source]) -> tuple[list[Message], list[ImageRef]]:
    """The messages with a placeholder for each image, and the images in that order.

    A placeholder without an image gets the next of the `listed` ones. If there is no such
    placeholder, the listed images open the first user message.
    """
    messages = [dict(message) for message in messages]
    marked = any(one.source is None for message in messages for one in message.get(IMAGE, []))
    if listed and not marked:
        asking = [message for message in messages if message["role"] == "user"]
        if not asking:
            refuse("the record has images, but no message of the user to hold them")
        if not any(LLAVA_PLACEHOLDER in message["content"] for message in asking):
            asking[0]["content"] = LLAVA_PLACEHOLDER * len(listed) + asking[0]["content"]
        for message in asking:
            own, pieces = iter(message.get(IMAGE, [])), message["content"].split(IMAGE)
            message[IMAGE] = [ImageRef()] * pieces[0].count(LLAVA_PLACEHOLDER)
            for piece in pieces[1:]:
                message[IMAGE] += [next(own), *[ImageRef()] * piece.count(LLAVA_PLACEHOLDER)]
            message["content"] = message["content"].replace(LLAVA_PLACEHOLDER, IMAGE)
    wanted = [value for message in messages for value in message.pop(IMAGE, [])]
    if (places := sum(one.source is None for one in wanted)) != len(listed):
        refuse(f"the messages have places for {places} images, but the record lists {len(listed)}")
    rest = iter(listed)
    return messages, [
        ImageRef(next(rest) if source is None else source_of(source), sizes)
        for source, sizes in wanted
    ]


def with_parts(message: Message) -> Message:
    """As a template wants it: with images, the content is a list of parts."""
    first, *others = message.get("content", "").split(IMAGE)
    if not others:
        return message
    parts = [{"type": "text", "text": first}]
    for text in others:
        parts += [{"type": "image"}, {"type": "text", "text": text}]
    return message | {"content": [part for part in parts if part.get("text") != ""]}

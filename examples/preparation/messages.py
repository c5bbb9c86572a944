"""Brings the messages of OpenAI's and ShareGPT's formats into the form that templates expect."""

import json
from typing import Any

from .report import excerpt, refuse

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
OTHER_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "function_call": "assistant",
    "function": "tool",
    "observation": "tool",
}
THOUGHTS = ("reasoning_content", "thinking", "reasoning")
TEXT_PARTS = ("text", "input_text", "output_text")
IMAGE_PARTS = ("image", "image_url", "input_image")
# An image's place in a message's text. Under this key the message also lists each such image, or
# None for one that stands elsewhere in the record.
IMAGE = "<b7q-image>"


def parsed(value: Any, name: str) -> Any:
    """A list or an object, which tables and OpenAI's format store as a string of JSON."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except json.JSONDecodeError as error:
        refuse(f'"{name}" is a string that is not JSON ({error.msg}): {excerpt(value)}')


def list_of(value: Any, name: str) -> list[Any]:
    value = parsed(value, name)
    if value is not None and not isinstance(value, list):
        refuse(f'"{name}" must be a list, not {excerpt(value)}')
    return value or []


def object_of(value: Any, name: str) -> dict[str, Any]:
    """Without its null members."""
    value = parsed(value, name)
    if not isinstance(value, dict):
        refuse(f'"{name}" has {excerpt(value)} where an object should be')
    return {key: item for key, item in value.items() if item is not None}


def text_of(value: Any, name: str) -> str:
    """A whole number has one spelling. Nothing says whether 4.0 was typed as 4 or as 4.00."""
    if value is None or type(value) in (str, int):
        return "" if value is None else str(value)
    refuse(f'"{name}" must be a string, not {excerpt(value)}')


def part_of(part: dict[str, Any], images: list[Any]) -> str:
    """Its text. An image gives its mark, and is added to `images`."""
    if part["type"] not in IMAGE_PARTS:
        if "text" not in part:
            refuse(f'the content part {excerpt(part)} has no "text"')
        return text_of(part["text"], "text")
    keys = ("image", "image_url", "path", "url")
    images.append(next((part[key] for key in keys if part.get(key)), None))
    return IMAGE


def content_of(value: Any, role: str, images: list[Any]) -> str:
    parts = value if isinstance(value, list) else [value]
    kinds = [part.get("type") if isinstance(part, dict) else None for part in parts]
    if all(kind in (*TEXT_PARTS, *IMAGE_PARTS) for kind in kinds):
        return "".join(part_of(part, images) for part in parts)
    if role == "tool" and not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    if any("video" in str(kind) for kind in kinds):
        refuse("the content has a video, and video is not read")
    if any(kinds):
        refuse(f"only text and images are read, and this content has the types {excerpt(kinds)}")
    return text_of(value, "content")


def function_of(value: Any, name: str) -> dict[str, Any]:
    """A tool or a call of one, which has its name either directly or under "function"."""
    entry = object_of(value, name)
    if "function" in entry:
        entry["function"] = object_of(entry["function"], name)
    return entry


def call_of(value: Any) -> dict[str, Any]:
    call = function_of(value, "tool_calls")
    if not isinstance(call.get("function", call).get("name"), str):
        refuse(f'the tool call {excerpt(call)} has no "name"')
    return call


def wrapped(function: Any, name: str) -> dict[str, Any]:
    return {"type": "function", "function": object_of(function, name)}


def message_of(value: Any, name: str) -> Message:
    message = object_of(value, name)
    given = text_of(message.pop("role", None) or message.pop("from", None), "role")
    given = given.strip().lower()
    role = OTHER_ROLES.get(given, given)
    if role not in ROLES:
        refuse(f'{excerpt(value)} needs a "role": {", ".join(ROLES)}')
    content = message.pop("content", message.pop("value", None))
    calls = list_of(message.pop("tool_calls", None), "tool_calls")
    if "function_call" in message:
        calls = [*calls, wrapped(message.pop("function_call"), "function_call")]
    if given == "function_call":
        functions, content = parsed(content, given), None
        functions = functions if isinstance(functions, list) else [functions]
        calls = [wrapped(function, given) for function in functions]
    if calls:
        message["tool_calls"] = [call_of(call) for call in calls]
    if content is not None:
        images: list[Any] = []
        message["content"] = content_of(content, role, images)
        if message["content"].count(IMAGE) != len(images):
            refuse(f"a message spells {IMAGE}, which is the mark of an image here")
        if images:
            message[IMAGE] = images
    elif not calls:
        # Its text may stand under a name that is not read.
        if message.keys() - {"name", "weight", "tool_call_id", *THOUGHTS}:
            refuse(f'{excerpt(value)} needs a "content"')
        message["content"] = ""
    if message.get("weight", 1) not in (0, 1):
        refuse(f'a message\'s "weight" must be 0 or 1, not {excerpt(message["weight"])}')
    return {"role": role, **message}


def messages_of(value: Any, name: str) -> list[Message]:
    return [message_of(item, name) for item in list_of(value, name)]


def is_answer(message: Message) -> bool:
    """Whether it is the assistant's, is meant to be learnt, and says anything."""
    texts = [message.get(key) for key in ("content", *THOUGHTS)]
    said = "tool_calls" in message or any(str(text or "").strip() for text in texts)
    return message["role"] == "assistant" and message.get("weight", 1) == 1 and said

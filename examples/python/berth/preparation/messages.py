"""Brings the messages of OpenAI's and ShareGPT's formats into the form that templates expect."""

import json
from typing import Any, NamedTuple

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
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
TEXT_PARTS = ("text", "input_text", "output_text")
IMAGE_PARTS = ("image", "image_url", "input_image")
# The keys with which qwen_vl_utils sizes one image.
SIZES = ("resized_height", "resized_width", "min_pixels", "max_pixels")
# How OpenAI, ms-swift, axolotl, NeMo and torchtune flag an answer, and the value that skips it.
FLAGS = {"weight": 0, "loss": 0, "loss_scale": 0, "training": 0, "train": 0, "mask": 1, "masked": 1}
# axolotl's keys for learning only some characters of an answer.
DETAILS = ("train_detail", "training_detail")
# The placeholder of an image in a message's text, and the key that lists the message's images.
IMAGE = "<b7q-image>"


class ImageRef(NamedTuple):
    """An image of a message."""

    source: Any = None  # None if it stands elsewhere in the record
    sizes: tuple[tuple[str, int], ...] = ()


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
    """A JSON object, without its null members."""
    value = parsed(value, name)
    if not isinstance(value, dict):
        refuse(f'"{name}" has {excerpt(value)} where an object should be')
    return {key: item for key, item in value.items() if item is not None}


def text_of(value: Any, name: str) -> str:
    """Takes strings and integers. A float is refused: 4.0 may have been typed as 4 or as 4.00."""
    if value is None or type(value) in (str, int):
        return "" if value is None else str(value)
    refuse(f'"{name}" must be a string, not {excerpt(value)}')


def has_loss(values: dict[str, Any]) -> bool:
    """Whether the flags of a message, or of a content part, leave it in the loss."""
    loss_mask = True
    for key, value in values.items():
        if key in DETAILS and value:
            refuse(f'"{key}" is not read: an answer is learnt whole or not at all')
        if key in FLAGS and value is not None:
            if value not in (0, 1):
                refuse(
                    f'a message\'s "{key}" must be 0 or 1, or false or true, not {excerpt(value)}'
                )
            loss_mask &= value != FLAGS[key]
    return loss_mask


def sizes_of(part: dict[str, Any]) -> tuple[tuple[str, int], ...]:
    sizes = {key: part[key] for key in SIZES if part.get(key) is not None}
    for key, size in sizes.items():
        if type(size) not in (int, float) or size < 1:
            refuse(f'an image\'s "{key}" must be a positive number, not {excerpt(size)}')
    if ("resized_height" in sizes) != ("resized_width" in sizes):
        refuse('an image needs both "resized_height" and "resized_width", or neither')
    return tuple((key, int(size)) for key, size in sizes.items())


def part_of(part: dict[str, Any], role: str, images: list[ImageRef]) -> str:
    """A content part's text. An image gives a placeholder, and is appended to `images`."""
    if role == "assistant" and not has_loss(part):
        refuse(f"an answer is learnt whole or not at all, but has the part {excerpt(part)}")
    if part["type"] not in IMAGE_PARTS:
        if "text" not in part:
            refuse(f'the content part {excerpt(part)} has no "text"')
        return text_of(part["text"], "text")
    keys = ("image", "image_url", "path", "url")
    images.append(
        ImageRef(next((part[key] for key in keys if part.get(key)), None), sizes_of(part))
    )
    return IMAGE


def content_of(value: Any, role: str, images: list[ImageRef]) -> str:
    parts = value if isinstance(value, list) else [value]
    kinds = [part.get("type") if isinstance(part, dict) else None for part in parts]
    if all(kind in (*TEXT_PARTS, *IMAGE_PARTS) for kind in kinds):
        return "".join(part_of(part, role, images) for part in parts)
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
        images: list[ImageRef] = []
        message["content"] = content_of(content, role, images)
        if message["content"].count(IMAGE) != len(images):
            refuse(f"a message spells {IMAGE}, which is the placeholder of an image here")
        if images:
            message[IMAGE] = images
    elif not calls:
        # Its text may stand under a name that is not read.
        if message.keys() - {"name", "tool_call_id", *FLAGS, *REASONING_KEYS}:
            refuse(f'{excerpt(value)} needs a "content"')
        message["content"] = ""
    return {"role": role, **message}


def messages_of(value: Any, name: str) -> list[Message]:
    return [message_of(item, name) for item in list_of(value, name)]


def is_answer(message: Message) -> bool:
    """Whether a message gets labels: it is the assistant's, not masked, and not blank."""
    texts = [message.get(key) for key in ("content", *REASONING_KEYS)]
    said = "tool_calls" in message or any(str(text or "").strip() for text in texts)
    return message["role"] == "assistant" and has_loss(message) and said

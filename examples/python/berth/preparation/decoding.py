"""Turns a completion's tokens into text, without the markup that a chat template puts around it."""

from typing import Any

from .messages import REASONING_KEYS
from .report import Report
from .shapes import Chat
from .tokens import Encoder

QUESTION = Chat([{"role": "user", "content": "Q"}], [])
REASONING, ANSWER = "~b7qR~", "~b7qA~"
OPEN, CLOSE = "<think>\n", "\n</think>\n\n"


class Decoder:
    """Dropping the special tokens is not always enough. gpt-oss's `<|channel|>final<|message|>`
    would leave a word, and its reasoning would run into its answer. So such frames are replaced
    whole, and the reasoning stands between <think> and </think>, as other models write it."""

    def __init__(self, tokenizer: Any, hides_empty_reasoning: bool = False) -> None:
        encoder = Encoder(tokenizer, Report(), special_as_text=False, allow_dropped=True, ends=[])
        self.tokenizer, self.special = tokenizer, encoder.syntax.special

        def before_answer(**more: str) -> str:
            said = tokenizer.chat_template and encoder.as_answered(QUESTION, ANSWER, **more)
            return (said or "").rpartition(ANSWER)[0]

        header = before_answer()
        reasoned = before_answer(**dict.fromkeys(REASONING_KEYS, REASONING))
        opening, has_reasoning, closing = reasoned.partition(REASONING)
        frames = {closing.strip(): CLOSE, opening: OPEN} if has_reasoning else {}
        self.frames = {frame: text for frame, text in frames.items() if self.special.search(frame)}
        self.is_framed = bool(self.frames or self.special.search(header))
        self.header = header if self.is_framed or hides_empty_reasoning else ""

    def text(self, tokens: list[int], complete: bool = True) -> str:
        """Unless `complete`, it holds back an end that the next tokens may change."""
        text: str = self.tokenizer.decode(
            tokens, skip_special_tokens=not self.is_framed, clean_up_tokenization_spaces=False
        )
        if not complete:
            text = text.rstrip("\ufffd")  # part of a character
            starts = (frame[:size] for frame in self.frames for size in range(len(frame)))
            held = max(filter(text.endswith, starts), key=len, default="")
            text = "" if self.header.startswith(text) else text.removesuffix(held)
        text = text.removeprefix(self.header)
        for frame, replacement in self.frames.items():
            text = text.replace(frame, replacement)
        return self.special.sub("", text) if self.is_framed else text

    def without_reasoning(self, text: str) -> str:
        """For a later turn's prompt. Templates that know <think> take it out themselves."""
        return text.rpartition(CLOSE)[2] if self.frames else text

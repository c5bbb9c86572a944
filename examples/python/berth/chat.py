"""`berth chat`: a conversation with a model that `generate --stream` keeps loaded."""

import json
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from .flags import Parser, as_flags, fetch_model
from .preparation.decoding import Decoder
from .preparation.messages import Message
from .preparation.model import Model
from .preparation.options import add_template_flags
from .preparation.report import Report, refuse, say
from .preparation.shapes import Chat, as_json
from .preparation.tokens import Encoder, tokenizer_for
from .programs import Child, check_flags, exit_like, running

# Unless the model's generation_config.json has a max_new_tokens.
NEW_TOKENS = 1024


class Conversation:
    def __init__(self, args: Namespace, model: Model, child: Child) -> None:
        self.child = child
        self.tokenizer = tokenizer_for(model, args.chat_template)
        if not self.tokenizer.chat_template:
            refuse(
                f"{args.model} has no chat template; give --chat-template, or use berth generate"
            )
        ends = model.generation_config()["eos_token_id"]
        self.encoder = Encoder(
            self.tokenizer, Report(), args.special_as_text, args.allow_dropped, ends
        )
        self.decoder = Decoder(self.tokenizer, hides_empty_reasoning=True)
        self.allow_dropped = args.allow_dropped
        self.system = [{"role": "system", "content": args.system}] if args.system else []
        self.turns: list[Message] = []
        self.longest_prompt: int = self.receive()["longest_prompt"]
        self.new_tokens = int(args.new_tokens)

    def receive(self) -> Any:
        line = self.child.output.readline()
        if not line:  # the program has said why
            exit_like(self.child.process.wait() or 1)
        return json.loads(line)

    def prompt_for(self, question: Message) -> list[int]:
        """Forgets the oldest turns if the prompt would leave too little room for an answer."""
        room = min(self.new_tokens, self.longest_prompt // 4)
        for first in range(0, len(self.turns) + 1, 2):
            kept = self.turns[first:]
            # Templates rewrite earlier answers as they see fit.
            self.encoder.allow_dropped = self.allow_dropped or bool(kept)
            ids, _ = self.encoder.prompt(Chat(as_json([*self.system, *kept, question]), []), "")
            if len(ids) <= self.longest_prompt - (room if kept else 0):
                if first:
                    say(f"(the context is full, so the oldest {first} messages are forgotten)")
                self.turns = kept
                return ids
        refuse(f"the message has {len(ids)} tokens, but a prompt may have {self.longest_prompt}")

    @contextmanager
    def ctrl_c_ends_answer(self) -> Iterator[None]:
        before = signal.signal(
            signal.SIGINT, lambda *_: self.child.process.send_signal(signal.SIGINT)
        )
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)

    def ask(self, text: str) -> bool:
        """Prints the answer as it comes. Returns whether Ctrl-C has ended it."""
        question = {"role": "user", "content": text}
        request = {"input_ids": self.prompt_for(question), "stop": self.encoder.stop_tokens(True)}
        tokens: list[int] = []
        printed = ""
        with self.ctrl_c_ends_answer():
            with suppress(BrokenPipeError):  # `receive` reports the program's end
                self.child.input.write(json.dumps(request).encode() + b"\n")
                self.child.input.flush()
            while "token" in (reply := self.receive()):
                tokens.append(reply["token"])
                # A token alone may be part of a character, or lose its leading space.
                whole = self.decoder.text(tokens, complete=False)
                if whole.startswith(printed):
                    print(whole[len(printed) :], end="", flush=True)
                    printed = whole
        answer = self.decoder.text(tokens)
        print(answer[len(printed) :], flush=True)
        content = self.decoder.without_reasoning(answer)
        self.turns += [question, {"role": "assistant", "content": content}]
        if not reply["stopped"] and not reply.get("interrupted"):
            cause = "the context is full" if reply.get("context_full") else "see --new-tokens"
            say(f"(the answer is cut after {len(tokens)} tokens; {cause})")
        return bool(reply.get("interrupted"))


def converse(conversation: Conversation) -> None:
    """Each line of standard input is a message."""
    at_terminal = sys.stdin.isatty()
    if at_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives `input` line editing and a history)
        say("Ctrl-C ends an answer, /clear forgets the conversation, and Ctrl-D or /exit leaves.")
    while True:
        try:
            line = input("> " if at_terminal else "")
        except EOFError:
            print(end="\n" * at_terminal)
            return
        if line.strip() == "/exit":
            return
        try:
            if line.strip() == "/clear":
                conversation.turns = []
            elif line.strip() and conversation.ask(line.removesuffix("\r")) and not at_terminal:
                raise KeyboardInterrupt
        except ValueError as problem:
            if not at_terminal:
                raise
            say(f"chat: {problem}")


def main(words: list[str]) -> None:
    summary = "Talks to a model. Each line of standard input is a message."
    parser = Parser("chat", "generate", summary)
    parser.add_model_flags()
    add = parser.add_argument
    add("--prompt", metavar="TEXT", help="ask once, print the answer, and exit")
    add("--system", metavar="TEXT", help="the system message")
    add("--new-tokens", metavar="N", help=f"the most of an answer (the model's, or {NEW_TOKENS})")
    add_template_flags(parser)
    parser.hidden |= {"--data", "--samples", "--batch"}
    args, rest = parser.divide(words)
    rest += ["--stream"]
    check_flags("generate", rest + as_flags(model=args.model, new_tokens=args.new_tokens))

    model, model_flags = fetch_model(args)
    args.new_tokens = (
        args.new_tokens or model.generation_config().get("max_new_tokens") or NEW_TOKENS
    )
    rest += model_flags + as_flags(new_tokens=args.new_tokens)
    with running("generate", rest, interactive=True) as child:
        conversation = Conversation(args, model, child)
        if args.prompt is None:
            converse(conversation)
        elif conversation.ask(args.prompt):
            raise KeyboardInterrupt

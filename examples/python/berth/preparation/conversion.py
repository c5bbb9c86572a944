"""Takes a file's records through all steps, and checks that they all get one format."""

import json
import shutil
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from .atomic import is_stream
from .files import Document, read_records
from .images import ImageStore
from .model import TOKENIZER_FILES, Model
from .output import Split, write
from .prompts import prompt_group
from .report import Notes, Report, refuse, say
from .rows import Form, RowGroup, RowMaker, show
from .shapes import ReadOptions, example_of
from .tokens import Encoder, save_tokenizer, tokenizer_for
from .workers import parallel_map


class MixedStrings(ValueError):
    """Some records are chats, and others are strings of which --as-chat would make chats."""


class Conversion:
    """Tokenizes `args.input` into `args.output`. `args` are those of `berth prepare`."""

    def __init__(
        self,
        args: Namespace,
        model: Model,
        keeps_records: bool = False,
        on_image: Callable[[Path], None] = lambda path: None,
    ) -> None:
        self.args, self.model = args, model
        self.tokenizer = tokenizer = tokenizer_for(model, args.chat_template)
        self.image_store = None
        if model.takes_images():
            self.image_store = ImageStore(
                model, args.input.parent, args.output, args.max_pixels, on_image
            )
        self.generation = model.generation_config()
        self.report = Report()
        ends = self.generation["eos_token_id"]
        self.encoder = Encoder(
            tokenizer, self.report, args.special_as_text, args.allow_dropped, ends
        )
        self.maker = RowMaker(
            self.encoder, args.length, model.context(), args.row_per_answer, self.image_store
        )
        self.options = ReadOptions(
            args.shape,
            args.as_chat,
            bool(tokenizer.chat_template),
            bool(self.image_store),
            args.metadata,
            keeps_records,
        )
        self.forms: dict[Form, str] = {}  # where each was first seen

    def run(self) -> None:
        args = self.args
        split = Split(args.eval, args.eval_share or 0.05, args.seed) if args.eval else None
        try:
            write(self.groups(args.as_chat), args.output, split, self.save_tokenizer_folder)
        except MixedStrings as mixed:
            if is_stream(args.input) and not args.input.is_dir():
                refuse(f"{mixed}; give --as-chat, which makes chats of all")
            say(f"{mixed}; starting again, to make chats of all")
            write(self.groups(as_chat=True), args.output, split, self.save_tokenizer_folder)

    def convert(self, placed: tuple[str, Any]) -> tuple[Iterable[RowGroup], Notes]:
        place, record = placed
        if isinstance(record, Document):
            # It is its file's only record, so it stays in this process, and is read on demand.
            if not self.args.prompts and self.args.shape in (None, "text"):
                return self.maker.document(record.parts, place), Notes(place)
            record = {"text": "".join(record.parts)}
        self.report.notes = Notes(place)
        try:
            if self.args.prompts:
                groups = [prompt_group(record, self.options, self.maker)]
            else:
                groups = list(self.maker.groups(example_of(record, self.options, self.report)))
        except (ValueError, RecursionError) as error:
            refuse(f"{place}: {error}")
        return groups, self.report.take()

    def check_form(self, form: Form, place: str) -> None:
        self.forms.setdefault(form, place)
        if Form.CHAT in self.forms and len(self.forms) > 1:
            chat = f"{self.forms[Form.CHAT]} gets the chat template"
            if Form.TEXT in self.forms:
                refuse(
                    f'{self.forms[Form.TEXT]}: this "text" would have no template, but {chat};'
                    " prepare texts and chats as two files"
                )
            raise MixedStrings(f"{chat}, but the strings of {self.forms[Form.STRINGS]} would not")

    def groups(self, as_chat: bool) -> Iterator[RowGroup]:
        args, report = self.args, self.report
        self.options, self.forms = replace(self.options, as_chat=as_chat), {}
        report.reset()
        count = pairs = 0
        records = read_records(args.input, args.format, args.encoding)
        try:
            for groups, notes in parallel_map(self.convert, records):
                report.tell(notes)
                for group in groups:
                    self.check_form(group.form, notes.place)
                    for row in group.rows:
                        if group.is_pair:
                            row["pair"] = pairs
                        count += 1
                        if count <= args.show:
                            mark = "prompt " if args.prompts else "learnt "
                            show(row, notes.place, self.tokenizer, mark)
                    pairs += group.is_pair
                    yield group
        finally:
            report.tell(report.take())  # about a record that was refused
        report.finish(args.length)
        if not count:
            refuse(f"{args.input} gives no {'prompt' if args.prompts else 'row to train on'}")

    def save_tokenizer_folder(self, folder: Path) -> None:
        """Writes what a model that is trained on the rows needs in order to be used."""
        save_tokenizer(self.tokenizer, folder)
        pieces = self.model.holder(*TOKENIZER_FILES) / "tokenizer.model"
        if pieces.exists():  # llama.cpp's converter reads it
            shutil.copyfile(pieces, folder / pieces.name)
        if self.image_store:
            self.image_store.processor.save_pretrained(folder)
        stops = self.encoder.stop_tokens(Form.CHAT in self.forms)
        # With that mark, transformers would build the settings from config.json again.
        settings = {k: v for k, v in self.generation.items() if k != "_from_model_config"}
        text = json.dumps(settings | {"eos_token_id": stops}, indent=2)
        (folder / "generation_config.json").write_text(text + "\n")

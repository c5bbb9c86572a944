"""Takes a file's records through all steps, and sees that they get one format."""

import json
import shutil
from argparse import Namespace
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from .files import Document, read_records
from .model import TOKENIZER_FILES, Model, tokenizer_source
from .pictures import Pictures
from .prompts import prompt_unit
from .report import Notes, Report, refuse
from .rows import Form, RowMaker, Unit, show
from .shapes import Reading, example_of
from .tokens import Encoder, load_tokenizer, save_tokenizer, use_processor_template, use_template
from .workers import parallel_map


class MixedStrings(ValueError):
    """Some records are chats, and others are strings of which --as-chat would make chats."""


class Conversion:
    """Of the input that prepare.py's arguments name."""

    def __init__(self, args: Namespace, model: Model) -> None:
        self.args, self.model = args, model
        self.tokenizer = tokenizer = load_tokenizer(*tokenizer_source(args.model, model.folder))
        self.pictures = None
        if model.takes_images():
            self.pictures = Pictures(model, args.input.parent, args.output, args.max_pixels)
            use_processor_template(tokenizer, model.holder(*TOKENIZER_FILES))
        if args.chat_template:
            use_template(tokenizer, args.chat_template)
        self.generation = model.generation_config()
        self.report = Report()
        ends = self.generation["eos_token_id"]
        self.encoder = Encoder(
            tokenizer, self.report, args.special_as_text, args.allow_dropped, ends
        )
        self.maker = RowMaker(
            self.encoder, args.length, model.context(), args.row_per_answer, self.pictures
        )
        self.reading = Reading(
            args.shape,
            args.as_chat,
            bool(tokenizer.chat_template),
            bool(self.pictures),
            args.metadata,
        )
        self.forms: dict[Form, str] = {}  # where each was first seen

    def convert(self, placed: tuple[str, Any]) -> tuple[Iterable[Unit], Notes]:
        place, record = placed
        if isinstance(record, Document):
            # It is its file's only record, so it stays in this process, and is read on demand.
            if not self.args.prompts and self.args.shape in (None, "text"):
                return self.maker.document(record.parts, place), Notes(place)
            record = {"text": "".join(record.parts)}
        self.report.notes = Notes(place)
        try:
            if self.args.prompts:
                units = [prompt_unit(record, self.reading, self.maker)]
            else:
                units = list(self.maker.units(example_of(record, self.reading, self.report)))
        except (ValueError, RecursionError) as error:
            refuse(f"{place}: {error}")
        return units, self.report.take()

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

    def units(self, as_chat: bool) -> Iterator[Unit]:
        args, report = self.args, self.report
        self.reading, self.forms = replace(self.reading, as_chat=as_chat), {}
        report.reset()
        count = pairs = 0
        records = read_records(args.input, args.format, args.encoding)
        try:
            for units, notes in parallel_map(self.convert, records):
                report.tell(notes)
                for unit in units:
                    self.check_form(unit.form, notes.place)
                    for row in unit.rows:
                        if unit.is_pair:
                            row["pair"] = pairs
                        count += 1
                        if count <= args.show:
                            mark = "prompt " if args.prompts else "learnt "
                            show(row, notes.place, self.tokenizer, mark)
                    pairs += unit.is_pair
                    yield unit
        finally:
            report.tell(report.take())  # about a record that was refused
        report.finish(args.length)
        if not count:
            refuse(f"{args.input} gives no {'prompt' if args.prompts else 'row to train on'}")

    def save_companions(self, folder: Path) -> None:
        """Writes what a model that is trained on the rows needs in order to be used."""
        save_tokenizer(self.tokenizer, folder)
        pieces = self.model.holder(*TOKENIZER_FILES) / "tokenizer.model"
        if pieces.exists():  # llama.cpp's converter reads it
            shutil.copyfile(pieces, folder / pieces.name)
        if self.pictures:
            self.pictures.processor.save_pretrained(folder)
        stops = self.encoder.stop_tokens(Form.CHAT in self.forms)
        # With that mark, transformers would build the settings from config.json again.
        settings = {k: v for k, v in self.generation.items() if k != "_from_model_config"}
        text = json.dumps(settings | {"eos_token_id": stops}, indent=2)
        (folder / "generation_config.json").write_text(text + "\n")

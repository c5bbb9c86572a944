"""The flags that say how text is read and tokenized, for every command that reads it."""

from argparse import ArgumentParser, Namespace

from .report import refuse
from .shapes import SHAPES

FORMATS = ("json", "csv", "text")
# The trainer's limit for an image.
MAX_PIXELS = 1 << 24
# The key under which a prompt's row holds its whole record, for reward functions.
RECORD = "berth_record"


def add_template_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("chat template").add_argument
    add(
        "--chat-template",
        metavar="FILE",
        help="a Jinja file, a model's folder or a template's name",
    )
    add("--allow-dropped", action="store_true", help="go on if the template drops content")
    add("--special-as-text", action="store_true", help="spell out special tokens in the data")


def add_data_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("reading text").add_argument
    add("--length", type=int, metavar="N", help="truncate to N tokens (by default nothing is)")
    add("--show", type=int, nargs="?", default=0, const=3, metavar="N", help="print N rows (3)")
    add("--format", choices=FORMATS, help="if the file's name and first lines mislead")
    add("--encoding", help="such as cp1252, if it is not UTF-8, UTF-16 or UTF-32")
    add("--shape", choices=SHAPES, help="which keys to read, if a record fits several shapes")
    add(
        "--metadata",
        action="append",
        default=[],
        metavar="KEY",
        help="keep this key with the row, unread; may be repeated",
    )
    add(
        "--as-chat",
        action="store_true",
        help="make messages of prompts and answers that are strings",
    )
    add("--row-per-answer", action="store_true", help="learn each answer as its chat's last")
    add("--max-pixels", type=int, metavar="N", help="shrink larger images (the model's own limit)")
    add_template_flags(parser)


def check_data_flags(args: Namespace, prompts: bool) -> None:
    """Refuses what it can before the download."""
    if args.length is not None and args.length < 2:
        refuse(f"--length is {args.length}, but a row needs 2 tokens")
    if args.max_pixels is not None and not 0 < args.max_pixels <= MAX_PIXELS:
        refuse(f"--max-pixels is {args.max_pixels}, not from 1 to {MAX_PIXELS}")
    if prompts and (args.shape or args.row_per_answer):
        refuse("--shape and --row-per-answer are for rows to learn, not for --prompts")
    if args.eval_share is not None and not 0 < args.eval_share < 1:
        refuse(f"--eval-share is {args.eval_share}, but must lie between 0 and 1")
    try:
        "".encode(args.encoding or "utf-8")
    except LookupError:
        refuse(f"--encoding {args.encoding} is not one that Python knows")

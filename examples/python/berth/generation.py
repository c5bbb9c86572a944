"""`berth generate`: completes the prompts in a file, and prints a JSON line with each text."""

import json
import sys

from .flags import Parser, as_flags, fetch_model, path
from .preparation.decoding import Decoder
from .preparation.model import settings_of
from .preparation.options import add_data_flags, check_data_flags
from .preparation.prompts import decoded_line
from .preparation.report import refuse
from .preparation.tokenizer_folder import folder_beside
from .preparation.tokens import tokenizer_for
from .programs import check_flags, exit_like, running
from .row_cache import token_rows


def main(words: list[str]) -> None:
    summary = "Completes prompts, and prints a JSON line with the text of each completion."
    parser = Parser("generate", "generate", summary)
    parser.add_model_flags()
    parser.add_argument(
        "--data",
        type=path,
        required=True,
        metavar="FILE",
        help="prompts: CSV, JSON, JSON Lines, Parquet, text, a save_to_disk folder, or token rows",
    )
    add_data_flags(parser)
    parser.set_defaults(eval_share=None)
    args, rest = parser.divide(words)
    check_data_flags(args, prompts=True)
    if not args.data.exists():
        refuse(f"--data: {args.data} does not exist")
    check_flags("generate", rest + as_flags(model=args.model, data=args.data))

    model, model_flags = fetch_model(args)
    rows = token_rows(args.data, model, args, prompts=True).data
    # A base model's own stop tokens may lack the one that ends a turn of its chat template.
    stops = settings_of(folder_beside(rows) / "generation_config.json").get("eos_token_id")
    if stops and "--ignore-eos" not in rest:
        rest += as_flags(stop=",".join(map(str, stops)))
    with running("generate", rest + model_flags + as_flags(data=rows)) as child:
        decoder = Decoder(tokenizer_for(model, args.chat_template))  # while the model loads
        for line in child.output:
            sys.stdout.buffer.write(decoded_line(json.loads(line), decoder).encode() + b"\n")
            sys.stdout.buffer.flush()
        exit_like(child.process.wait())

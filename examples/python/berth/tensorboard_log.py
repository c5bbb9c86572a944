"""The process behind --tensorboard: writes the log's lines, on standard input, as event files."""

import json
import sys
from itertools import chain

from tensorboardX import SummaryWriter


def main(folder: str) -> None:
    lines = map(json.loads, sys.stdin)
    if (first := next(lines, None)) is None:
        return
    # A resumed run replaces the steps that an earlier one logged after its save.
    with SummaryWriter(folder, purge_step=first["step"], flush_secs=5) as writer:
        for line in chain([first], lines):
            step = line.pop("step")
            for key, value in line.items():
                if isinstance(value, int | float):
                    tag = (
                        key.replace("eval_", "eval/", 1)
                        if key.startswith("eval_")
                        else f"train/{key}"
                    )
                    writer.add_scalar(tag, value, step)


if __name__ == "__main__":
    main(sys.argv[1])

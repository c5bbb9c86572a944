#!/usr/bin/env python3
"""Shows that prepare.py's memory does not grow with its file. Needs examples/requirements.txt.

benchmarks/prepare_memory.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

PREPARE = Path(__file__).resolve().parents[1] / "examples" / "prepare.py"


def write_chats(folder: Path, count: int) -> None:
    """Each has 8 KB of random digits in a key of its own, which costs bytes and little time."""
    import pyarrow.json
    import pyarrow.parquet

    digits = random.Random(0)
    with (folder / "in.jsonl").open("w") as file:
        for number in range(count):
            question = {"role": "user", "content": f"Where is ship {number} moored?"}
            answer = {"role": "assistant", "content": f"At berth {number % 97}, on the north quay."}
            record = {"messages": [question, answer], "source": digits.randbytes(4096).hex()}
            print(json.dumps(record), file=file)
    # One row group is the worst case for a reader.
    table = pyarrow.json.read_json(folder / "in.jsonl")
    pyarrow.parquet.write_table(table, folder / "in.parquet", row_group_size=count)


def measure(model: str, source: Path) -> tuple[float, float]:
    """The peak of resident memory in MiB, and the processor's seconds."""
    outputs = [str(source.with_name("train")), "--eval", str(source.with_name("eval"))]
    command = [sys.executable, str(PREPARE), model, str(source), *outputs]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"prepare.py failed on {source}")
    return usage.ru_maxrss / 1024, usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a chat model's name or folder")
    parser.add_argument("--chats", type=int, nargs="+", default=[5_000, 50_000])
    args = parser.parse_args()
    for count in args.chats:
        with tempfile.TemporaryDirectory() as name:
            # In another process, as a child's peak starts at its parent's.
            writer = multiprocessing.Process(target=write_chats, args=(Path(name), count))
            writer.start()
            writer.join()
            for source in (Path(name, "in.jsonl"), Path(name, "in.parquet")):
                peak, seconds = measure(args.model, source)
                size = (
                    f"{count} chats in {source.stat().st_size / 2**20:.0f} MiB of {source.suffix}"
                )
                print(f"{size}: {peak:.0f} MiB resident, {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()

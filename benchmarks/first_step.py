"""Times `berth finetune` beside `trl sft`, from the command to the end of the first step.

    python benchmarks/first_step.py [--berth COMMAND] [--rounds N] [--chats N]

Both train a LoRA adapter of rank 16 in bf16 on the CPU, on batches of 8 chats from the same file.
The model has been downloaded. Each is timed with its cache of tokens empty, and then filled.
"""

import argparse
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import snapshot_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = Path(__file__).resolve().parents[1] / "examples" / "harbour.jsonl"
# Both print the loss of each step once it is done.
FIRST_STEP = re.compile(r"'loss':|^step +1\b")


def seconds_to_first_step(command: list[str], folder: Path) -> float:
    caches = dict.fromkeys(("BERTH_CACHE", "HF_DATASETS_CACHE"), str(folder / "cache"))
    start = time.perf_counter()
    with subprocess.Popen(
        command,
        cwd=folder,
        env=os.environ | caches | {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        printed = []
        for line in process.stdout or []:
            if FIRST_STEP.search(line):
                seconds = time.perf_counter() - start
                os.killpg(process.pid, signal.SIGKILL)
                return seconds
            printed.append(line)
    sys.exit(f"{''.join(printed)}{command[0]} ended before its first step")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--berth", default="berth", help="the installed command")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chats", type=int, default=1000)
    args = parser.parse_args()
    model = snapshot_download(MODEL, allow_patterns=["*.json", "*.jinja", "*.safetensors"])
    trl = [str(Path(sys.executable).with_name("trl")), "sft", "--model_name_or_path", model]
    trl += ["--dataset_name", "data", "--output_dir", "out", "--use_cpu", "--dtype", "bfloat16"]
    trl += ["--use_peft", "--lora_r", "16", "--lora_target_modules", "all-linear"]
    trl += ["--logging_steps", "1", "--report_to", "none", "--gradient_checkpointing", "false"]
    berth = [args.berth, "finetune", "--model", model, "--data", "data/train.jsonl"]
    berth += ["--out", "out", "--devices", "cpu:0", "--dtype", "bf16"]

    chats = [json.loads(line) for line in CHATS.read_text().splitlines()]
    data = "".join(json.dumps(chats[i % len(chats)]) + "\n" for i in range(args.chats))
    times: dict[tuple[str, str], list[float]] = {}
    for _ in range(args.rounds):
        for name, command in {"berth": berth, "trl": trl}.items():
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "data").mkdir()
                Path(folder, "data/train.jsonl").write_text(data)
                for cache in ("empty", "filled"):
                    seconds = seconds_to_first_step(command, Path(folder))
                    times.setdefault((name, cache), []).append(seconds)
    print("| cache | berth finetune, s | trl sft, s | share |\n|---|--:|--:|--:|")
    for cache in ("empty", "filled"):
        ours, theirs = (statistics.median(times[name, cache]) for name in ("berth", "trl"))
        print(f"| {cache} | {ours:.2f} | {theirs:.2f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    main()

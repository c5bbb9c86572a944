"""Times a step of examples/whisper beside transformers, in float32, and compares their losses.

    python benchmarks/whisper_peers.py BUILD/examples/whisper [--steps 4] [--compile]

The clips are noise of 30 seconds, through Whisper's feature extractor. A step has eight.
"""

import argparse
import itertools
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from torch.nn import functional

CLIPS_PER_STEP = 8


def download() -> str:
    return snapshot_download(
        "openai/whisper-tiny", allow_patterns=["*.json", "*.txt", "*.safetensors"]
    )


def write_clips(model: str, count: int, file: Path) -> None:
    processor = transformers.WhisperProcessor.from_pretrained(model)
    audio = list(numpy.random.default_rng(0).normal(0, 0.05, (count, 480_000)))
    texts = ["The ferry leaves at noon." + " It is late again." * (i % 5) for i in range(count)]
    features = processor(audio, sampling_rate=16_000, return_tensors="pt").input_features
    tokens = processor.tokenizer(texts, padding=True, return_tensors="pt")
    labels = tokens.input_ids.masked_fill(tokens.attention_mask == 0, -100)
    save_file({"input_features": features.contiguous(), "labels": labels}, file)


def mean_loss(model: Any, features: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    logits = model(features, decoder_input_ids=labels[:, :-1].clamp(min=0), use_cache=False).logits
    return functional.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten())


def peer_steps(folder: str, file: Path, compiled: bool = False) -> Iterator[float]:
    """The example's steps, and each one's loss. Like it, they have no dropout or masking."""
    model = transformers.WhisperForConditionalGeneration.from_pretrained(
        folder, dtype=torch.float32
    ).eval()
    model.model.encoder.embed_positions.requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    data = load_file(file)
    loss_of = torch.compile(mean_loss) if compiled else mean_loss
    for clips in zip(
        *(data[key].split(CLIPS_PER_STEP) for key in ("input_features", "labels")), strict=True
    ):
        loss = loss_of(model, *clips)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def own_steps(*command: Any) -> Iterator[float]:
    with subprocess.Popen(["stdbuf", "-oL", *command], stdout=subprocess.PIPE, text=True) as run:
        yield from (float(line.split()[1]) for line in run.stdout or ())
    if run.returncode:
        raise subprocess.CalledProcessError(run.returncode, command)


def report(name: str, steps: Iterator[float]) -> None:
    """The first step has the loading and compiling, and is not timed."""
    losses, ends = zip(*((loss, time.perf_counter()) for loss in steps), strict=True)
    seconds = statistics.median(b - a for a, b in itertools.pairwise(ends))
    print(
        f"{name:<14} {seconds:6.2f} s a step; losses",
        *(f"{each:.6f}" for each in losses),
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Times examples/whisper beside transformers.")
    parser.add_argument("program")
    parser.add_argument("--steps", type=int, default=4, choices=range(2, 1000), metavar="N")
    parser.add_argument("--compile", action="store_true", help="also under torch.compile")
    options = parser.parse_args()
    model = download()
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "clips.safetensors")
        write_clips(model, options.steps * CLIPS_PER_STEP, file)
        report("berth", own_steps(options.program, model, file, Path(scratch, "out")))
        report("transformers", peer_steps(model, file))
        if options.compile:
            report("torch.compile", peer_steps(model, file, compiled=True))


if __name__ == "__main__":
    main()

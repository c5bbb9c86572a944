"""Times a step of `finetune --shard-weights` on CPU ranks, beside the unsharded step and FSDP2.

    python benchmarks/sharding.py BUILD/examples [--full] [--ranks N] [--tokens N] [--dtype f32]

Each rank has one thread and one micro-batch. A time is the median of the steps after the first.
"""

import argparse
import importlib
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import peers
import torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH = 512
RATE = 1e-4


def peer_rank(options: argparse.Namespace, data: Path, log: Path) -> None:
    """One rank of PyTorch's FSDP2 over Gloo, which writes a log like finetune's."""
    from torch import distributed
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    peers.stay_offline()
    torch.set_num_threads(1)
    rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
    store = f"file://{log.with_suffix('.store')}"
    distributed.init_process_group("gloo", store, rank=rank, world_size=options.ranks)
    model = importlib.import_module("transformers").AutoModelForCausalLM.from_pretrained(
        options.model, dtype=peers.DTYPES[options.dtype]
    )
    blocks = model.model.layers
    if not options.full:
        peft = importlib.import_module("peft")
        adapter = peft.LoraConfig(r=16, target_modules="all-linear")
        model = peft.get_peft_model(model, adapter, autocast_adapter_dtype=False)
    mesh = init_device_mesh("cpu", (options.ranks,))
    for part in (*blocks, model):
        fully_shard(part, mesh=mesh)
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=RATE, fused=True)
    rows = [json.loads(line)["input_ids"] for line in data.read_text().splitlines()]
    lines = []
    for ids in torch.tensor(rows[rank :: options.ranks]).split(options.tokens // LENGTH):
        begin = time.perf_counter()
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach()
        distributed.all_reduce(total)
        speed = options.ranks * options.tokens / (time.perf_counter() - begin)
        step = {"loss": total.item() / options.ranks, "tokens_per_second": speed}
        lines.append(json.dumps(step) + "\n")
    if rank == 0:
        log.write_text("".join(lines))
    distributed.destroy_process_group()


def timed(title: str, command: list[Any], options: argparse.Namespace, log: Path) -> float | None:
    ranks, tokens = options.ranks, options.ranks * options.tokens
    launcher = [
        "mpirun",
        "--allow-run-as-root",
        "--oversubscribe",
        "--bind-to",
        "none",
        "-n",
        ranks,
    ]
    launcher += ["--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"]
    ended = subprocess.run(
        list(map(str, [*launcher, *command])),
        env=os.environ | {"BERTH_CPU_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        check=False,
    )
    if ended.returncode != 0:
        print(f"  {title:<24} failed: {ended.stderr.strip()[-2000:]}", flush=True)
        return None
    steps = list(map(json.loads, log.read_text().splitlines()))
    seconds: float = statistics.median(tokens / step["tokens_per_second"] for step in steps[1:])
    print(f"  {title:<24} {seconds:6.2f} s a step; first loss {steps[0]['loss']:.3f}", flush=True)
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description="Times --shard-weights beside its peers.")
    parser.add_argument("programs", type=Path, help="the folder of the built examples")
    parser.add_argument("--model", type=Path, help=f"a folder with {MODEL}, or it is downloaded")
    parser.add_argument("--full", action="store_true", help="train all weights, not an adapter")
    parser.add_argument("--dtype", choices=("bf16", "f32"), default="bf16")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=1024, help="of each rank's step (1024)")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--peer-in", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.ranks < 2 or options.steps < 2 or options.tokens <= 0 or options.tokens % LENGTH:
        parser.error(f"it needs 2 ranks, 2 steps, and tokens in multiples of {LENGTH}")
    if options.peer_in:
        peer_rank(options, options.peer_in / "data", options.peer_in / "peer")
        return 0
    model = options.model or importlib.import_module("huggingface_hub").snapshot_download(
        MODEL, allow_patterns=["*.json", "*.safetensors"]
    )
    batch = options.ranks * options.tokens // LENGTH
    with tempfile.TemporaryDirectory() as name:
        folder, generator = Path(name), random.Random(0)
        rows = (generator.choices(range(100), k=LENGTH) for _ in range(options.steps * batch))
        (folder / "data").write_text("".join(json.dumps({"input_ids": r}) + "\n" for r in rows))
        own = [options.programs / "finetune", "--model", model, "--data", folder / "data"]
        own += ["--devices", "cpu:0", "--dtype", options.dtype, "--lr", RATE, "--no-shuffle"]
        own += ["--batch", batch, "--steps", options.steps, "--micro-batches", 1, "--out", ""]
        own += ["--log", folder / "log", *(["--full"] if options.full else ["--quantize", "off"])]
        peer = [sys.executable, __file__, *sys.argv[1:], "--model", model, "--peer-in", folder]
        whole = timed("berth", own, options, folder / "log")
        sharded = timed("berth --shard-weights", [*own, "--shard-weights"], options, folder / "log")
        theirs = timed("PyTorch's FSDP2", peer, options, folder / "peer")
    if not (whole and sharded and theirs):
        return 1
    print(f"  sharding takes {sharded / whole:.2f} x the time; FSDP2 {theirs / sharded:.2f} x that")
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""Times whole training steps of berth and of transformers + peft in one run, alternately.

    python benchmarks/step_peers.py BUILD/benchmarks/step [--device cuda:0] [--only WORDS]
        [--finetune BUILD/examples/finetune]

The cases come from the program. Each candidate is a process that takes a step for each line that
it reads. On the CPU they all stay loaded. Two 8B models do not fit one GPU, so there a turn is a
fresh process that warms up and takes several steps. With --finetune, berth's steps are those of
that program, by its own log.
"""

import argparse
import contextlib
import importlib
import importlib.util
import json
import math
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any, TextIO

import peers
import torch

Case = dict[str, Any]
Sample = tuple[float, float]  # seconds and peak bytes

PLAIN, LIGER, COMPILED = "transformers + peft", "with Liger", "with torch.compile"
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def quantize(model: Any, device: torch.device) -> None:
    """Turns each projection into double-quantized NF4, as loading in 4 bits does."""
    layers = importlib.import_module("bitsandbytes.nn")
    for parent in list(model.modules()):
        for name, plain in list(parent.named_children()):
            if name in PROJECTIONS:
                # On "meta", or it would sample billions of random weights on the host.
                sizes = plain.in_features, plain.out_features
                layer = layers.Linear4bit(
                    *sizes, False, torch.bfloat16, quant_type="nf4", device="meta"
                )
                layer.weight = layers.Params4bit(
                    plain.weight.data, False, quant_type="nf4", module=layer
                )
                setattr(parent, name, layer.to(device))
    model.is_loaded_in_4bit = True


def take_steps(name: str, case: Case, device: torch.device, answers: TextIO) -> None:
    peers.stay_offline()
    gpu = device.type == "cuda"
    if name == LIGER:
        importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_llama()
    dtype = peers.DTYPES[case["dtype"]]
    # Trained weights are float32 on both sides, and autocast multiplies them in the case's type.
    stored = torch.float32 if case["full"] else dtype
    base = model = peers.random_model(case["config"] | {"use_cache": False}, stored, device)
    if case["nf4"]:
        quantize(model, device)
    if case["recompute"]:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    if not case["full"]:
        peft = importlib.import_module("peft")
        adapters = peft.LoraConfig(r=16, lora_alpha=16, target_modules=case["targets"])
        model = peft.get_peft_model(model, adapters)
    model.train()
    if name == COMPILED:  # the blocks share their code, which compiles once
        for block in base.model.layers:
            block.compile()
        base.loss_function = torch.compile(base.loss_function)
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, fused=True)
    ids = torch.randint(case["config"]["vocab_size"], (case["rows"], case["length"]))
    for _ in sys.stdin:
        if gpu:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
        begin = time.perf_counter()
        batch = ids.to(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        value = loss.item()
        seconds = time.perf_counter() - begin
        resident = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peak = torch.cuda.max_memory_allocated() if gpu else resident
        print(json.dumps([seconds, peak, value]), file=answers, flush=True)


def serve_peer(name: str, case: Case, device: str) -> None:
    """A reply that is a string is the reason why the server stopped."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # keeps the libraries' output out of the replies
    try:
        take_steps(name, case, peers.torch_device(device), answers)
    except Exception as error:  # noqa: BLE001 (a peer can fail in any way)
        traceback.print_exc()
        print(json.dumps(peers.absence(error)), file=answers, flush=True)


class Candidate:
    def __init__(self, command: list[str]) -> None:
        self.command = command
        self.process: subprocess.Popen[str] | None = None
        self.samples: list[Sample] = []

    def step(self) -> Sample:
        assert self.process and self.process.stdin and self.process.stdout
        time.sleep(0.3)  # the other processes' threads stop spinning
        with contextlib.suppress(BrokenPipeError):  # it may have left its reason
            print(file=self.process.stdin, flush=True)
        line = self.process.stdout.readline()
        if not line:
            raise RuntimeError(f"failed: it exited with {self.process.wait()}")
        if isinstance(answer := json.loads(line), str):
            raise RuntimeError(answer)
        seconds, peak, loss = answer
        if loss is None or not math.isfinite(loss):
            raise RuntimeError("failed: its loss is not finite")
        return seconds, peak

    def take_turn(self, gpu: bool) -> None:
        if self.process is None:
            pipe = subprocess.PIPE
            self.process = subprocess.Popen(self.command, stdin=pipe, stdout=pipe, text=True)
            for _ in range(3 if gpu else 1):
                self.step()
        self.samples += [self.step() for _ in range(5 if gpu else 1)]
        if gpu:
            self.close()

    def close(self) -> None:
        if self.process:
            assert self.process.stdin
            with contextlib.suppress(BrokenPipeError):
                self.process.stdin.close()
            self.process.wait()
        self.process = None


class Finetune(Candidate):
    """A turn is a run of the program on a random checkpoint, whose first steps only warm up."""

    def __init__(self, program: str, case: Case, device: str) -> None:
        self.folder = tempfile.TemporaryDirectory()
        model, data, self.log = (Path(self.folder.name, name) for name in ("model", "data", "log"))
        config, dtype = case["config"], peers.DTYPES[case["dtype"]]
        peers.random_model(config, dtype, torch.device("cpu")).save_pretrained(model)
        ids = torch.randint(config["vocab_size"], (case["rows"], case["length"]))
        data.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in ids.tolist()))
        self.tokens = ids.numel()
        flags = ["--model", model, "--data", data, "--log", self.log, "--devices", device]
        flags += ["--dtype", case["dtype"], "--batch", case["rows"], "--steps", 4]
        flags += ["--full"] if case["full"] else ["--lora-rank", 16]
        flags += ["--quantize", "nf4"] * case["nf4"] + ["--recompute"] * case["recompute"]
        super().__init__([program, *map(str, flags)])

    def take_turn(self, gpu: bool) -> None:
        self.log.unlink(missing_ok=True)
        with tempfile.TemporaryDirectory() as out:
            command = [*self.command, "--out", out]
            ended = subprocess.run(command, capture_output=True, text=True, check=False)
        if ended.returncode != 0:
            raise RuntimeError(f"failed: {ended.stderr.strip()}")
        steps = [json.loads(line) for line in self.log.read_text().splitlines()]
        self.samples += [(self.tokens / step["tokens_per_second"], 0) for step in steps[2:]]


def compare(case: Case, program: str, finetune: str | None, device: str, rounds: int) -> set[str]:
    """Prints a line for each candidate, and returns those that ran."""
    own = [program, "--device", device, "--serve", str(case["index"])]
    candidates = {"berth": Finetune(finetune, case, device) if finetune else Candidate(own)}
    for name in [PLAIN, LIGER] if case["gpu"] else [PLAIN] + [COMPILED] * case["compile"]:
        needs = ["transformers", "peft"] + ["bitsandbytes"] * case["nf4"]
        needs += ["liger_kernel"] * (name == LIGER)
        if missing := [module for module in needs if not importlib.util.find_spec(module)]:
            print(f"  {name:<20} not run: {', '.join(missing)} is not installed")
            continue
        peer = ["--device", device, "--serve", name, json.dumps(case)]
        candidates[name] = Candidate([sys.executable, __file__, program, *peer])
    for _ in range(rounds):
        for name, candidate in list(candidates.items()):
            try:
                candidate.take_turn(case["gpu"])
            except RuntimeError as error:
                print(f"  {name:<20} {error}", flush=True)
                candidates.pop(name).close()
    tokens = case["rows"] * case["length"]
    rates = {name: [tokens / s for s, _ in each.samples] for name, each in candidates.items()}
    for name, candidate in candidates.items():
        candidate.close()
        rate = statistics.median(rates[name])
        peak = max(peak for _, peak in candidate.samples) / 2**30
        line = f"  {name:<20} {rate:8.0f} tokens/s"
        line += f" ({min(rates[name]):.0f} to {max(rates[name]):.0f})"
        line += f", peak {peak:.2f} GiB" if peak else ""
        if name != "berth":
            line += "" if case["gpu"] else " resident"
            if "berth" in rates:
                line += f"; berth is {statistics.median(rates['berth']) / rate:.2f} x as fast"
        print(line, flush=True)
    return set(candidates)


def main() -> int:
    parser = argparse.ArgumentParser(description="Times berth's steps beside transformers + peft.")
    parser.add_argument("program", help="the built benchmarks/step")
    parser.add_argument("--finetune", help="the built examples/finetune, to time in its place")
    parser.add_argument("--device", help="cpu:0 or cuda:N; by default both")
    parser.add_argument("--only", default="", help="words in the titles of the cases to run")
    parser.add_argument("--case", help="one case, by its name in the ledger, such as 8b-nf4")
    parser.add_argument("--rounds", type=int, help="by default 7 on the CPU and 2 on a GPU")
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds is at least 1")
    if options.serve:
        serve_peer(options.serve[0], json.loads(options.serve[1]), options.device)
        return 0
    listing = [options.program, "--list", "--only", options.only]
    listing += ["--device", options.device] if options.device else []
    cases = subprocess.run(listing, stdout=subprocess.PIPE, text=True, check=False)
    failed = cases.returncode != 0
    compared = False
    listed = map(json.loads, cases.stdout.splitlines())
    chosen = [case for case in listed if options.case in (None, case.get("case"))]
    if not chosen and not failed:
        parser.error(f"the program has no case '{options.case}' for that device")
    for case in chosen:
        if case["gpu"] and not torch.cuda.is_available():
            print(f"{case['title']}: not run, as PyTorch sees no GPU")
            continue
        device = options.device or ("cuda:0" if case["gpu"] else "cpu:0")
        print(f"{case['title']}, {case['rows']} x {case['length']} tokens, on {device}", end=" ")
        print(f"(target: {case['target']})", flush=True)
        rounds = options.rounds or (2 if case["gpu"] else 7)
        case["compile"] = not options.no_compile
        ran = compare(case, options.program, options.finetune, device, rounds)
        failed |= "berth" not in ran
        compared |= bool(ran - {"berth"})
    return 1 if failed else 0 if compared else peers.NO_PEER_RAN


if __name__ == "__main__":
    try:
        sys.exit(main())
    except OSError as error:
        sys.exit(f"step_peers: {error}")

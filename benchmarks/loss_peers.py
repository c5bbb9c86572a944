"""Times berth's losses and the installed peers in one run, alternately.

    python benchmarks/loss_peers.py BUILD/benchmarks/losses [--device cuda:0] [--plot FILE.svg]

The cases come from the program. A peer that is missing, or fails on a case, is reported as such.
Each case has its own process, and starts again without a peer that takes that process down.
"""

import argparse
import functools
import importlib.util
import inspect
import json
import multiprocessing
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import peers
import torch
from torch import Tensor
from torch.nn import functional

Case = dict[str, Any]
Loss = Callable[[Tensor, Tensor, Tensor], Tensor]  # of the input, the head and the labels
Sample = tuple[float, float | None]  # seconds, and peak bytes where they are known
Timer = Callable[[], Sample]


def eager(case: Case) -> Loss:
    def loss(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        logits = (x @ weight.T if case["hidden"] else x).float()
        if case["softcap"]:
            logits = case["softcap"] * torch.tanh(logits / case["softcap"])
        return functional.cross_entropy(
            logits, labels, reduction=reduction(case), label_smoothing=case["smoothing"]
        )

    return loss


def reduction(case: Case) -> str:
    return "none" if case["log_probs"] else "mean"


def compiled(case: Case) -> Loss:
    torch.compiler.reset()
    return torch.compile(eager(case), dynamic=False)


def liger(case: Case) -> Loss:
    module = importlib.import_module("liger_kernel.transformers")
    if not case["hidden"]:
        given = module.LigerCrossEntropyLoss()
        return lambda x, _, labels: given(x, labels)
    # Versions without this argument accept reduction="none", but give a wrong gradient.
    ops = importlib.import_module("liger_kernel.ops.fused_linear_cross_entropy")
    takes = inspect.signature(ops.fused_linear_cross_entropy_forward).parameters
    if case["log_probs"] and "token_grad_output" not in takes:
        raise NotImplementedError("this version's fused loss takes no per-token upstream gradient")
    fused = module.LigerFusedLinearCrossEntropyLoss(
        reduction=reduction(case),
        label_smoothing=case["smoothing"],
        softcap=case["softcap"] or None,
        accum_dtype=torch.float32,
    )
    return lambda x, weight, labels: fused(weight, x, labels)


def cut_cross_entropy(case: Case) -> Loss:
    module = importlib.import_module("cut_cross_entropy")
    if not case["hidden"] or case["smoothing"]:
        raise NotImplementedError("it takes neither given logits nor label smoothing")
    return lambda x, weight, labels: module.linear_cross_entropy(
        x, weight, labels, softcap=case["softcap"] or None, reduction=reduction(case)
    )


def quack(case: Case) -> Loss:
    module = importlib.import_module("quack.cross_entropy")
    if case["softcap"] or case["smoothing"]:
        raise NotImplementedError("it takes neither a softcap nor label smoothing")
    if case["hidden"] and not case["log_probs"]:
        fused = importlib.import_module("quack.linear_cross_entropy")
        return lambda x, weight, labels: fused.chunked_linear_cross_entropy(x, weight, labels)
    return lambda x, weight, labels: module.cross_entropy(
        x @ weight.T if case["hidden"] else x,
        labels,
        reduction=reduction(case),
        inplace_backward=True,  # as berth and Liger do
    )


PEERS: dict[str, Callable[[Case], Loss]] = {"PyTorch eager": eager, "torch.compile": compiled}
GPU_PEERS: dict[str, Callable[[Case], Loss]] = {
    "Liger": liger,
    "CCE": cut_cross_entropy,
    "quack": quack,
}


def peer_timers(case: Case, device: torch.device) -> dict[str, Timer]:
    """Forward and backward of each peer, on data like berth's."""
    gpu = device.type == "cuda"
    dtype = peers.DTYPES[case["dtype"]]
    rows, hidden, vocabulary = case["rows"], case["hidden"], case["vocabulary"]
    source = torch.randn(rows, hidden or vocabulary, device=device, dtype=dtype)
    weight = torch.randn(vocabulary, hidden, device=device, dtype=dtype)
    (weight if hidden else source).mul_(3 / (hidden or 1) ** 0.5)
    weight.requires_grad_(case["trained"])
    labels = torch.randint(vocabulary, (rows,), device=device)
    if case["half_ignored"]:
        labels[1::2] = -100
    upstream = torch.randn(rows, device=device) if case["log_probs"] else None

    def timer(make: Callable[[Case], Loss]) -> Timer:
        made = functools.cache(lambda: make(case))

        def run() -> Sample:
            loss = made()
            x = source.clone().requires_grad_()  # some peers overwrite it
            inputs = [x, weight] if case["trained"] else [x]
            if not gpu:
                begin = time.perf_counter()
                torch.autograd.grad(loss(x, weight, labels), inputs, upstream)
                return time.perf_counter() - begin, None
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            start.record()
            torch.autograd.grad(loss(x, weight, labels), inputs, upstream)
            end.record()
            end.synchronize()
            return start.elapsed_time(end) / 1e3, torch.cuda.max_memory_allocated() - before

        return run

    return {name: timer(make) for name, make in (PEERS | GPU_PEERS if gpu else PEERS).items()}


def take_turns(
    own: dict[str, Timer], others: dict[str, Timer], rounds: int, parent: Connection
) -> dict[str, list[Sample]]:
    """The samples of the candidates that finished. `parent` is told which peer is running."""
    samples: dict[str, list[Sample]] = {name: [] for name in own | others}
    # Two rounds warm up. berth goes first, and so has its memory before a peer can take it all.
    for _ in range(rounds + 2):
        for name in list(samples):
            time.sleep(0.02)  # the other process's threads stop spinning
            if name in own:
                samples[name].append(own[name]())
                continue
            parent.send(name)
            try:
                samples[name].append(others[name]())
            except Exception as error:  # noqa: BLE001 (a peer can fail in any way)
                print(f"  {name:<20} {peers.absence(error)}", flush=True)
                del samples[name]
            if name not in samples and torch.cuda.is_initialized():
                torch.cuda.synchronize()  # after a fault in a kernel this raises, as all calls will
                torch.cuda.empty_cache()
            parent.send("")
    return {name: runs[2:] for name, runs in samples.items()}


def show(samples: dict[str, list[Sample]]) -> dict[str, float]:
    """Prints each median, and returns it as a multiple of the first, which is the floor."""
    seconds = {name: statistics.median(s for s, _ in runs) for name, runs in samples.items()}
    floor = next(iter(seconds.values()))
    for name, median in seconds.items():
        peak = samples[name][-1][1]
        print(
            f"  {name:<20} {1e3 * median:10.3f} ms {median / floor:6.2f} x the floor"
            f" {median / seconds['berth']:6.2f} x berth"
            + ("" if peak is None else f" {peak / 2**20:8.1f} MiB"),
            flush=True,
        )
    return {name: median / floor for name, median in seconds.items()}


def plot(results: dict[str, dict[str, float]], path: str) -> None:
    pyplot = importlib.import_module("matplotlib.pyplot")
    pyplot.rcParams.update({"svg.fonttype": "none", "font.size": 9})
    figure, axes = pyplot.subplots(
        len(results), squeeze=False, figsize=(7, 1.3 * len(results) + 0.3), layout="constrained"
    )
    for (title, ratios), [axis] in zip(results.items(), axes, strict=True):
        colours = ["#1f6feb" if name.startswith("berth") else "#afb8c1" for name in ratios]
        bars = axis.barh(list(ratios), list(ratios.values()), color=colours)
        axis.bar_label(bars, fmt="%.2f", padding=3)
        axis.invert_yaxis()
        axis.set_title(title, loc="left")
        axis.set_xticks([])
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("time ÷ floor, forward and backward (lower is better)", fontsize=9)
    figure.savefig(path)


def measure(options: argparse.Namespace, case: Case, without: set[str], parent: Connection) -> None:
    """One case, in a process of its own. It ends by sending `parent` the ratios."""
    peers.stay_offline()
    device = peers.torch_device(options.device)
    command = [options.program, "--serve", "--device", options.device, "--only", case["title"]]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as berth:
        requests, answers = berth.stdin, berth.stdout
        assert requests and answers

        def own_timer(index: int) -> Timer:
            def run() -> Sample:
                print(index, file=requests, flush=True)
                seconds, peak = (answers.readline() or sys.exit(1)).split()
                return float(seconds), float(peak)

            return run

        case = json.loads(answers.readline() or sys.exit(1))
        own = {name: own_timer(index) for index, name in enumerate(case["candidates"])}
        others = {
            name: run for name, run in peer_timers(case, device).items() if name not in without
        }
        parent.send(show(take_turns(own, others, options.rounds, parent)))
    sys.exit(berth.returncode)


def supervise(options: argparse.Namespace, case: Case) -> dict[str, float] | None:
    """The ratios of one case, or None if berth failed."""
    context = multiprocessing.get_context("spawn")
    without: set[str] = set()
    while True:
        reader, writer = context.Pipe(duplex=False)
        child = context.Process(target=measure, args=(options, case, without, writer))
        child.start()
        writer.close()
        last: str | dict[str, float] = ""
        # EOF on the pipe is no signal: the peers' compilers may outlive the child.
        while child.is_alive() or reader.poll():
            try:
                last = reader.recv() if reader.poll(0.1) else last
            except EOFError:
                break
        child.join()
        if child.exitcode == peers.NO_PEER_RAN:
            sys.exit(peers.NO_PEER_RAN)
        if isinstance(last, dict) or not last:
            return last if isinstance(last, dict) and child.exitcode == 0 else None
        print(f"  {last:<20} failed: it ended the process ({child.exitcode})", flush=True)
        without.add(last)


def main() -> int:
    parser = argparse.ArgumentParser(description="Times berth's losses beside their peers.")
    parser.add_argument("program", help="the built benchmarks/losses")
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu:0")
    parser.add_argument("--only", default="", help="words in the titles of the cases to run")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--plot", help="a file for the plot; needs matplotlib")
    options = parser.parse_args()
    if options.plot and importlib.util.find_spec("matplotlib") is None:
        parser.error("--plot needs matplotlib")
    if options.rounds < 1:
        parser.error("--rounds is at least 1")
    listing = [options.program, "--list", "--device", options.device, "--only", options.only]
    cases = subprocess.run(listing, stdout=subprocess.PIPE, text=True, check=False)
    failed = cases.returncode != 0
    results = {}
    for case in map(json.loads, cases.stdout.splitlines()):
        print(f"{case['title']} on {options.device} (target: {case['target']})", flush=True)
        if ratios := supervise(options, case):
            results[case["title"]] = ratios
        else:
            print("  berth did not finish this case", flush=True)
            failed = True
    if options.plot and results:
        plot(results, options.plot)
    compared = any(name in PEERS | GPU_PEERS for ratios in results.values() for name in ratios)
    return 1 if failed else 0 if compared else peers.NO_PEER_RAN


if __name__ == "__main__":
    try:
        sys.exit(main())
    except OSError as error:
        sys.exit(f"loss_peers: {error}")

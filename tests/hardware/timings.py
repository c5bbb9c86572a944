"""The stages that time: each GPU benchmark alone, and then beside the peers that are installed."""

import json
import re
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import machine
from process import Outcome, run
from results import FAILED, PASSED, SKIPPED, Judge, Result, Verdict, by_peers, by_status
from stage import Check, Stage, not_built, without_pytorch, without_torch_module

Steps = Iterator[Check | Result]
Line = dict[str, Any]

BENCHMARKS = [
    "losses",
    "dequantize",
    "load",
    "step",
    "generate",
    "decoding",
    "experts",
    "operations",
]
LEDGER = "benchmark_ledger"
DEVICE = "cuda:0"


def timed(stage: Stage, program: str, name: str, *flags: str, judge: Judge = by_status) -> Check:
    # These are too large for the simulator to compute, so it only checks their calls.
    idle = stage.build.simulated and program not in ("losses", "dequantize", "decoding")
    variables = {"BERTH_SIMULATOR_KERNELS": "0"} if idle else {}
    return Check(name, [stage.build.benchmark(program), *flags], judge, variables, True)


def beside_peers(
    stage: Stage, script: str, program: str, name: str, *flags: str, example: str = ""
) -> Check | Result:
    """The script runs that benchmark, or the `example` if there is one."""
    name += ", beside its peers"
    if why := without_pytorch(stage):
        return Result(name, SKIPPED, why)
    command = [sys.executable, str(machine.ROOT / "benchmarks" / script)]
    command += [example or stage.build.benchmark(program), "--device", DEVICE, *flags]
    return Check(name, command, by_peers, is_benchmark=True)


def json_lines(*command: str) -> list[Line]:
    outcome = run(list(command), 60)
    if outcome.status != 0:
        raise ValueError(f"{' '.join(command)}: {by_status(outcome)[1]}: {outcome.output[-300:]}")
    return [json.loads(line) for line in outcome.output.splitlines() if line.startswith("{")]


def losses(words: str, stage: Stage) -> Steps:
    if not stage.make(target := stage.build.benchmark_target("losses")):
        yield not_built("losses", target)
        return
    small = ["--shrink", "128", "--rounds", "1"] if stage.build.simulated else []
    cases = json_lines(
        stage.build.benchmark("losses"), "--list", "--device", DEVICE, "--only", words
    )
    titles = [case["title"] for case in cases]
    # berth's own figures come first, so that no peer can use up their time.
    for title in titles:
        yield timed(stage, "losses", title, "--device", DEVICE, "--only", title, *small)
    for title in titles:
        yield beside_peers(stage, "loss_peers.py", "losses", title, "--only", title)


def from_pytorch(name: str, script: str, flags: str, stage: Stage) -> Steps:
    name += ", beside its peers"
    if why := without_torch_module(stage):
        yield Result(name, SKIPPED, why)
        return
    command = [sys.executable, "-B", str(machine.ROOT / "benchmarks" / script), "--device", DEVICE]
    command += ["--dtype", "bf16", "--hidden", "4096", "--vocabulary", "128256", *flags.split()]
    yield Check(name, command, by_peers, stage.build.python_path, is_benchmark=True)


torch_loss = partial(from_pytorch, "berth.torch", "torch_loss.py", "")
divergence = partial(from_pytorch, "the divergence", "divergence_peers.py", "--teacher-hidden 8192")


def weights(stage: Stage) -> Steps:
    dequantize, load = map(stage.build.benchmark_target, ["dequantize", "load"])
    stage.make(dequantize, load)
    simulated = stage.build.simulated
    if stage.built[dequantize]:
        yield timed(stage, "dequantize", "dequantizing", DEVICE, *["32"] * simulated)
        yield beside_peers(stage, "dequantize_peers.py", "dequantize", "dequantizing")
    else:
        yield not_built("dequantizing", dequantize)
    if stage.built[load]:
        yield timed(stage, "load", "loading", DEVICE, *["1"] * simulated)
    else:
        yield not_built("loading", load)


def decoding(stage: Stage) -> Steps:
    if not stage.make(target := stage.build.benchmark_target("decoding")):
        yield not_built("decoding kernels", target)
        return
    small = ["--shrink", "64", "--rounds", "1"] if stage.build.simulated else []
    yield timed(stage, "decoding", "decoding kernels", "--device", DEVICE, *small)


def one_program(name: str, program: str, script: str, brief: str, stage: Stage) -> Steps:
    """`brief` has the flags that keep a dry run short."""
    if not stage.make(target := stage.build.benchmark_target(program)):
        yield not_built(name, target)
        return
    flags = [*brief.split(), "--rounds", "1"] if stage.build.simulated else []
    yield timed(stage, program, name, "--device", DEVICE, *flags)
    yield beside_peers(stage, script, program, name)


operations = partial(one_program, "operations", "operations", "operation_peers.py", "")
experts = partial(one_program, "experts", "experts", "expert_peers.py", "--tokens 64")


def generation(stage: Stage) -> Steps:
    name, target = "generation", stage.build.benchmark_target("generate")
    if not stage.make(target):
        yield not_built(name, target)
        return
    flags = ["--only", "nf4", "--rounds", "1"] if stage.build.simulated else []
    yield timed(stage, "generate", name, "--device", DEVICE, *flags)
    example = str(stage.build.folder / "examples/generate")
    peers = beside_peers(stage, "generate_peers.py", "generate", name, example=example)
    yield (
        peers
        if isinstance(peers, Result) or stage.make("generate")
        else not_built(name, "generate")
    )


def beside_the_ledger(case: str, entry: Line | None, simulated: bool, outcome: Outcome) -> Verdict:
    found = re.search(rf"\[case {re.escape(case)}, median ([\d.]+) ms\]", outcome.output)
    if found is None or outcome.status != 0:
        return FAILED, by_status(outcome)[1] or "it gave no time for this case"
    note = "not timed" if simulated else f"{found[1]} ms measured"
    if not simulated and "built without berth::cudnn" in outcome.output:
        note += " WITHOUT cuDNN, whose attention the ledger counts on"
    if entry is None:
        return PASSED, f"{note}; the ledger gave no figure"
    if not simulated:
        note += f", {float(found[1]) / entry['ms']:.2f} x the ledger's"
    counted = f"{entry['launches']} launches, {entry['gb']:.0f} GB, {entry['peak_gib']:.2f} GiB"
    return PASSED, f"{note}; the ledger calculates {entry['ms']:.1f} ms for an H100 ({counted})"


def gpu_gib(stage: Stage) -> float:
    if stage.build.simulated:
        return machine.free_host_gib()
    # Which GPU CUDA calls 0 is not known here, so a case is tried if it fits any.
    return max((gpu.gib or float("inf") for gpu in machine.gpus()), default=float("inf"))


def step(case: str, stage: Stage) -> Steps:
    if stage.build.simulated and case != "1b":
        yield Result(
            case, SKIPPED, "the simulator would take many minutes, with its kernels off too"
        )
        return
    stage.make(target := stage.build.benchmark_target("step"), LEDGER)
    if not stage.built[target]:
        yield not_built(case, target)
        return
    listed = json_lines(stage.build.benchmark("step"), "--list", "--device", DEVICE)
    title = {each["case"]: each["title"] for each in listed}[case]
    entry = None
    if stage.built[LEDGER]:
        try:
            program = str(stage.build.folder / "benchmarks/ledger")
            ledger = json_lines(program, "--json", "--only", case)
            entry = {each["case"]: each for each in ledger}[case]
        except (ValueError, KeyError) as error:
            yield Result("the ledger", FAILED, repr(error))
    # CUDA's context and the libraries' workspaces take about a gibibyte more.
    if entry and entry["peak_gib"] + 1 > (there := gpu_gib(stage)):
        yield Result(title, SKIPPED, f"it needs {entry['peak_gib'] + 1:.1f} GiB of {there:.1f}")
        return
    judge = partial(beside_the_ledger, case, entry, stage.build.simulated)
    rounds = "1" if stage.build.simulated else "9"
    flags = ["--device", DEVICE, "--case", case, "--rounds", rounds]
    yield timed(stage, "step", title, *flags, judge=judge)
    yield beside_peers(stage, "step_peers.py", "step", title, "--case", case)

"""Runs one stage: builds what it needs, then gives each check a share of its time."""

import re
import shlex
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import datetime, timezone

import machine
import process
from build_folder import Build
from report import Record, Report
from results import FAILED, PASSED, SKIPPED, Judge, Result, by_status, left_out

# The time limit assumes this many cores. With fewer, a build may take proportionally longer.
CORES = 16
# Time reserved for each later check if one hangs, up to half of what remains.
RESERVE_SECONDS = 20
# What CTest prints around a test's own output.
CTEST_CHATTER = re.compile(
    r"^(UpdateCTest|Parse Config|Internal ctest|Test project|Constructing a|Done constructing"
    r"|Updating test|Added \d+ tests|Checking test dep).*\n",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Check:
    name: str
    command: list[str]
    judge: Judge = by_status
    variables: dict[str, str] = field(default_factory=dict)
    is_benchmark: bool = False  # its output is the result, so it is shown after a pass too


class Stage:
    def __init__(self, build: Build, limit: float) -> None:
        self.build = build
        self.deadline = time.monotonic() + limit
        self.builds: list[Result] = []
        self.built: dict[str, bool] = {}

    def remaining(self) -> float:
        return self.deadline - time.monotonic()

    def execute(self, check: Check, limit: float) -> Result:
        if limit <= 0:
            return Result(check.name, FAILED, "not run, as the stage's time was used up")
        outcome = process.run(check.command, limit, check.variables)
        verdict, note = check.judge(outcome)
        shown = outcome.output if check.is_benchmark or verdict != PASSED else ""
        shown = CTEST_CHATTER.sub("", shown)
        command = shlex.join(check.command)
        parts = left_out(outcome.output)
        return Result(check.name, verdict, note, command, shown, outcome.seconds, parts)

    def compile(self, targets: list[str]) -> Result:
        share = min(1, self.build.jobs / CORES)
        check = Check(f"building {', '.join(targets)}", self.build.build_command(targets))
        result = self.execute(check, self.remaining() / share)
        self.deadline += result.seconds * (1 - share)
        result.output = re.sub(r"(?m)^\[\d+/\d+\] .*\n", "", result.output)
        result.left_out = []
        return result

    def make(self, *targets: str) -> bool:
        """Builds them, and returns whether all were built. `built` then tells which."""
        if wanted := [each for each in dict.fromkeys(targets) if each not in self.built]:
            print(f"  building {', '.join(wanted)}", file=sys.stderr)
            self.builds.append(self.compile(wanted))
            whole = self.builds[-1].verdict == PASSED
            for each in wanted:
                # A program from an earlier build may still be there, so only Ninja can tell.
                self.built[each] = whole or (
                    len(wanted) > 1 and self.compile([each]).verdict == PASSED
                )
        return all(self.built[each] for each in targets)


Plan = Callable[[Stage], Iterable[Check | Result]]


def not_built(name: str, target: str) -> Result:
    return Result(name, SKIPPED, f"{target} was not built")


def without_pytorch(stage: Stage) -> str:
    """Why PyTorch cannot run on the GPU, or nothing."""
    if stage.build.simulated:
        return "PyTorch cannot use a simulated GPU"
    if "torch" not in machine.installed_peers():
        return f"{sys.executable} has no PyTorch; BERTH_PYTHON can name another interpreter"
    return ""


def without_torch_module(stage: Stage) -> str:
    """Builds the extension of berth.torch. Returns why it cannot run, or nothing."""
    if why := without_pytorch(stage):
        return why
    if lacking := stage.build.cache().get("BERTH_PYTHON_MODULE_LACKS"):
        return f"berth.torch needs {lacking}"
    return "" if stage.make("berth_loss_module") else "berth_loss_module was not built"


def now() -> str:
    return datetime.now(timezone.utc).strftime("%Y-%m-%d %H:%M UTC")


def run_stage(name: str, plan: Plan, stage: Stage, report: Report, facts: dict[str, str]) -> Record:
    """The report is written after each step, so that it is true whenever the run is killed."""
    unfinished = "not finished, as the run was interrupted"
    record = Record(now(), facts, [Result(name, FAILED, unfinished)])
    report.save(name, record)
    try:
        steps = list(plan(stage))
    except (OSError, ValueError, KeyError) as error:  # a program's listing was not as expected
        steps = [Result("choosing the checks", FAILED, repr(error))]
    # A build that works proves nothing about the GPU, so only the stage "build" counts it.
    steps[:0] = [each for each in stage.builds if each.verdict != PASSED or name == "build"]
    record.results = [
        step if isinstance(step, Result) else Result(step.name, FAILED, unfinished)
        for step in steps
    ]
    for index, step in enumerate(steps):
        report.save(name, record)
        if isinstance(step, Check):
            later = sum(isinstance(each, Check) for each in steps[index + 1 :])
            left = stage.remaining()
            limit = left - min(left / 2, later * RESERVE_SECONDS)
            record.results[index] = stage.execute(step, limit)
        result = record.results[index]
        print(f"  {result.verdict:<8}{result.name}: {result.note}".rstrip(": "), file=sys.stderr)
    report.save(name, record)
    return record

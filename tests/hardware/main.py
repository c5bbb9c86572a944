"""Builds berth for this machine's GPUs, tests and times it there, and writes a Markdown report.

It installs nothing, needs no network, and goes on after a failure. A stage that is run alone builds
what it needs, and replaces only its own part of the report. The exit code is 1 if a check failed
or there is no GPU, 77 if all were skipped, and otherwise 0.
"""

import argparse
import fcntl
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import machine
import suites
import timings
from build_folder import Build
from report import Record, Report, tally
from results import FAILED, PASSED, SKIP_CODE, Result
from stage import CORES, Check, Plan, Stage, now, run_stage


def build_everything(stage: Stage) -> Iterator[Check | Result]:
    build = stage.build
    tests = [suites.suite_target(build), *suites.PROGRAMS, *suites.rank_targets(build)]
    stage.make(*tests, *map(build.benchmark_target, timings.BENCHMARKS), timings.LEDGER)
    return iter([])


STAGES: dict[str, Plan] = {
    "build": build_everything,
    "suite": suites.suite,
    "programs": suites.programs,
    "offload": suites.offload,
    "ranks": suites.ranks,
    "torch": suites.torch,
    "sanitizer.memcheck": partial(suites.sanitizer, "memcheck"),
    "sanitizer.racecheck": partial(suites.sanitizer, "racecheck"),
    "sanitizer.synccheck": partial(suites.sanitizer, "synccheck"),
    "losses.given": partial(timings.losses, "cross_entropy"),
    "losses.trained": partial(timings.losses, "trained"),
    "losses.frozen": partial(timings.losses, "frozen"),
    "losses.torch": timings.torch_loss,
    "losses.divergence": timings.divergence,
    "weights": timings.weights,
    "operations": timings.operations,
    "experts": timings.experts,
    "decoding": timings.decoding,
    "generation": timings.generation,
    "step.1b": partial(timings.step, "1b"),
    "step.8b": partial(timings.step, "8b"),
    "step.8b-nf4": partial(timings.step, "8b-nf4"),
    "step.8b-nf4-recomputed": partial(timings.step, "8b-nf4-recomputed"),
}


def say(words: str) -> None:
    print(f"berth: {words}", file=sys.stderr)


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tests/run --hardware", description=__doc__)
    parser.add_argument(
        "stages",
        nargs="*",
        metavar="STAGE",
        help=f"{', '.join(STAGES)}; or a part before the dot. By default all",
    )
    parser.add_argument("--report", type=Path, metavar="FILE", help="by default in build/hardware")
    parser.add_argument("--simulated", action="store_true", help="a dry run on the CUDA simulator")
    parser.add_argument(
        "--limit",
        type=float,
        default=450,
        metavar="SECONDS",
        help=f"for each stage (default: %(default)s); with under {CORES} cores, builds get longer",
    )
    options = parser.parse_intermixed_args(arguments)
    if not 0 < options.limit < 1e6:
        parser.error("--limit is a positive number of seconds")
    names = {name: {name, name.partition(".")[0]} for name in STAGES}
    if unknown := set(options.stages).difference(*names.values()):
        parser.error(f"there is no stage '{min(unknown)}'; there are {', '.join(STAGES)}")
    asked = set(options.stages or STAGES)
    options.stages = [name for name in STAGES if names[name] & asked]
    return options


def configure(stage: Stage) -> Result:
    build = stage.build
    variables = {
        "CUDNN_FRONTEND_PATH": os.getenv("CUDNN_FRONTEND_PATH", str(build.cudnn_frontend()))
    }
    # The second try is for a cache that has gone stale, as it does when the checkout moves.
    for more in ([], ["--fresh"]):
        check = Check("configuring", build.configure_command() + more, variables=variables)
        if (result := stage.execute(check, stage.remaining())).verdict == PASSED:
            break
    if result.verdict == PASSED and "BERTH_CUDA_CODE" not in build.cache():
        result.verdict, result.note = FAILED, "CUDA 12 or later was not found; CUDACXX names nvcc"
    return result


def run_stages(options: argparse.Namespace, build: Build, report: Report) -> list[Result]:
    stage = Stage(build, options.limit)  # the first stage's time includes configuring
    configured = configure(stage)
    facts = machine.facts([] if build.simulated else machine.gpus(), build.cache())
    if configured.verdict != PASSED:
        say(f"configuring failed: {configured.note}\n{configured.output}".rstrip())
        report.save(options.stages[0], Record(now(), facts, [configured]))
        return [configured]
    results = []
    for name in options.stages:
        say(f"stage {name}")
        results += run_stage(name, STAGES[name], stage, report, facts).results
        stage = Stage(build, options.limit)
    return results


def main(builds: str, architectures: str, jobs: str, *arguments: str) -> int:
    """tests/run gives the first three. With no architectures, it has found no GPU."""
    options = parse(list(arguments))
    if not architectures and not options.simulated:
        say("nvidia-smi shows no GPU that berth can use, so nothing was run")
        say("tests/run --hardware --simulated does a dry run without one")
        return 1
    build = Build(Path(builds), architectures or "90a-real", int(jobs), options.simulated)
    default = Path(builds, "hardware", "simulated.md" if build.simulated else "report.md")
    path = (options.report or default).resolve()
    # The peers would otherwise ask a model hub for kernels.
    os.environ.update(HF_HUB_OFFLINE="1", PYTHONUNBUFFERED="1")
    if build.simulated:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # As an exception, a signal stops the check that is running too.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(f"berth: interrupted; the report is {path}"))
    default.parent.mkdir(parents=True, exist_ok=True)
    with (
        open(default.with_name("lock"), "w") as lock,
        tempfile.TemporaryDirectory(prefix="berth-", ignore_cleanup_errors=True) as scratch,
    ):
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            sys.exit("berth: another run is using this build; two would spoil each other's times")
        os.environ["TMPDIR"] = scratch  # a benchmark that is stopped leaves gigabytes
        results = run_stages(options, build, Report(path, list(STAGES), build.simulated))
    say(f"{tally(results)}; the report is {path}")
    verdicts = {result.verdict for result in results}
    return 1 if FAILED in verdicts else 0 if PASSED in verdicts else SKIP_CODE


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except OSError as error:
        sys.exit(f"berth: {error}")

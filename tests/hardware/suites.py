"""The stages that test: the suite, the programs, berth.torch, compute-sanitizer and the ranks."""

import importlib.util
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from build_folder import Build
from machine import ROOT
from process import Outcome, run
from results import (
    FAILED,
    PASSED,
    SKIP_CODE,
    SKIPPED,
    Result,
    Verdict,
    by_ctest,
    by_doctest,
    by_pytest,
    by_sanitizer,
)
from stage import Check, Stage, not_built, without_torch_module

Steps = Iterator[Check | Result]

PROGRAMS = ["berth_program_tests", "custom_kernel", "build_raw_trainer"]
# The folders whose tests reach every kernel that has shared memory or a barrier.
COOPERATING = {"generation", "loss", "nn", "ops", "optim", "quant", "spread"}
# Gigabytes of logits would take an instrumented kernel hours.
TOO_LARGE = "*2^31*,*real shapes*"


def suite_target(build: Build) -> str:
    return "berth_tests_emulated" if build.simulated else "berth_tests"


def suite_folders(stage: Stage) -> tuple[list[str], list[str]] | Result:
    """The GPU suite's command and its folders, or why it cannot run.

    Each folder gets a process, because after a fault in a kernel every later CUDA call fails.
    """
    build = stage.build
    if not stage.make(suite_target(build)):
        return not_built("the GPU suite", suite_target(build))
    command = build.tests()["gpu_emulated" if build.simulated else "gpu"]
    listing = run([*command, "--list-test-cases", "--reporters=xml"], 60)
    folders = sorted(set(re.findall(r'filename="[^"]*/tests/(\w+)/[^"/]+"', listing.output)))
    if listing.status == 0 and folders:
        return command, folders
    why = "CUDA finds no GPU; is the driver older than the toolkit?"
    note = why if listing.status == SKIP_CODE else "its tests could not be listed"
    return Result("the GPU suite", FAILED, note, command[0], listing.output)


def only(folder: str) -> str:
    return f"--source-file=*/tests/{folder}/*"


def ctests(stage: Stage, pattern: str) -> Steps:
    for name in stage.build.tests():
        if re.fullmatch(pattern, name):
            yield Check(name, stage.build.ctest_command(name), by_ctest)


def suite(stage: Stage) -> Steps:
    found = suite_folders(stage)
    if isinstance(found, Result):
        yield found
        return
    command, folders = found
    for folder in folders:
        yield Check(f"gpu: {folder}", [*command, only(folder)], by_doctest)
    if stage.build.simulated:
        yield Result("cuDNN's attention", SKIPPED, "the simulator has no cuDNN")
        return
    yield from ctests(stage, r"gpu\..+")
    if not {"BERTH_CUDNN_LIBRARY", "BERTH_CUDNN_FRONTEND_INCLUDE"} <= stage.build.cache().keys():
        why = "cuDNN 9 or its front end was not found; CUDNN_PATH and CUDNN_FRONTEND_PATH name them"
        yield Result("cuDNN's attention", SKIPPED, why)


def programs(stage: Stage) -> Steps:
    stage.make(*PROGRAMS)
    tests = [r"programs\.gpu|examples\.(?!custom_kernel|raw_trainer).+\.gpu"]
    tests += [r"examples\.custom_kernel\.gpu", r"examples\.raw_trainer\.gpu"]
    for target, pattern in zip(PROGRAMS, tests, strict=True):
        yield from ctests(stage, pattern) if stage.built[target] else [not_built(target, target)]


def offload(stage: Stage) -> Steps:
    """The decoder and then the training programs, with weights and activations on the host."""
    found = suite_folders(stage)
    if isinstance(found, Result):
        yield found
        return
    yield Check("gpu: offloading", [*found[0], "--source-file=*/offload.cpp"], by_doctest)
    if stage.make("berth_program_tests"):
        yield from ctests(stage, r"offload\.gpu")
    else:
        yield not_built("offload.gpu", "berth_program_tests")


def rank_targets(build: Build) -> list[str]:
    return ["berth_rank_tests"] if "ranks.gpu" in build.tests() else []


def ranks(stage: Stage) -> Steps:
    if not rank_targets(stage.build):
        yield Result("two NCCL ranks", SKIPPED, "Open MPI, which starts them, was not found")
    elif not stage.make(*rank_targets(stage.build)):
        yield not_built("two NCCL ranks", "berth_rank_tests")
    elif stage.build.simulated:  # these have the jobs over the simulated NCCL
        yield from ctests(stage, r"ranks|ranks\.(finetune|sharding)")
    else:
        yield from ctests(stage, r"ranks\.(gpu|gpu_sharding|torchrun)")


def torch(stage: Stage) -> Steps:
    """berth.torch against PyTorch, with its tensors on the host, on the GPU, and on both."""
    why = without_torch_module(stage)
    if why or importlib.util.find_spec("pytest") is None:
        yield Result("berth.torch", SKIPPED, why or f"{sys.executable} has no pytest")
        return
    command = [sys.executable, "-B", "-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider"]
    command += [str(ROOT / "tests/reference/test_torch.py"), "-k"]
    for where, tests in {
        "on the host": "not cuda and not gpu",
        "on the GPU": "(cuda or gpu) and not any_device",
        "on both": "any_device and cuda",
    }.items():
        yield Check(f"tensors {where}", [*command, tests], by_pytest, stage.build.python_path)


def without_the_tool(outcome: Outcome) -> Verdict:
    verdict, note = by_doctest(outcome)
    if verdict != PASSED:
        return verdict, note
    return SKIPPED, f"compute-sanitizer needs a GPU; without it, {note}"


def sanitizer(tool: str, stage: Stage) -> Steps:
    build = stage.build
    beside_nvcc = Path(build.cache()["CMAKE_CUDA_COMPILER"]).resolve().parent
    program = shutil.which("compute-sanitizer", path=beside_nvcc) or shutil.which(
        "compute-sanitizer"
    )
    if program is None and not build.simulated:
        yield Result(tool, SKIPPED, "compute-sanitizer is neither beside nvcc nor on the PATH")
        return
    found = suite_folders(stage)
    if isinstance(found, Result):
        yield found
        return
    (tests, *_), folders = found
    watch = [str(program), "--tool", tool, "--error-exitcode", "86", "--print-limit", "10"]
    watch += ["--kernel-name", "kernel_substring=berth"]  # not cuBLAS's or cuDNN's
    watch += ["--report-api-errors", "no"]  # berth checks each call, and tests make some fail
    if tool == "memcheck":
        watch += ["--track-stream-ordered-races", "all"]
    for folder in folders:
        if tool == "memcheck" or folder in COOPERATING:
            command = [tests, "--gpu", only(folder), f"--test-case-exclude={TOO_LARGE}"]
            if build.simulated:
                yield Check(f"{tool}: {folder}", command, without_the_tool)
            else:
                yield Check(f"{tool}: {folder}", watch + command, by_sanitizer)

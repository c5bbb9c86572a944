#!/usr/bin/env python3
"""Measures what berth costs to compile, in CPU seconds: the least of a few runs of g++ -O1."""

import argparse
import os
import re
import resource
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
EXAMPLE = (ROOT / "examples/split_model.cpp").read_text()
NEEDED = (
    "loss/cross_entropy nn/linear nn/parameters ops/functions ops/layout ops/reduce optim/adamw "
    "optim/clip tensor/host"
)
# No library can cost less than the standard headers that it includes.
STANDARD = "algorithm cmath condition_variable deque functional iostream map memory thread vector"


def includes(names: str, pattern: str) -> str:
    return "".join(f"#include <{pattern.format(name)}>\n" for name in names.split())


def on_gpu_tags(count: int) -> str:
    """The example, with its model's two layers on each pair of `count` tags."""
    pairs = [(first, min(first + 1, count - 1)) for first in range(0, count, 2)]
    calls = "".join(f"train<gpu<{first}>, gpu<{second}>>();" for first, second in pairs)
    return EXAMPLE[: EXAMPLE.index("int main()")] + f"int main() {{ {calls} }}\n"


def measure(source: str, prebuilt: bool) -> tuple[float, int]:
    """The time, and the number of kernels in the object file."""
    with tempfile.TemporaryDirectory() as folder:
        target = f"{folder}/program.o"
        command = [os.environ.get("CXX", "g++"), "-std=c++20", "-O1", f"-I{ROOT / 'include'}"]
        command += ["-DBERTH_PREBUILT"] if prebuilt else []
        command += ["-c", "-x", "c++", "-", "-o", target]
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run(command, input=source, text=True, check=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        symbols = subprocess.check_output(["nm", "-C", target], text=True)
    # Every kernel that a file launches, on a device of either kind, leaves this function behind.
    return seconds, len(set(re.findall(r" void berth::detail::run_on_cpu<(.*?)>\(", symbols)))


def report(prebuilt: bool, runs: int) -> None:
    everything = "#include <berth/berth.hpp>\n"
    sources = {
        "standard headers alone": includes(STANDARD, "{}"),
        "berth.hpp alone": everything,
        "example": EXAMPLE,
        "example, only the headers it needs": EXAMPLE.replace(
            everything, includes(NEEDED, "berth/{}.hpp")
        ),
        "one GPU tag": on_gpu_tags(1),
        "eight GPU tags": on_gpu_tags(8),
    }
    if prebuilt:
        sources["prebuilt.hpp, once a build"] = "#include <berth/prebuilt.hpp>\n"
    print("with BERTH_PREBUILT" if prebuilt else "header-only", flush=True)
    turns = [{name: measure(text, prebuilt) for name, text in sources.items()} for _ in range(runs)]
    results = {name: min(turn[name] for turn in turns) for name in sources}
    for name, (seconds, kernels) in results.items():
        print(f"  {name:36}{seconds:6.2f} s {kernels:4} kernels")
    if all(kernels == 0 for _, kernels in results.values()):
        raise SystemExit("no kernel was found: run_on_cpu must have another name now")
    one, eight = results["one GPU tag"], results["eight GPU tags"]
    print(f"  eight tags add {eight[0] / one[0] - 1:.0%} and {eight[1] - one[1]} kernels")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs = parser.parse_args().runs
    if runs < 1:
        parser.error("--runs must be at least 1")
    for prebuilt in (False, True):
        report(prebuilt, runs)


if __name__ == "__main__":
    main()

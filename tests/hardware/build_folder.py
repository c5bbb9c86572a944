"""The build that the stages share."""

import json
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from machine import ROOT, installed_cudnn_frontend, installed_peers
from process import answer


@dataclass(frozen=True)
class Build:
    builds: Path
    architectures: str
    jobs: int
    simulated: bool

    @property
    def preset(self) -> str:
        """A dry run times nothing, so it shares the tests' unoptimized build."""
        return "tests" if self.simulated else "hardware"

    @property
    def folder(self) -> Path:
        return self.builds / self.preset

    @property
    def python_path(self) -> dict[str, str]:
        """The variable with which Python imports this build's berth.torch."""
        return {"PYTHONPATH": os.pathsep.join([str(self.folder / "python"), *sys.path[1:]])}

    def configure_command(self) -> list[str]:
        module = [f"-DPython_EXECUTABLE={sys.executable}", "-DBERTH_PYTHON_MODULE=ON"]
        return [
            *("cmake", "-S", str(ROOT), "-B", str(self.folder), "--preset", self.preset),
            "-DBERTH_CUDA=ON",
            f"-DBERTH_CUDA_ARCHITECTURES={self.architectures}",
            f"-DBERTH_TEST_BATCHES={self.jobs}",
            *(module if "torch" in installed_peers() and not self.simulated else []),
        ]

    def cudnn_frontend(self) -> Path:
        """An installed front end, or else the folder into which tests/run downloads it."""
        return installed_cudnn_frontend() or self.builds / "cudnn/frontend"

    def build_command(self, targets: list[str]) -> list[str]:
        options = ["--parallel", str(self.jobs), "--target", *targets]
        return ["cmake", "--build", str(self.folder), *options, "--", "-k", "0"]

    def cache(self) -> dict[str, str]:
        path = self.folder / "CMakeCache.txt"
        text = path.read_text(errors="replace") if path.exists() else ""
        return dict(re.findall(r"^(\w+):\w+=(.+)(?<!-NOTFOUND)$", text, re.MULTILINE))

    def tests(self) -> dict[str, list[str]]:
        """Each CTest test with its command, which is empty until its program is built."""
        listing = answer("ctest", "--test-dir", str(self.folder), "--show-only=json-v1")
        if "{" not in listing:
            raise ValueError("CTest could not list the tests")
        tests = json.loads(listing[listing.find("{") :])["tests"]
        return {test["name"]: test.get("command", []) for test in tests}

    def ctest_command(self, name: str) -> list[str]:
        options = ["--verbose", "--no-tests=error", "-R", f"^{re.escape(name)}$"]
        return ["ctest", "--test-dir", str(self.folder), *options]

    def benchmark_target(self, name: str) -> str:
        return f"benchmark_{name}" + "_simulated" * self.simulated

    def benchmark(self, name: str) -> str:
        return str(self.folder / ("tests/hardware" if self.simulated else "benchmarks") / name)

"""DLPack 1.x's versioned tensors."""

import os
import subprocess
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]


def test_versioned_tensors_with_pytorchs_header(tmp_path: Path) -> None:
    """Debian's dlpack.h is 0.6, which has no versioned tensors."""
    headers = Path(torch.__file__).parent / "include"
    program = tmp_path / "dlpack"
    flags = ["-std=c++20", "-Iinclude", "-Itests", '-DBERTH_TEST_FIXTURES=""']
    flags += ["-isystem", str(headers), "-include", "ATen/dlpack.h"]
    sources = ["tests/interop/dlpack.cpp", "tests/support/main.cpp"]
    command = [os.environ.get("CXX", "g++"), *flags, *sources, "-lopenblas", "-o", str(program)]
    subprocess.run(command, cwd=ROOT, check=True)
    assert b"versioned tensor" in subprocess.check_output([program, "--list-test-cases"])
    subprocess.run([program], check=True)

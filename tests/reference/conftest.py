"""Fixtures for the checks against PyTorch. `tests/run --reference` builds the programs first."""

import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("BERTH_BUILD", ROOT / "build" / "examples"))
sys.path.insert(0, str(BUILD / "python"))  # the package, with the extension of berth.torch


@pytest.fixture(scope="session")
def programs() -> Path:
    """The folder with the built examples, such as `programs / "finetune"`."""
    return BUILD / "examples"


@pytest.fixture(scope="session")
def compiled(tmp_path_factory: pytest.TempPathFactory) -> Callable[[str], Path]:
    """Compiles programs/NAME.cpp, header-only."""

    def compile_program(name: str) -> Path:
        path = tmp_path_factory.mktemp(name) / name
        source = f"tests/reference/programs/{name}.cpp"
        flags = ["-std=c++20", "-Iinclude", source, "-lopenblas", "-pthread", "-o", str(path)]
        subprocess.run([os.environ.get("CXX", "g++"), *flags], cwd=ROOT, check=True)
        return path

    return compile_program


@pytest.fixture(scope="session")
def simulated_finetune() -> Path:
    """finetune, linked to the CUDA simulator."""
    program = os.environ.get("BERTH_SIMULATED_FINETUNE")
    if not program:
        pytest.skip("BERTH_SIMULATED_FINETUNE does not name the CMake target finetune_simulated")
    return Path(program)


@pytest.fixture(scope="session")
def smollm() -> Path:
    """A real chat model's folder."""
    patterns = ["*.json", "*.jinja", "*.safetensors"]
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns))

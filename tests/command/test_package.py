"""What the wheel holds."""

import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from conftest import ROOT


def test_the_command_is_installed_outside_the_checkout_and_tells_its_version(berth):
    script = Path(sys.executable).with_name("berth")
    printed = subprocess.check_output([script, "--version"], text=True)
    assert printed.startswith(f"berth {metadata.version('berth')}\n")
    assert "CUDA" in printed and "OpenBLAS" in printed
    assert not Path(berth("--include-dir").strip()).is_relative_to(ROOT)


def test_importing_it_loads_no_large_library(tmp_path):
    program = "import berth, sys; print(berth.__version__, *sys.modules)"
    version, *modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert version == metadata.version("berth")
    assert not {"torch", "numpy", "transformers"} & set(modules)


def test_it_requires_what_prepare_py_does_and_not_pytorch():
    wanted = re.findall(r"^\w.*", (ROOT / "examples/requirements.txt").read_text(), re.MULTILINE)
    required = [line for line in metadata.requires("berth") if "extra" not in line]
    assert set(wanted) <= set(required)
    assert not any(line.startswith("torch") for line in required)


def test_cmake_finds_the_headers_in_the_package(berth):
    include = Path(berth("--include-dir").strip())
    ours = {path.relative_to(ROOT / "include") for path in (ROOT / "include").rglob("*.*")}
    assert {path.relative_to(include) for path in include.rglob("*.*")} == ours
    project = "cmake_minimum_required(VERSION 3.25)\nproject(p CXX)\nfind_package(berth REQUIRED)\n"
    berth.write("CMakeLists.txt", project + 'message("headers in ${berth_INCLUDE_DIR}.")')
    command = ["cmake", "-B", "build", f"-Dberth_DIR={berth('--cmake-dir').strip()}"]
    result = subprocess.run(command, cwd=berth.folder, capture_output=True, text=True, check=True)
    assert f"headers in {include}." in result.stderr


def test_help_lists_both_kinds_of_flags_once(berth):
    printed = berth("finetune", "--help")
    for flag in ("--model", "--data", "--eval", "--chat-template", "--lora-rank", "--config"):
        assert len(re.findall(rf"^ +{flag} ", printed, re.MULTILINE)) == 1, flag
    others = ("dpo", "grpo", "distill", "chat", "generate", "evaluate", "merge", "plan", "prepare")
    for command in others:
        assert berth(command, "--help").startswith(f"usage: berth {command} ")


def test_each_missing_build_dependency_is_named_with_its_package(tmp_path):
    hidden = [
        f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON"
        for name in ("CLI11", "tomlplusplus", "nlohmann_json")
    ]
    hidden += [f"-DBERTH_{name}=" for name in ("XXHASH_INCLUDE", "HANA_INCLUDE", "OPENBLAS")]
    command = [
        "cmake",
        "-S",
        ROOT,
        "-B",
        tmp_path,
        "-DBERTH_CUDA=OFF",
        "-DBERTH_TESTS=OFF",
        *hidden,
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode != 0
    for package in (
        "libcli11",
        "libtomlplusplus",
        "nlohmann-json3",
        "libxxhash",
        "libboost",
        "libopenblas",
    ):
        assert f"({package}-dev)" in result.stderr

"""A checkout with the real command, and scripts for its programs, on a machine with a fake GPU.

CMake, Ninja and CTest are real. A test sets $MISCHIEF to shell code that every script runs first,
with its own name in $name and its arguments in $*.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import fakes

PROJECT = """
cmake_minimum_required(VERSION 3.25)
project(mock NONE)
enable_testing()
set(CMAKE_CUDA_COMPILER ${CMAKE_SOURCE_DIR}/bin/nvcc CACHE FILEPATH "")
set(CMAKE_CXX_COMPILER ${CMAKE_SOURCE_DIR}/bin/c++ CACHE FILEPATH "")
set(BERTH_CUDA_CODE some CACHE INTERNAL "")
set(BERTH_CUDNN_INCLUDE ${CMAKE_SOURCE_DIR}/vendor CACHE PATH "")
set(BERTH_NCCL_INCLUDE ${CMAKE_SOURCE_DIR}/vendor CACHE PATH "")
find_path(BERTH_CUDNN_FRONTEND_INCLUDE no_such_header.h)
file(COPY programs/ DESTINATION benchmarks)
file(COPY programs/ DESTINATION tests/hardware)
set(targets berth_tests berth_tests_emulated berth_program_tests berth_rank_tests custom_kernel
    build_raw_trainer benchmark_ledger generate)
foreach(name losses dequantize load step generate decoding experts operations)
  list(APPEND targets benchmark_${name} benchmark_${name}_simulated)
endforeach()
foreach(name IN LISTS targets)
  add_custom_target(${name} COMMAND ${CMAKE_SOURCE_DIR}/programs/compiler ${name})
endforeach()
foreach(name gpu gpu_emulated gpu.large programs.gpu examples.raw_trainer.gpu ranks ranks.gpu loss
    offload.gpu)
  add_test(NAME ${name} COMMAND ${CMAKE_SOURCE_DIR}/programs/tests --gpu ${name})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
endforeach()
"""

PROGRAMS = {
    "compiler": "",
    "tests": """
        if [[ $* == *--list-test-cases* ]]; then
          printf '<TestCase filename="/a/tests/%s/b.cpp"/>\\n' io loss ops
        else
          echo '[doctest] test cases: 3 | 3 passed | 0 failed'
        fi""",
    "losses": """
        [[ $1 == --list ]] && echo "{\\"title\\": \\"$5, 8 x 16\\"}" || echo '  berth 1.234 ms'""",
    "dequantize": "echo '  nf4 1.234 ms'",
    "load": "echo '  loading 1.234 ms'",
    "generate": "echo '  f32 1.234 ms'",
    "decoding": "echo '  greedy 1.234 ms'",
    "experts": "echo '  berth 1.234 ms'",
    "operations": "echo '  sort 1.234 ms'",
    "step": """
        for case in 1b 8b 8b-nf4 8b-nf4-recomputed; do
          [[ $1 == --list ]] && echo "{\\"case\\": \\"$case\\", \\"title\\": \\"Llama $case\\"}" ||
            echo "Llama $case: 9 tokens/s [case $case, median ${#case}50.0 ms]"
        done""",
    "ledger": """
        line='{"case": "%s", "launches": 7, "gb": 9, "ms": 100, "peak_gib": %s}\\n'
        printf "$line" 1b 10 8b 43 8b-nf4 34 8b-nf4-recomputed 9""",
}

SANITIZER = """
    while [[ $1 == --* ]]; do shift 2; done
    "$@" && echo '========= ERROR SUMMARY: 0 errors'"""


class MockCheckout:
    def __init__(self, root: Path) -> None:
        self.root, self.tools = root, root / "bin"
        self.report = root / "build/hardware/report.md"
        for folder in ("cmake", "tests/hardware"):
            shutil.copytree(fakes.ROOT / folder, root / folder)
        for file in ("tests/run", "CMakePresets.json"):
            shutil.copy(fakes.ROOT / file, root / file)
        (root / "CMakeLists.txt").write_text(PROJECT)
        for name, body in PROGRAMS.items():
            self.program(f"programs/{name}", body)
        self.program("bin/compute-sanitizer", SANITIZER)
        self.program("bin/c++", "echo 'fake-c++ 13.3'")
        fakes.nvidia_smi(self.tools, "9.0")
        fakes.nvcc(self.tools, fakes.CUDA_13_0)
        (root / "vendor").mkdir()
        macros = "#define {0}_MAJOR {1}\n#define {0}_MINOR {2}\n#define {0}_PATCH{3} 0\n"
        (root / "vendor/nccl.h").write_text(macros.format("NCCL", 2, 28, ""))
        (root / "vendor/cudnn_version.h").write_text(macros.format("CUDNN", 9, 14, "LEVEL"))
        # Only these tools are on the PATH, so neither a real GPU nor an installer is reached.
        needed = (
            "bash cmake ctest dirname env grep ninja nproc paste realpath sed setsid sleep sort"
        )
        for name in needed.split():
            fakes.script(self.tools / name, f'PATH="{os.environ["PATH"]}" exec {name} "$@"')
        (self.tools / "bash").unlink()
        (self.tools / "bash").symlink_to("/bin/bash")
        # -S hides the packages that are installed; a test may put its own in $PYTHONPATH.
        fakes.script(self.tools / "python3", f'exec "{sys.executable}" -S "$@"')

    def program(self, path: str, body: str) -> None:
        fakes.script(self.root / path, f'name=${{0##*/}}\neval "$MISCHIEF"\n{body}')

    def start(self, *arguments: str, mischief: str = "") -> subprocess.Popen[str]:
        return subprocess.Popen(
            [self.root / "tests/run", "--hardware", *arguments],
            env={
                "PATH": str(self.tools),
                "MISCHIEF": mischief,
                "PYTHONPATH": str(self.root / "packages"),
                "CMAKE_BUILD_PARALLEL_LEVEL": "16",
            },
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *arguments: str, mischief: str = "") -> tuple[int, str]:
        """The exit code, and what the command has said."""
        process = self.start(*arguments, mischief=mischief)
        said, _ = process.communicate(timeout=120)
        return process.returncode, said

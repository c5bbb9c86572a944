"""Which code the commands build for the GPUs that nvidia-smi shows."""

import os
import subprocess
import tempfile
import unittest
from pathlib import Path

import fakes
from fakes import CUDA_12_4, CUDA_12_8, CUDA_13_0


def chosen(codes: str, *capabilities: str, **variables: str) -> tuple[str, str]:
    """The architectures, and what the user is told."""
    with tempfile.TemporaryDirectory() as folder:
        fakes.nvidia_smi(Path(folder), *capabilities)
        fakes.nvcc(Path(folder), codes)
        command = 'set -euo pipefail; source "$0"; gpu_architectures'
        result = subprocess.run(
            ["bash", "-c", command, fakes.ROOT / "cmake/common.sh"],
            env={"PATH": f"{folder}:{os.environ['PATH']}", **variables},
            capture_output=True,
            text=True,
            check=True,
        )
    return result.stdout.strip(), result.stderr


class Architectures(unittest.TestCase):
    def test_each_gpu_gets_its_own_machine_code(self) -> None:
        for gpu in ["7.5", "8.0", "8.6", "8.9", "10.0", "10.3", "11.0", "12.0", "12.1"]:
            with self.subTest(gpu):
                self.assertEqual(chosen(CUDA_13_0, gpu), (gpu.replace(".", "") + "-real", ""))

    def test_hopper_gets_the_code_that_has_wgmma(self) -> None:
        self.assertEqual(chosen(CUDA_13_0, "9.0"), ("90a-real", ""))

    def test_a_gpu_that_nvcc_does_not_know_runs_the_first_code_of_its_generation(self) -> None:
        self.assertEqual(chosen(CUDA_12_8, "10.3"), ("100-real", ""))
        self.assertEqual(chosen(CUDA_12_8, "12.1"), ("120-real", ""))

    def test_an_unknown_generation_gets_the_newest_ptx_that_it_runs_and_a_warning(self) -> None:
        for codes, gpu, wanted in [
            (CUDA_12_4, "12.0", "90-virtual"),
            (CUDA_12_8, "11.0", "100-virtual"),
            (CUDA_13_0, "14.0", "120-virtual"),
        ]:
            with self.subTest(gpu):
                architectures, warning = chosen(codes, gpu)
                self.assertEqual(architectures, wanted)
                self.assertIn(f"nvcc is too old for a GPU of compute capability {gpu}", warning)

    def test_mixed_gpus_get_each_code_once(self) -> None:
        architectures, _ = chosen(CUDA_13_0, "12.0", "8.6", "9.0", "12.0")
        self.assertEqual(architectures, "86-real;90a-real;120-real")

    def test_a_gpu_that_is_too_old_is_named_and_left_out(self) -> None:
        architectures, warning = chosen(CUDA_13_0, "6.1", "8.9")
        self.assertEqual(architectures, "89-real")
        self.assertIn("6.1", warning)

    def test_there_are_none_without_a_visible_gpu(self) -> None:
        self.assertEqual(chosen(CUDA_13_0), ("", ""))
        self.assertEqual(chosen(CUDA_13_0, "[N/A]"), ("", ""))
        self.assertEqual(chosen(CUDA_13_0, "9.0", CUDA_VISIBLE_DEVICES=""), ("", ""))

    def test_cudacxx_names_the_compiler_that_is_asked(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            fakes.nvcc(Path(folder), CUDA_12_4)
            architectures, _ = chosen(CUDA_13_0, "10.0", CUDACXX=f"{folder}/nvcc")
        self.assertEqual(architectures, "90-virtual")


if __name__ == "__main__":
    unittest.main()

"""Holds the ledger's instruction counts against the kernels' sm_90 machine code.

test_instructions.py LEDGER CUOBJDUMP OBJECT,OBJECT...
"""

import json
import os
import re
import sys
import unittest
from dataclasses import dataclass
from pathlib import Path

from machine_code import Code, count, innermost_loops_with, kernels_in, output_of

SKIPPED = 77
LOAD = r"LDG\.E\.128"
HALF = "b?f16"


@dataclass(frozen=True)
class Where:
    """Each of `kernels` has loops that hold a 16-byte load, and what else tells them apart."""

    kernels: str
    loads: int | None = None  # in the trip that the ledger means, if the compiler may unroll it
    having: str = LOAD
    lacking: str = "^$"
    has_loop: bool = True

    def trips_in(self, code: Code) -> list[float]:
        if not self.has_loop:
            return [len(code)]
        return [
            len(loop) * (self.loads / count(loop, LOAD) if self.loads else 1)
            for loop in innermost_loops_with(code, LOAD)
            if count(loop, self.having) > 0 and count(loop, self.lacking) == 0
        ]


def few_rows(coding: int, loads: int = 4) -> Where:
    sums = f"few_rows::tensor_core_sums<{HALF}>"
    return Where(rf"few_rows::kernel<\(weight_coding\){coding}, {sums}, false>", loads, "HMMA")


SAMPLER = "sampler::kernel<"
LOOPS = {
    "few rows, 4 bits": few_rows(1),
    "few rows, int8": few_rows(2),
    "few rows, fp8": few_rows(3),
    "few rows, nvfp4": few_rows(4),
    "few rows, affine4": few_rows(5),
    "few rows, affine8": few_rows(6),
    "few rows, act-order": few_rows(7, loads=8),
    "cache attention, 4 heads": Where(f"split_kv::kernel<{HALF}, 4>", 8, "SHFL"),
    "cache attention, 8 heads": Where(f"split_kv::kernel<{HALF}, 8>", 8, "SHFL"),
    "merge splits": Where("split_kv::merge<", 2),
    "sample, argmax": Where(SAMPLER, lacking="MUFU"),
    "sample, histogram": Where(SAMPLER, having="ATOMS"),
    "sample, Gumbel-max": Where(SAMPLER, having=r"I2F\.[SU]64"),
    "sample, softmax": Where(SAMPLER, having="MUFU", lacking=r"ATOMS|I2F\.[SU]64"),
    "dequantize, flat": Where(f"dequantizer::flat<{HALF},", has_loop=False),
    "dequantize, window": Where(rf"windowed<\(weight_coding\)[1-6], {HALF}>", has_loop=False),
    "dequantize, act-order": Where(rf"windowed<\(weight_coding\)7, {HALF}>", has_loop=False),
}


class Instructions(unittest.TestCase):
    figures: dict[str, float]
    kernels: dict[str, Code]

    def test_no_figure_is_below_the_machine_code(self) -> None:
        self.assertEqual(set(self.figures), set(LOOPS))
        for name, where in LOOPS.items():
            with self.subTest(name):
                kernels = [each for each in self.kernels if re.search(where.kernels, each)]
                self.assertTrue(kernels, f"no kernel matches {where.kernels}")
                for kernel in kernels:
                    trips = where.trips_in(self.kernels[kernel])
                    self.assertTrue(trips, f"{kernel} has no such loop")
                    self.assertLessEqual(max(trips), self.figures[name], kernel)

    def test_no_main_loop_uses_local_memory(self) -> None:
        for name, code in self.kernels.items():
            if re.search("(few_rows|split_kv)::kernel<", name):
                for loop in innermost_loops_with(code, LOAD):
                    if count(loop, "HMMA|FFMA") > 0:
                        self.assertEqual(count(loop, r"\b(LDL|STL)"), 0, name)


def main(ledger: str, cuobjdump: str, objects: str) -> int:
    # cuobjdump calls nvdisasm, which is installed beside it.
    os.environ["PATH"] = f"{Path(cuobjdump).parent}{os.pathsep}{os.environ['PATH']}"
    Instructions.figures = json.loads(output_of(ledger, "--loops"))
    Instructions.kernels = {}
    for file in objects.split(","):
        Instructions.kernels |= kernels_in(cuobjdump, file)
    if not Instructions.kernels:
        print("skipped: BERTH_CUDA_ARCHITECTURES has no machine code for sm_90")
        return SKIPPED
    return int(not unittest.main(argv=sys.argv[:1], exit=False).result.wasSuccessful())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

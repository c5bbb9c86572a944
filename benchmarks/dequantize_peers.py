"""Times berth and bitsandbytes in turns, dequantizing double-quantized NF4 to bf16.

python benchmarks/dequantize_peers.py BUILD/benchmarks/dequantize [--device cuda:0]
"""

import argparse
import re
import statistics
import subprocess
import time
from collections.abc import Callable

import bitsandbytes.functional as bnb
import torch


def run_berth(program: str, device: str) -> tuple[float, list[int]]:
    """Returns the milliseconds, and the count, rows and columns of the matrices."""
    out = subprocess.run([program, device], check=True, stdout=subprocess.PIPE, text=True).stdout
    found = re.search(r"(\d+) x \[(\d+), (\d+)\].*double-quantized +([\d.]+) ms", out, re.DOTALL)
    if found is None:
        raise SystemExit(f"{program} is not berth's dequantize benchmark")
    return float(found[4]), [int(found[i]) for i in (1, 2, 3)]


def median_ms(work: Callable[[], object], device: torch.device) -> float:
    samples = []
    for _ in range(10):
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        samples.append(1e3 * (time.perf_counter() - start))
    return statistics.median(samples[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu:0")
    options = parser.parse_args()
    device = torch.device("cpu" if options.device.startswith("cpu") else options.device)
    _, (count, rows, columns) = run_berth(options.program, options.device)
    plain = torch.randn(rows, columns, dtype=torch.bfloat16, device=device)
    weights = [
        bnb.quantize_4bit(plain, blocksize=64, quant_type="nf4", compress_statistics=True)
        for _ in range(count)
    ]
    ours, theirs = [], []
    for _ in range(3):
        theirs.append(median_ms(lambda: [bnb.dequantize_4bit(*w) for w in weights], device))
        ours.append(run_berth(options.program, options.device)[0])
    berth, peer = statistics.median(ours), statistics.median(theirs)
    print(f"{count} x [{rows}, {columns}] on {options.device}")
    print(f"berth {berth:.3f} ms, bitsandbytes {peer:.3f} ms: {peer / berth:.2f} x as fast")


if __name__ == "__main__":
    main()

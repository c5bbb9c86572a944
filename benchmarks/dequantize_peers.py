"""Times berth and bitsandbytes alternately, dequantizing double-quantized NF4 to bf16.

python benchmarks/dequantize_peers.py BUILD/benchmarks/dequantize [--device cuda:0]
"""

import argparse
import importlib
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import peers
import torch


def run_berth(program: str, device: str) -> tuple[float, list[int]]:
    """Returns the milliseconds, and the count, rows and columns of the matrices."""
    out = subprocess.run([program, device], check=True, stdout=subprocess.PIPE, text=True).stdout
    found = re.search(r"(\d+) x \[(\d+), (\d+)\].*?double-quantized +([\d.]+) ms", out, re.DOTALL)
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


def peer_work(count: int, rows: int, columns: int, device: torch.device) -> Callable[[], object]:
    peers.stay_offline()
    bnb = importlib.import_module("bitsandbytes.functional")
    plain = torch.randn(rows, columns, dtype=torch.bfloat16, device=device)
    weights = [
        bnb.quantize_4bit(plain, blocksize=64, quant_type="nf4", compress_statistics=True)
        for _ in range(count)
    ]
    return lambda: [bnb.dequantize_4bit(*each) for each in weights]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu:0")
    options = parser.parse_args()
    device = peers.torch_device(options.device)
    first, (count, rows, columns) = run_berth(options.program, options.device)
    print(f"{count} x [{rows}, {columns}] on {options.device}")
    work = None
    ours, theirs = [], []
    for _ in range(3):
        try:
            work = work or peer_work(count, rows, columns, device)
            theirs.append(median_ms(work, device))
        except Exception as error:  # noqa: BLE001 (a peer can fail in any way)
            print(f"berth {first:.3f} ms\n  {'bitsandbytes':<20} {peers.absence(error)}")
            return peers.NO_PEER_RAN
        ours.append(run_berth(options.program, options.device)[0])
    berth, peer = statistics.median(ours), statistics.median(theirs)
    print(f"berth {berth:.3f} ms, bitsandbytes {peer:.3f} ms: {peer / berth:.2f} x as fast")
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"dequantize_peers: {error}")

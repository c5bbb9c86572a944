"""Times berth's single operations and PyTorch's alternately, and prints a Markdown table.

python benchmarks/operation_peers.py BUILD/benchmarks/operations [--device cuda:0] [--only WORDS]
"""

import argparse
import functools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import peers
import torch
from torch.nn import functional


@functools.lru_cache(maxsize=1)
def sgd_over(*values: torch.Tensor) -> torch.optim.SGD:
    """An optimizer whose weights keep their gradients between steps."""
    weights = [torch.nn.Parameter(x.detach()) for x in values]
    for weight in weights:
        weight.grad = weight.detach().clone()
    return torch.optim.SGD(weights, momentum=0.9)


def attention(qkv: tuple[torch.Tensor, ...], window: int | None = None) -> torch.Tensor:
    """Causal, on berth's layout. PyTorch takes a window as a mask."""
    q, k, v = (x.transpose(1, 2) for x in qkv)
    mask = None
    if window is not None:
        square = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device)
        mask = square.tril().triu(1 - window)
    y = functional.scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=mask is None)
    return y.transpose(1, 2)


# The cases of operations.cpp. Each takes the indices, and then the floating-point operands.
CASES: dict[str, Callable[..., Any]] = {
    "layer_norm": lambda _, x, w, b: functional.layer_norm(x, w.shape, w, b),
    "gelu_tanh": lambda _, x: functional.gelu(x, approximate="tanh"),
    "sin": lambda _, x: x.sin(),
    "cos": lambda _, x: x.cos(),
    "rsqrt": lambda _, x: x.rsqrt(),
    "topk, 50 of a vocabulary": lambda _, x: x.topk(50).values,
    "topk, 8 of 64 experts": lambda _, x: x.topk(8).values,
    "sort, a vocabulary": lambda _, x: x.sort(stable=True).values,
    "sort, 64 experts": lambda _, x: x.sort(stable=True).values,
    "sort, tokens by expert": lambda i: i.sort(stable=True).indices,
    "cumsum, a vocabulary": lambda _, x: x.cumsum(-1),
    "cumsum, over tokens": lambda _, x: x.cumsum(0),
    "gather, a vocabulary": lambda i, x: x.gather(1, i),
    "gather, 8 of 64 experts": lambda i, x: x.gather(1, i),
    "index_select": lambda i, x: x.index_select(0, i),
    "index_add": lambda i, x, source: x.index_add(0, i, source),
    "one_hot": lambda i: functional.one_hot(i, 64),
    "logsumexp, a vocabulary": lambda _, x: x.logsumexp(-1),
    "logsumexp, 64 experts": lambda _, x: x.logsumexp(-1),
    "variance": lambda _, x: x.var(-1),
    "sum, two axes": lambda _, x: x.sum((1, 3)),
    "pad": lambda _, x: functional.pad(x, (3, 5)),
    "stack": lambda _, a, b: torch.stack([a, b]),
    "attention, causal": lambda _, *x: attention(x),
    "attention, a window of 128": lambda _, *x: attention(x, 128),
    "sgd with momentum, 8 weights": lambda _, *x: sgd_over(*x).step(),
}


def run_berth(options: argparse.Namespace, *flags: str) -> list[str]:
    command = [options.program, "--device", options.device, "--rounds", str(options.rounds), *flags]
    return subprocess.run(
        command, check=True, stdout=subprocess.PIPE, text=True
    ).stdout.splitlines()


def time_torch(case: dict[str, Any], device: torch.device, rounds: int) -> list[float]:
    """The median milliseconds of each pass that berth timed: forward, and then with backward."""
    leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in case["x"]]
    index = torch.randint(case["bound"], case["index"], device=device)
    operation = CASES[case["name"]]
    upstream = torch.randn_like(operation(index, *leaves)) if len(case["ms"]) > 1 else None

    def time_once(with_backward: bool) -> float:
        for leaf in leaves:
            leaf.grad = None
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        start = time.perf_counter()
        with torch.set_grad_enabled(with_backward):
            y = operation(index, *leaves)
        if with_backward:
            torch.autograd.backward(y, upstream)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return 1e3 * (time.perf_counter() - start)

    samples = [[time_once(i == 1) for i in range(len(case["ms"]))] for _ in range(rounds + 1)]
    return medians(samples[1:])


def medians(samples: list[list[float]]) -> list[float]:
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu:0")
    parser.add_argument("--rounds", type=int, default=9, help="in each turn")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--only", default="", help="the cases with these words in their name")
    options = parser.parse_args()
    device = peers.torch_device(options.device)
    print("| case | shape | forward, ms | ÷ PyTorch | with backward, ms | ÷ PyTorch |")
    print("|---|---|--:|--:|--:|--:|")
    for name in run_berth(options, "--list", "--only", options.only):
        ours, theirs = [], []
        for _ in range(max(options.turns, 1)):
            lines = map(json.loads, run_berth(options, "--json", "--only", name))
            case = next(line for line in lines if line["name"] == name)
            ours.append(case["ms"])
            theirs.append(time_torch(case, device, max(options.rounds, 1)))
        cells = [name, str(case["x"][0] if case["x"] else case["index"])]
        for berth, peer in zip(medians(ours), medians(theirs), strict=True):
            bold = "**" if berth > peer else ""
            cells += [f"{berth:.2f}", f"{bold}{berth / peer:.2f}{bold}"]
        print("| " + " | ".join([*cells, "", ""][:6]) + " |", flush=True)


if __name__ == "__main__":
    try:
        main()
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"operation_peers: {error}")

"""Times berth.torch's fused loss beside torch.compile and TRL's chunked loss, taking turns.

    python benchmarks/torch_loss.py [--device cuda:0] [--hidden 4096 --vocabulary 128256]

Times are forward and backward. Memory is the peak of PyTorch's allocator, gradients included.
"""

import argparse
import importlib
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import berth.torch
import peers
import torch
from torch import Tensor
from torch.nn import functional

Loss = Callable[[Tensor, Tensor, Tensor], Any]  # of hidden states, the head and labels
Operands = tuple[Tensor, Tensor, Tensor]


def eager(hidden: Tensor, weight: Tensor, labels: Tensor) -> Any:
    return functional.cross_entropy((hidden @ weight.T).float(), labels)


def trl_chunked() -> Loss:
    """As SFTTrainer calls it, but without the entropy and accuracy that it logs."""
    peers.stay_offline()
    utils = importlib.import_module("trl.trainer.utils")
    function, chunk = utils._ChunkedLogProbFunction, utils._CHUNKED_LOGPROB_CHUNK_SIZE

    def loss(hidden: Tensor, weight: Tensor, labels: Tensor) -> Any:
        only = ("log_probs",)
        return -function.apply(hidden, weight, None, labels, 1.0, chunk, None, 1.0, only)[0].mean()

    return loss


PEERS: dict[str, Callable[[], Loss]] = {
    "torch.compile": lambda: torch.compile(eager, dynamic=False),
    "TRL": trl_chunked,
}


def step(loss: Loss, hidden: Tensor, weight: Tensor, labels: Tensor) -> Callable[[], Any]:
    trained = [x for x in (hidden, weight) if x.requires_grad]
    return lambda: torch.autograd.grad(loss(hidden, weight, labels), trained)


def seconds(work: Callable[[], Any], device: torch.device, calls: int = 1) -> float:
    def wait() -> None:
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    wait()
    begin = time.perf_counter()
    for _ in range(calls):
        work()
    wait()
    return (time.perf_counter() - begin) / calls


def peak_bytes(work: Callable[[], Any], device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return int(torch.cuda.max_memory_allocated(device) - before)
    cpu = torch.profiler.ProfilerActivity.CPU
    with torch.profiler.profile(activities=[cpu], profile_memory=True) as profile:
        work()
    events = [each for each in profile.profiler.kineto_results.events() if each.nbytes()]
    events.sort(key=lambda each: each.start_ns())
    return int(max(itertools.accumulate(each.nbytes() for each in events)))


def operands(
    tokens: int, width: int, vocabulary: int, dtype: torch.dtype, trained: bool, device: Any
) -> Operands:
    hidden = torch.randn(tokens, width, dtype=dtype, device=device, requires_grad=True)
    weight = torch.randn(vocabulary, width, dtype=dtype, device=device).mul_(3 / width**0.5)
    return (
        hidden,
        weight.requires_grad_(trained),
        torch.randint(vocabulary, (tokens,), device=device),
    )


def compare(title: str, data: Operands, losses: dict[str, Callable[[], Loss]], rounds: int) -> bool:
    """Prints one case of `losses`, whose first is "berth", and returns whether a peer ran."""
    print(title, flush=True)
    device = data[0].device
    torch.compiler.reset()
    steps = {"berth": step(losses["berth"](), *data)}
    steps["berth"]()
    for name in list(losses)[1:]:
        try:
            work = step(losses[name](), *data)
            work()
            steps[name] = work
        except Exception as error:  # noqa: BLE001 (a peer can fail in any way)
            print(f"  {name:<14} {peers.absence(error)}", flush=True)
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for _, (name, work) in itertools.product(range(rounds), steps.items()):
        samples[name].append(seconds(work, device))
    for name, work in steps.items():
        median = statistics.median(samples[name])
        ratio, peak = median / statistics.median(samples["berth"]), peak_bytes(work, device) / 2**20
        print(
            f"  {name:<14} {1e3 * median:9.1f} ms {ratio:6.2f} x berth {peak:9.1f} MiB", flush=True
        )
    return len(steps) > 1


def overhead(device: torch.device) -> None:
    """With next to nothing to compute, all of a call's time is overhead."""
    print("one token, hidden size 8, vocabulary 8", flush=True)
    data = operands(1, 8, 8, torch.float32, True, device)
    for name, loss in (("berth", berth.torch.linear_cross_entropy), ("PyTorch eager", eager)):
        forward, both = (
            statistics.median(seconds(work, device, 200) for _ in range(9))
            for work in (lambda loss=loss: loss(*data), step(loss, *data))
        )
        print(f"  {name:<14} {1e6 * forward:9.1f} us a call, {1e6 * both:.1f} us with backward")


def flags(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--hidden", type=int, default=576)
    parser.add_argument("--vocabulary", type=int, default=49152)
    parser.add_argument("--tokens", type=int, nargs="*", default=[128, 4096])
    parser.add_argument("--dtype", choices=peers.DTYPES, nargs="+", default=list(peers.DTYPES))
    parser.add_argument("--head", choices=["trained", "frozen"], nargs="+")
    parser.add_argument("--rounds", type=int, default=5)
    return parser


def cases(
    parser: argparse.ArgumentParser, options: argparse.Namespace
) -> Iterator[tuple[str, Operands]]:
    if min(options.rounds, options.hidden, options.vocabulary, *options.tokens) < 1:
        parser.error("--rounds and the sizes are at least 1")
    device = peers.torch_device(options.device)
    heads = options.head or ["trained", "frozen"]
    for tokens, dtype, head in itertools.product(options.tokens, options.dtype, heads):
        sizes = tokens, options.hidden, options.vocabulary
        data = operands(*sizes, peers.DTYPES[dtype], head == "trained", device)
        yield f"{tokens} tokens, {dtype}, {head} head", data


def main() -> int:
    parser = flags("Times berth.torch's fused loss beside its peers.")
    parser.add_argument("--peers", choices=PEERS, nargs="+", default=list(PEERS))
    options = parser.parse_args()
    overhead(peers.torch_device(options.device))
    losses: dict[str, Callable[[], Loss]] = {"berth": lambda: berth.torch.linear_cross_entropy}
    losses |= {name: PEERS[name] for name in options.peers}
    compared = not options.tokens
    for title, data in cases(parser, options):
        compared |= compare(title, data, losses, options.rounds)
    return 0 if compared else peers.NO_PEER_RAN


if __name__ == "__main__":
    sys.exit(main())

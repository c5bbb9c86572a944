"""Times berth.torch's linear_divergence beside torch.compile and Liger's chunked loss.

    python benchmarks/divergence_peers.py [--device cuda:0] [--beta 0.5] [--teacher-hidden 960]

It takes the flags of torch_loss.py, and measures as that does.
"""

import importlib
import math
import sys
from collections.abc import Callable
from typing import Any

import berth.torch
import peers
import torch
import torch_loss
from torch import Tensor
from torch_loss import Loss


def contenders(teacher: Tensor, head: Tensor, beta: float) -> dict[str, Callable[[], Loss]]:
    def fused(hidden: Tensor, weight: Tensor, labels: Tensor) -> Any:
        return berth.torch.linear_divergence(hidden, weight, teacher, head, labels, beta=beta)

    def kl(p: Tensor, q: Tensor) -> Tensor:
        return (p.exp() * (p - q)).sum(-1).mean()

    def eager(hidden: Tensor, weight: Tensor, _: Tensor) -> Any:
        s, t = ((x @ w.T).float().log_softmax(-1) for x, w in ((hidden, weight), (teacher, head)))
        if beta in (0, 1):
            return kl(s, t) if beta else kl(t, s)
        mixture = torch.logaddexp(t + math.log(beta), s + math.log1p(-beta))
        return beta * kl(t, mixture) + (1 - beta) * kl(s, mixture)

    def liger() -> Loss:
        module = importlib.import_module("liger_kernel.chunked_loss")
        loss = module.LigerFusedLinearJSDLoss(weight_hard_loss=0, weight_soft_loss=1, beta=beta)
        return lambda hidden, weight, labels: loss(hidden, weight, teacher, head, labels)

    return {
        "berth": lambda: fused,
        "torch.compile": lambda: torch.compile(eager, dynamic=False),
        "Liger": liger,
    }


def main() -> int:
    parser = torch_loss.flags("Times berth.torch's divergence beside its peers.")
    parser.add_argument("--teacher-hidden", type=int, default=960)
    parser.add_argument("--beta", type=float, default=0.5)
    parser.set_defaults(tokens=[128, 2048])
    options = parser.parse_args()
    compared = False
    for title, data in torch_loss.cases(parser, options):
        sizes = len(data[0]), options.teacher_hidden, options.vocabulary
        teacher, head, _ = torch_loss.operands(*sizes, data[0].dtype, False, data[0].device)
        losses = contenders(teacher.detach(), head, options.beta)
        compared |= torch_loss.compare(title, data, losses, options.rounds)
    return 0 if compared else peers.NO_PEER_RAN


if __name__ == "__main__":
    sys.exit(main())

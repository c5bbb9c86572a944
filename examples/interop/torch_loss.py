"""berth's fused loss as a PyTorch function: torch_loss.py LIBRARY [DEVICE].

LIBRARY is the built torch_loss.cpp. Tensors cross through DLPack, so nothing is copied.
"""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

import torch

capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))
CAPSULE_NAME = b"dltensor"


class FusedLoss(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    """Computes the gradients with the loss, so that the logits never exist all at once."""

    @staticmethod
    def forward(ctx: Any, call: Callable[..., bytes | None], *inputs: torch.Tensor) -> Any:
        capsules = [x.detach().__dlpack__() for x in inputs]
        pointers = [capsule_pointer(capsule, CAPSULE_NAME) for capsule in capsules]
        device = inputs[0].device
        stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None
        results = (ctypes.c_void_p * 3)()
        error = call(*pointers, *ctx.needs_input_grad[1:3], stream, results)
        loss, d_hidden, d_weight = (
            torch.from_dlpack(new_capsule(x, CAPSULE_NAME, None)) if x else None for x in results
        )
        if error:
            raise RuntimeError(error.decode())
        ctx.save_for_backward(d_hidden, d_weight)
        return loss

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> Any:
        d_hidden, d_weight = (x if x is None else x * upstream[0] for x in ctx.saved_tensors)
        return None, d_hidden, d_weight, None


def load(library: str) -> Callable[[torch.Tensor, torch.Tensor, torch.Tensor], Any]:
    """Returns loss(hidden, weight, labels), for float32 or bfloat16 and int64 labels."""
    call = ctypes.CDLL(library).fused_loss
    call.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_bool] * 2 + [ctypes.c_void_p] * 2
    call.restype = ctypes.c_char_p
    apply: Callable[..., Any] = FusedLoss.apply
    return lambda hidden, weight, labels: apply(call, hidden, weight, labels)


def main(library: str, device: str = "cpu") -> int:
    if device.startswith("cuda") and not torch.cuda.is_available():
        print(f"skipped: {device} needs a GPU, and there is none")
        return 77
    hidden = torch.randn(256, 64, device=device, requires_grad=True)
    weight = torch.randn(5000, 64, device=device).div(8).requires_grad_()
    labels = torch.randint(5000, (256,), device=device)
    ours = load(library)(hidden, weight, labels)
    theirs = torch.nn.functional.cross_entropy(hidden @ weight.T, labels)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(x, (hidden, weight)) for x in (ours, theirs)))
    print(f"berth {ours.item():.6f}, PyTorch {theirs.item():.6f}; the gradients agree")
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) in (2, 3) else __doc__)

"""Shell scripts that mock a machine's tools, for the tests of the commands."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# What `nvcc --list-gpu-code` prints, without the GPUs before berth's oldest.
CUDA_12_4 = "75 80 86 87 89 90"
CUDA_12_8 = CUDA_12_4 + " 100 101 120"
CUDA_13_0 = "75 80 86 87 88 89 90 100 110 103 120 121"


def script(path: Path, body: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/bash\n{body}\n")
    path.chmod(0o755)


def nvidia_smi(folder: Path, *capabilities: str, mib: int = 81559) -> None:
    """With no capabilities it fails, as the real one does without a driver."""
    lines = []
    for capability in capabilities:
        described = f"Fake | GPU, {capability}, {mib}, 580.1"
        lines.append(f"[[ $1 == *name* ]] && echo '{described}' || echo {capability}")
    script(folder / "nvidia-smi", "\n".join(lines) or "echo 'NVIDIA-SMI has failed'; exit 9")


def nvcc(folder: Path, codes: str) -> None:
    listing = f"[[ $1 == --list-gpu-code ]] && printf 'sm_%s\\n' {codes}"
    script(folder / "nvcc", f"{listing} || echo 'Cuda compilation tools, release 13.0, V13.0.88'")

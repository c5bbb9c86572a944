"""What the report says about the machine, the tools and the checkout."""

import hashlib
import importlib.metadata
import os
import platform
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from process import answer

ROOT = Path(__file__).resolve().parents[2]
PEERS = "torch transformers peft bitsandbytes liger-kernel cut-cross-entropy quack-kernels"
MISSING = "not found"


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: str
    gib: float | None  # a GPU that shares the host's memory gives none
    driver: str

    def __str__(self) -> str:
        memory = f", {self.gib:.0f} GiB" if self.gib else ""
        return f"{self.name} (compute capability {self.capability}{memory})"


def gpus() -> list[Gpu]:
    query = "--query-gpu=name,compute_cap,memory.total,driver_version"
    lines = answer("nvidia-smi", query, "--format=csv,noheader,nounits")
    return [
        Gpu(name, capability, int(mib) / 1024 if mib.isdigit() else None, driver)
        for name, capability, mib, driver in re.findall(r"(.+), (\S+), (.+), (\S+)", lines)
    ]


def free_host_gib() -> float:
    found = re.search(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text())
    return int(found[1]) / 2**20 if found else 0


def installed_peers() -> dict[str, str]:
    versions: dict[str, str] = {}
    for name in PEERS.split():
        for package in importlib.metadata.distributions(name=name):
            versions.setdefault(name, package.version)
    return versions


def installed_cudnn_frontend() -> Path | None:
    """pip puts the headers of nvidia-cudnn-frontend in include/, beside the modules."""
    folders = (Path(each) for each in sys.path)
    return next((each for each in folders if (each / "include/cudnn_frontend.h").exists()), None)


def library_version(folder: str, header: str, macro: str) -> str:
    """From the macros such as NCCL_MAJOR in the header that the build uses."""
    path = Path(folder, header)
    if not folder or not path.is_file():
        return MISSING
    pattern = rf"^#define {macro}_(?:MAJOR|MINOR|PATCH)\w* +(\d+)"
    return ".".join(re.findall(pattern, path.read_text(errors="replace"), re.MULTILINE)[:3])


def commit() -> str:
    """The digest identifies a copy that has no .git."""
    digest = hashlib.sha256()
    for header in sorted(each for each in (ROOT / "include").rglob("*") if each.is_file()):
        digest.update(header.read_bytes())
    git = ("git", "-C", str(ROOT))
    name = answer(*git, "rev-parse", "--short", "HEAD") if (ROOT / ".git").exists() else ""
    if name and answer(*git, "status", "--porcelain", "--untracked-files=no"):
        name += " with changes"
    return f"{name or 'unknown'}; digest of include/ {digest.hexdigest()[:8]}"


def facts(present: list[Gpu], cache: dict[str, str]) -> dict[str, str]:
    """`cache` is CMake's, so that these are the versions that were built with."""

    def version(variable: str) -> str:
        return answer(cache.get(variable, ""), "--version")

    def header(variable: str, file: str, macro: str) -> str:
        return library_version(cache.get(variable, ""), file, macro)

    cuda = re.search(r"release \S+ V(\S+)", version("CMAKE_CUDA_COMPILER"))
    peers = installed_peers()
    return {
        "GPU": "; ".join(map(str, present)) or "none",
        "driver": present[0].driver if present else "none",
        "CUDA": cuda[1] if cuda else MISSING,
        "built for": cache.get("BERTH_CUDA_ARCHITECTURES", "nothing"),
        "cuDNN": header("BERTH_CUDNN_INCLUDE", "cudnn_version.h", "CUDNN"),
        "cuDNN's front end": header(
            "BERTH_CUDNN_FRONTEND_INCLUDE", "cudnn_frontend_version.h", "CUDNN_FRONTEND"
        ),
        "NCCL": header("BERTH_NCCL_INCLUDE", "nccl.h", "NCCL"),
        "compiler": version("CMAKE_CXX_COMPILER").partition("\n")[0] or MISSING,
        "host": f"{platform.machine()}, {len(os.sched_getaffinity(0))} cores",
        "peers": ", ".join(f"{name} {peers.get(name, MISSING)}" for name in PEERS.split()),
        "commit": commit(),
    }

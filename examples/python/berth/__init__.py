"""berth's Python package: the `berth` command, `berth.torch`, and the C++ headers.

Importing it loads nothing else. `berth.torch` needs PyTorch, and the rest does not.
"""

from importlib import metadata, resources
from pathlib import Path

__all__ = ["cmake_dir", "include_dir"]


def _installed(*parts: str) -> Path:
    """A file that CMake has installed into the package."""
    return Path(str(resources.files(__name__).joinpath(parts[0]))).joinpath(*parts[1:])


def include_dir() -> Path:
    """The folder for a compiler's -I, which holds berth/berth.hpp."""
    return _installed("include")


def cmake_dir() -> Path:
    """The value of `berth_DIR` with which `find_package(berth)` finds the package."""
    return _installed("share", "cmake", "berth")


def __getattr__(name: str) -> str:
    if name == "__version__":
        return metadata.version(__name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

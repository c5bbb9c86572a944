"""The first release's examples and public headers, taken from git, against today's headers.

usage: released.py HOST_COMMAND NVCC_COMMAND, each a list in CMake's form; the second may be empty.
Exits with 77 where the history is not there, as in an archive or a shallow clone.
"""

import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

RELEASE = "046647b"
ROOT = Path(__file__).resolve().parents[2]

# They declare nothing outside detail, but the release's docs told users to include them.
DOCUMENTED = re.compile(
    r"(berth|prebuilt|base/config|base/version)\.hpp|(cuda|backend/cuda/(cudnn|parts/\w+))\.cuh"
)
# These need libraries that may be missing, and other tests compile them.
OPTIONAL = {"parallel/mpi.hpp", "interop/dlpack.hpp"}

PRIVATE = re.compile(
    r"^namespace ((?:berth::)?detail[\w:]*) \{\n.*?^\}  // namespace \1$", re.M | re.S
)


def public_names(header: str) -> set[str]:
    """What a header declares directly in `berth`. Such declarations start in the first column."""
    code = re.sub(
        r"namespace detail \{\nclass \w+;\n\}", "", header.partition("namespace berth {")[2]
    )
    code = PRIVATE.sub("", code)
    code = re.sub(r"//.*|^#.*|^template <.*|^[ }].*|\[\[.*?\]\]|BERTH_\w+", "", code, flags=re.M)
    types = re.findall(r"^(?:struct|class|enum class|concept|using) +(\w+)\b(?!::)", code, re.M)
    others = re.findall(r"^(?!using|concept)[^(=\n]* (\w+)(?:\(| =)", code, re.M)
    return {*types, *others} - {"operator"}


def unpack_release(folder: Path) -> bool:
    archive = folder / "release.tar"
    command = ["git", "-C", ROOT, "archive", "-o", archive, RELEASE, "examples", "include"]
    if not shutil.which("git") or subprocess.run(command, check=False).returncode != 0:
        return False
    with tarfile.open(archive) as files:
        for member in files:
            if data := files.extractfile(member) if member.isfile() else None:
                (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                (folder / member.name).write_bytes(data.read())
    return True


def public_headers(folder: Path) -> dict[str, set[str]]:
    """Each public header's path, with its names."""
    found = {}
    for file in sorted(folder.rglob("*.*")):
        path = file.relative_to(folder).as_posix()
        names = public_names(file.read_text(encoding="utf-8"))
        if "impl" not in file.parts and (names or DOCUMENTED.fullmatch(path)):
            found[path] = names
    return found


def main(host: list[str], nvcc: list[str]) -> int:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        if not unpack_release(folder):
            print(f"skipped: git does not give the commit {RELEASE} here")
            return 77
        headers = public_headers(folder / "include/berth")
        faults = [
            f"{path} is gone" for path in headers if not (ROOT / "include/berth" / path).exists()
        ]

        plain = [path for path in headers if path.endswith(".hpp") and path not in OPTIONAL]
        plain.remove("prebuilt.hpp")  # it cannot follow other headers; berth::prebuilt uses it
        names = sorted(set().union(*(headers[path] for path in plain)))
        # So that the patterns cannot come to find nothing.
        assert {"tensor", "Device", "matmul", "keep_axis", "llama", "dtype"} <= set(names)
        includes = "".join(f"#include <berth/{path}>\n" for path in plain)
        (folder / "names.cpp").write_text(includes + "".join(f"using berth::{x};\n" for x in names))

        # Left out: torch_loss.cpp needs dlpack.h, and Thrust makes custom_kernel.cu take a minute.
        examples = folder / "examples"
        commands = {folder / "names.cpp": host}
        commands |= {
            file: host for file in [*examples.glob("*.cpp"), *examples.glob("finetune/*.cpp")]
        }
        if nvcc:
            commands[examples / "interop/raw_trainer.cu"] = nvcc
        else:
            print("raw_trainer.cu is left out, as nvcc was not found.")
        for file, command in commands.items():
            if subprocess.run([*command, file], cwd=folder, check=False).returncode != 0:
                faults.append(f"{file.relative_to(folder)} does not compile")

    print(f"{len(headers)} headers, {len(names)} names, {len(commands) - 1} files of examples")
    print(*faults, sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1].split(";"), sys.argv[2].split(";") if sys.argv[2] else []))

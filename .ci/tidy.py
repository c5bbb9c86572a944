"""Runs clang-tidy once on each C++ file of a build: tidy.py BUILD JOBS."""

import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def main(build: Path, jobs: int) -> int:
    # Before version 22, clang-tidy also walks the system's headers, and takes far longer.
    # The .cuh files are reached through the simulator, which compiles them as C++.
    entries = json.loads((build / "compile_commands.json").read_text())
    units = {entry["file"]: entry for entry in entries if entry["file"].endswith(".cpp")}
    # These have the code of the header-only files, but not inline, to which clang-tidy objects.
    units = {
        file: entry for file, entry in units.items() if Path(file).parent != build / "prebuilt"
    }
    with tempfile.TemporaryDirectory() as database, ThreadPoolExecutor(jobs) as pool:
        Path(database, "compile_commands.json").write_text(json.dumps(list(units.values())))

        def passes(file: str) -> bool:
            config = f"--config-file={ROOT / '.clang-tidy'}"
            command = ["clang-tidy-22", "--quiet", "-p", database, config, file]
            result = subprocess.run(command, capture_output=True, text=True, check=False)
            if result.returncode != 0:
                print(result.stdout, result.stderr, flush=True)
            return result.returncode == 0

        failed = list(pool.map(passes, units)).count(False)
    print(f"clang-tidy: {failed} of {len(units)} files failed")
    return 1 if failed or not units else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), int(sys.argv[2])))

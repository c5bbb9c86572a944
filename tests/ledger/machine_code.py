"""Reads the kernels and their loops from the sm_90 machine code (SASS) of an object file."""

import re
import subprocess
from dataclasses import dataclass


@dataclass(frozen=True)
class Instruction:
    address: int
    text: str


Code = list[Instruction]


def output_of(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def kernels_in(cuobjdump: str, file: str) -> dict[str, Code]:
    """By demangled name, without berth's namespaces. Empty if the file has no code for sm_90."""
    found: dict[str, Code] = {}
    for architecture in set(re.findall(r"sm_90a?", output_of(cuobjdump, "--list-elf", file))):
        listing = output_of(cuobjdump, "--dump-sass", "--gpu-architecture", architecture, file)
        for function in listing.split("Function : ")[1:]:
            name = re.sub(r"berth::(detail::)?", "", output_of("c++filt", function.split()[0]))
            lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+([^;]+);", function)
            found[name.strip()] = [
                Instruction(int(at, 16), text) for at, text in lines if not text.startswith("NOP")
            ]
    return found


def count(code: Code, pattern: str) -> int:
    return sum(re.search(pattern, each.text) is not None for each in code)


def loops_in(code: Code) -> list[Code]:
    """From the target of each backward branch to that branch."""
    loops = []
    for branch in code:
        target = re.search(r"\bBRA\b.*0x([0-9a-f]+)", branch.text)
        if target and (first := int(target[1], 16)) < branch.address:
            loops.append([each for each in code if first <= each.address <= branch.address])
    return loops


def innermost_loops_with(code: Code, pattern: str) -> list[Code]:
    loops = [loop for loop in loops_in(code) if count(loop, pattern) > 0]
    return [loop for loop in loops if not any(set(other) < set(loop) for other in loops)]

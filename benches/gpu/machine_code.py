"""Reads the compiled kernels: their registers, their spills and their inner loops."""

import math
import re
from dataclasses import dataclass

MMA = re.compile(r"\b[HI]MMA\.(16)(8)(\d\d)")


@dataclass
class Multiprocessor:
    warps: int
    blocks: int
    shared_bytes: int


# From the table of compute capabilities in NVIDIA's CUDA programming guide.
MULTIPROCESSORS = {
    "sm_90": Multiprocessor(warps=64, blocks=32, shared_bytes=228 << 10),
    "sm_89": Multiprocessor(warps=48, blocks=24, shared_bytes=100 << 10),
}


@dataclass
class Kernel:
    registers: int
    spilled_bytes: int
    # The shortest loop that has the most tensor-core instructions, with all its branches.
    loop: list[str]

    def mmas(self) -> int:
        return count_mmas(self.loop)

    def instructions_per_mma(self) -> float:
        return len(self.loop) / self.mmas()

    def multiply_adds(self) -> int:
        """In one warp's round of the loop."""
        shapes = filter(None, map(MMA.search, self.loop))
        return sum(math.prod(map(int, shape.groups())) for shape in shapes)

    def resident_blocks(self, architecture: str, threads: int, shared_bytes: int) -> int:
        limits, warps = MULTIPROCESSORS[architecture], threads // 32
        # Each quarter of a multiprocessor has 512 registers for each lane, in units of 8.
        warps_with_registers = 4 * (512 // (8 * math.ceil(self.registers / 8)))
        # The driver takes a kilobyte of shared memory for each block.
        blocks_with_memory = limits.shared_bytes // (shared_bytes + 1024)
        fitting = min(limits.warps, warps_with_registers) // warps
        return min(limits.blocks, fitting, blocks_with_memory)


def count_mmas(instructions: list[str]) -> int:
    return sum(bool(MMA.search(instruction)) for instruction in instructions)


def inner_loop(code: str) -> list[str]:
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", code)
    places = {int(address, 16): place for place, (address, _) in enumerate(lines)}
    instructions = [instruction for _, instruction in lines]
    loops: list[list[str]] = [[]]
    for place, instruction in enumerate(instructions):
        if branch := re.search(r"\bBRA\b.*0x([0-9a-f]+)", instruction):
            loops.append(instructions[places[int(branch[1], 16)] : place + 1])
    return max(loops, key=lambda loop: (count_mmas(loop), -len(loop)))


def parse(usage: str, sass: str) -> dict[str, Kernel]:
    """Takes cuobjdump's output for one architecture, with `-res-usage` and with `-sass`."""
    code = {part.split()[0]: part for part in sass.split("Function : ")[1:]}
    found = re.findall(r"Function (\w+):\s+REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", usage)
    return {
        name: Kernel(int(registers), int(stack) + int(local), inner_loop(code[name]))
        for name, registers, stack, local in sorted(found)
    }

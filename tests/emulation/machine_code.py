"""Reads a compiled kernel: what it needs of a card, and the instructions in its loops."""

import functools
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import triton


class Loop(NamedTuple):
    first: int
    last: int

    def holds(self, other):
        return self != other and self.first <= other.first and other.last <= self.last


class MachineCode(NamedTuple):
    registers: int
    local_bytes: int
    static_shared: int
    instructions: list[str]  # each one's name, with its modifiers
    loops: list[Loop]  # in the order of their starts

    def widest(self, name):
        """The bytes that a thread moves at most in one LDG or STG."""
        found = [i for i in self.instructions if i.startswith(name) and ".E" in i]
        bits = [re.search(r"\.[US]?(8|16|64|128)\b", instruction) for instruction in found]
        return max((int(match[1]) // 8 if match else 4 for match in bits), default=0)

    def uses_tensor_cores(self):
        return any(instruction.startswith(("HMMA", "HGMMA")) for instruction in self.instructions)

    def main_loops(self, count):
        """The longest `count` of the loops that hold none of the others chosen, in order."""
        shortest = max(loop.last - loop.first for loop in self.loops) // 8
        long = [loop for loop in self.loops if loop.last - loop.first > shortest]
        inner = [loop for loop in long if not any(map(loop.holds, long))]
        assert len(inner) == count, f"expected {count} main loops, found {inner}"
        return inner

    def executed(self, trips):
        """The instructions of one warp whose main loops run that often. All else counts once."""
        loops = self.main_loops(len(trips))
        again = sum(
            (n - 1) * (last - first + 1) for n, (first, last) in zip(trips, loops, strict=True)
        )
        return len(self.instructions) + again


@functools.cache
def read(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        tools = triton.knobs.nvidia
        usage, text = (
            subprocess.run([*command, file.name], capture_output=True, text=True, check=True).stdout
            for command in (
                [tools.cuobjdump.path, "-res-usage"],
                [tools.nvdisasm.path, "-c", "-ndf"],
            )
        )
    needs = {key: int(n) for key, n in re.findall(r"(REG|STACK|SHARED|LOCAL):(\d+)", usage)}
    instructions, labels, ends = [], {}, {}
    for line in text.splitlines():
        if label := re.match(r"(\.L_\w+):", line):
            labels[label[1]] = len(instructions)
        elif found := re.match(r"\s+/\*[0-9a-f]+\*/\s+(?:@!?U?P\w+ +)?([\w.]+)(.*)", line):
            target = re.search(r"\.L_\w+", found[2]) if found[1].startswith("BRA") else None
            if target and labels.get(target[0]) == len(instructions):
                break  # a branch to itself ends the code, and padding follows
            if target and target[0] in labels:
                ends[labels[target[0]]] = len(instructions)
            instructions.append(found[1])
    loops = sorted(Loop(*span) for span in ends.items())
    return MachineCode(
        needs["REG"], needs["STACK"] + needs["LOCAL"], needs["SHARED"], instructions, loops
    )

"""Reads a compiled kernel: what it needs of a card, and the instructions in its loops."""

import functools
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import triton
from triton.backends.nvidia.compiler import get_ptxas


class Loop(NamedTuple):
    first: int
    last: int

    @property
    def length(self):
        return self.last - self.first + 1

    @property
    def span(self):
        return slice(self.first, self.last + 1)

    def holds(self, other):
        return self != other and self.first <= other.first and other.last <= self.last


class Needs(NamedTuple):
    registers: int
    local_bytes: int
    static_shared: int


class MachineCode(NamedTuple):
    instructions: list[str]  # each one's name, with its modifiers
    loops: list[Loop]  # in the order of their starts
    operands: list[str]

    def in_longest_loop(self, name):
        loop = max(self.loops, key=lambda loop: loop.length)
        return [i for i in self.instructions[loop.span] if i.startswith(name)]

    def overwritten_factors(self):
        """Writes to the registers of a product that is still running, which ptxas 12 can emit.

        Loops are followed once more, for the products that cross their end.
        """
        ends, order = {loop.last: loop for loop in self.loops}, []
        for index in range(len(self.instructions)):
            order += [index, *(range(ends[index].first, index) if index in ends else ())]
        found, groups = [], [set()]
        for index in order:
            name, operands = self.instructions[index], self.operands[index]
            if name.startswith("HGMMA"):
                if factor := re.match(r"\s*R\d+, R(\d+)", operands):
                    groups[-1].update(range(int(factor[1]), int(factor[1]) + 4))
                if "gsb0" in operands:  # it closes a group
                    groups.append(set())
            elif name.startswith("WARPGROUP.DEPBAR"):
                groups = groups[-1 - int(re.search(r"0x\w+", operands)[0], 16) :]
            elif any(group & _written(name, operands) for group in groups):
                found.append(name + operands)
        return found

    def widest(self, name):
        """The bytes that a thread moves at most in one LDG or STG."""
        found = [i for i in self.instructions if i.startswith(name) and ".E" in i]
        bits = [re.search(r"\.[US]?(8|16|64|128)\b", instruction) for instruction in found]
        return max((int(match[1]) // 8 if match else 4 for match in bits), default=0)

    def main_loops(self):
        """Those that hold at least a sixteenth of the longest one's instructions."""
        shortest = max((loop.length for loop in self.loops), default=0) // 16
        return [loop for loop in self.loops if loop.length > shortest]

    def executed(self, trips):
        """One warp's instructions, where `trips` says how often each loop runs when it is reached.

        All other code counts once, both sides of a branch included.
        """
        counts = [1] * len(self.instructions)
        for loop, times in trips.items():
            counts[loop.span] = [count * times for count in counts[loop.span]]
        return sum(counts)

    def products_in(self, loop):
        """The multiply-adds that one warp gives the tensor cores in one trip."""
        total = 0
        for instruction in self.instructions[loop.span]:
            if found := re.match(r"HMMA\.168(\d+)", instruction):
                total += 16 * 8 * int(found[1])
            elif found := re.match(r"HGMMA\.64x(\d+)x(\d+)", instruction):
                total += 16 * int(found[1]) * int(found[2])
        return total


def _written(name, operands):
    first = re.match(r"\s*(?:P\w+, )?R(\d+)\b", operands)
    if first is None or name.startswith(("ST", "ISETP", "FSETP", "R2P", "BAR", "WARPSYNC")):
        return set()
    wide = re.search(r"\.(128|64|WIDE)\b|M88\.(2|4)|MT88\.(2|4)|^CS2R$", name)
    count = 1 if wide is None else 4 if wide[0].endswith(("128", "88.4")) else 2
    return set(range(int(first[1]), int(first[1]) + count))


@functools.cache
def warnings_of_ptxas(ptx):
    """Triton hides them, so this assembles the kernel again."""
    target = re.search(r"\.target (sm_(\d+)\w*)", ptx)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [get_ptxas(int(target[2])).path, "-v", f"--gpu-name={target[1]}", "kernel.ptx"]
        return subprocess.run(
            command, cwd=folder, capture_output=True, text=True, check=True
        ).stderr


def _output_of(command, cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        done = subprocess.run([*command, file.name], capture_output=True, text=True, check=True)
    return done.stdout


@functools.cache
def needs(cubin):
    usage = _output_of([triton.knobs.nvidia.cuobjdump.path, "-res-usage"], cubin)
    found = {key: int(n) for key, n in re.findall(r"(REG|STACK|SHARED|LOCAL):(\d+)", usage)}
    return Needs(found["REG"], found["STACK"] + found["LOCAL"], found["SHARED"])


@functools.cache
def read(cubin):
    """This disassembles, which takes a hundred times as long as `needs`."""
    text = _output_of([triton.knobs.nvidia.nvdisasm.path, "-c", "-ndf"], cubin)
    instructions, operands, labels, branches = [], [], {}, []
    for line in text.splitlines():
        if label := re.match(r"(\.L_\w+):", line):
            labels[label[1]] = len(instructions)
        elif found := re.match(r"\s+/\*[0-9a-f]+\*/\s+(?:@!?U?P\w+ +)?([\w.]+)(.*)", line):
            target = re.search(r"\.L_\w+", found[2]) if found[1].startswith("BRA") else None
            if target and target[0] in labels:
                branches.append((labels[target[0]], len(instructions)))
            instructions.append(found[1])
            operands.append(found[2])
    # After the last exit come padding and rare paths, such as a diverged warp's, which jump back.
    while instructions[-1] != "EXIT":
        instructions.pop()
    ends = {first: last for first, last in branches if last < len(instructions)}
    loops = sorted(Loop(*span) for span in ends.items())
    return MachineCode(instructions, loops, operands)

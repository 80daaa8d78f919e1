"""How a block of csrc/cuda/spectral_energy.cu divides a plane of a given size among its threads."""

import functools
import math
from typing import NamedTuple

from s2f_kernels.ops.spectral_energy.sizes import is_fused

WARP = 32
_COMPLEX_BYTES = 8
_BANKS = 16  # of shared memory, in complex values
_SYSTEM_SHARED = 1024  # bytes that CUDA itself takes for each block
# Only 245, 343 and 490 need one longer than a warp is wide. It still fits a thread's registers.
_LONGEST_DFT = 49
# A processor has 65,536 registers. DFTs up to this length need at most 128 a thread, others 255.
_SHORT_DFT = 16
_THREADS_WITH_SHORT_DFTS, _THREADS_WITH_LONG_DFTS = 512, 256
# Estimates, which only rank the ways to split one length.
_MOVES_PER_VALUE = 3  # loads, stores and twiddles, in levels of butterflies
_COST_OF_FEWER_THREADS = _COST_OF_UNPAIRED_LOADS = 1.25


class Axis(NamedTuple):
    """A line is held by a `team` of threads, with `values` complex numbers in each."""

    values: int
    team: int

    def __str__(self) -> str:
        return f"Axis<{self.values}, {self.team}>"

    @property
    def length(self) -> int:
        return self.values * self.team

    @property
    def pairs(self) -> int:
        """Of the columns along this axis. The last thread of an odd team has no partner."""
        return self.values * math.ceil(self.team / 2)


class Layout(NamedTuple):
    """The kernel's template arguments, in order. Pitches and sizes count complex values."""

    down: Axis
    across: Axis
    threads: int
    blocks_per_processor: int
    column_lines: int  # pairs of columns that are transformed at once
    team_pitch: int  # of the rows' teams in the exchange
    exchange: int  # the shared memory through which teams pass their values
    row_pitch: int  # of the resident rows
    resident_rows: int  # of the columns' transforms, in shared memory. The others are in scratch

    def __str__(self) -> str:
        return f"Layout<{', '.join(map(str, self))}>"

    @property
    def row_lines(self) -> int:
        """The rows that are transformed at once."""
        return self.threads // WARP * (WARP // self.across.team)

    @property
    def shared_bytes(self) -> int:
        """The dynamic part."""
        return (self.exchange + self.resident_rows * self.row_pitch) * _COMPLEX_BYTES

    @property
    def scratch_floats(self) -> int:
        return (self.down.length - self.resident_rows) * self.across.pairs * 2


def _cost(axis: Axis, across: bool) -> float:
    """What a line costs, with the lanes that idle."""
    first, second = (n * (math.log2(n) + _MOVES_PER_VALUE) for n in axis)
    lanes = WARP / (WARP // axis.team) if across else axis.team
    cost = (first + math.ceil(axis.values / axis.team) * second) * lanes
    cost *= _COST_OF_FEWER_THREADS if max(axis) > _SHORT_DFT else 1
    return cost * _COST_OF_UNPAIRED_LOADS if across and axis.team % 2 else cost


@functools.cache
def _split(length: int, across: bool) -> Axis:
    axes = (Axis(length // team, team) for team in range(2, WARP + 1) if length % team == 0)
    possible = [axis for axis in axes if 2 <= axis.values <= _LONGEST_DFT]
    possible = [axis for axis in possible if axis.values <= WARP] or possible
    return min(possible, key=lambda axis: (round(_cost(axis, across)), max(axis)))


def _staggered(size: int, used: int) -> int:
    """A pitch at which lines, of which a warp takes `used` values each, fall on different banks."""
    return size + (used - size) % _BANKS


def _with_threads(down: Axis, across: Axis, most: int) -> Layout:
    """With at most this many threads, and nothing resident yet."""
    trips = math.ceil(across.pairs / (most // down.team))
    lines = math.ceil(across.pairs / trips)
    warps = math.ceil(lines * down.team / WARP)
    team_pitch = _staggered(across.values * (across.team | 1), across.team)
    exchange = max(lines * down.length, warps * (WARP // across.team) * team_pitch)
    row_pitch = _staggered(across.pairs, math.ceil(across.team / 2))
    return Layout(down, across, warps * WARP, 1, lines, team_pitch, exchange, row_pitch, 0)


@functools.cache
def layout(height: int, width: int, shared_limit: int, blocks: int = 1) -> Layout:
    """For a card that allows a block `shared_limit` bytes, with at least so many on a processor."""
    if not (is_fused(height) and is_fused(width)):
        raise ValueError(f"the FFT kernel does not take planes of {height}×{width}")
    down, across = _split(height, across=False), _split(width, across=True)
    short = max(*down, *across) <= _SHORT_DFT
    threads = _THREADS_WITH_SHORT_DFTS if short else _THREADS_WITH_LONG_DFTS
    static = (height + width) * _COMPLEX_BYTES + 1024  # twiddles and sums; the kernel asserts it
    room = (shared_limit + _SYSTEM_SHARED) // blocks - _SYSTEM_SHARED
    shapes = (_with_threads(down, across, most) for most in range(threads // blocks, 0, -WARP))
    shape = next(shape for shape in shapes if static + shape.shared_bytes <= room)
    rows = (room - static - shape.shared_bytes) // (shape.row_pitch * _COMPLEX_BYTES)
    # A whole number of the threads' strides, so that the compiler knows where each bin lies.
    shape = shape._replace(resident_rows=min(rows // down.values * down.values, height))
    by_memory = (shared_limit + _SYSTEM_SHARED) // (static + shape.shared_bytes + _SYSTEM_SHARED)
    return shape._replace(blocks_per_processor=min(threads // shape.threads, by_memory))


def layouts(height: int, width: int, shared_limit: int) -> list[Layout]:
    """The candidates. Smaller blocks wait for each other less, and keep less in shared memory."""
    found = (layout(height, width, shared_limit, blocks) for blocks in (1, 2, 4))
    distinct: dict[int, Layout] = {}
    for shape in found:
        distinct.setdefault(shape.blocks_per_processor, shape)
    return list(distinct.values())

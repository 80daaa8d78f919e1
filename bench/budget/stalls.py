"""What leaves a card waiting or idle, and shows in no count of launches or bytes."""

import math

from bench.budget.instructions import conv_steps, stem_teams, stem_tiles
from tests.emulation.machine_code import warnings_of_ptxas

_SECTOR = 32  # bytes; the least that L2 hands over


def _waits(launches):
    return max(len(launch.code.in_longest_loop("WARPGROUP.DEPBAR")) for launch in launches)


def _stem_reads(launch):
    """As if L1 kept nothing: every window with its centre, and every program's taps."""
    arguments = launch.arguments
    windows = stem_tiles(launch) * arguments["RUN"] * stem_teams(launch)
    taps = arguments["PARTS"] * 256 * arguments["BLOCK"] * arguments["FORM"][2] ** 2
    return windows * (256 * 2 + _SECTOR) + launch.programs * taps * 2


def of_hopper(launches):
    """For the model's launches in bfloat16."""
    forward, backward = (
        list({launch.cubin: launch for launch in launches if launch.name == name}.values())
        for name in ("conv", "conv_backward")
    )
    first = next(launch for launch in launches if launch.name == "conv").code
    ahead, stem = first.in_longest_loop("LDGSTS"), next(x for x in launches if x.name == "stem")
    wide = sum(name.endswith(".128") for name in ahead)
    return {
        "convs whose products ptxas serialises": sum(
            "serialized" in warnings_of_ptxas(launch.ptx) for launch in forward + backward
        ),
        "waits for the tensor cores per row, forward": _waits(forward),
        "waits for the tensor cores per row, backward": _waits(backward),
        "first conv, a thread's loads per row: 16 bytes, pipelined": wide,
        "first conv, a thread's loads per row: 4 bytes, pipelined": len(ahead) - wide,
        "first conv, a thread's loads per row: not pipelined": len(first.in_longest_loop("LDG.")),
        "the stem's reads from L2, forward, in GB": round(_stem_reads(stem) / 1e9, 2),
    }


def _pixels(launch):
    return math.prod(launch.arguments[name] for name in ("batch", "height", "width"))


def lanes_in_use(launches):
    """The share of the rows in the products that stand for a pixel, over all layers."""
    stem = next(launch for launch in launches if launch.name == "stem")
    served = stem_tiles(stem) * stem.arguments["RUN"] * stem.arguments["FORM"][2] ** 2
    convs = [launch for launch in launches if launch.name == "conv"]

    def lanes(launch):
        outputs, (run, block, *_) = launch.arguments["LAYER"][1], launch.arguments["SHAPE"]
        return launch.programs / math.ceil(outputs / block) * run * conv_steps(launch)

    return {
        "stem": _pixels(stem) / served,
        "convs": sum(map(_pixels, convs)) / sum(map(lanes, convs)),
    }

"""Warp-level instructions of a launch: its machine code, times the trips of its main loops."""

import math


def _warps(launch):
    return launch.programs * launch.threads // 32


def _one_loop(launch, trips):
    code = launch.code
    (loop,) = code.main_loops()
    return code.executed({loop: trips}) * _warps(launch)


def conv_steps(launch):
    """Of a program's walk down its band, on average. Forward, it skips the row above the image."""
    height, rows = launch.arguments["height"], launch.arguments["band_rows"]
    bands, pools = math.ceil(height / rows), bool(launch.arguments.get("after"))
    return (height + bands * (2 + pools) - (launch.name == "conv") * (1 + pools)) / bands


def _conv(launch):
    return _one_loop(launch, conv_steps(launch))


def stem_tiles(launch):
    """Those of all nine classes."""
    batch, run, span = (launch.arguments[name] for name in ("batch", "RUN", "FORM"))
    sides = (math.ceil(launch.arguments[name] / span[2]) for name in ("height", "width"))
    rows, columns = ((1, side - 2, 1) for side in sides)
    return sum(math.ceil(batch * down * across / run) for down in rows for across in columns)


def stem_teams(launch):
    """The programs that take the same tiles, each for a block of outputs."""
    return math.ceil(launch.arguments["FORM"][1] / launch.arguments["BLOCK"])


def _stem(launch):
    return _one_loop(launch, stem_tiles(launch) * stem_teams(launch) / launch.programs)


def _add_shares(launch):
    """A class's programs take its shares sixteen at a time."""
    shares, entries = launch.arguments["by_share"]
    steps = entries // launch.arguments["OWN"] * (shares / 16 + 9)
    return _one_loop(launch, steps / launch.programs)


def _prepare(launch, packing):
    """Its programs either pack or fold. `packing` is the kernel as compiled to pack alone."""
    folds, code = launch.arguments["folds"], launch.code
    folding = code.executed(dict.fromkeys(code.main_loops(), 9))
    return (folds * folding + (launch.programs - folds) * packing.code.executed({})) * 4


def _unfold(launch):
    """The compiler may have unrolled the inner loop, over the classes."""
    trips = zip(launch.code.main_loops(), (launch.arguments["FORM"][2] ** 2, 9), strict=False)
    return launch.code.executed(dict(trips)) * _warps(launch)


def _pool(launch):
    return _one_loop(launch, launch.arguments["TILE"][0])


def _fft(launch):
    """A plane's loops go over the column pairs, the rows, and in backward the pairs again."""
    code, layout = launch.code, launch.arguments["layout"]
    batch, channels, height, width = launch.arguments["x"]
    loops, backward = code.main_loops(), launch.name == "fft.backward"
    per_job, per_plane = (loop for loop in loops if any(map(loop.holds, loops)))
    columns = math.ceil(layout.across.pairs / layout.column_lines)
    warps = layout.threads // 32
    rows = math.ceil((height // 2 + 1) / (layout.row_lines // warps)) / warps
    passes = [columns, rows, columns] if backward else [columns, rows]
    trips = dict(zip(filter(per_plane.holds, loops), passes, strict=True))
    trips[per_plane] = batch * channels / launch.programs
    # Before and after its planes, a job goes over half of the mask's gradient.
    for loop in code.loops:
        if per_job.holds(loop) and loop != per_plane and not per_plane.holds(loop):
            trips[loop] = height * width / 2 / layout.threads
    return code.executed(trips) * _warps(launch)


def per_pixel(launches, pixels, rows=None):
    """For a training step's main kernels, at the layers that have all of the views' `pixels`."""

    def named(name):
        return [launch for launch in launches if launch.name == name]

    def convs(name, planar):
        """One layer's launches. The first layer reads the stems' planes, and others follow."""
        found = [c for c in named(name) if (c.arguments["LAYER"][2][1] == 1) == planar]
        full = [
            c
            for c in found
            if c.arguments["height"] == found[-("backward" in name)].arguments["height"]
        ]
        return sum(map(_conv, full)) / (1 if planar else 3)

    prepare, packing = named("stem_prepare")[0], named("stem_prepare")[-1]

    def first(name):
        return named(name)[0]

    # Tests ask for a few rows, and compile only the kernels that those need.
    totals = {
        "stem, forward": lambda: _prepare(prepare, packing) + _stem(first("stem")),
        "stem, weight gradient": lambda: (
            _prepare(packing, packing)
            + _stem(first("stem_grad_taps"))
            + _add_shares(first("stem_add_shares"))
            + _unfold(first("stem_unfold"))
        ),
        "FFT, forward": lambda: _fft(first("fft.forward")),
        "FFT, backward": lambda: _fft(first("fft.backward")),
        "first conv, forward": lambda: convs("conv", True),
        "first conv, backward": lambda: convs("conv_backward", True),
        "other convs, forward": lambda: convs("conv", False),
        "other convs, backward": lambda: convs("conv_backward", False),
        "pool, forward": lambda: _pool(first("norm_relu")),
        "pool, backward": lambda: sum(map(_pool, named("norm_relu_backward")[-2:])),
    }
    return {row: totals[row]() / pixels for row in rows or totals}


def fft_traffic(launch):
    """Bytes per pixel of a plane: through shared memory, and L2's other than x and its gradient.

    It follows csrc/cuda/spectral_energy.cu: a half spectrum is a row of complex pairs for each
    row of pixels, and those that fit stay in shared memory.
    """
    layout = launch.arguments["layout"]
    resident = layout.resident_rows / layout.down.length
    backward = launch.name == "fft.backward"
    # Each pass transforms half as many complex values as there are pixels: 4 bytes a pixel. A
    # transform writes them, reads them and reads as many twiddles. Columns then write the spectrum
    # once and rows read it; on the way back rows write it, and columns read each row twice.
    transforms, spectrum = (4, 4 * 5) if backward else (2, 4 * 2)
    mask = 4 + 4 * backward  # both bins' weights, and the sums for their gradient read and written
    return transforms * 3 * 4 + spectrum * resident, spectrum * (1 - resident) + mask

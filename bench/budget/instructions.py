"""Warp-level instructions of a launch: its machine code, times the trips of its main loops."""

import math


def _warps(launch):
    return launch.programs * launch.threads // 32


def _one_loop(launch, trips):
    code = launch.code
    (loop,) = code.main_loops()
    return code.executed({loop: trips}) * _warps(launch)


def _conv(launch):
    height, rows = launch.arguments["height"], launch.arguments["band_rows"]
    extra = 3 if launch.arguments.get("after") else 2
    return _one_loop(launch, height / math.ceil(height / rows) + extra)


def _stem_tiles(launch):
    """A program's, on average. Inner columns are tiled along rows, and the two sides downwards."""
    batch, height, width, run = (launch.arguments[n] for n in ("batch", "height", "width", "RUN"))
    windows = math.ceil(width / launch.arguments["FORM"][2])
    tiles = height * math.ceil((windows - 2) / run) + 2 * (math.ceil((height - 2) / run) + 2)
    return batch * tiles / (launch.arguments["SLOTS"] * launch.arguments["shares"])


def _stem_forward(launch):
    code, arguments = launch.code, launch.arguments
    tiles, *steps = code.main_loops()
    products = arguments["RUN"] * 256 * 32 * arguments["FORM"][2] * arguments["PARTS"]
    # The compiler may have unrolled the loop over a window, wholly or in part.
    trips = {loop: products / (launch.threads // 32) / code.products_in(loop) for loop in steps}
    return code.executed({tiles: _stem_tiles(launch), **trips}) * _warps(launch)


def _prepare(launch, packing):
    """Its programs either pack or fold. `packing` is the kernel as compiled to pack alone."""
    folds, code = launch.arguments["folds"], launch.code
    folding = code.executed(dict.fromkeys(code.main_loops(), 9))
    return (folds * folding + (launch.programs - folds) * packing.code.executed({})) * 4


def _unfold(launch):
    """An upper bound: as if the compiler had not unrolled the loop over the slots."""
    pixels, slots = launch.code.main_loops()
    trips = {pixels: launch.arguments["FORM"][2], slots: launch.arguments["SLOTS"]}
    return launch.code.executed(trips) * _warps(launch)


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


def per_pixel(launches, pixels):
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
    taps = named("stem_grad_taps")[0]
    totals = {
        "stem, forward": _prepare(prepare, packing) + _stem_forward(named("stem")[0]),
        "stem, weight gradient": _prepare(packing, packing)
        + _one_loop(taps, _stem_tiles(taps))
        + _unfold(named("stem_unfold")[0]),
        "FFT, forward": _fft(named("fft.forward")[0]),
        "FFT, backward": _fft(named("fft.backward")[0]),
        "first conv, forward": convs("conv", True),
        "first conv, backward": convs("conv_backward", True),
        "other convs, forward": convs("conv", False),
        "other convs, backward": convs("conv_backward", False),
        "pool, forward": _pool(named("norm_relu")[0]),
        "pool, backward": sum(map(_pool, named("norm_relu_backward")[-2:])),
    }
    return {name: total / pixels for name, total in totals.items()}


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

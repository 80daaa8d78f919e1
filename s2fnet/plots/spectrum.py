"""The mean Fourier spectrum and DCT of each class: the paper's Figures 1 and 4."""

import functools

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy import fft
from torch import Tensor

from s2f_kernels.checks import check_fits
from s2fnet.data.datasets.classes import CLASS_NAMES, FAKE, REAL
from s2fnet.plots import diverging, new_figure, plain, show
from s2fnet.plots.sample import Sample

_TRANSFORMS = ("Fourier", "DCT")
_FLOOR = 0.01  # well below the 0.29 that rounding to 8 bits leaves in every bin


def log_spectra(image: Tensor, crop: int) -> Tensor:
    """[2,crop,crop]: log10 magnitudes of the central square's shifted FFT and its DCT, in grey."""
    _, height, width = image.shape
    check_fits(height, width, crop)
    top, left = (height - crop) // 2, (width - crop) // 2
    grey = image[:, top : top + crop, left : left + crop].numpy().mean(0)
    spectra = fft.fftshift(fft.fft2(grey, norm="ortho")), fft.dctn(grey, norm="ortho")
    return torch.from_numpy(np.log10(np.abs(spectra) + _FLOOR))


def plot_spectrum(sample: Sample, crop: int = 256) -> Figure:
    """A row per set. All rows share their colour scales."""
    sets = sample.means(functools.partial(log_spectra, crop=crop))
    low, high = np.percentile([mean for s in sets.values() for mean, _ in s.values()], [0.5, 99.5])
    changes = {name: s[FAKE][0] - s[REAL][0] for name, s in sets.items() if len(s) == 2}
    limit = float(np.percentile(np.abs(list(changes.values())), 99.5)) if changes else 0

    figure = new_figure(14, 2.5 * len(sets) + 0.8)
    rows = figure.subplots(len(sets), 6, squeeze=False)
    scales = {}
    for row, (name, classes) in zip(rows, sets.items(), strict=True):
        row[0].set_ylabel(plain(name))
        for index, (kind, panels) in enumerate(zip(_TRANSFORMS, row.reshape(2, 3), strict=True)):
            for label, (mean, count) in classes.items():
                title = f"{kind}, {count} {CLASS_NAMES[label]}"
                shown = show(panels[label], mean[index], title, vmin=low, vmax=high)
                scales["mean log10 magnitude"] = shown
            if name in changes:
                change, title = changes[name][index], f"{kind}, fake − real"
                scales["difference"] = show(panels[2], change, title, **diverging(limit))
    for axes in rows.flat:
        axes.set(xticks=[], yticks=[], frame_on=bool(axes.images))
    for (unit, scale), columns in zip(scales.items(), (rows[:, :3], rows[:, 3:]), strict=False):
        figure.colorbar(scale, ax=columns, label=unit, location="bottom", aspect=40, pad=0.02)
    return figure

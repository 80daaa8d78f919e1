"""How entropy and texture richness are spread over patches: the paper's Figures 2 and 3."""

import functools

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter1d
from scipy.stats import entropy
from torch import Tensor

from s2f_kernels import sample_origins, texture_diversity
from s2fnet.data.datasets.classes import CLASS_NAMES, FAKE, REAL
from s2fnet.plots import CLASS_COLOURS, new_figure, plain
from s2fnet.plots.sample import Sample

_PATCH, _BINS, _BANDWIDTH = 32, 256, 4
_PAIRS = 3 * (2 * _PATCH * (_PATCH - 1) + 2 * (_PATCH - 1) ** 2)
# Bits of an 8-bit level, and log2(1 + a difference of two levels), both lie between 0 and 8.
_EDGES = np.linspace(0, 8, _BINS + 1)
_RICHNESS_TICKS = (0, 1, 3, 10, 30, 100)


def patch_densities(image: Tensor, seed: int) -> Tensor:
    """[2,bins]: densities over 192 patches of grey entropy, and of log2(1 + l_div per pair)."""
    origins = sample_origins(image.shape[1], image.shape[2], patch=_PATCH, seed=seed)
    richness = texture_diversity(image[None], origins[None], _PATCH)[0].numpy() / _PAIRS
    pixels = image.numpy()
    greys = (pixels[:, y : y + _PATCH, x : x + _PATCH].mean(0).round() for y, x in origins.tolist())
    bits = entropy(
        [np.bincount(g.astype(int).ravel(), minlength=256) for g in greys], base=2, axis=1
    )
    values = bits.clip(0, 8), np.log2(1 + richness)
    return torch.from_numpy(np.stack([np.histogram(v, _EDGES, density=True)[0] for v in values]))


def plot_texture(sample: Sample) -> Figure:
    """A row per set. The curves are binned Gaussian kernel density estimates."""
    sets = sample.means(functools.partial(patch_densities, seed=sample.seed))
    figure = new_figure(12, 2.3 * len(sets) + 0.8)
    rows = figure.subplots(len(sets), 3, squeeze=False, sharex="col")
    x = (_EDGES[:-1] + _EDGES[1:]) / 2
    for (bits, change, richness), (name, classes) in zip(rows, sets.items(), strict=True):
        curves = {c: gaussian_filter1d(mean, _BANDWIDTH) for c, (mean, _) in classes.items()}
        for label, pair in curves.items():
            colour, legend = CLASS_COLOURS[label], f"{classes[label][1]} {CLASS_NAMES[label]}"
            for axes, curve in zip((bits, richness), pair, strict=True):
                axes.plot(x, curve, color=colour, label=legend)
                axes.fill_between(x, curve, color=colour, alpha=0.15)
        if len(curves) == 2:
            excess = curves[FAKE][0] - curves[REAL][0]
            change.fill_between(x, excess.clip(min=0), color=CLASS_COLOURS[FAKE], linewidth=0)
            change.fill_between(x, excess.clip(max=0), color=CLASS_COLOURS[REAL], linewidth=0)
        bits.set_ylabel(f"{plain(name)}\ndensity")
        bits.legend(frameon=False)
    titles = "Entropy of patches", "Its density, fake − real", "Texture richness of patches"
    units = "bits", "bits", "mean difference of neighbouring pixels"
    for top, bottom, title, unit in zip(rows[0], rows[-1], titles, units, strict=True):
        top.set_title(title)
        bottom.set(xlabel=unit, xlim=(0, 8))
    rows[-1, 2].set_xticks(np.log2(np.add(_RICHNESS_TICKS, 1)), map(str, _RICHNESS_TICKS))
    return figure

"""A map of the detector's features: the paper's Figure 9."""

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from sklearn.manifold import TSNE
from torch import Tensor

from s2fnet.data.datasets.classes import CLASS_NAMES
from s2fnet.models.detector import Detector
from s2fnet.plots import CLASS_COLOURS, new_figure, plain
from s2fnet.plots.sample import Sample
from s2fnet.runtime.errors import InputError
from s2fnet.scoring.scorer import Scorer, Scoring

_MARKERS = ("o", "x")
_FEWEST = 4
_BESIDE = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}


def plot_tsne(model: Detector, sample: Sample) -> Figure:
    """The same map twice: coloured by class, and by set."""
    scorer = Scorer(model, Scoring(sample.seed, num_workers=sample.num_workers))
    sample.monitor.begin("Computing features", len(sample.order))
    features, groups = [], []
    for batch in scorer.score(sample.paths, sample.monitor, sample.order, forward=_features_of):
        features += batch.data.tolist()
        groups += [sample.groups[index] for index in batch.indices]
    if len(np.unique(features, axis=0)) < _FEWEST:
        raise InputError(f"{sample.root}: t-SNE needs at least {_FEWEST} usable, different images")
    tsne = TSNE(perplexity=min(30, (len(features) - 1) / 3), random_state=sample.seed)
    points = tsne.fit_transform(np.array(features))

    names = list(dict.fromkeys(name for name, _ in groups))
    palette = colormaps["tab10" if len(names) <= 10 else "tab20"]
    colours = {name: palette(index % palette.N) for index, name in enumerate(names)}
    figure = new_figure(12, 5.5)
    by_class, by_set = figure.subplots(1, 2, subplot_kw={"xticks": [], "yticks": []})
    size = float(np.clip(8000 / len(points), 4, 36))
    for name, label in dict.fromkeys(groups):
        x, y = points[[group == (name, label) for group in groups]].T
        for axes, colour in ((by_class, CLASS_COLOURS[label]), (by_set, colours[name])):
            axes.scatter(x, y, size, color=colour, marker=_MARKERS[label], alpha=0.8)
    by_class.set_title(f"t-SNE of {len(points)} images, by class")
    by_class.legend(map(_key, CLASS_COLOURS, _MARKERS), CLASS_NAMES, **_BESIDE)
    by_set.set_title("by set")
    keys = [_key(colour, "s") for colour in colours.values()]
    by_set.legend(keys, map(plain, names), **_BESIDE)
    return figure


def _features_of(model: Detector, views: Tensor) -> Tensor:
    return model.features(views)


def _key(colour: object, marker: str) -> Line2D:
    return Line2D([], [], color=colour, marker=marker, linestyle="")  # type: ignore[arg-type]

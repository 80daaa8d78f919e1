"""Where an image's patches come from, and the two views made of them."""

from pathlib import Path

from matplotlib.collections import PatchCollection
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from s2f_kernels import sample_origins, smash, texture_diversity
from s2f_kernels.checks import check_fits
from s2f_kernels.nn import Smash
from s2fnet.data.images.decoding import blamed_on, read_image
from s2fnet.plots import new_figure, plain, show
from s2fnet.runtime.settings import PathLike

_COLOURS = {"poor": "#00e5ff", "rich": "#ff2bd6"}  # rare in photographs
_LONGEST_SIDE = 2048  # Matplotlib would make several floating copies of a 200 MP photo


def plot_patches(path: PathLike, transform: Smash) -> Figure:
    image, patch, cells = read_image(path), transform.patch, transform.grid**2
    _, height, width = image.shape
    with blamed_on(str(path)):
        check_fits(height, width, patch)
    origins = sample_origins(height, width, transform.count, patch, transform.seed)[None]
    ranked = origins[0, texture_diversity(image[None], origins, patch)[0].argsort(stable=True)]
    views = smash(image[None], origins, patch, transform.grid, transform.rich_descending)[0]

    aspect = min(max(width / height, 0.6), 2)
    figure = new_figure(4 * (aspect + 2), 4.4)
    whole, *mosaics = figure.subplots(1, 3, width_ratios=[aspect, 1, 1])
    stride = -(-max(height, width) // _LONGEST_SIDE)
    preview = image[:, ::stride, ::stride].permute(1, 2, 0).numpy()
    show(whole, preview, plain(Path(path).name), extent=(0, width, height, 0))
    chosen = ranked[:cells], ranked[-cells:]
    for axes, view, corners, kind in zip(mosaics, views, chosen, _COLOURS, strict=True):
        boxes = [Rectangle((left, top), patch, patch) for top, left in corners.tolist()]
        whole.add_collection(PatchCollection(boxes, facecolor="none", edgecolor=_COLOURS[kind]))
        title = f"texture-{kind} view: {cells} of {transform.count} patches"
        show(axes, view.permute(1, 2, 0).numpy(), title, interpolation="nearest")
        axes.spines[:].set(color=_COLOURS[kind], linewidth=4)
    return figure

import numpy as np
import pytest
import torch
from PIL import Image

from s2fnet import ModelConfig, PatchCraft, S2FNet, read_image
from s2fnet.models.networks import build
from s2fnet.plots import save_figure
from s2fnet.plots.curves import plot_curves
from s2fnet.plots.masks import plot_masks
from s2fnet.plots.patches import plot_patches
from s2fnet.plots.sample import Sample
from s2fnet.plots.spectrum import log_spectra, plot_spectrum
from s2fnet.plots.texture import patch_densities, plot_texture
from s2fnet.plots.tsne import plot_tsne
from tests.s2fnet.pictures import lively_model, write_bad_files, write_image, write_set


@pytest.fixture
def sample(tmp_path):
    write_set(tmp_path / "in/_$a^$", 5, 2)
    write_bad_files(write_set(tmp_path / "in/fakes", 0, 1, seed=1) / "0_real")
    return Sample(tmp_path / "in", limit=3, num_workers=0)


def pictures(figure):
    return {a.get_title(): a.images[0].get_array() for a in reversed(figure.axes) if a.images}


def test_the_boxes_mark_the_patches_of_the_mosaics(tmp_path):
    path, transform = write_image(tmp_path / "$a^$.png"), S2FNet(size=64).transform(25)
    save_figure(figure := plot_patches(path, transform), tmp_path / "out/picture")
    assert Image.open(tmp_path / "out/picture").format == "PNG"
    whole, *mosaics = figure.axes
    for boxes, axes, view in zip(
        whole.collections, mosaics, transform(read_image(path)), strict=True
    ):
        np.testing.assert_array_equal(axes.images[0].get_array(), view.permute(1, 2, 0))
        left, top = boxes.get_paths()[0].vertices[0].astype(int)
        assert torch.equal(read_image(path)[:, top : top + 8, left : left + 8], view[:, :8, :8])


def test_stripes_show_at_their_frequency():
    wave = 100 * torch.cos(torch.pi * (torch.arange(32) + 0.5) / 4) + 128
    fourier, dct = log_spectra(wave.to(torch.uint8).expand(3, 32, 32), 32)
    assert sorted(fourier.flatten().topk(3).indices.tolist()) == [16 * 32 + u for u in (12, 16, 20)]
    assert dct.flatten().topk(2).indices.tolist() == [0, 8]


def test_the_spectrum_shows_what_upsampling_removed(sample, tmp_path):
    save_figure(figure := plot_spectrum(sample, 32), tmp_path / "a.pdf")
    shown = pictures(figure)
    assert {"Fourier, 3 real", "DCT, 2 fake", "DCT, 1 fake"} < shown.keys()
    assert shown["DCT, fake − real"][16:, 16:].mean() < -0.5


def test_a_chessboard_has_one_bit_and_half_its_pairs_differ():
    board = (torch.arange(40)[:, None] + torch.arange(40)) % 2 * 6
    bits, richness = patch_densities(board.to(torch.uint8).expand(3, -1, -1), 0).argmax(1) / 32
    assert (bits, richness) == pytest.approx((1, np.log2(1 + 3)), abs=0.04)


def test_texture_curves_are_densities(sample, tmp_path):
    save_figure(figure := plot_texture(sample), tmp_path / "a.svg")
    areas = [line.get_ydata().sum() / 32 for axes in figure.axes for line in axes.lines]
    assert areas == pytest.approx([1] * 6)


@pytest.mark.parametrize("groups", [16, 12])
def test_masks_show_what_changed(groups):
    model = build(ModelConfig(groups=groups, channels=2 * groups, size=32, lfa="low"))
    model.low.mask.data[9, 3, 5] += 2
    shown = pictures(plot_masks(model))
    assert shown["change, group 10"][3, 5] == pytest.approx(2)
    assert not shown["change, group 9"].any()
    assert shown["learned − initial"].sum() == pytest.approx(2 / groups)
    with pytest.raises(ValueError, match="no masks"):
        plot_masks(PatchCraft())


def test_tsne_has_a_point_per_image(sample, tmp_path):
    save_figure(figure := plot_tsne(lively_model(32), sample), tmp_path / "a.png")
    assert [len(points.get_offsets()) for points in figure.axes[0].collections] == [3, 2, 1]
    assert len(figure.axes[1].get_legend().texts) == 2
    with pytest.raises(ValueError, match="at least 4"):
        plot_tsne(S2FNet(size=32), Sample(sample.root, limit=1, num_workers=0))


def test_curves_compare_runs_with_and_without_validation(tmp_path):
    (tmp_path / "metrics.csv").write_text("epoch,train_loss,val_ap\n1,0.5,0.7\n2,0.25,\n")
    (tmp_path / "other.csv").write_text("epoch,train_loss\n1,0.6\n")
    loss, ap = plot_curves(tmp_path, tmp_path / "other.csv").axes
    assert [list(line.get_ydata()) for line in loss.lines] == [[0.5, 0.25], [0.6]]
    assert len(ap.lines) == 1
    (tmp_path / "other.csv").write_text("image,label\n")
    with pytest.raises(ValueError, match=r"other\.csv: not the metrics"):
        plot_curves(tmp_path / "other.csv")

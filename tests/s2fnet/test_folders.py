import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from s2fnet.data.folders import Paths, find_images, find_labelled
from tests.s2fnet.pictures import Recorder


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def layout(root, split="val"):
    images = find_labelled(root, split)
    return {
        name: [(Path(images.paths[i]).stem, images.labels[i]) for i in span]
        for name, span in images.sets.items()
    }


@given(st.lists(st.binary(max_size=12).map(os.fsdecode)))
def test_paths_keep_any_name(names):
    assert list(Paths(names)) == names


@given(
    st.sets(
        st.lists(st.text("aB-_ é", min_size=1, max_size=2), min_size=1, max_size=3).map("/".join),
        min_size=1,
        max_size=8,
    )
)
def test_images_come_in_path_order(stems):
    with tempfile.TemporaryDirectory() as scratch:
        root = touch(Path(scratch), *(f"{stem}.png" for stem in stems))
        assert list(find_images(root)) == [str(path) for path in sorted(root.rglob("*.png"))]


def test_clutter_is_ignored_and_paths_are_as_reached(tmp_path, monkeypatch):
    clutter = "._a.png", ".hidden/b.png", "Thumbs.db", "notes.txt", "__MACOSX/c.png"
    monkeypatch.chdir(touch(tmp_path, "in/A.JPEG", *(f"in/{name}" for name in clutter)))
    for argument in (".", "in", "in/", "./in", "in/A.JPEG"):
        assert list(find_images(argument)) == ["in/A.JPEG"]


def test_linked_folders_are_followed_but_not_round_in_circles(tmp_path):
    touch(tmp_path, "store/a.png", "root/x/1_fake/b.png", "root/y/1_fake/c.png")
    (tmp_path / "store/up").symlink_to(tmp_path / "root")
    (tmp_path / "store/self").symlink_to("self")
    for name in "xy":
        (tmp_path / "root" / name / "0_real").symlink_to(tmp_path / "store")
    assert layout(tmp_path / "root") == {"x": [("a", 0), ("b", 1)], "y": [("a", 0), ("c", 1)]}


def test_a_root_with_class_folders_is_one_set(tmp_path):
    root = touch(tmp_path / "mine", "0_REAL/a.png", "1_Fake/deep/b.png", "cats/0_real/c.png")
    assert layout(root) == {"mine": [("a", 0), ("b", 1), ("c", 0)]}


def test_any_other_root_has_a_set_per_child(tmp_path):
    touch(tmp_path, "gan/cat/0_real/a.png", "gan/dog/1_fake/b.png", "sd/1_fake/c.png")
    assert layout(tmp_path) == {"gan": [("a", 0), ("b", 1)], "sd": [("c", 1)]}


def test_genimage_splits_never_mix(tmp_path):
    inner = touch(tmp_path / "adm/inner", "train/ai/t.png", "val/ai/v.png", "val/nature/w.png")
    assert layout(tmp_path, "train") == {"adm": [("t", 1)]}
    assert layout(tmp_path, "val") == {"adm": [("v", 1), ("w", 0)]}
    assert layout(inner) == {"inner": [("v", 1), ("w", 0)]}
    assert layout(inner / "train") == {"train": [("t", 1)]}


def test_categories_may_be_called_nature_or_train(tmp_path):
    # ForenSynths has a category "train", of locomotives.
    touch(tmp_path, "nature/1_fake/a.png", "sd/1_fake/nature/b.png", "train/0_real/c.png")
    assert layout(tmp_path) == {"nature": [("a", 1)], "sd": [("b", 1)], "train": [("c", 0)]}


def test_images_without_a_class_are_pointed_out(tmp_path):
    touch(tmp_path, "gan/0_real/a.png", "gan/fakes/b.png")
    assert len(find_labelled(tmp_path, "val", monitor := Recorder()).paths) == 1
    assert "fakes/b.png" in monitor.warnings[0]
    with pytest.raises(ValueError, match="fakes: no images in folders named 0_real"):
        find_labelled(tmp_path / "gan/fakes", "val")


def test_the_fingerprint_follows_the_files_and_not_the_root(tmp_path):
    sets = {"a": "0_real/x.png", "moved": "0_real/x.png", "b": "1_fake/x.png", "c": "0_real/y.png"}
    a, moved, b, c = (
        find_labelled(touch(tmp_path / k, v), "val").fingerprint for k, v in sets.items()
    )
    assert a == moved
    assert len({a, b, c}) == 3

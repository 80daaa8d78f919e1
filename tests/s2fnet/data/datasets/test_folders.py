"""Finding files: in folders, and in lists."""

import io
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from s2fnet.data.datasets.folders import find_images
from s2fnet.data.datasets.paths import Entry, Member, Paths
from tests.s2fnet.pictures import touch, unreadable

NAMES = st.binary(max_size=12).filter(lambda name: 0 not in name).map(os.fsdecode)
ENTRIES = (
    NAMES.map(Entry)
    | st.builds(Entry, NAMES, st.builds(Member, *[st.integers(0, 2**40)] * 6), st.none())
    | st.builds(Entry, NAMES, st.none(), st.text(min_size=1))
)


@given(st.lists(ENTRIES))
def test_paths_keep_any_entry(entries):
    paths = Paths(entries)
    assert [*map(paths.entry, range(len(paths)))] == entries
    assert list(paths.select(np.arange(len(paths))[::-1])) == [e.path for e in entries][::-1]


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


def test_what_cannot_be_listed_fails_in_its_place(tmp_path, monkeypatch):
    monkeypatch.chdir(touch(tmp_path, "a.png", "b/x.png", "d.z01", "e.rar", "f/y.png"))
    Path("c").symlink_to("gone")
    Path("f/up").symlink_to("..")
    unreadable(monkeypatch, "b")
    paths = find_images(".")
    assert list(paths) == ["a.png", "b", "c", "d.z01", "e.rar", "f/y.png"]
    for index, cause in enumerate(("Permission", "dead link", "split archive", "only .zip"), 1):
        assert cause in paths.entry(index).fault


@given(
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]),
    st.sampled_from(["\n", "\r\n", "\r", "\r\n \r\n"]),
    st.sampled_from(["{}", '"{}"', " {}\t"]),
    st.sampled_from("/\\"),
    st.booleans(),
)
def test_a_list_as_windows_saves_it(tmp_path, monkeypatch, encoding, end, form, slash, piped):
    names = ["z/b é.png", "a/猫.jpg", "missing", "z/b é.png"]
    data = end.join(form.format(name.replace("/", slash)) for name in names).encode(encoding)
    (tmp_path / "list.txt").write_bytes(data)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert list(find_images(files_from="-" if piped else tmp_path / "list.txt")) == names


def test_a_list_may_name_odd_files_and_folders(tmp_path, monkeypatch):
    odd = [" a.png ", "b\\c.png", os.fsdecode(b"\xe9.png")]
    monkeypatch.chdir(touch(tmp_path, *odd, "d/1.png", "empty/notes.txt"))
    Path("list").write_bytes(os.fsencode("\n".join([*odd, "d", "empty"])))
    paths = find_images("d", files_from="list")
    assert list(paths) == ["d/1.png", *odd, "d/1.png", "empty"]
    assert paths.entry(-1).fault == "no images in it"


@pytest.mark.parametrize("data", [b"a.png\0b.png\0", b"x" * 5000, b"\xff\xfea", b"\r\n"])
def test_what_is_no_list_is_refused(tmp_path, data):
    (tmp_path / "list").write_bytes(data)
    with pytest.raises(ValueError, match=r"list: (not a text file|no paths)"):
        find_images(files_from=tmp_path / "list")

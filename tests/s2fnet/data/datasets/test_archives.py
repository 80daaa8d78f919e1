"""Scoring archives where they lie."""

import gzip
import os
import tarfile
import zipfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from s2fnet import Scoring, evaluate, predict_files
from s2fnet.data.datasets import archives
from tests.s2fnet.pictures import Recorder, lively_model, png, read_csv, write_archive, write_set

KINDS = ["zip", "tar", "tar.gz"]
PICTURES = {name: png(seed) for seed, name in enumerate(["z.png", "in/b.png", "a.png", "in/bare"])}


@pytest.fixture(scope="module")
def model():
    return lively_model(16)


def scores(model, path, workers=0):
    scoring, monitor = Scoring(batch_size=1, num_workers=workers), Recorder()
    found = predict_files(model, path, scoring=scoring, monitor=monitor)
    named = {image.removeprefix(f"{path}/"): probability for image, probability, _ in found}
    return named, {Path(name).name: cause for name, cause in monitor.skipped}


def expected(model, names):
    return pytest.approx({name: model.predict(PICTURES[name]).item() for name in names}, abs=1e-6)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("workers", [0, 2])
def test_members_are_scored_in_the_archive_s_order(model, tmp_path, kind, workers):
    clutter = {"__MACOSX/._z.png": b"x", "z.json": b"{}", "LICENSE": b"text"}
    members = {f"./{name}": data for name, data in (PICTURES | clutter).items()}
    found, failed = scores(model, write_archive(tmp_path / f"s.{kind}", members), workers)
    assert (list(found), failed) == (list(PICTURES), {})
    assert found == expected(model, PICTURES)
    assert [path.name for path in tmp_path.iterdir()] == [f"s.{kind}"]


@pytest.mark.parametrize("kind", KINDS)
def test_eval_gives_the_table_of_the_unpacked_tree(model, tmp_path, kind):
    for seed, name in enumerate(("gan/test", "gan/train", "sd")):
        write_set(tmp_path / "in" / name, 2, 3, seed)
    files = sorted((tmp_path / "in").rglob("*.png"), key=lambda path: path.name)  # sets interleave
    members = {str(path.relative_to(tmp_path / "in")): path.read_bytes() for path in files}
    archive, here = write_archive(tmp_path / f"s.{kind}", members), Scoring(num_workers=0)
    result = evaluate(model, archive, output=tmp_path / "rows.csv", scoring=here)
    assert result == evaluate(model, tmp_path / "in", scoring=here)
    rows = [row[1] for row in read_csv(tmp_path / "rows.csv")[1:]]
    assert rows == [f"{archive}/{name}" for name in members if "train" not in name]


@given(st.sampled_from(KINDS), st.floats(0, 0.99), st.booleans())
def test_damage_is_named_and_gives_no_other_score(model, tmp_path, kind, where, cut):
    data = bytearray(write_archive(path := tmp_path / f"s.{kind}", PICTURES).read_bytes())
    place = int(where * len(data.rstrip(b"\0")))
    data[place:] = b"" if cut else bytes([data[place] ^ 255]) + data[place + 1 :]
    path.write_bytes(data)
    found, failed = scores(model, path)
    assert found == expected(model, found)
    assert failed or (len(found) == len(PICTURES) and not cut)


def test_a_tar_that_ends_between_members_or_goes_on_after_its_end(model, tmp_path):
    data = write_archive(path := tmp_path / "s.tar", PICTURES).read_bytes()
    with tarfile.open(path) as archive:
        third = archive.getmembers()[2].offset
    for damaged, kept in ((data[:third], 2), (data + data, 4), (gzip.compress(data[:third]), 2)):
        path.write_bytes(damaged)
        found, failed = scores(model, path)
        assert (len(found), list(failed)) == (kept, ["s.tar"])


@pytest.mark.parametrize("kind", KINDS)
def test_an_oversized_or_nested_member_is_named(model, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(archives, "MAX_MEMBER_BYTES", 2**20)
    members = {"big.png": bytes(2**20 + 1), "more.zip": b"PK", **PICTURES}
    found, failed = scores(model, write_archive(tmp_path / f"s.{kind}", members))
    assert list(found) == list(PICTURES)
    assert "larger than the limit of 1 MiB" in failed["big.png"]
    assert "archive inside" in failed["more.zip"]


def test_links_in_a_tar_and_backslashes_in_a_zip(model, tmp_path):
    (folder := tmp_path / "d").mkdir()
    (folder / "a.png").write_bytes(PICTURES["a.png"])
    os.link(folder / "a.png", folder / "b.png")
    (folder / "c.png").symlink_to("a.png")
    (folder / "e.png").symlink_to(folder / "a.png")  # leads out of the archive
    with tarfile.open(tmp_path / "s.tar", "w") as archive:
        archive.add(folder, "d")
    found, failed = scores(model, tmp_path / "s.tar")
    assert (len(found), len(set(found.values())), list(failed)) == (3, 1, ["e.png"])
    with zipfile.ZipFile(tmp_path / "s.zip", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("in\\b.png", PICTURES["in/b.png"])
    assert scores(model, tmp_path / "s.zip")[0] == expected(model, ["in/b.png"])


@pytest.mark.parametrize("kind", KINDS)
def test_a_printed_name_is_an_input(model, tmp_path, kind):
    path, monitor = write_archive(tmp_path / f"s.{kind}", PICTURES), Recorder()
    whole = list(predict_files(model, path))
    (tmp_path / "list").write_text("\n".join([*(p.image for p in whole[::-1]), f"{path}/no.png"]))
    listed = predict_files(model, path / "in", files_from=tmp_path / "list", monitor=monitor)
    assert list(listed) == whole[1::2] + whole[::-1]
    assert monitor.skipped == [(f"{path}/no.png", "no such image in the archive")]

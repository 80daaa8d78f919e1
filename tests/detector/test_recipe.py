"""The lists and scripts in detector/, which make the built-in checkpoint."""

import csv
import subprocess
from collections import Counter, defaultdict

import numpy as np
import pytest

from detector import __main__ as recipe
from detector import corpus
from detector.report import Scores, tables
from s2fnet import load
from tests.s2fnet.pictures import write_set


def test_the_lists_agree_and_no_owner_is_in_two_splits():
    images, splits = corpus.listed(), defaultdict(set)
    with (corpus.LISTS / "sources.tsv").open(encoding="utf-8") as file:
        sources = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    counts = {(s["repository"], s["source"], s["label"]): int(s["images"]) for s in sources}
    assert counts == Counter(image[1:4] for image in images)
    assert len({image.blob for image in images}) == len(images)
    for source in sources:
        assert all(source[name] for name in ("commit", "licence", "evidence"))
        splits[source["repository"].split("/")[0].lower()].add(source["split"])
    assert {frozenset(own) for own in splits.values()} == {
        frozenset([name]) for name in ("train", "val", "test")
    }


def test_fetching_takes_blobs_from_the_history_and_names_what_is_gone(tmp_path, monkeypatch):
    def git(*words):
        identity = "-c", "user.name=a", "-c", "user.email=a@example.com"
        command = ["git", "-C", tmp_path / "hub/a/b", *identity, *words]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    (tmp_path / "hub/a/b").mkdir(parents=True)
    git("init")
    for content in (b"old\r\n\0", b"new"):
        (tmp_path / "hub/a/b/x.png").write_bytes(content)
        git("add", "."), git("commit", "-m", "x")
    monkeypatch.setenv("GIT_CONFIG_COUNT", "1")
    monkeypatch.setenv("GIT_CONFIG_KEY_0", f"url.{tmp_path}/hub/.insteadOf")
    monkeypatch.setenv("GIT_CONFIG_VALUE_0", "https://github.com/")
    there = corpus.Listed("val", "a/b", "sd1", "fake", git("rev-parse", "HEAD~:x.png"), "PNG")
    gone = there._replace(repository="a/gone")
    assert corpus.fetch([gone, there], tmp_path / "data") == ["a/gone"]
    written = [path for path in (tmp_path / "data").rglob("*") if path.is_file()]
    assert written == [tmp_path / f"data/val/a+b/sd1/fake/{there.blob}.png"]
    assert written[0].read_bytes() == b"old\r\n\0"


def test_the_tables_show_each_source_against_the_other_class():
    sources, labels = np.repeat(["photo", "easy", "hard"], 10), np.repeat([0, 1, 1], 10)
    scores = Scores(sources, labels, np.repeat([0.0, 1, -1], 10), np.repeat([-1, 1, 0], 10))
    lines = tables({"m": [scores] * 3}).splitlines()
    assert "| m: fake called real | 50.0% | 50.0% | 50.0% |" in lines
    assert "| easy | 10 | 100% | 0% | 1.00 / 1.00 / 1.00 |" in lines
    assert "| hard | 10 | 0% | 100% | 0.00 / 0.00 / 0.00 |" in lines
    assert "| photo | 10 | 0% | 0% | 0.50 / 0.50 / 0.50 |" in lines


def test_the_recipe_trains_a_model_of_the_built_in_shape(tmp_path, monkeypatch):
    class CalibratingError(Exception):
        pass

    def only_train(command, *words):
        if command != "train":
            raise CalibratingError
        run(command, *words, "--epochs=1", "--epoch-size=8", "--batch-size=4", "--num-workers=0")

    run = recipe.s2fnet
    write_set(tmp_path / "images/train", 2, 2)
    monkeypatch.setattr(recipe, "fetch", lambda *_: [])
    monkeypatch.setattr(recipe, "s2fnet", only_train)
    monkeypatch.setattr("sys.argv", ["detector", "--folder", str(tmp_path)])
    with pytest.raises(CalibratingError):
        recipe.main()
    trained, built_in = load(tmp_path / "run/model_latest.safetensors").config, load().config
    assert vars(trained) == vars(built_in) | {"draws": 1}

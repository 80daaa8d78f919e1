"""No output destroys anything."""

import os
from pathlib import Path

import pytest
from typer.testing import CliRunner

from s2fnet import evaluate, predict_files, save
from s2fnet.cli import app
from s2fnet.plots import new_figure, save_figure
from tests.s2fnet.pictures import lively_model, write_archive, write_image, write_set

PREDICT = "predict data --weights w.safetensors --num-workers 0"
EVAL = "eval --data-root data --weights w.safetensors --num-workers 0"


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("w", "other"):
        save(model := lively_model(16), f"{name}.safetensors")
    write_set(Path("data"), 2, 2)
    for name in ("a.png", "b.jpg"):
        write_image(Path(name))
    save_figure(new_figure(1, 1), "data/0_real/figure.png")
    write_archive(Path("s.zip"), {"a.png": b""})
    Path("labels.csv").write_text("image,label\n")
    Path("notes.jsonl").write_text('{"image": "a.png", "caption": "a cat"}\n')
    Path("list").write_text("a.png\n")
    Path("link.csv").symlink_to("w.safetensors")
    os.link("a.png", "same.png")
    return model


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def run(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


@pytest.mark.parametrize(
    "line",
    [
        *(f"{PREDICT} --output {name}" for name in ("other.safetensors", "a.png", "s.zip")),
        *(f"{PREDICT} --output {name}" for name in ("link.csv", "labels.csv", "notes.jsonl")),
        f"{PREDICT} --output new.safetensors",
        f"{PREDICT} --output list --files-from list",
        f"{PREDICT} --output list/x.csv",
        f"{EVAL} --output x.csv --summary data/../x.csv",
        f"{EVAL} --summary labels.csv",
        f"{EVAL} --summary other.safetensors",
        *(f"plot patches --input a.png --output {name}" for name in ("a.png", "same.png", "b.jpg")),
        "plot patches --input data/0_real/figure.png --output data/0_real/figure.png",
        "plot texture --data-root data --output data/0_real/figure.png",
        "plot masks --weights w.safetensors --output a.png",
        "plot curves --run labels.csv --output labels.csv",
        "demo --output a.png",
    ],
)
def test_a_harmful_output_is_refused_before_any_work(line):
    before, result = contents(), run(line)
    assert (result.exit_code, result.stdout) == (2, "")
    assert any(word in result.stderr for word in ("would", "cannot write"))
    assert contents() == before


def test_the_functions_refuse_too(model):
    before = contents()
    with pytest.raises(FileExistsError, match=r"labels\.csv"):
        list(predict_files(model, "data", output="labels.csv"))
    with pytest.raises(ValueError, match="overwrite the other"):
        evaluate(model, "data", output="x.csv", summary="x.csv")
    with pytest.raises(FileExistsError, match="not a figure"):
        save_figure(new_figure(1, 1), "a.png")
    assert contents() == before


def test_an_output_replaces_its_own_kind_alone():
    Path("x.csv").touch()
    lines = f"{PREDICT} --output x.csv", f"{PREDICT} --output x.jsonl", f"{EVAL} --name a,b"
    assert [run(line).exit_code for line in lines * 2] == [0] * 6
    assert run(f"{EVAL} --output x.csv").exit_code == run(f"{EVAL} --output x.jsonl").exit_code == 2
    assert run(f"{PREDICT} --output /dev/null").exit_code == 0


@pytest.mark.parametrize("kind", ["png", "pdf", "svg", "eps", "jpg", "tif", "webp"])
def test_a_figure_replaces_an_earlier_one(kind):
    sizes = set()
    for width in (1, 3):
        (figure := new_figure(width, 1)).subplots()
        save_figure(figure, f"f.{kind}")
        sizes.add(Path(f"f.{kind}").stat().st_size)
    assert len(sizes) == 2


@pytest.mark.parametrize(("has_tex", "cause"), [(False, "needs xelatex"), (True, "TeX failed")])
def test_a_pgf_figure_without_a_working_tex_is_a_usage_error(monkeypatch, tmp_path, has_tex, cause):
    monkeypatch.setenv("PATH", str(tmp_path))
    if has_tex:
        Path("xelatex").write_text("#!/bin/sh\nwhile read -r line; do exit 1; done\n")
        Path("xelatex").chmod(0o755)
    before, result = contents(), run("plot patches --input a.png --image-size 16 --output f.pgf")
    assert (result.exit_code, contents()) == (2, before)
    assert cause in result.stderr

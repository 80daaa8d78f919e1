import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
from PIL import Image
from typer.testing import CliRunner

from s2f_kernels import selftest
from s2fnet import ModelConfig, load, save
from s2fnet.cli import app, terminal
from s2fnet.models import detector
from tests.s2fnet.pictures import lively_model, read_csv, write_bad_files, write_image, write_set


@pytest.fixture(autouse=True)
def _workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(lively_model(32, grid=4, count=40), "w.safetensors")
    write_set(Path("data/[bold]gan"))


def run(line, code=0):
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


HEAVY = {"torch", "numpy", "PIL", "rich", "scipy", "sklearn", "matplotlib", "joblib", "pillow_heif"}
SCORING = {"torch", "numpy", "PIL", "rich"}


@pytest.mark.skipif(sys.version_info < (3, 15), reason="all imports are eager")
@pytest.mark.parametrize(
    ("line", "needed"),
    [
        ("train --help", set()),
        ("predict data/[bold]gan/0_real/00.png --weights w.safetensors", SCORING),
        ("train --train-root data --image-size 16 --epochs 1 --num-workers 0", {*SCORING, "scipy"}),
    ],
)
def test_a_command_imports_only_what_it_needs(pytestconfig, monkeypatch, line, needed):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    command = [sys.executable, "-X", "importtime", "-m", "s2fnet", *line.split()]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split()[-1].partition(".")[0] for line in result.stderr.splitlines()}
    assert imported & {*HEAVY, "typer"} == {*needed, "typer"}


@pytest.mark.parametrize(("line", "first"), [("--help", "predict"), ("plot --help", "patches")])
def test_help_describes_each_command_whole(line, first):
    commands = run(line).stdout.split("Commands:")[1]
    assert commands.split()[0] == first
    assert "..." not in commands


def test_explain_says_what_its_number_means():
    image = write_image(Path("a.png"), size=(64, 64))
    assert "probability that the image is generated" in run(f"explain {image} --draws 1").stderr


def test_train_resume_eval_predict_and_plot(test_data):
    train, test = test_data / "images/train", test_data / "images/test"
    small = "--image-size 32 --epochs 1 --batch-size 48 --no-augment"
    run(f"train --train-root {train} --val-root {test} {small}")
    assert "Epoch 2: loss" in run("train --resume --epochs 2").stderr
    weights = "--weights outputs/train/model_best.safetensors"
    assert re.search(
        r"avg +34 +34 +0 ", run(f"eval --data-root {test} {weights} --degrade jpeg").stdout
    )
    assert len(read_csv(Path("outputs/eval_predictions.csv"))) == 1 + 68
    assert len(read_csv(Path("outputs/eval_summary.csv"))) == 2 + 5
    assert len(run(f"predict --input {test} {weights}").stdout.splitlines()) == 68
    data = f"--data-root {test / 'flux'}"
    for figure, flags in {
        "patches": f"--input {next(test.rglob('*.png'))} --patch-power 2",
        "spectrum": data,
        "texture": data,
        "masks": weights,
        "tsne": f"{data} {weights}",
        "curves": "--run outputs/train",
    }.items():
        run(f"plot {figure} {flags}")
        assert Image.open(f"outputs/{figure}.png").width > 600


def test_patch_settings_come_from_the_checkpoint_unless_given():
    path, model = write_image(Path("a.png")), load("w.safetensors")
    for flags, grid, count in (
        ("", 4, 40),
        ("--patch-power 1 --region-quantile 0.25", 2, 16),
    ):
        model.config = replace(model.config, grid=grid, count=count)
        printed = run(f"predict a.png --weights w.safetensors --device cpu {flags}").stdout
        assert float(printed.split()[0]) == pytest.approx(model.predict(path).item(), abs=6e-7)


def fused_passes_in(line):
    with mock.patch.object(detector, "fused_features", wraps=detector.fused_features) as passes:
        printed = run(f"{line} --device cpu --num-workers 0").stdout
    return passes.call_count, printed


@pytest.mark.parametrize(
    "line",
    [
        "predict data --weights w.safetensors",
        "eval --data-root data --weights w.safetensors",
        "train --train-root data --val-root data --image-size 16 --epochs 1 --output-dir {}",
        "train --train-root data --pretrained w.safetensors --epochs 1 --output-dir {}",
    ],
)
def test_no_fused_gives_the_same_on_the_references(line):
    fused, printed = fused_passes_in(line.format("a"))
    plain, printed_plain = fused_passes_in(f"{line.format('b')} --no-fused")
    assert fused
    assert not plain
    if line.startswith("train"):
        printed, printed_plain = (read_csv(Path(name, "metrics.csv"))[1][1] for name in "ab")
    got, expected = ([*map(float, re.findall(r"\d\.\d+", s))] for s in (printed, printed_plain))
    assert got
    assert got == pytest.approx(expected, abs=1e-4)


def test_a_size_without_a_mosaic_can_be_asked_for():
    run("train --train-root data --image-size 21 --patch-power 0 --channels 8 --epochs 1")
    expected = ModelConfig(size=21, grid=1, count=3, channels=8)
    assert load("outputs/train/model_latest.safetensors").config == expected


def test_odd_names_stay_text_and_still_open():
    names = [
        "+1.png",
        "-2.png",
        "=cmd|x.png",
        "@a.png",
        "[red]:smile:.png",
        "a\x1b[2J\n.png",
        "猫.png",
    ]
    names.append(os.fsdecode(b"\xe9t\xe9.png"))
    for name in names:
        write_image(Path(name))
    Path("[b]empty.png").touch()
    result = run("predict . --weights w.safetensors --output out.csv --print-each", 1)
    cells = [row[0] for row in read_csv(Path("out.csv"))[1:] if not row[0].startswith("data")]
    assert cells == [f"./{name}" for name in names[:4]] + names[4:]
    assert all(Path(cell).is_file() for cell in cells)
    for shown in ("[red]:smile:.png", r"a\x1b[2J\n.png", "猫.png", r"\xe9t\xe9.png"):
        assert shown in result.stdout
    assert "skipped [b]empty.png: the file is empty" in result.stderr


def test_eval_finishes_the_rest_and_exits_1():
    write_bad_files(Path("data/[bold]gan/1_fake"))
    result = run("eval --data-root data --weights w.safetensors", 1)
    assert re.search(r"\[bold\]gan +4 +4 +4 ", result.stdout)
    assert "4 file(s) were skipped" in result.stderr


def test_a_missing_set_is_named_and_exits_1():
    Path("data/sd").symlink_to("unmounted")
    result = run("eval --data-root data --weights w.safetensors", 1)
    assert "missing data/sd: a dead link" in result.stderr
    assert re.search(r"avg +4 +4 +0 ", result.stdout)
    assert "missing" in run("train --train-root data --image-size 16 --epochs 1", 1).stderr
    assert Path("outputs/train/model_epoch_1.safetensors").exists()


def test_the_table_fits_80_columns_with_whole_names(monkeypatch):
    monkeypatch.setattr(terminal.out, "width", 80)
    write_set(Path(f"data/{(name := 'imagenet_ai_0419_stable_diffusion_v_1_4')}/valid"))
    result = run("eval --data-root data --weights w.safetensors --split val --degrade webp:80")
    header, *lines = result.stdout.splitlines()
    assert header.split()[-3:] == ["AUC", "TPR@1%", "TPR@5%"]
    assert lines[1] == name
    assert {len(line) for line in lines if line != name} == {len(header)}
    assert len(header) <= 80
    assert "data, split val: 8 real and 8 fake images" in result.stderr


def test_predict_reads_a_list_from_standard_input():
    names = ["data/[bold]gan/1_fake/01.png", "gone.png", "data/[bold]gan/0_real/00.png"]
    words = ["predict", "--files-from", "-", "--weights", "w.safetensors"]
    result = CliRunner().invoke(app, words, input="\r\n".join(names).encode("utf-16"))
    assert [line.split()[-1] for line in result.stdout.splitlines()] == names[::2]
    assert (result.exit_code, "skipped gone.png: No such file" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("predict data --weights w.safetensors --draws 1025", "draws must be at most 1024"),
        ("predict data --weights w.safetensors --draws 0", "--draws"),
        ("eval --data-root data --weights w.safetensors --degrade jpeg,", "degrade must be"),
        ("calibrate --data-root data --weights w.safetensors", "too few usable real images, 4"),
        ("calibrate --data-root data --weights w.safetensors --max-error 5", "max_error must be"),
        ("calibrate --data-root data --weights w.safetensors --unchecked x", "one of blank, small"),
        ("calibrate --data-root data --weights w.safetensors --output a.pth", ".safetensors"),
        (
            "calibrate --data-root data --weights w.safetensors --output w.safetensors",
            "would overwrite the input",
        ),
        ("explain data --weights w.safetensors", "name one image"),
        ("explain gone.png --weights w.safetensors", "gone.png: no such file"),
        ("explain w.safetensors --weights w.safetensors", "w.safetensors: not an image"),
        (
            "explain data/[bold]gan/0_real/00.png --weights w.safetensors "
            "--output data/[bold]gan/0_real/01.png",
            "not a figure",
        ),
        ("predict --weights w.safetensors", "name a file or a folder"),
        ("predict data --weights none.pth", "none.pth: No such file"),
        ("predict nothing --weights w.safetensors", "nothing: no such file or folder"),
        ("predict https://a.invalid/a.jpg --weights w.safetensors", "save the picture first"),
        ("predict data --weights w.safetensors --output a.json", "use .csv or .jsonl"),
        ("predict data --weights w.safetensors --output a.XLS", "use .csv or .jsonl"),
        ("eval --data-root data --weights w.safetensors --summary a.jsonl", "use .csv\n"),
        ("eval --data-root nothing --weights w.safetensors", "nothing: No such file"),
        ("predict data --weights w.safetensors --device cuda:99", "cuda:99 is not available"),
        ("predict data --weights w.safetensors --device tpu", "device must be"),
        ("predict data --weights w.safetensors --threshold nan", "threshold"),
        ("predict data --weights w.safetensors --image-size 64", "image_size must be 32"),
        ("predict data --weights w.safetensors --output w.safetensors", "would overwrite"),
        (
            "predict data --weights w.safetensors --output data/[bold]gan/0_real/00.png",
            "would overwrite",
        ),
        ("eval --data-root data --weights w.safetensors --summary data", "it is a folder"),
        ("eval --data-root data --weights w.safetensors --degrade sharpen", "sharpen"),
        ("train --resume", "holds no run to resume"),
        ("train --train-root data --lr 0", "lr must be positive"),
        ("train --train-root data --lr 1e300 --optimizer soap", "lr must be at most"),
        ("train --train-root data --weight-decay 1e300", "weight_decay must be at most"),
        ("train --train-root data --groups 5", "groups must divide"),
        ("train --train-root data --image-size 299", "use 296 or 304"),
        ("plot spectrum --data-root data", "none of the images can be used"),
        ("plot masks --weights w.safetensors --output a.doc", "'doc' is not supported"),
    ],
)
def test_a_usage_error_names_its_cause_and_exits_2(line, message):
    assert message in run(line, 2).stderr
    assert not list(Path().rglob("*.csv"))


def test_check_fails_on_a_mismatch(monkeypatch):
    assert "torch" in run("check --device cpu").stdout
    wrong = [
        selftest.Check("srm", "cpu", 0.5, 1e-5, None),
        selftest.Check("smash", "cpu", 0, 0, "[x] broke"),
    ]
    monkeypatch.setattr(selftest, "run_checks", lambda device: wrong)
    for command in ("check", "demo"):
        result = run(command, 1)
        assert result.stdout.count("FAILED") == 2
        assert "smash: [x] broke" in result.stderr


def lose_the_pixels(call, slot, data):
    data.zero_()


@pytest.mark.parametrize(
    ("place", "fault", "message"),
    [
        ("loading.workers.memory_file", AttributeError("no memfd_create"), "no memfd_create"),
        ("loading.workers._obey_only_the_parent", lambda: os._exit(3), "a worker process died"),
        ("loading.workers._transfer", lose_the_pixels, "1 of 1 checks failed"),
        ("images.decoding.as_rgb", OSError("no decoder"), "a.png: cannot be decoded: no decoder"),
    ],
)
def test_check_fails_where_a_job_with_workers_would(monkeypatch, place, fault, message):
    monkeypatch.setattr(selftest, "run_checks", lambda device: [])
    assert re.search(r"scoring two files .* ok", run("check --device cpu").stdout)
    with mock.patch(f"s2fnet.data.{place}", side_effect=fault):
        result = run("check --device cpu", 1)
    assert re.search(r"scoring two files .* FAILED", result.stdout)
    assert message in result.stderr


def test_the_demo_learns_its_toy_task(monkeypatch):
    monkeypatch.setattr(selftest, "run_checks", lambda device: [])
    printed = run("demo --image-size 64").stdout
    assert float(re.search(r"accuracy: ([\d.]+)%.*toy", printed)[1]) >= 90
    assert Image.open("outputs/demo.png").width > 600


def test_the_demo_takes_folders(monkeypatch):
    monkeypatch.setattr(selftest, "run_checks", lambda device: [])
    write_bad_files(write_set(Path("more"), 15, 15) / "0_real")
    result = run("demo --data more --image-size 16 --output picture.png")
    assert "toy" not in result.output
    assert result.stderr.count("skipped") == 4
    assert Path("picture.png").exists()

"""Three answers, in every command and function."""

import json
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image
from typer.testing import CliRunner

from s2fnet import Scoring, evaluate, explain, load, predict_files, read_image, save
from s2fnet.cli import app
from s2fnet.plots.explanation import plot_explanation
from s2fnet.scoring.metrics import measure
from s2fnet.verdicts.calibration import Scale
from s2fnet.verdicts.judge import REASONS, Judge
from tests.s2fnet.pictures import (
    lively_model,
    noise,
    photograph,
    read_csv,
    with_thresholds,
    write_archive,
)

HERE = Scoring(batch_size=2, num_workers=0)
FILES = {  # in path order, with the check that each fails
    "data/0_real/blank.png": "blank",
    "data/0_real/china.png": None,
    "data/0_real/grey.png": "grey",
    "data/1_fake/flower.png": None,
    "data/1_fake/heavy.jpg": "compressed",
}


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    place, china = tmp_path_factory.mktemp("verdicts"), photograph()
    images = (
        Image.new("RGB", (300, 200), "teal"),
        china,
        china.convert("L"),
        photograph("flower"),
        china,
    )
    for name, image in zip(FILES, images, strict=True):
        (place / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(place / name, quality=50)
    (place / "data/0_real/empty.png").touch()
    model = lively_model(16, grid=2, draws=3)
    save(model, place / "plain.safetensors")
    save(with_thresholds(model, 0.5, 0.5), place / "sure.safetensors")
    return place


@pytest.fixture(autouse=True)
def _workplace(place, monkeypatch):
    monkeypatch.chdir(place)


@pytest.fixture
def model():
    return load("sure.safetensors")


def run(line):
    return CliRunner().invoke(app, f"{line} --device cpu".split(), catch_exceptions=False)


@given(st.floats(-800, 800), st.floats(0, 0.5), st.floats(0.5, 1), st.sampled_from([None, "grey"]))
def test_the_rule(logit, low, high, failed_check):
    scale = Scale(1, 1, 0, low, high)
    probability, prediction, reason = Judge(scale).verdict(logit, failed_check)
    assert (prediction == "real") == (probability < low and not failed_check)
    assert (prediction == "fake") == (probability > high and not failed_check)
    assert reason == (REASONS[failed_check or "weak"] if prediction == "unsure" else None)
    forced = (probability, "fake" if probability >= 0.7 else "real", None)
    assert Judge(scale, threshold=0.7).verdict(logit, failed_check) == forced


@pytest.mark.parametrize("workers", [0, 2])
def test_files_tensors_and_json_lines_agree(model, tmp_path, workers):
    output, scoring = tmp_path / "x.jsonl", replace(HERE, num_workers=workers)
    found = list(predict_files(model, "data", output=output, scoring=scoring))
    verdicts = [(p.fake_probability, p.prediction, p.reason) for p in found]
    assert {p.image: p.reason for p in found} == {n: REASONS.get(c) for n, c in FILES.items()}
    assert {len(prediction) for prediction in found} == {3}
    assert model.verdicts([*map(read_image, FILES)]) == verdicts
    assert model.predict(FILES).tolist() == pytest.approx([p for p, _, _ in verdicts], abs=1e-7)
    rows = [row for row in map(json.loads, output.read_text().splitlines()) if not row["error"]]
    assert [(r["fake_probability"], r["prediction"], r["reason"]) for r in rows] == verdicts
    raw = load("plain.safetensors").predict(FILES).double().logit()
    assert [row["logit"] for row in rows] == pytest.approx((2 * raw + 0.25).tolist(), abs=1e-5)


def unsure_among(predictions):
    return [Path(image).stem for image, _, prediction in predictions if prediction == "unsure"]


def test_what_forces_two_answers(model):
    plain, own = load("plain.safetensors"), replace(HERE, transform=model.transform())
    for each in (model, plain):
        assert not unsure_among(predict_files(each, "data", threshold=0.5, scoring=HERE))
    assert unsure_among(predict_files(plain, "data", scoring=HERE)) == ["blank"]
    assert unsure_among(predict_files(model, "data", scoring=own)) == ["blank"]
    for each, threshold in ((plain, None), (model, 0.5)):
        result = evaluate(each, "data", threshold=threshold, scoring=HERE)
        assert (result.pooled.decided, result.reasons) == (1, None)


def test_a_check_that_the_calibration_turns_off(model):
    with_thresholds(model, 0.5, 0.5, unchecked=("grey",))
    assert unsure_among(predict_files(model, "data", scoring=HERE)) == ["blank", "heavy"]


def test_unsure_images_count_in_all_but_the_verdicts(model, tmp_path):
    result = evaluate(model, "data", output=tmp_path / "rows.csv", scoring=HERE)
    assert result.mean[:10] == evaluate(model, "data", threshold=0.5, scoring=HERE).mean[:10]
    assert result.mean.decided == 2 / 5
    assert result.reasons == {REASONS[check]: 1 for check in FILES.values() if check}
    _, *rows = read_csv(tmp_path / "rows.csv")
    for (_, image, label, probability, prediction, correct), check in zip(
        rows, FILES.values(), strict=True
    ):
        assert (prediction == "unsure") == bool(check), image
        assert int(correct) == ((float(probability) >= 0.5) == (label == "fake"))


def test_errors_are_shares_of_the_decided_and_of_each_whole_class():
    labels, answers = np.repeat([0, 1], [5, 4]), np.array([1, 0, 0, -1, -1, 0, 0, 1, -1])
    m = measure(labels, np.zeros(9), answers=answers)
    assert (m.decided, m.wrong, m.r_wrong, m.f_wrong) == (6 / 9, 3 / 6, 1 / 5, 2 / 4)
    assert measure(labels, np.zeros(9), answers=np.full(9, -1)).wrong is None


@pytest.mark.parametrize("codec", ["jpeg", "webp"])
def test_the_checks_see_an_image_as_degraded(model, tmp_path, codec):
    photograph().save(saved := tmp_path / f"a.{codec}", quality=50)
    Image.open(saved).save(again := tmp_path / "b.png")
    degraded = replace(HERE, degrade=f"{codec}:50")
    found = [*predict_files(model, saved, again, scoring=HERE)]
    found += predict_files(model, "data/0_real/china.png", scoring=degraded)
    assert {(*p[1:], p.reason) for p in found} == {(found[0][1], "unsure", REASONS["compressed"])}


def test_a_resumed_job_keeps_its_reasons_and_refuses_other_rules(model, tmp_path):
    whole, broken = tmp_path / "whole.jsonl", tmp_path / "broken.jsonl"
    list(predict_files(model, "data", output=whole, scoring=HERE))
    with closing(predict_files(model, "data", output=broken, scoring=HERE)) as results:
        next(results)

    def resume(model, **options):
        list(predict_files(model, "data", output=broken, resume=True, scoring=HERE, **options))

    resume(model)
    assert broken.read_bytes() == whole.read_bytes()
    with pytest.raises(ValueError, match=r"threshold None, not 0\.5"):
        resume(model, threshold=0.5)
    with pytest.raises(ValueError, match="another calibration"):
        resume(load("plain.safetensors"))
    model.config = replace(model.config, draws=4)
    with pytest.raises(ValueError, match="draws 3, not 4"):
        resume(model)


def test_a_record_from_before_draws_resumes(tmp_path):
    model, record = lively_model(16), tmp_path / ".x.csv.resume"
    options = {"output": tmp_path / "x.csv", "resume": True, "scoring": HERE}
    expected = list(predict_files(model, "data/1_fake", **options))
    settings, results = map(json.loads, record.read_text().splitlines())
    assert (settings.pop("draws"), settings.pop("calibration"), settings["threshold"]) == (
        1,
        None,
        0.5,
    )
    record.write_text(f"{json.dumps(settings)}\n{json.dumps([results[0][:2]])}\n")
    assert list(predict_files(model, "data/1_fake", **options)) == expected


def test_the_commands_print_reasons_and_the_share_decided(model, tmp_path):
    result = run("predict data --weights sure.safetensors --num-workers 0")
    blank, china, *_ = result.stdout.splitlines()
    assert blank.endswith("  unsure  data/0_real/blank.png  (the image is blank)")
    (verdict,) = model.verdicts("data/0_real/china.png")
    assert china.split() == [f"{verdict[0]:.6f}", verdict[1], "data/0_real/china.png"]
    assert (result.exit_code, "3 unsure, 1 skipped" in result.stderr) == (1, True)
    outputs = f"--output {tmp_path}/a.csv --summary {tmp_path}/b.csv --num-workers 0"
    printed = run(f"eval --data-root data --weights sure.safetensors {outputs}").stdout
    assert ["all", "0.4000"] in [line.split()[:2] for line in printed.splitlines()]
    assert "1 unsure: the image is blank" in printed


def test_other_draws_keep_the_thresholds_and_other_patches_lose_them_aloud():
    line = "predict data/0_real/grey.png --weights sure.safetensors"
    usual, drawn, cut = (run(f"{line} {flag}") for flag in ("", "--draws 1", "--patch-power 2"))
    assert ["unsure" in result.stdout for result in (usual, drawn, cut)] == [True, True, False]
    assert ["warning" in result.stderr for result in (usual, drawn, cut)] == [False, False, True]
    assert usual.stdout != drawn.stdout


def test_one_picture_starts_no_worker_and_no_slow_library(pytestconfig):
    program = (
        f"import os, sys; sys.path.insert(0, {str(pytestconfig.rootpath)!r}); del os.fork\n"
        "from s2fnet.cli import main\n"
        "try: main()\n"
        "finally: print(*sys.modules)"
    )
    words = ["predict", "data/0_real/china.png", "--weights", "sure.safetensors", "--device", "cpu"]
    done = subprocess.run([sys.executable, "-c", program, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    slow = {"scipy", "sklearn", "matplotlib", "triton", "torch._dynamo", "sympy"}
    assert slow.isdisjoint(done.stdout.split())


@pytest.mark.parametrize("name", ["data/0_real/blank.png", "data/1_fake/flower.png"])
def test_explain_gives_the_verdict_of_predict(tmp_path, name):
    flags = f"{name} --weights sure.safetensors --seed 3 --draws 2"
    result = run(f"explain {flags} --output {tmp_path}/map.png")
    assert (result.exit_code, result.stdout) == (0, run(f"predict {flags}").stdout)
    assert Image.open(tmp_path / "map.png").width > 600


def test_the_map_shows_each_part_s_own_score(model, tmp_path):
    pixels = noise(0, 40, 128)
    pixels[:, 96:] = 7
    Image.fromarray(pixels).save(tmp_path / "a.png")
    archive = write_archive(tmp_path / "a.zip", {"b.png": (tmp_path / "a.png").read_bytes()})
    heat = explain(model, archive / "b.png").heat
    assert heat.shape == (5, 16)
    assert heat[0, 0] == model.predict(pixels[:16, :16]).item()
    assert heat[4, 1] == pytest.approx(model.predict([pixels[24:, :16], pixels[24:, 8:24]]).mean())
    assert np.isnan(heat).tolist() == [[column > 12 for column in range(16)]] * 5


def test_the_picture_and_its_map_are_turned_as_a_viewer_would(model, tmp_path):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    Image.fromarray(noise(0, 16, 40)).save(tmp_path / "$a$.png", exif=exif)
    explanation = explain(model, tmp_path / "$a$.png")
    picture, over, *_ = plot_explanation(explanation).axes
    np.testing.assert_array_equal(picture.images[0].get_array(), np.rot90(noise(0, 16, 40), -1))
    np.testing.assert_allclose(over.images[1].get_array(), np.rot90(explanation.heat, -1), 1e-6)

"""The detector that ships in the package."""

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import s2fnet
from bench import evidence as copies
from s2fnet.checkpoints import BUILTIN
from s2fnet.cli import app
from tests.s2fnet.pictures import photograph, read_csv


@pytest.fixture(scope="module")
def model():
    return s2fnet.load()


def test_it_is_small_calibrated_and_makes_every_check(model):
    assert BUILTIN.stat().st_size < 5_000_000
    assert (model.variant, model.training) == ("paper", False)
    assert model.calibration.max_error <= 0.05
    assert model.calibration.unchecked == ()
    assert model.judge().scale.draws == model.config.draws >= 8


def test_the_seed_hardly_matters(model):
    assert np.std([model.predict(photograph(), seed).item() for seed in range(4)]) < 0.1


def test_it_is_unsure_where_the_evidence_is_gone(model):
    kinds = ("grey, JPEG 85", "JPEG 50", "WebP 50", "black bars of 12%", "thumbnail of 150")
    images = [Image.new("RGB", (256, 256)), *(copies.SPOILED[kind](photograph()) for kind in kinds)]
    verdicts = model.verdicts(images)
    assert {verdict.prediction for verdict in verdicts} == {"unsure"}
    assert len({verdict.reason for verdict in verdicts}) == 5


def test_the_commands_need_no_weights(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "real").mkdir()
    photograph().save("real/photo.jpg", quality=90)
    ((probability, prediction, _),) = model.verdicts("real/photo.jpg")

    def run(line):
        result = CliRunner().invoke(app, f"{line} --device cpu".split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    expected = [f"{probability:.6f}", prediction]
    assert run("predict real/photo.jpg").split()[:2] == expected
    assert "decided" in run("eval --data-root .")
    assert read_csv(tmp_path / "outputs/eval_predictions.csv")[1][3:5] == expected

"""Fitting a calibration, and when it stops holding."""

import copy
import math
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binom, norm
from torch import nn
from typer.testing import CliRunner

from s2f_kernels.nn import ConvStack
from s2fnet import S2FNet, Scoring, calibrate, evaluate, fuse, load, save, train
from s2fnet.cli import app
from s2fnet.verdicts.calibration import Calibration, Scale, probability_of
from s2fnet.verdicts.fitting import ScoredImages, fewest_images, fit_scale
from s2fnet.verdicts.judge import Judge
from tests.s2fnet.pictures import (
    lively_model,
    photograph,
    with_thresholds,
    write_bad_files,
    write_set,
)

HERE = Scoring(num_workers=0)
QUICK = {"max_error": 0.2, "unchecked": "small", "scoring": HERE}


def sample_of(seed, real, fake, gap=1.0, failed=0.0):
    """Unit normals at ±gap, whose true logit is 2·gap·score."""
    random, labels = np.random.RandomState(seed), np.repeat([0, 1], [real, fake])
    scores = random.randn(real + fake) + gap * (2 * labels - 1)
    return ScoredImages(scores, labels, np.zeros_like(labels), random.rand(real + fake) < failed)


def errors_in(sample, scale):
    judge = Judge(scale)
    failed_checks = ["grey" if failed else None for failed in sample.failed_checks]
    verdicts = map(judge.verdict, map(judge.logit, sample.scores.tolist()), failed_checks)
    said = np.array([verdict.prediction for verdict in verdicts])
    return [
        int((said[sample.labels == n] == wrong).sum()) for n, wrong in enumerate(["fake", "real"])
    ]


def test_the_fit_finds_the_true_probability_whatever_the_classes_sizes():
    scale = fit_scale([sample_of(0, 9000, 1500)], 1, 0.05)
    assert (scale.slope, scale.offset) == pytest.approx((2, 0), abs=0.1)
    # Near the best threshold, and on its safe side.
    beyond = (math.log(scale.fake_above / (1 - scale.fake_above)) - scale.offset) / scale.slope
    assert 0.04 < norm.sf(beyond + 1) < 0.05


@settings(max_examples=12)
@given(
    st.integers(0, 99), st.integers(60, 400), st.integers(60, 400), st.sampled_from([0.05, 0.2]),
    st.lists(st.tuples(st.floats(0.3, 4), st.floats(0, 0.8)), min_size=1, max_size=3),
)  # fmt: skip
def test_the_bound_holds_in_every_condition(seed, real, fake, max_error, conditions):
    samples = [sample_of([seed, n], real, fake, *kind) for n, kind in enumerate(conditions)]
    scale = fit_scale(samples, 1, max_error)
    assert scale.real_below <= 0.5 <= scale.fake_above
    for sample in samples:
        for errors, images in zip(errors_in(sample, scale), (real, fake), strict=True):
            assert binom.cdf(errors, images, max_error) <= 0.05


@pytest.mark.parametrize(("images", "allowed"), [(59, 0), (92, 0), (93, 1), (500, 16)])
def test_the_thresholds_use_all_the_errors_that_the_bound_allows(images, allowed):
    sample = sample_of(1, images, images, gap=0.5)
    assert errors_in(sample, fit_scale([sample], 1, 0.05)) == [allowed, allowed]
    assert fewest_images(0.05) == 59


def test_images_that_fail_a_check_count_as_no_errors_and_stay_in_the_denominator():
    sample = sample_of(2, 500, 500, gap=0.3, failed=0.7)
    assert errors_in(sample, fit_scale([sample], 1, 0.05)) == [16, 16]


def test_a_big_easy_set_does_not_hide_a_small_hard_one():
    easy, hard = sample_of(3, 3000, 3000, gap=4), sample_of(4, 100, 100, gap=0.3)
    both = ScoredImages(
        *map(np.concatenate, zip(easy, hard._replace(sets=hard.sets + 1), strict=True))
    )
    assert max(errors_in(hard, fit_scale([both], 1, 0.05))) < 10


def test_classes_that_never_overlap_get_a_finite_slope_and_two_answers():
    scale = fit_scale([sample_of(5, 60, 60, gap=50)], 1, 0.05)
    assert (scale.real_below, scale.fake_above) == (0.5, 0.5)
    assert probability_of(50 * scale.slope + scale.offset) == pytest.approx(61 / 62, abs=0.005)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_set(tmp_path_factory.mktemp("data"), 20, 20)


@pytest.fixture(scope="module")
def trained(root, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    options = {"image_size": 16, "patch_power": 1, "channels": 8, "batch_size": 10, "lr": 3e-3}
    train(folder, train_root=root, epochs=2, augment=False, device="cpu", num_workers=0, **options)
    return folder / "model_latest.safetensors"


def test_eval_finds_what_calibrate_promised(root, trained, tmp_path):
    model, output, chain = load(trained), tmp_path / "new.safetensors", "downsample:0.75,jpeg:90"
    before = evaluate(model, root, scoring=HERE).mean
    result = calibrate(model, root, output=output, draws=6, degrade=[chain], **QUICK)
    stored = load(output)
    assert (stored.calibration, stored.config) == (model.calibration, model.config)
    assert [scale.draws for scale in result.calibration.scales] == [1, 2, 4, 6]
    assert list(result.conditions) == ["as stored", chain]
    for degrade, promised in zip((None, chain), result.conditions.values(), strict=True):
        assert evaluate(stored, root, scoring=replace(HERE, degrade=degrade)).pooled == promised
        assert max(promised.r_wrong, promised.f_wrong) <= 0.05
    assert result.conditions["as stored"].decided > 0
    stored.config = replace(stored.config, draws=1)
    single = evaluate(stored, root, scoring=replace(HERE, degrade=chain)).pooled
    assert max(single.r_wrong, single.f_wrong) <= 0.05
    assert evaluate(stored, root, scoring=HERE).mean.auc == before.auc
    assert calibrate(stored, root, draws=6, degrade=chain, **QUICK) == result


def test_the_command_replaces_only_its_own_output_and_names_bad_files(trained, tmp_path):
    write_bad_files((root := write_set(tmp_path / "data", 20, 20)) / "0_real")
    save(lively_model(16), other := tmp_path / "other.safetensors")

    def run(output):
        words = f"calibrate --data-root {root} --weights {trained} --output {output} --draws 2"
        flags = "--max-error 0.2 --unchecked small --degrade jpeg --degrade jpeg:95 --num-workers 0"
        return CliRunner().invoke(app, f"{words} {flags}".split(), catch_exceptions=False)

    for _ in range(2):
        result = run(tmp_path / "new.safetensors")
        assert (result.exit_code, result.stderr.count("empty.jpg")) == (1, 1)
    assert [line.split()[0] for line in result.stdout.splitlines()[1:]] == [
        "condition",
        "as",
        "jpeg:95",
    ]
    assert load(tmp_path / "new.safetensors").judge().scale.draws == 2
    assert "not a calibrated checkpoint" in run(other).stderr


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_error": 0.05}, "too few usable real images, 20.* takes 59"),
        ({"degrade": "downsample:0.1"}, "downsample:0.1: too few usable real images, 0"),
        ({"unchecked": ()}, "only 0 real images pass.*--unchecked small"),
        ({"scoring": Scoring(degrade="jpeg")}, "degrade must be left out"),
        ({}, "no higher than the real images"),
    ],
)
def test_a_refusal_leaves_the_model_and_the_disk_alone(root, trained, tmp_path, changes, message):
    model = load(trained)
    model.head.weight.data.neg_()
    before = with_thresholds(model).calibration
    with pytest.raises(ValueError, match=message):
        calibrate(model, root, output=tmp_path / "m.safetensors", draws=2, **QUICK | changes)
    assert (model.calibration, model.config.draws, [*tmp_path.iterdir()]) == (before, 1, [])


def test_a_calibration_survives_what_keeps_the_scores():
    model = with_thresholds(lively_model(16))
    model.config = replace(model.config, draws=7)
    for change in (lambda m: m.train(), lambda m: m.double(), lambda m: m.half().float()):
        assert change(copy.deepcopy(model)).calibration == model.calibration is not None


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.head.bias.data.add_(1e-6),
        lambda m: m.train()(torch.rand(2, 2, 3, 16, 16)),
        lambda m: m.load_state_dict(lively_model(16).state_dict()),
        lambda m: setattr(m, "config", replace(m.config, count=200)),
    ],
)
def test_and_is_dropped_by_what_does_not(tmp_path, change):
    change(model := with_thresholds(lively_model(16)))
    save(model, tmp_path / "m.safetensors")
    assert model.calibration is load(tmp_path / "m.safetensors").calibration is None
    with pytest.warns(UserWarning, match="it has other (weights|patch settings).*not used"):
        assert model.judge().scale is None


class Mirrored(S2FNet):
    def features(self, views):
        return super().features(views.flip(4))


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda m: m.set_submodule("stages.0.2", nn.SiLU()), "stages.0.2 is a SiLU, not a ReLU"),
        (lambda m: m.set_submodule("poor_stem.2", nn.Identity()), "poor_stem.2 is a Identity"),
        (lambda m: m.stages[3].append(nn.Tanh()), "stages.3 has 7 layers"),
        (lambda m: setattr(m, "head", nn.Sequential(m.head, nn.Tanh())), "head is a Sequential"),
        (lambda m: setattr(m.stages[0][0], "padding_mode", "reflect"), "padding_mode"),
        (lambda m: setattr(m.rich_stem[1], "eps", 0.1), "eps is 0.1"),
        (lambda m: setattr(m, "std", (1, 1, 1)), "std was changed"),
        (lambda m: setattr(m, "__class__", Mirrored), "another features"),
        (lambda m: setattr(m, "transform", m.transform), "transform was replaced"),
        (lambda m: setattr(m.stages[0][2], "forward", torch.tanh), "changes its result"),
        (lambda m: m.head.register_forward_hook(lambda *a: -a[2]), "changes its result"),
    ],
)
def test_an_edit_drops_it_aloud_though_the_weights_stay(edit, cause):
    edit(model := load())
    assert model.calibration is None
    with pytest.warns(UserWarning, match=f"{cause}.*thresholds are not used") as caught:
        (verdict,) = model.verdicts(photograph().crop((0, 0, 64, 64)))
    assert verdict.prediction != "unsure"
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.filterwarnings("error:the model has changed")
@pytest.mark.parametrize(
    "change",
    [
        fuse,
        nn.SyncBatchNorm.convert_sync_batchnorm,
        lambda m: m.to(memory_format=torch.channels_last),
        lambda m: m.set_submodule("stages.0.2", nn.ReLU()),
        lambda m: m.set_submodule("stages.1", ConvStack(*m.stages[1])),
        lambda m: m.set_submodule("stages.1", torch.compile(m.stages[1], backend="eager")),
        lambda m: m.high.register_forward_hook(lambda *_: None),
    ],
)
def test_an_edit_that_keeps_the_scores_keeps_it(change):
    change(model := load(fused=False))
    assert model.judge().scale == load().judge().scale is not None


def test_an_edited_model_can_be_calibrated_as_it_is():
    model = lively_model(16)
    model.stages[0][2] = nn.LeakyReLU(0.1)
    hook = model.head.register_forward_hook(lambda *a: -a[2])
    assert with_thresholds(model).calibration is not None
    hook.remove()
    assert model.calibration is None
    model = pickle.loads(pickle.dumps(with_thresholds(model)))
    assert model.calibration is not None
    model.stages[0][2].negative_slope = 0.2
    assert model.calibration is None


@pytest.mark.parametrize("given_as", ["pretrained", "model"])
def test_training_drops_it(root, tmp_path, given_as):
    save(model := with_thresholds(lively_model(16, draws=2)), path := tmp_path / "m.safetensors")
    start = {given_as: path if given_as == "pretrained" else model}
    train(tmp_path / "run", train_root=root, epochs=1, device="cpu", num_workers=0, **start)
    tuned = load(tmp_path / "run/model_latest.safetensors")
    assert (tuned.calibration, tuned.config.draws) == (None, 2)


def test_fewer_draws_take_the_scale_that_was_fitted_for_them():
    calibration = Calibration(tuple(Scale(n, 1, 0, 0.5, 0.5) for n in (1, 2, 4, 6)), 0.05)
    assert [calibration.scale_for(n).draws for n in (1, 3, 5, 6, 99)] == [1, 2, 4, 6, 6]


@pytest.mark.parametrize(
    ("old", "new"),
    [("2.0", "-2.0"), ("2.0", "NaN"), ("0.3", "0.6"), ("0.8", "0.4"), ("[]}", '["x"]}'), ("{", "")],
)
def test_a_calibration_that_makes_no_sense_is_refused(old, new):
    text = Calibration((Scale(1, 2.0, 0, 0.3, 0.8),), 0.05).as_text()
    with pytest.raises(ValueError, match="its calibration cannot be read"):
        Calibration.from_text(text.replace(old, new))

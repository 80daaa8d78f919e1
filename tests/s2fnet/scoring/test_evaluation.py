import os
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from s2f_kernels.precision import allows_tf32
from s2fnet import Scoring, evaluate, load, predict_files
from s2fnet.data.datasets.folders import find_images
from s2fnet.runtime.text import name_cell, path_cell, printable
from s2fnet.scoring.metrics import average, measure
from s2fnet.scoring.scorer import Scorer
from tests.s2fnet.pictures import (
    Recorder,
    lively_model,
    read_csv,
    write_bad_files,
    write_image,
    write_set,
)

HERE = Scoring(num_workers=0)


@pytest.fixture
def model():
    return lively_model(64)


def test_patchcraft_gives_the_published_table(test_data):
    result = evaluate(load(test_data / "golden/patchcraft.pth"), test_data / "images/test")
    found = {
        name: (m.real + m.fake, *(round(v, 4) for v in m.fractions))
        for name, m in result.sets.items()
    }
    assert found == {
        "cyclegan": (24, 0.7917, 0.9245, 1.0, 0.5833),
        "flux": (4, 0.75, 0.8333, 0.5, 1.0),
        "ldm": (24, 0.875, 0.9076, 0.75, 1.0),
        "sd1": (16, 0.5, 0.4796, 0.5, 0.5),
    }


def test_a_score_depends_on_no_batch_order_or_worker(model, tmp_path):
    paths = find_images(write_set(tmp_path, 4, 3))

    def logits(batch_size, workers, step):
        scoring = Scoring(batch_size=batch_size, num_workers=workers)
        batches = Scorer(model, scoring).score(paths, order=np.arange(7)[::step])
        return torch.cat([batch.data for batch in batches]).tolist()[::step]

    alone = logits(1, 0, 1)
    assert len(set(alone)) == 7
    assert alone == logits(3, 2, -1) == logits(8, 1, 1)
    assert torch.tensor(alone).sigmoid().tolist() == pytest.approx(model.predict(paths).tolist())


def test_scoring_is_as_in_eval_mode_without_tf32_and_changes_neither(model, tmp_path):
    def state(called=model):
        return called.training, allows_tf32(), torch.is_grad_enabled()

    seen = []
    model.train().register_forward_hook(lambda called, *_: seen.append(state(called)))
    path, before = write_image(tmp_path / "a.png"), state()
    for precision in ("fp32", "tf32"):
        for _ in predict_files(model, path, scoring=Scoring(precision=precision)):
            assert state() == before
    assert seen == [(False, False, False), (False, True, False)]


def test_results_reach_the_file_as_they_come(model, tmp_path):
    scoring, output = Scoring(batch_size=2, num_workers=0), tmp_path / "new/out.csv"
    first = next(
        results := predict_files(model, write_set(tmp_path / "in"), output=output, scoring=scoring)
    )
    header, row, _ = read_csv(output)
    assert header == ["image", "fake_probability", "prediction"]
    assert row == [first.image, f"{first.fake_probability:.6f}", first.prediction]
    assert len(list(results)) == 7


def test_an_image_at_the_threshold_is_fake(model, tmp_path):
    path = write_image(tmp_path / "a.png")
    p = next(predict_files(model, path)).fake_probability
    verdicts = [next(predict_files(model, path, threshold=t)).prediction for t in (p, p + 1e-12)]
    assert verdicts == ["fake", "real"]


def test_an_output_that_is_not_finite_is_no_score(model, tmp_path):
    model.head.bias.data.fill_(torch.nan)
    with pytest.raises(FloatingPointError, match=r"a\.png is not finite"):
        list(predict_files(model, write_image(tmp_path / "a.png")))


@pytest.mark.parametrize("workers", [0, 2])
def test_bad_files_are_named_counted_and_never_scored(model, tmp_path, workers):
    root, monitor = write_set(tmp_path / "gan"), Recorder()
    causes = write_bad_files(root / "0_real")
    scoring = Scoring(batch_size=2, num_workers=workers)  # two batches hold nothing else
    result = evaluate(model, root, output=tmp_path / "rows.csv", scoring=scoring, monitor=monitor)
    assert result.sets["gan"][:3] == (4, 4, 4)
    assert len(read_csv(tmp_path / "rows.csv")) == 1 + 8
    assert len(monitor.skipped) == 4
    for path, cause in monitor.skipped:
        assert causes[Path(path).name] in cause


def test_the_csv_files_and_a_set_with_one_class(model, tmp_path):
    write_set(tmp_path / "in/both", 3, 1)
    write_set(tmp_path / "in/=fakes", 0, 2)
    write_bad_files(tmp_path / "in/lost/0_real")
    files, monitor = {name: tmp_path / f"{name}.csv" for name in ("output", "summary")}, Recorder()
    result = evaluate(
        model, tmp_path / "in", **files, name="@me", threshold=0, scoring=HERE, monitor=monitor
    )
    both = ["0.250000", f"{result.sets['both'].ap:.6f}", "0.000000", "1.000000"]
    assert read_csv(files["summary"]) == [
        ["'@me model testing on..."],
        ["testset", "accuracy", "avg precision", "r_acc", "f_acc"],
        ["'=fakes", "1.000000", "", "", "1.000000"],
        ["both", *both],
        ["lost", "", "", "", ""],
        ["avg", *both],
    ]
    header, *rows = read_csv(files["output"])
    assert header == ["testset", "image", "label", "fake_probability", "prediction", "correct"]
    assert [rows[2][i] for i in (0, 1, 2, 4, 5)] == [
        "both",
        str(tmp_path / "in/both/0_real/00.png"),
        "real",
        "fake",
        "0",
    ]
    assert [warning.split()[0] for warning in monitor.warnings] == ["=fakes", "lost"]


def test_classes_that_differ_in_format_are_pointed_out(model, tmp_path):
    write_set(tmp_path / "fair")
    write_image(write_set(tmp_path / "biased", 0, 2) / "0_real/a.png", file_format="JPEG")
    evaluate(model, tmp_path, scoring=HERE, monitor=(monitor := Recorder()))
    (warning,) = monitor.warnings
    assert warning.startswith(
        "biased: the classes differ in file format (real: 100% JPEG; fake: 100% PNG)"
    )


def test_degrading_comes_before_the_patches(model, tmp_path):
    path, small = write_image(tmp_path / "a.png"), write_image(tmp_path / "b.png", size=(12, 12))
    scorings = [Scoring(degrade=name) for name in (None, "jpeg", "blur", "downsample")]
    assert (
        len({next(predict_files(model, path, scoring=s)).fake_probability for s in scorings}) == 4
    )
    assert not list(predict_files(model, small, scoring=scorings[-1]))


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(-30, 30)), max_size=300))
def test_auc_and_detection_rates_follow_their_definitions(pairs):
    labels, logits = map(np.array, zip(*pairs, (0, 0), (1, 1), strict=True))
    m, real, fake = measure(labels, logits.astype(float)), logits[labels == 0], logits[labels == 1]
    assert m.auc == pytest.approx((np.sign(fake[:, None] - real).mean() + 1) / 2)
    for rate, allowed in ((m.tpr_at_1, 0.01), (m.tpr_at_5, 0.05)):
        cuts = [cut for cut in range(-30, 32) if (real >= cut).mean() <= allowed]
        assert rate == pytest.approx((fake >= min(cuts)).mean())


def test_the_detection_rate_allows_exactly_its_false_alarms():
    m = measure(np.repeat([0, 1], [100, 4]), np.array([*range(100), 99.5, 98.5, 94.5, 93.5]))
    assert (m.tpr_at_1, m.tpr_at_5) == (0.5, 0.75)


def test_shared_real_images_are_scored_once_and_count_with_every_set(model, tmp_path):
    for seed, name in enumerate(["coco"] * 3 + ["gan", "sd", "sd"]):
        write_image(tmp_path / f"in/{name}/{seed}.png", seed)
    (tmp_path / "apart").mkdir()
    for name, target in (("real", "coco"), ("fake", "sd")):
        (tmp_path / "apart" / name).symlink_to(tmp_path / "in" / target)
    output, real = tmp_path / "rows.csv", tmp_path / "in/coco"
    result = evaluate(model, tmp_path / "in", real=real, output=output, scoring=HERE)
    assert result.sets["sd"] == evaluate(model, tmp_path / "apart", scoring=HERE).mean
    assert [metrics[:2] for _, metrics in result.rows()] == [(3, 1), (3, 2), (3, 3)]
    assert [row[0] for row in read_csv(output)[1:]] == ["gan", "sd", "sd", "coco", "coco", "coco"]


def test_ap_ranks_logits_whose_probabilities_tie():
    assert measure(np.array([0, 1]), np.array([50.0, 60.0])).ap == 1


@given(st.lists(st.tuples(st.integers(0, 1), st.floats(-9, 9) | st.just(np.nan)), min_size=1))
def test_metrics_add_up(pairs):
    labels, logits = map(np.array, zip(*pairs, strict=True))
    m = measure(labels, logits)
    assert m.real + m.fake + m.skipped == len(pairs)
    right = (m.r_acc or 0) * m.real + (m.f_acc or 0) * m.fake
    assert (m.accuracy or 0) * (m.real + m.fake) == pytest.approx(right)
    assert (m.ap is not None) == m.has_both_classes
    assert average([m, m], m) == m


@given(st.text("=+-@\t\r[a\x1b", min_size=1) | st.binary(min_size=1).map(os.fsdecode))
def test_names_stay_text(name):
    assert not path_cell(name).startswith(tuple("=+-@\t\r"))
    assert not name_cell(name).startswith(tuple("=+-@\t\r"))
    assert Path(path_cell(name)) == Path(name)
    assert min(printable(name).encode()) >= ord(" ")

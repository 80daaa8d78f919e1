"""A score is the mean logit of several draws of patches."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from s2f_kernels import reference, sample_origins
from s2f_kernels.nn import Smash
from s2fnet import ModelConfig, Scoring, evaluate, explain, load, predict_files, read_image, train
from s2fnet.data.datasets.folders import find_images
from s2fnet.data.loading.batch import Batch, drawn_views
from s2fnet.models import inference
from s2fnet.scoring.scorer import Scorer
from s2fnet.verdicts.calibration import Calibration, Scale
from tests.backends import REAL, on
from tests.s2fnet.pictures import lively_model, noise, write_image, write_set


@given(st.integers(1, 9), st.integers(0, 2**32 - 1), st.integers(1, 2), st.booleans())
def test_draws_go_on_where_the_single_one_ends(draws, seed, grid, descending):
    pixels = torch.from_numpy(noise(seed)).permute(2, 0, 1)
    single = Smash(8, grid, 9, descending, seed)
    views = drawn_views(single, draws, pixels)
    assert torch.equal(views[0], single(pixels))
    last = sample_origins(40, 48, 9 * draws, 8, seed)[None, -9:]
    assert torch.equal(views[-1], reference.smash(pixels[None], last, 8, grid, descending)[0])


@on(REAL)
def test_a_score_is_the_mean_logit(tmp_path, device):
    model = lively_model(16, grid=2, draws=5).to(device)
    path = write_image(tmp_path / "a.png")
    logits = model(drawn_views(model.transform(25), 5, read_image(path)).to(device))
    assert logits.std() > 1e-3
    expected = pytest.approx(logits.mean().sigmoid().item(), abs=1e-4)
    assert model.predict(path).item() == expected
    assert next(predict_files(model, path)).fake_probability == expected


@pytest.mark.filterwarnings("error:the model has changed")
def test_the_functions_take_draws_and_leave_the_model_its_own(tmp_path):
    model, root = lively_model(16, grid=2, draws=2), write_set(tmp_path / "data")
    scales = (Scale(1, 1, 0, 0.5, 0.5), Scale(4, 3, 1, 0.5, 0.5))
    model.calibration = Calibration(scales, 0.05)

    def results(**draws):
        here, output = Scoring(num_workers=0), tmp_path / "rows.jsonl"
        evaluate(model, root, output=output, scoring=here, **draws)
        explanation = explain(model, root / "0_real/00.png", **draws)
        predictions = [*predict_files(model, root, scoring=here, **draws)]
        return predictions, output.read_text(), explanation.verdict, explanation.heat.tolist()

    own, asked = results(), results(draws=5)
    assert model.config.draws == 2
    model.config = replace(model.config, draws=5)
    assert asked == results()
    assert all(one != other for one, other in zip(own, asked, strict=True))


@pytest.mark.parametrize(
    ("draws", "transform", "message"),
    [
        (0, None, "a positive"),
        (2000, None, "at most 1024"),
        (2, Smash(8, 2, 8), "1 with a transform"),
    ],
)
def test_draws_that_cannot_be_had_are_refused(tmp_path, draws, transform, message):
    with pytest.raises(ValueError, match=f"draws must be {message}"):
        evaluate(lively_model(16), tmp_path, draws=draws, scoring=Scoring(transform=transform))


def test_it_depends_on_no_batch_worker_or_pass(tmp_path, monkeypatch):
    model, paths = lively_model(16, grid=2, draws=11), find_images(write_set(tmp_path, 4, 3))

    def logits(batch_size, workers, per_pass):
        monkeypatch.setattr(inference, "_CPU_PASS", per_pass * 16**2)
        batches = Scorer(model, Scoring(batch_size=batch_size, num_workers=workers)).score(paths)
        return torch.cat([batch.data for batch in batches]).tolist()

    assert logits(1, 0, 1) == logits(3, 2, 7) == logits(8, 0, 64)


def test_more_draws_make_the_seed_matter_less():
    model = lively_model(16, grid=2)

    def spread(draws):
        model.config = replace(model.config, draws=draws)
        return np.std([model.predict(noise(0, 99, 99), seed).item() for seed in range(12)])

    assert spread(64) < spread(1) / 3


@given(st.sampled_from([8, 64, 256, 1024]), st.integers(2, 5000), st.integers(1, 10**6))
def test_a_batch_of_draws_takes_at_most_100_mb(size, draws, wanted):
    if draws > min(1024, 2**24 // size**2):
        with pytest.raises(ValueError, match="draws must be at most"):
            ModelConfig(size=size, draws=draws)
        return
    images = ModelConfig(size=size, draws=draws).images_per_batch(wanted)
    assert 1 <= images <= wanted
    assert images * draws * 2 * 3 * size**2 <= 101e6


def test_a_pass_of_the_model_is_bounded_too():
    model, sizes = lively_model(64, channels=8, draws=50), []
    model.register_forward_pre_hook(lambda _, views: sizes.append(len(views[0])))
    model.predict([noise(), noise(1)])
    assert sizes == [64, 36]


def test_padding_for_a_gpu_gives_passes_of_one_size_and_the_same_scores(monkeypatch):
    monkeypatch.setattr(inference, "_CPU_PASS", 4 * 16**2)
    model, sizes = lively_model(16), []
    model.register_forward_pre_hook(lambda _, views: sizes.append(len(views[0])))
    batch = Batch(torch.randint(256, (2, 3, 2, 3, 16, 16), dtype=torch.uint8), [0, 1])
    plain, padded = (next(inference.infer(model, [batch], str, pad_to=n, draws=3)) for n in (0, 8))
    assert (sizes, plain.data.tolist()) == ([4, 2, 4, 4], padded.data.tolist())


def test_a_run_keeps_its_draws_and_validates_with_them(tmp_path):
    root = write_set(tmp_path / "data")
    options = {"train_root": root, "val_root": root, "device": "cpu", "num_workers": 0}
    (row,) = train(tmp_path / "run", epochs=1, image_size=16, draws=3, **options)
    model = load(tmp_path / "run/model_latest.safetensors")
    assert model.config.draws == load(tmp_path / "run/training_state.pt").config.draws == 3
    labels = torch.arange(8).ge(4).float()
    loss = torch.nn.functional.binary_cross_entropy(model.predict(find_images(root)), labels)
    assert row["val_loss"] == pytest.approx(loss.item(), abs=1e-5)

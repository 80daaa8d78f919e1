from dataclasses import FrozenInstanceError, asdict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from s2fnet import ModelConfig, PatchCraft, S2FNet
from s2fnet.models.config import ModelFlags
from s2fnet.models.networks import build
from tests.agreement import assert_same_state


def test_a_config_is_frozen_and_makes_its_model_again():
    model = S2FNet("release", np.int64(3), 20, "high", channels=6, count=40)
    expected = ModelConfig(
        variant="release", groups=3, lfa="high", channels=6, size=20, grid=4, count=40
    )
    assert model.config == S2FNet(**asdict(model.config)).config == expected
    assert (model.variant, model.groups, model.size, model.lfa) == ("release", 3, 20, "high")
    assert type(model.config.groups) is int
    assert model.features(model.transform()(torch.rand(3, 9, 9))[None]).shape == (1, 6)
    with pytest.raises(FrozenInstanceError):
        model.config.size = 64


@pytest.mark.parametrize("variant", ["paper", "release"])
def test_a_seed_gives_the_weights_that_torch_s_generator_would(variant):
    torch.manual_seed(7)
    model = S2FNet(variant, size=16)
    assert_same_state(build(model.config, seed=7), model)


@given(st.integers(1, 600))
def test_every_size_makes_a_mosaic_or_names_some_that_do(size):
    if size % 2 == 0:
        assert PatchCraft(size).config.grid > 1
        return
    for make in (
        PatchCraft,
        lambda n: S2FNet(size=n),
        lambda n: ModelFlags(image_size=n).new_config(),
    ):
        with pytest.raises(ValueError, match=rf"use (\d+ or )?{size + -size % 8} for"):
            make(size)
    assert ModelFlags(image_size=size, patch_power=0).new_config().patch == size


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("variant", "patchcraft"),
        ("lfa", "all"),
        ("groups", 5),
        ("channels", 0),
        ("size", 64.0),
        ("grid", 0),
        ("count", 127),
    ],
)
def test_an_impossible_argument_is_named(name, value):
    with pytest.raises(ValueError, match=f"^{name} must"):
        S2FNet(**{name: value})


def test_patch_flags_change_only_what_they_name():
    config = PatchCraft().config
    for flags, expected in (
        ({"region_quantile": 0.25}, (32, 8, 256)),
        ({}, (32, 8, 256)),
        ({"patch_power": 2}, (64, 4, 64)),
        ({"image_size": 128, "region_quantile": 1}, (32, 4, 32)),
    ):
        config = ModelFlags(**flags).applied_to(config)
        assert (config.patch, config.grid, config.count) == expected


@given(st.integers(1, 9), st.integers(0, 3), st.integers(0, 500))
def test_the_flags_of_a_config_give_it_back(patch, power, more):
    grid = 2**power
    config = ModelConfig(size=patch * grid, grid=grid, count=2 * grid**2 + more, channels=16)
    flags = ModelFlags(**ModelFlags.of(config))
    assert flags.new_config() == flags.applied_to(config) == config


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("image_size", 128),
        ("channels", 16),
        ("patch_power", 7),
        ("patch_power", -1),
        ("region_quantile", 0),
        ("region_quantile", np.nan),
    ],
)
def test_flags_that_trained_weights_cannot_follow_are_named(name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        ModelFlags(**{name: value}).applied_to(ModelConfig(size=64))

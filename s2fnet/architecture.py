"""The model that a recipe asks for, and the description that rebuilds it in a resumed run."""

import math
from typing import Any

import torch

from s2fnet.checkpoint import load
from s2fnet.model import Detector, PatchCraft, Patches, S2FNet
from s2fnet.patches import set_patches
from s2fnet.settings import Recipe, require


def patch_flags(architecture: dict[str, Any]) -> dict[str, Any]:
    patch, grid, count = architecture["patches"]
    quantile = grid**2 / count
    return {"image_size": patch * grid, "patch_power": math.log2(grid), "region_quantile": quantile}


def describe(model: Detector) -> dict[str, Any]:
    options = {name: getattr(model, name, None) for name in ("variant", "groups", "lfa")}
    return {**options, "patches": list(model.patches)}


def empty_model(architecture: dict[str, Any]) -> Detector:
    options = dict(architecture)
    patches = Patches(*options.pop("patches"))
    size = patches.patch * patches.grid
    model = S2FNet(size=size, **options) if options["variant"] else PatchCraft(size)
    model.patches = patches
    return model


def new_model(recipe: Recipe) -> Detector:
    options = {"variant": recipe.variant, "groups": recipe.groups, "lfa": recipe.lfa}
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if recipe.pretrained:
        model = load(recipe.pretrained)
        for name, value in given.items():
            held = getattr(model, name, None)
            require(value == held, name, f"left out, since {recipe.pretrained} has {held}", value)
    else:
        if recipe.image_size is not None:
            given["size"] = recipe.image_size
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(recipe.seed)
            model = S2FNet(**given)
    set_patches(model, recipe.image_size, recipe.patch_power, recipe.region_quantile)
    return model

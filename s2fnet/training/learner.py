"""The model of a run: one that the recipe describes, or a user's own module."""

from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from torch import nn

from s2f_kernels.modules import uncompiled, unparallel
from s2fnet.checkpoints import edit_of, load, save, save_bare
from s2fnet.checkpoints.formats import config_from
from s2fnet.data.loading.batch import Transform
from s2fnet.models.config import ModelConfig, ModelFlags
from s2fnet.models.detector import Detector
from s2fnet.models.networks import build
from s2fnet.runtime.errors import InputError, require
from s2fnet.scoring.files import transform_for
from s2fnet.training.recipe import Recipe


@dataclass
class Learner:
    module: nn.Module
    config: ModelConfig | None  # None if it would not bring the module back
    transform: Transform | None = None

    def save(self, path: Path) -> None:
        (save if self.config else save_bare)(uncompiled(self.module), path)

    def description(self) -> dict[str, Any]:
        """Its part of a training state. `layers` is set where the config alone does not do."""
        model = uncompiled(self.module)
        frozen = [name for name, p in model.named_parameters() if not p.requires_grad]
        kinds = [type(part).__name__ for part in model.modules()]
        is_stock = self.config and not frozen and all(part.training for part in model.modules())
        layers = None if is_stock else [*frozen, *([] if self.config else kinds)]
        return {"config": self.config and asdict(self.config), "layers": layers}


def learner_of(recipe: Recipe, state: dict[str, Any] | None, fused: bool) -> Learner:
    """A resumed run gets its weights later, with the optimiser's state."""
    if state is not None:
        if state["layers"] is not None:
            raise InputError(
                "this run trains a module of your own: resume it from Python, with the same model="
            )
        model = build(config_from(state["config"]), fused)
    elif recipe.pretrained:
        model = load(recipe.pretrained, fused)
        model.config = recipe.applied_to(model.config)
    else:
        model = build(recipe.new_config(), fused, recipe.seed)
    return Learner(model.train(), model.config)


def own_learner(
    model: Any, transform: Transform | None, settings: dict[str, Any], fused: bool
) -> Learner:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    for name in ("pretrained", *(field.name for field in fields(ModelFlags))):
        require(settings.get(name) is None, name, "left out with model=", settings.get(name))
    require(fused, "fused", "left out with model=, and set on the model", fused)
    model = unparallel(model)  # we sum the gradients ourselves
    transform_for(model, transform)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError(f"the model, a {type(model).__name__}, has no parameter to train")
    if not model.training:  # or else a part in eval mode was frozen on purpose
        model.train()
    inner = uncompiled(model)
    if isinstance(inner, Detector) and transform is None and not edit_of(inner):
        return Learner(model, inner.config)
    return Learner(model, None, transform)


def require_same_model(learner: Learner, state: dict[str, Any]) -> None:
    shapes = [
        {key: getattr(value, "shape", None) for key, value in weights.items()}
        for weights in (uncompiled(learner.module).state_dict(), state["trainer"]["model"])
    ]
    if shapes[0] != shapes[1] or any(state[k] != v for k, v in learner.description().items()):
        raise InputError(
            "cannot resume with this model=: its layers, its frozen parts or its use of transform= "
            "differ from the run's"
        )

"""A backbone's starting point: downloaded, read from the user's file or, when asked for, random."""

from typing import Any

import timm
import torch

from fedsmear.configs.schema import BackboneSettings, StudySettings
from fedsmear.errors import UserError
from fedsmear.models.architecture import Architecture
from fedsmear.models.names import timm_name
from fedsmear.models.network import Network, create_backbone
from fedsmear.seeds import derive_seed


def starting_network(backbone: BackboneSettings, study: StudySettings, classes: int) -> Network:
    name = timm_name(backbone.name)
    options: dict[str, Any] = {"pretrained": study.pretrained or backbone.weights is not None}
    if backbone.weights:
        if not backbone.weights.is_file():
            raise UserError(f"The weights file {backbone.weights} does not exist.")
        options["pretrained_cfg_overlay"] = {"file": str(backbone.weights), "custom_load": False}
    with torch.random.fork_rng(devices=[]):
        seed = derive_seed(study.seed, "start", backbone.label)
        torch.manual_seed(seed)
        try:
            model = create_backbone(name, study.image.size, **options)
            if backbone.weights:
                torch.manual_seed(seed)
                _check_all_loaded(model, create_backbone(name, study.image.size))
        except Exception as error:  # the hub, safetensors and torch each raise their own kinds
            raise UserError(_no_weights(backbone, name, error)) from error
        colours = timm.data.resolve_model_data_config(model)
        architecture = Architecture(
            backbone=name,
            stride=backbone.stride,
            classes=classes,
            image=study.image,
            mean=colours["mean"],
            std=colours["std"],
        )
        return Network(architecture, model)


def _check_all_loaded(model: torch.nn.Module, unloaded: torch.nn.Module) -> None:
    """timm leaves a layer that the file lacks at its random start, and says nothing."""
    for (name, value), start in zip(model.named_parameters(), unloaded.parameters(), strict=True):
        if value.ndim > 1 and value.min() < value.max() and torch.equal(value, start):
            raise ValueError(f"it has no {name}")


def _no_weights(backbone: BackboneSettings, name: str, error: Exception) -> str:
    reason = f"{type(error).__name__}: {' '.join(str(error).split())[:120]}"
    if backbone.weights:
        return f"{backbone.weights} does not hold timm weights for {name} ({reason})."
    return (
        f"Could not get pretrained weights for {name} ({reason}).\nGive a file with "
        f"backbones='[{{name:{backbone.name},weights:FILE}}]', or start from random weights with pretrained=false."
    )

"""A backbone's starting point: downloaded, read from the user's file or, when asked for, random."""

from typing import Any

import timm
import torch
from torch.nn import functional

from fedsmear.configs.schema import BackboneSettings, StudySettings
from fedsmear.errors import UserError
from fedsmear.models.architecture import Architecture
from fedsmear.models.names import timm_name
from fedsmear.models.network import Network, create_backbone
from fedsmear.seeds import derive_seed

FEATURE_LENGTH = 5.0  # against the 1 that feeds the bias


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


@torch.no_grad()
def centre_features(network: Network) -> None:
    """Readies the head's inputs for private training, at no cost in privacy.

    Pooled features share one large common part, which would use up every clipped gradient. Made-up images of
    faint blotches show that part well enough to take it out.
    """
    generator, size = torch.Generator().manual_seed(0), network.architecture.image.size
    side = max(2, size // 8)
    grey, tint = (torch.randn(32, channels, side, side, generator=generator) for channels in (1, 3))
    blotches = 0.15 * functional.interpolate(0.8 * grey + 0.5 * tint, size, mode="bicubic") ** 3
    common = network.norm(network.pool(network.feature_map(blotches))).mean(0)
    scale = FEATURE_LENGTH / len(common) ** 0.5
    network.norm.weight.fill_(scale)
    network.norm.bias.copy_(-scale * common)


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

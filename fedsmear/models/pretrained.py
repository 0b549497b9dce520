"""A backbone's starting point: downloaded, read from the user's file or, when asked for, random."""

from pathlib import Path
from typing import Any

import timm
import torch
from torch.nn import functional

from fedsmear.configs.schema import StudySettings
from fedsmear.configs.training import BackboneSettings
from fedsmear.errors import UserError
from fedsmear.models.architecture import Architecture
from fedsmear.models.carried import carried_weights
from fedsmear.models.checkpoints import read_checkpoint, weights_in
from fedsmear.models.names import timm_name
from fedsmear.models.network import Network, create_backbone
from fedsmear.models.own_start import own_network
from fedsmear.plugins import OWN
from fedsmear.seeds import derive_seed

FEATURE_LENGTH = 5.0  # against the 1 that feeds the bias
SMALLEST_PATCH = 4  # a shorter stride is an ordinary convolution's


def starting_network(backbone: BackboneSettings, study: StudySettings, classes: int) -> Network:
    """A backbone's network before any training."""
    if backbone.name.startswith(OWN):
        return own_network(backbone.name, study, classes)
    name = timm_name(backbone.name)
    if backbone.weights and not backbone.weights.is_file():
        raise UserError(f"The weights file {backbone.weights} does not exist.")
    if study.pretrained and not backbone.weights and (file := carried_weights(name)):
        backbone = backbone.model_copy(update={"weights": file})
    seed = derive_seed(study.seed, "start", backbone.label)
    with torch.random.fork_rng(devices=[]):
        model, unloaded = _created(backbone, study.pretrained, study.image.size, seed)
        if (size := _filling_patches(model, study.image.size)) != study.image.size:
            model, unloaded = _created(backbone, study.pretrained, size, seed)
        colours = timm.data.resolve_model_data_config(model)
        architecture = Architecture(
            backbone=name,
            stride=backbone.stride,
            blocks=backbone.blocks,
            frozen=backbone.frozen,
            pool=backbone.pool,
            classes=classes,
            image=study.image,
            mean=colours["mean"],
            std=colours["std"],
            enlarged=None if size == study.image.size else size,
        )
        network = Network(architecture, model)
    if unloaded is not None and (flaw := _flaw(network.backbone, unloaded)):
        raise UserError(_no_weights(backbone, name, flaw))
    return network


def _created(
    backbone: BackboneSettings, pretrained: bool, size: int, seed: int
) -> tuple[torch.nn.Module, torch.nn.Module | None]:
    """The timm model and, if its weights are from a file, the same model without them."""
    name = timm_name(backbone.name)

    def create(**options: Any) -> torch.nn.Module:
        torch.manual_seed(seed)
        return create_backbone(name, size, **options)

    try:
        if not backbone.weights:
            return create(pretrained=pretrained), None
        unloaded = create()
        return create(pretrained=True, pretrained_cfg_overlay=_source(backbone.weights, unloaded)), unloaded
    except Exception as error:  # the hub, safetensors and torch each raise their own kinds
        if isinstance(error, AssertionError) and not (pretrained or backbone.weights):
            raise UserError(f"{name} cannot run on images of {size} pixels. Try image.size=224.") from error
        raise UserError(_no_weights(backbone, name, f"{type(error).__name__}: {error}")) from error


def _filling_patches(model: torch.nn.Module, size: int) -> int:
    """The least side from `size` up that leaves no border, if the backbone begins by cutting out patches."""
    first = next((each for each in model.modules() if isinstance(each, torch.nn.Conv2d)), None)
    if first is None or first.padding != (0, 0) or first.stride[0] < SMALLEST_PATCH:
        return size
    return size + (first.kernel_size[0] - size) % first.stride[0]


def _source(file: Path, model: torch.nn.Module) -> dict[str, Any]:
    """Where timm is to load from. It is given the file itself if the names are another project's, which it may know."""
    weights = weights_in(read_checkpoint(file), model.state_dict())
    return {"state_dict": weights} if weights else {"file": str(file), "custom_load": False}


@torch.no_grad()
def centre_features(network: Network) -> None:
    """Readies the head's inputs for private training, at no cost in privacy.

    Pooled features share one large common part, which would use up every clipped gradient. Made-up images of
    faint blotches show that part well enough to take it out.
    """
    if network.architecture.own:  # it has no layer to do so with
        return
    generator, size = torch.Generator().manual_seed(0), network.architecture.image.size
    side = max(2, size // 8)
    grey, tint = (torch.randn(32, channels, side, side, generator=generator) for channels in (1, 3))
    blotches = 0.15 * functional.interpolate(0.8 * grey + 0.5 * tint, size, mode="bicubic") ** 3
    common = network.norm(network.pool(network.feature_map(blotches))).mean(0)
    scale = FEATURE_LENGTH / len(common) ** 0.5
    network.norm.weight.fill_(scale)
    network.norm.bias.copy_(-scale * common)


def is_centred(network: Network) -> bool:
    """Whether the head's inputs have the length that `centre_features` gives them."""
    return not network.architecture.own and bool(network.norm.weight.norm().sub(FEATURE_LENGTH).abs() < 1e-3)


def _flaw(model: torch.nn.Module, unloaded: torch.nn.Module) -> str | None:
    """timm leaves a layer that the file lacks at its random start, and says nothing."""
    start = dict(unloaded.named_parameters())
    for name, value in model.named_parameters():
        if not value.isfinite().all():
            return f"{name} is not finite"
        if value.ndim > 1 and value.min() < value.max() and torch.equal(value, start[name]):
            return f"it has no {name}"
    return None


def _no_weights(backbone: BackboneSettings, name: str, reason: str) -> str:
    reason = " ".join(reason.split())[:140]
    if backbone.weights:
        return f"{backbone.weights} does not hold timm weights for {name} ({reason})."
    return (
        f"Could not get pretrained weights for {name} ({reason}).\n"
        "Without internet, carry them in with `fedsmear weights`. Or give a file with "
        f"backbones='[{{name:{backbone.name},weights:FILE}}]', or start from random weights with pretrained=false."
    )

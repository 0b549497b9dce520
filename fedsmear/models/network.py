"""A timm backbone with a linear head."""

import math
from contextlib import ExitStack
from itertools import cycle, islice
from typing import Any

import numpy as np
import timm
import torch
from timm.layers import DropPath
from torch import nn
from torch.nn import functional

from fedsmear.errors import UserError
from fedsmear.models.architecture import Architecture
from fedsmear.models.density import above_white, as_input, levelled, nuclei_in, zoomed
from fedsmear.models.names import is_backbone
from fedsmear.models.own import own_parts
from fedsmear.models.weights import FlatModule

# Stain varies by a few percent within a cell; this brings it to the range that pretrained filters expect.
RELATIVE_GAIN = 10.0
EARLY_STRIDE = 4
# The symmetries of a square, as a transposition and the axes to flip. Each is unlike those before it.
TURNS = [
    (False, ()),
    (True, (2, 3)),
    (False, (2, 3)),
    (True, ()),
    (False, (2,)),
    (True, (3,)),
    (False, (3,)),
    (True, (2,)),
]


class Network(FlatModule):
    """A classifier of standardised images. With a stride, the backbone ends where its map has shrunk by that much."""

    backbone: Any
    norm: Any

    def __init__(self, architecture: Architecture, backbone: nn.Module | None = None) -> None:
        super().__init__()
        self.architecture = architecture
        if architecture.own:  # it computes just what the user's module does
            self.backbone, self.head = own_parts(architecture)
            self._stage, self.norm, self.features = None, nn.Identity(), self.head.in_features
            self.eval()
            return
        self.backbone = backbone or create_backbone(architecture.backbone, architecture.input_size)
        self._stage = self._cut(architecture.stride) if architecture.stride else None
        if architecture.blocks and len(self._last_stages()) < 2:
            self._shorten(architecture.blocks)
        if architecture.pool and self._stage is None:
            raise UserError(f"pool:{architecture.pool} needs a map. Give {architecture.backbone} a stride.")
        if architecture.frozen:
            self._freeze(architecture.frozen)
        # Dropout draws from torch's global generator, which labs running side by side would race for.
        for module in self.backbone.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
            elif isinstance(module, DropPath):
                module.drop_prob = 0.0
            elif getattr(module, "drop_rate", 0):
                module.drop_rate = 0.0
        self.eval()
        self.features = width = self._feature_width()
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, architecture.classes)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        self.to(memory_format=torch.channels_last)

    def _cut(self, stride: int) -> int:
        name = self.architecture.backbone
        stages = getattr(self.backbone, "feature_info", [])
        fitting = [index for index, stage in enumerate(stages) if stage["reduction"] <= stride]
        if not fitting or not hasattr(self.backbone, "prune_intermediate_layers"):
            raise UserError(f"{name} cannot be cut at stride {stride}. Use it whole, without @{stride}.")
        last = (self._last_stages() or fitting[-1:])[: self.architecture.blocks][-1]
        self.backbone.prune_intermediate_layers([last])
        return last

    def _last_stages(self) -> list[int]:
        """The stages of a cut backbone that shrinks its map only once. In such a transformer each is one block."""
        strides = [stage["reduction"] for stage in getattr(self.backbone, "feature_info", [])]
        return list(range(len(strides))) if self.architecture.stride and len(set(strides)) == 1 else []

    def _stage_at(self, stride: float) -> nn.Module:
        """The last stage whose map has shrunk by no more than `stride`."""
        names = [each["module"] for each in getattr(self.backbone, "feature_info", []) if each["reduction"] <= stride]
        try:
            return self.backbone.get_submodule(names[-1])
        except (IndexError, AttributeError) as error:
            raise UserError(f"{self.architecture.backbone} has no such stage. Drop blocks and frozen.") from error

    def _shorten(self, blocks: int) -> None:
        stage = self._stage_at(self.architecture.stride or math.inf)
        if not isinstance(row := getattr(stage, "blocks", stage), nn.Sequential):
            raise UserError(f"{self.architecture.backbone}'s last stage cannot be shortened. Drop blocks.")
        del row[blocks:]

    def _freeze(self, stride: int) -> None:
        parameters, within = list(self.backbone.parameters()), set(self._stage_at(stride).parameters())
        for parameter in parameters[
            : max((place + 1 for place, own in enumerate(parameters) if own in within), default=0)
        ]:
            parameter.requires_grad_(False)

    def _feature_width(self) -> int:
        size = self.architecture.image.size
        try:
            with torch.no_grad():
                return self.pool(self.feature_map(self.blank_image())).shape[1]
        except (RuntimeError, AssertionError) as error:
            name = self.architecture.backbone
            raise UserError(f"{name} cannot run on images of {size} pixels. Raise image.size.") from error

    def blank_image(self) -> torch.Tensor:
        """One standardised image of zeros."""
        return torch.zeros(1, 3, self.architecture.image.size, self.architecture.image.size, device=self.device)

    def standardise(self, pixels: np.ndarray) -> torch.Tensor:
        """The network's input (batch, 3, size, size), from uint8 pixels (batch, size, size, 3)."""
        return self.standardise_tensor(torch.tensor(pixels, device=self.device))

    def standardise_tensor(self, pixels: torch.Tensor) -> torch.Tensor:
        """The same from a tensor, as ONNX traces it."""
        images = channels_first(pixels)
        if self.architecture.image.in_density:
            return as_input(levelled(above_white(images), self.architecture.image.colour), self.architecture)
        if self.architecture.image.colour == "relative":
            # A stain or a lamp multiplies each channel, so dividing by the image's own mean removes it.
            # Whole numbers add up exactly, so that ONNX finds the same mean.
            return (images / images.mean((2, 3), keepdim=True).clamp(min=1) - 1) * RELATIVE_GAIN
        mean, std = images.new_tensor([self.architecture.mean, self.architecture.std])[..., None, None]
        return (images / 255 - mean) / std

    def views(self, pixels: torch.Tensor, every_turn: bool = False) -> list[torch.Tensor]:
        """The inputs whose answers a prediction averages: those of `image.views`, or all 8 turns and flips."""
        image = self.architecture.image
        zooms = list(islice(cycle(image.views or [1]), 8 if every_turn else len(image.views) or 1))
        if image.in_density:
            stain = above_white(channels_first(pixels))
            upright = {
                zoom: as_input(levelled(zoomed(stain, zoom), image.colour), self.architecture) for zoom in set(zooms)
            }
        else:
            upright = {1: self.standardise_tensor(pixels)}
        turned = (
            (upright[zoom].transpose(2, 3) if mirrored else upright[zoom], axes)
            for zoom, (mirrored, axes) in zip(zooms, TURNS, strict=False)
        )
        return [view.flip(axes) if axes else view for view, axes in turned]

    def feature_map(self, images: torch.Tensor) -> torch.Tensor:
        """The backbone's last map, or its tokens. With `pool:nuclei` each place is weighted by how much is nucleus."""
        if self.architecture.enlarged:
            images = functional.interpolate(images, self.architecture.enlarged, mode="bilinear")
        images = images.contiguous(memory_format=torch.channels_last)
        if self._stage is None:
            return self.backbone.forward_features(images)
        last = self.backbone.forward_intermediates(
            images, indices=[self._stage], stop_early=True, intermediates_only=True
        )[0]
        if self.architecture.pool != "nuclei":
            return last
        return _evened(last.movedim(1, 3)).movedim(3, 1) * nuclei_in(images.detach(), self.architecture, last.shape[3])

    def pool(self, feature_map: torch.Tensor) -> torch.Tensor:
        """One vector for each image, from its map. With `pool:peaks` the maxima and the means count alike."""
        if self._stage is None:
            return self.backbone.forward_head(feature_map)
        if self.architecture.pool == "peaks":
            return torch.cat([_evened(feature_map.amax((2, 3))), _evened(feature_map.mean((2, 3)))], dim=1)
        if self.architecture.pool or self.architecture.image.in_density:
            return feature_map.mean((2, 3))
        # A parasite covers a few positions of an early map: a mean alone would drown it.
        return torch.cat([feature_map.amax((2, 3)), feature_map.mean((2, 3))], dim=1)

    def classify(self, features: torch.Tensor) -> torch.Tensor:
        """Logits from pooled features, always in float32."""
        with torch.autocast(features.device.type, enabled=False):
            return self.head(self.norm(features.float()))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Logits (batch, classes)."""
        return self.classify(self.pool(self.feature_map(images)))

    @torch.no_grad()
    def embed(self, pixels: np.ndarray) -> np.ndarray:
        """What the head sees, (images, features), from uint8 pixels."""
        return self.norm(self.pool(self.feature_map(self.standardise(pixels)))).cpu().numpy()

    @torch.no_grad()
    def embed_views(self, pixels: np.ndarray) -> np.ndarray:
        """The mean over `image.views` of what the head sees, (images, features), from uint8 pixels."""
        views = self.views(torch.tensor(pixels, device=self.device))
        return torch.stack([self.norm(self.pool(self.feature_map(view))) for view in views]).mean(0).cpu().numpy()

    def pooled_and_early(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """What the head sees and, from the same pass, the first stage's channel means at unit length.

        Training teaches later stages to ignore all but the class, so the first knows best what kind of image it is.
        Where a backbone names no stage, the head's features stand in.
        """
        modules, means = dict(self.backbone.named_modules(remove_duplicate=False)), []
        stride = min(EARLY_STRIDE, self.architecture.stride or EARLY_STRIDE)
        stages = [each for each in getattr(self.backbone, "feature_info", []) if each["module"] in modules]
        first = [each for each in stages if each["reduction"] <= stride][-1:] or stages[:1]

        def note(module: nn.Module, inputs: object, output: object) -> None:
            if isinstance(output, torch.Tensor) and output.ndim > 2:
                in_front = output.ndim == 4 and output.shape[1] == first[0]["num_chs"]
                means.append(output.mean((2, 3)) if in_front else output.flatten(1, -2).mean(1))

        with ExitStack() as hooks:
            for stage in first:
                hooks.enter_context(modules[stage["module"]].register_forward_hook(note))
            pooled = self.norm(self.pool(self.feature_map(images)))
        return pooled, functional.normalize((means or [pooled])[0].float())

    @torch.no_grad()
    def early(self, pixels: np.ndarray) -> np.ndarray:
        """The first view's early features, (images, channels), from uint8 pixels."""
        return self.pooled_and_early(self.views(torch.tensor(pixels, device=self.device))[0])[1].cpu().numpy()

    def module(self) -> nn.Module:
        """The user's own module with these weights, or else the network itself."""
        return self.backbone.whole(self.head) if self.architecture.own else self.eval()

    def head_matrix(self) -> np.ndarray:
        """The head's weights, (classes, features + 1), with the bias last."""
        return torch.column_stack([self.head.weight, self.head.bias]).detach().cpu().numpy()

    def personal_part(self, kind: str | None) -> dict[str, np.ndarray]:
        """Which entries of the flat weights a lab keeps for itself while it trains."""
        layers = (
            [self.norm, self.head]
            if kind == "head"
            else [each for each in self.modules() if isinstance(each, nn.BatchNorm2d)]
        )
        own = {
            tensor.data_ptr() for layer in layers for tensor in layer.state_dict().values() if kind in ("head", "fedbn")
        }
        return {
            name: np.repeat(
                [tensor.data_ptr() in own for tensor in tensors], [tensor.numel() for tensor in tensors]
            ).astype(bool)
            for name, tensors in self._tensors().items()
        }

    def head_places(self) -> np.ndarray:
        """Where the entries of `head_matrix` lie among the flat parameters, which end with the head."""
        classes, size = self.head.out_features, sum(parameter.numel() for parameter in self.parameters())
        weights = np.arange(size - classes - self.head.weight.numel(), size - classes).reshape(classes, -1)
        return np.column_stack([weights, np.arange(size - classes, size)])


def _evened(features: torch.Tensor) -> torch.Tensor:
    """Vectors along the last axis, with a mean of 0 and a variance of 1."""
    return functional.layer_norm(features, [int(features.shape[-1])])  # a number, also when it is traced


def channels_first(pixels: torch.Tensor) -> torch.Tensor:
    """uint8 pixels (batch, height, width, 3) as floats (batch, 3, height, width)."""
    return pixels.permute(0, 3, 1, 2).contiguous().float()


def create_backbone(name: str, size: int, **options: Any) -> nn.Module:
    """A timm model without its classifier, for images of this side."""
    if not is_backbone(name):
        raise UserError(f"There is no backbone {name} here. Upgrade fedsmear, or install the plugin that has it.")
    if getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
        options["img_size"] = size
    return timm.create_model(name, num_classes=0, **options)

"""The detector as our loops see it: a loss on crops, and boxes on a field of any size."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import box_convert

from fedsmear.configs.detect import FIELD_GREY, DetectSettings
from fedsmear.configs.images import AugmentSettings
from fedsmear.fusion.boxes import CLASS, box_classes, is_difficult
from fedsmear.models.architecture import DetectorArchitecture
from fedsmear.models.augment import restain, restain_in_density
from fedsmear.models.detector import yolo
from fedsmear.models.detector.scanning import scan
from fedsmear.models.tracing import Axes
from fedsmear.models.weights import FlatModule
from fedsmear.parasites import NO_STAGE, STAGES

NO_LOSS = -100.0  # a logit that costs nothing where there is no object
LEAST_REACH = 8  # pixels from its middle within which Ultralytics lets places answer for a box, however small
STAGE_GAIN = 3  # on the logits of stages, which start from nothing and would learn too slowly
STAGE_WEIGHT = 0.2  # in the loss. More costs accuracy in finding parasites
SPREAD = {"relative": 32.0, "faint": 32.0, "plain": 64.0}  # roughly a field's deviation, in levels


class Detector(FlatModule):
    """A YOLO model with its input scaling."""

    axes: ClassVar[Axes] = {"pixels": {0: "height", 1: "width"}, "rows": {0: "places"}}
    centre: torch.Tensor
    spread: torch.Tensor

    def __init__(self, architecture: DetectorArchitecture) -> None:
        super().__init__()
        self.architecture, self.yolo = architecture, yolo.build_model(architecture)
        self.register_buffer("centre", torch.tensor([float(FIELD_GREY)]))
        self.register_buffer("spread", torch.tensor([SPREAD[architecture.image.colour]]))
        for block in list(self.yolo.modules()):
            if isinstance(norm := getattr(block, "bn", None), nn.BatchNorm2d):
                norm.momentum = 0.1  # rounds are short, and the statistics must keep up
                if architecture.group_norm:
                    block.bn = nn.GroupNorm(math.gcd(norm.num_features, 4), norm.num_features)
        self.staging = nn.ModuleList()
        for branch in self.yolo.model[-1].cv2 if architecture.stages else ():
            self.staging.append(nn.Conv2d(branch[0].conv.in_channels, len(STAGES), 1))
        for each in self.staging.parameters():  # labels without stages leave it so, and then no stage is ever sure
            nn.init.zeros_(each)
        self._frozen().requires_grad_(False)
        self.to(memory_format=torch.channels_last).eval()
        self._loss: Any = None

    def backbone_layers(self) -> int:
        """How many of the first layers are the backbone."""
        return len(self.yolo.yaml["backbone"])

    def _frozen(self) -> nn.Module:
        return self.yolo.model[: self.backbone_layers() * self.architecture.frozen_backbone]

    def train(self, mode: bool = True) -> Self:
        """Sets the mode, but keeps a frozen backbone in evaluation mode."""
        super().train(mode)
        self._frozen().eval()
        return self

    def knows_stages(self) -> bool:
        """Whether labels have taught it any stage."""
        return any(each.any() for each in self.staging.parameters())

    def trainable(self) -> np.ndarray:
        """A mask over the flat parameters, true where they train."""
        return np.concatenate([np.full(each.numel(), each.requires_grad) for each in self.parameters()])

    def standardise(self, pixels: np.ndarray) -> torch.Tensor:
        """Pixels (images, height, width, 3) as the network's input (images, 3, height, width)."""
        return (self._levels(pixels) - self.centre) / self.spread

    def _levels(self, pixels: np.ndarray) -> torch.Tensor:
        return torch.tensor(pixels, device=self.device).permute(0, 3, 1, 2).contiguous().float()

    def augmented(self, pixels: np.ndarray, settings: AugmentSettings, rng: np.random.Generator) -> torch.Tensor:
        """`standardise` for training crops, each in another stain."""
        if settings.enabled and self.architecture.image.in_density:
            return (restain_in_density(self._levels(pixels), settings, rng) - self.centre) / self.spread
        return restain(self.standardise(pixels), settings, rng)

    def loss(
        self,
        images: torch.Tensor,
        boxes: Sequence[np.ndarray],
        precision: torch.dtype | None = None,
        class_gain: float = DetectSettings().class_gain,
    ) -> Any:
        """Ultralytics' loss. It is normalised over all of `images`, so under DP they must be one unit's.

        To learn stages, each box needs its own in a last column.
        """
        with torch.autocast(self.device.type, precision, enabled=precision is not None):
            output = self.yolo(images.contiguous(memory_format=torch.channels_last))
        raw = output if isinstance(output, dict) else output[1]
        if any(is_difficult(own).any() for own in boxes):
            unsure = _unsure_scores(boxes, raw["feats"], images.shape[-1], self.architecture.classes)
            raw = raw | {"scores": raw["scores"].masked_fill(torch.tensor(unsure, device=self.device), NO_LOSS)}
            boxes = [own[~is_difficult(own)] for own in boxes]
        rows = torch.tensor(np.concatenate(boxes), dtype=torch.float32)
        targets = {
            "batch_idx": torch.tensor(np.repeat(np.arange(len(boxes)), [len(own) for own in boxes])).float(),
            "cls": rows[:, CLASS],
            "bboxes": box_convert(rows[:, :4], "xyxy", "cxcywh") / images.shape[-1],
        }
        if self._loss is None or self._loss.device != self.device:
            self._loss = yolo.loss_for(self.yolo)
        self._loss.hyp.cls, raw = class_gain, raw | {name: raw[name].float() for name in ("boxes", "scores")}
        (answers, box_of, *_), parts, _ = self._loss.get_assigned_targets_and_loss(raw, targets)
        if not self.staging or rows.shape[1] == CLASS + 1:
            return parts.sum()
        stages = pad_sequence(rows[:, -1].split([len(own) for own in boxes]), batch_first=True)
        stages = functional.pad(stages, (0, 1)).long().to(self.device).gather(1, box_of.long())
        stages = stages.where(answers.bool(), NO_STAGE)
        wrong = functional.cross_entropy(self._stages(raw), stages, ignore_index=NO_STAGE, reduction="sum")
        return parts.sum() + STAGE_WEIGHT * wrong / (stages != NO_STAGE).sum().clamp(min=1)

    def _stages(self, raw: dict[str, Any]) -> torch.Tensor:
        """Logits (images, STAGES, places)."""
        maps = (head(own.float()).flatten(2) for head, own in zip(self.staging, raw["feats"], strict=True))
        return STAGE_GAIN * torch.cat([*maps], 2)

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor]:
        """For uint8 pixels (height, width, 3), a row for each place: its box's middle and sides, scores and stages."""
        images = (pixels[None].permute(0, 3, 1, 2).float() - self.centre) / self.spread
        values, raw = self.yolo(images.contiguous(memory_format=torch.channels_last))
        if self.staging:
            values = torch.cat([values, self._stages(raw).softmax(1)], 1)
        return (values[0].t(),)

    def examples(self) -> list[np.ndarray]:
        """Made-up inputs of two sizes, on which its graph is traced and checked."""
        rng = np.random.default_rng(0)
        return [rng.normal(FIELD_GREY, 30, (*sides, 3)).astype(np.uint8) for sides in ((64, 128), (160, 96))]

    def find(self, field: np.ndarray, strict: bool = False, quick: bool = False) -> np.ndarray:
        """The boxes in a field (height, width, 3), as `scan` gives them."""
        self.eval()
        return scan(field, self.architecture, partial(map, self._rows), strict, quick)

    @torch.no_grad()
    def _rows(self, pixels: np.ndarray) -> np.ndarray:
        return self.forward(torch.tensor(pixels, device=self.device))[0].cpu().numpy()


def _unsure_scores(boxes: Sequence[np.ndarray], maps: Sequence[torch.Tensor], size: int, classes: int) -> np.ndarray:
    """(crops, classes, places): where a difficult box lies and no other of its class, so that nothing is taught."""
    sides = [each.shape[-1] for each in maps]
    places = np.concatenate([(np.indices((side, side))[::-1].reshape(2, -1).T + 0.5) * size / side for side in sides])
    covered = np.zeros((2, len(boxes), classes, len(places)), bool)  # by sure boxes, and by difficult ones
    for crop, own in enumerate(boxes):
        middles, halves = (own[:, None, :2] + own[:, None, 2:4]) / 2, (own[:, None, 2:4] - own[:, None, :2]) / 2
        inside = (np.abs(places - middles) < np.maximum(halves, LEAST_REACH)).all(axis=2)
        box, place = np.nonzero(inside)
        covered[is_difficult(own)[box].astype(int), crop, box_classes(own)[box], place] = True
    return covered[1] & ~covered[0]

"""A detector with few enough weights for differential privacy: a linear head that judges proposals."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import torch
from torch import nn

from fedsmear.configs.images import ImageSettings
from fedsmear.fusion.boxes import CLASS, is_difficult, overlaps
from fedsmear.models.architecture import DetectorArchitecture
from fedsmear.models.detector.network import Detector
from fedsmear.models.detector.proposals import INPUTS, KINDS, Proposals, propose, scales_of
from fedsmear.models.detector.scanning import LEAST_SCORE
from fedsmear.models.tracing import Axes
from fedsmear.models.weights import FlatModule

FIRST_SHIFT = -2.0  # a head that weighs classes equally is too ready to call any
LEAST_OVERLAP, OFF_CENTRE = 0.15, 0.35  # of the proposal that stands for a labelled box, whose size may differ much
UNSURE = 0.55  # the overlap with a labelled box from which another proposal is no background


class ProposalHead(FlatModule):
    """Scores each proposal for each class, and last for background."""

    axes: ClassVar[Axes] = {"features": {0: "proposals"}, "logits": {0: "proposals"}, "shifts": {}}
    calibration: torch.Tensor  # (2, classes): what is added to a score's logit, and to the log of a box's side

    def __init__(self, architecture: DetectorArchitecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.matrix = nn.Parameter(torch.zeros(architecture.classes + 1, KINDS * INPUTS))
        self.register_buffer("calibration", torch.tensor([[FIRST_SHIFT], [0]]).repeat(1, architecture.classes))

    @classmethod
    def untrained(cls, classes: int, image: ImageSettings) -> Self:
        """A head of zeros."""
        unused = {"depth": None, "width": None, "group_norm": False, "frozen_backbone": False}
        return cls(
            DetectorArchitecture.model_validate({"backbone": "proposals", "classes": classes, "image": image} | unused)
        )

    def knows_stages(self) -> bool:
        """Never: a class may be named for a stage, but none is learnt beside the classes."""
        return False

    def forward(self, features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Logits (proposals, classes + 1), and the calibration."""
        return features @ self.matrix.T, self.calibration.clone()

    def examples(self) -> list[np.ndarray]:
        """Made-up inputs of two sizes, on which its graph is traced and checked."""
        return np.split(np.random.default_rng(0).normal(0, 0.1, (7, KINDS * INPUTS)).astype(np.float32), [2])

    def logits(self, features: np.ndarray) -> np.ndarray:
        """The logits of `forward`, for arrays."""
        return np.asarray(features @ self.matrix.numpy(force=True).T)

    def scales(self) -> np.ndarray:
        """For each class, the side of its boxes over that of their proposals."""
        return scales_of(self.calibration.numpy(force=True))

    def find(self, field: np.ndarray, strict: bool = False, quick: bool = False) -> np.ndarray:
        """Boxes with scores, as `Detector.find` gives them."""
        return self.boxes(propose(field, self.architecture.image.cell), strict)

    def boxes(self, proposals: Proposals, strict: bool = False, least: float = LEAST_SCORE) -> np.ndarray:
        """The boxes (boxes, 6) that score at least `least`."""
        with np.errstate(all="ignore"):
            logits = self.logits(proposals.features())
        return proposals.scored(logits, self.calibration.numpy(force=True), strict, least)


AnyDetector = Detector | ProposalHead


def build_detector(architecture: DetectorArchitecture) -> AnyDetector:
    """An untrained detector of either kind."""
    return ProposalHead(architecture) if architecture.proposes else Detector(architecture)


@dataclass(frozen=True)
class Examples:
    """One field's proposals, matched to its own labelled boxes."""

    proposals: Proposals
    truth: np.ndarray  # the labelled boxes
    labels: np.ndarray  # of each proposal: a class, the number of classes for background, or -1 to teach nothing
    matched: np.ndarray  # of each proposal that has a class, its row in `truth`

    @classmethod
    def of(cls, proposals: Proposals, truth: np.ndarray, classes: int) -> Self:
        """Each labelled box gives its class to the proposal at its middle that overlaps it most."""
        labels, matched = np.full(len(proposals.kinds), classes), np.full(len(proposals.kinds), -1)
        classless = (np.pad(own[:, :CLASS], [(0, 0), (0, 1)]) for own in (proposals.boxes(), truth))
        ones, others, figures = overlaps(next(classless), next(classless), LEAST_OVERLAP)
        labels[ones[figures >= UNSURE]] = -1
        middles, sides = (truth[:, :2] + truth[:, 2:4]) / 2, truth[:, 2:4] - truth[:, :2]
        central = (np.abs(proposals.places[ones, :2] - middles[others]) <= OFF_CENTRE * sides[others]).all(axis=1)
        best_first = np.flatnonzero(central)[np.argsort(-figures[central], kind="stable")]
        pairs = best_first[np.unique(others[best_first], return_index=True)[1]]
        # A cell may be boxed both as a red cell and as infected. The field's rarer class comes last, and wins.
        _, kind, counts = np.unique(truth[:, CLASS], return_inverse=True, return_counts=True)
        for pair in pairs[np.argsort(-counts[kind[others[pairs]]], kind="stable")]:
            labels[ones[pair]] = -1 if is_difficult(truth)[others[pair]] else truth[others[pair], CLASS]
            matched[ones[pair]] = others[pair]
        return cls(proposals, truth, labels, matched)

    def taught(self) -> tuple[np.ndarray, np.ndarray]:
        """The features and labels of the proposals that teach something."""
        return self.proposals.features()[self.labels >= 0], self.labels[self.labels >= 0]

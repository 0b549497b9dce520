"""The questions of a private study. Each answer is one draw of one release in `budget.releases`."""

from typing import ClassVar, Literal

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from fedsmear.errors import Refusal
from fedsmear.fusion.histograms import scored_classes
from fedsmear.fusion.simplex import grid
from fedsmear.protocol.budget import checkpoints
from fedsmear.protocol.fixed_point import Field, Layout
from fedsmear.protocol.plan import SPLITS, Plan
from fedsmear.protocol.requests import Request, TestedModel, WithWeights

GRID_BITS = 12  # noised sums are rounded to 1/4096 of one unit's greatest influence
NOISED_BINS = 16  # every bin gets its own noise, so there are few
POSITIVE_BINS = 64
BLEND_POINTS = 10
# How a unit's length of 1 is divided in the test round: 0.8 squared and 0.6 squared.
CONFUSION_WEIGHT, HISTOGRAM_WEIGHT = 0.8, 0.6


class Noised(Request):
    release: ClassVar[str]
    bits: ClassVar[int] = 64

    def question(self) -> str:
        """Whatever else the request says, it gets the one stored draw."""
        return self.release

    def shape(self, plan: Plan) -> tuple[int, ...]:
        raise NotImplementedError

    def number(self, plan: Plan) -> int:
        """Which of the release's draws this is."""
        return 0

    def layout(self, plan: Plan) -> Layout:
        return {"sums": Field(self.shape(plan), GRID_BITS, self.bits)}


class NoisedCensus(Noised):
    """A unit adds its class mix, which sums to 1, to the row of its split."""

    kind: Literal["noised_census"] = "noised_census"
    release: ClassVar[str] = "census"

    def shape(self, plan: Plan) -> tuple[int, ...]:
        return (len(SPLITS), len(plan.classes))


class ByRound(Noised, WithWeights):
    round: PositiveInt

    def question(self) -> str:
        return f"{self.release} {self.member} {self.round}"

    def rounds(self, plan: Plan) -> list[int]:
        raise NotImplementedError

    def number(self, plan: Plan) -> int:
        rounds = self.rounds(plan)
        if self.round not in rounds:
            raise Refusal("this round is not in the plan")
        return self.member * len(rounds) + rounds.index(self.round)


class HeadGradient(ByRound):
    """For the head attached, (classes, features + 1) with the bias last, on the features that the lab kept."""

    kind: Literal["head_gradient"] = "head_gradient"
    release: ClassVar[str] = "head"

    def attachment(self, plan: Plan) -> dict[str, tuple[int, ...]]:
        return {"head": self.shape(plan)}

    def rounds(self, plan: Plan) -> list[int]:
        return list(range(1, plan.settings.privacy.head_rounds + 1))

    def shape(self, plan: Plan) -> tuple[int, ...]:
        return (len(plan.classes), plan.backbones[self.member].features + 1)


class NetworkGradient(ByRound):
    """One DP-SGD step's gradient for the weights attached."""

    kind: Literal["network_gradient"] = "network_gradient"
    release: ClassVar[str] = "finetune"
    bits: ClassVar[int] = 32

    def rounds(self, plan: Plan) -> list[int]:
        privacy = plan.settings.privacy
        return list(range(privacy.head_rounds + 1, privacy.head_rounds + privacy.finetune_rounds + 1))

    def shape(self, plan: Plan) -> tuple[int, ...]:
        return (plan.backbones[self.member].parameters,)


class NoisedAccuracy(ByRound):
    """A unit adds the shares of its validation images that the weights attached get wrong and right."""

    kind: Literal["noised_accuracy"] = "noised_accuracy"
    release: ClassVar[str] = "accuracy"

    def rounds(self, plan: Plan) -> list[int]:
        return checkpoints(plan)

    def shape(self, plan: Plan) -> tuple[int, ...]:
        return (2,)


class NoisedReliability(Noised):
    """For each member, wrong and right validation images by confidence."""

    kind: Literal["noised_reliability"] = "noised_reliability"
    release: ClassVar[str] = "reliability"

    def shape(self, plan: Plan) -> tuple[int, ...]:
        return (len(plan.members), 2, NOISED_BINS)


class NoisedBlends(Noised):
    """For each of `blend_grid`, how much more a unit gets right than with equal weights."""

    kind: Literal["noised_blends"] = "noised_blends"
    release: ClassVar[str] = "blends"
    temperatures: tuple[PositiveFloat, ...]

    def shape(self, plan: Plan) -> tuple[int, ...]:
        return (len(blend_grid(plan)),)


class NoisedPositives(Noised):
    """The fused scores of diseased validation images."""

    kind: Literal["noised_positives"] = "noised_positives"
    release: ClassVar[str] = "positives"
    temperatures: tuple[PositiveFloat, ...]
    weights: tuple[float, ...]

    def shape(self, plan: Plan) -> tuple[int, ...]:
        return (POSITIVE_BINS,)


class NoisedTestCounts(Noised):
    """For each model, its confusion matrix and then its score histograms, flattened."""

    kind: Literal["noised_test"] = "noised_test"
    release: ClassVar[str] = "test"
    evaluates: ClassVar[bool] = True
    temperatures: tuple[PositiveFloat, ...]
    models: tuple[TestedModel, ...]

    def shape(self, plan: Plan) -> tuple[int, ...]:
        classes = len(plan.classes)
        return (len(self.models), classes**2 + len(scored_classes(classes, plan.positive)) * 2 * NOISED_BINS)

    def scale(self, plan: Plan) -> np.ndarray:
        """What a count is multiplied by, so that all of one unit's counts have a length of at most 1."""
        classes = len(plan.classes)
        scale = np.full(self.shape(plan)[1], HISTOGRAM_WEIGHT / np.sqrt(len(scored_classes(classes, plan.positive))))
        scale[: classes**2] = CONFUSION_WEIGHT
        return scale / np.sqrt(len(self.models))


def blend_grid(plan: Plan) -> np.ndarray:
    return grid(len(plan.members), BLEND_POINTS)

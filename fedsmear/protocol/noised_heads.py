"""The questions from which heads learn in a private study."""

from typing import ClassVar, Literal

import numpy as np
from pydantic import NonNegativeInt

from fedsmear.heads.fitted import model_from, under
from fedsmear.heads.forest import boosted_classes
from fedsmear.protocol.fixed_point import Arrays
from fedsmear.protocol.noised import ByRound, Noised
from fedsmear.protocol.plan import Plan
from fedsmear.protocol.requests import Shapes

DEPTH = 3
LEAF_CLIP = 0.25
HESSIAN_WEIGHT = 2.0  # a hessian is at most a quarter, and a gradient at most one


class NoisedMoments(Noised):
    """In the row of its class, an image adds 1, its features at unit length, and their squares."""

    kind: Literal["noised_moments"] = "noised_moments"
    release: ClassVar[str] = "moments"
    member: NonNegativeInt

    def question(self) -> str:
        return f"{self.release} {self.member}"

    def number(self, plan: Plan) -> int:
        return self.member

    def shape(self, plan: Plan) -> tuple[int, ...]:
        return (len(plan.classes), 1 + 2 * plan.backbones[self.member].features)

    def scale(self, plan: Plan) -> np.ndarray:
        """How the three share a length of about 1. The means get most, since they carry the classes."""
        features = plan.backbones[self.member].features
        return np.repeat([0.35, 0.8, 0.45 * np.sqrt(features / 3)], [1, features, features])


class LogisticGradient(ByRound):
    kind: Literal["logistic_gradient"] = "logistic_gradient"
    release: ClassVar[str] = "logistic"

    def attachment(self, plan: Plan) -> Shapes:
        return {"head": self.shape(plan)}

    def rounds(self, plan: Plan) -> list[int]:
        return list(range(1, plan.settings.privacy.head_rounds + 1))

    def shape(self, plan: Plan) -> tuple[int, ...]:
        return (len(plan.classes), plan.head_inputs(self.member) + 1)


class LeafSums(ByRound):
    """Gradients and hessians in each leaf of a full tree, whose splits come attached in breadth-first order."""

    kind: Literal["leaf_sums"] = "leaf_sums"
    release: ClassVar[str] = "leaves"
    shapes: Shapes  # of the trees so far

    def attachment(self, plan: Plan) -> Shapes:
        return self.shapes | dict.fromkeys(("features", "thresholds"), (2**DEPTH - 1,))

    def check_attached(self, plan: Plan, attached: Arrays) -> None:
        width, features = plan.head_inputs(self.member), attached["features"]
        model_from("xgboost", under("forest/", attached), width, len(plan.classes))
        if features.dtype != np.int32 or not ((features >= 0) & (features < width)).all():
            raise ValueError("no such input")

    def rounds(self, plan: Plan) -> list[int]:
        return list(range(1, plan.settings.privacy.tree_rounds + 1))

    def shape(self, plan: Plan) -> tuple[int, ...]:
        return (2**DEPTH, 2, len(boosted_classes(len(plan.classes))))

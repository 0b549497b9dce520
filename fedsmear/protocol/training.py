"""The requests that every task shares: the census, and training with and without differential privacy."""

from typing import ClassVar, Literal

from pydantic import NonNegativeInt, PositiveInt

from fedsmear.arrays import Arrays, Shapes
from fedsmear.errors import Refusal
from fedsmear.protocol.fixed_point import Field, Layout
from fedsmear.protocol.part import digest_of
from fedsmear.protocol.plan import Plan
from fedsmear.protocol.request import REAL, Broadcast, ByRound, Noised, Request, WithPrior, WithWeights
from fedsmear.splits import SPLITS
from fedsmear.strategies import strategy_for
from fedsmear.strategies.compression import BITS

FULL_LAB = 100  # training images, from which labs count alike. With far fewer, an update is mostly chance
MOST_IMAGES = 10**7  # in a study. With more, a small lab's part would round to nothing, and hide no other's


class Train(WithWeights, WithPrior):
    """One round from the weights attached. The answer is the change, times the lab's share."""

    kind: Literal["train"] = "train"
    discloses = "a round's change to the model's weights, the training loss and the lab's share of all training images"
    round: PositiveInt
    all_images: PositiveInt

    @classmethod
    def meaning(cls, plan: Plan) -> str:
        """What it discloses, with whatever the strategy adds."""
        name, strategy = plan.settings.strategy.name, strategy_for(plan.settings.strategy)
        extras = [
            "mean gradient" if (name, extra) == ("scaffold", "control") else extra
            for extra in strategy.extra_vectors + strategy.extra_numbers
        ]
        discloses = cls.discloses
        if plan.settings.train.equal_labs:
            discloses = discloses.replace(
                "share of all training images", f"weight, which is full from {FULL_LAB} training images"
            )
        return discloses + f"; for {name} also its {', '.join(extras)}" * bool(extras)

    def is_planned(self, plan: Plan) -> bool:
        return self.all_images <= MOST_IMAGES

    def question(self) -> str:
        """The member and round, whatever weights come with them."""
        return f"train {self.member} {self.round}"

    def attachment(self, plan: Plan) -> Shapes:
        """The weights, and the strategy's own vectors."""
        shapes = super().attachment(plan)
        return shapes | dict.fromkeys(strategy_for(plan.settings.strategy).extra_vectors, shapes["parameters"])

    def layout(self, plan: Plan) -> Layout:
        """The change in weights, thinned if the plan compresses, with the strategy's extras, the share and the loss."""
        backbone, strategy = plan.backbones[self.member], strategy_for(plan.settings.strategy)
        whole, thin = Field((backbone.parameters,), REAL, bits=32), plan.compression(self.member)
        return {
            **dict.fromkeys(strategy.extra_vectors, whole),
            **dict.fromkeys(strategy.extra_numbers, Field((), REAL)),
            "parameters": Field((thin.count,), thin.fraction_bits, BITS) if thin else whole,
            "buffers": Field((backbone.buffers,), REAL),  # a BatchNorm variance can be in the thousands
            "share": Field((), 40),
            "loss": Field((), REAL),
        }


class FrozenWeights(Broadcast):
    """The weights of one model that never change. A lab asks for them on joining, unless it has them."""

    kind: Literal["frozen_weights"] = "frozen_weights"
    member: NonNegativeInt

    def is_planned(self, plan: Plan) -> bool:
        return self.member in plan.parts

    def attachment(self, plan: Plan) -> Shapes:
        return {"frozen": (plan.parts[self.member].frozen,)}

    def check_attached(self, plan: Plan, attached: Arrays) -> None:
        if digest_of(attached["frozen"]) != plan.parts[self.member].digest:
            raise Refusal("the frozen weights are not those of the approved plan")


class CensusRequest(Request):
    """Counts by split, with `patients` and `labs_without_ids` among them."""

    may_stand_alone = True
    images: ClassVar[str]  # the array that counts images


class NoisedCensusRequest(Noised):
    """Noised counts of units, with a row for each split."""

    release, splits, discloses = "census", SPLITS, "how many there are, by split and class"


class GradientRequest(ByRound):
    """One DP-SGD step's gradient for the weights attached."""

    release, splits, discloses, bits = "finetune", ("train",), "gradients of the whole network", 32

    @classmethod
    def meaning(cls, plan: Plan) -> str:
        is_partial = all(backbone.part for backbone in plan.backbones)
        return "gradients of the layers that train" if is_partial else cls.discloses

    @classmethod
    def sample_rate(cls, plan: Plan) -> float:
        return plan.settings.privacy.sample_rate

    def shape(self, plan: Plan) -> tuple[int, ...]:
        return (plan.backbones[self.member].parameters,)


def training_rounds(plan: Plan) -> int:
    """The most rounds of all backbones together, without differential privacy."""
    return plan.settings.train.rounds * len(plan.trained)

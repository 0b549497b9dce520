"""What a lab is willing to release."""

import re
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Literal

from pydantic import Field, PositiveFloat

from fedsmear.client.floor import Floor, most_left_out
from fedsmear.configs.base import Frozen
from fedsmear.configs.heads import KINDS
from fedsmear.configs.privacy import MIN_IMAGES, MIN_PATIENTS
from fedsmear.errors import Refusal
from fedsmear.privacy.filter import DEFAULT_CAP, Budget
from fedsmear.protocol.plan import Plan
from fedsmear.spelling import heading

if TYPE_CHECKING:
    from fedsmear.data.imageset import ImageSet


def _is_among(column: str, patterns: tuple[str, ...]) -> bool:
    """Titles match as they do in a manifest, and only * is special."""
    return any(fnmatchcase(heading(column), re.sub(r"([\[?])", r"[\1]", heading(own))) for own in patterns)


class Policy(Frozen):
    """The `policy` section of a lab's policy.yaml."""

    require_dp: bool = False
    unit: Literal["patient", "image"] = "patient"  # the weakest that is accepted
    cap_epsilon: PositiveFloat = DEFAULT_CAP.epsilon
    cap_delta: PositiveFloat = DEFAULT_CAP.delta
    secure_sums: bool = True
    min_cohort: int = Field(3, ge=2)
    answers_alone: bool = False  # answers that are not summed with other labs'
    shared_noise: bool = False  # which trusts other labs to add their parts
    min_colluders: int = Field(1, ge=0)  # that shared noise must allow for
    min_images: int = Field(MIN_IMAGES, ge=0)  # behind one update without DP
    min_patients: int = Field(MIN_PATIENTS, ge=0)
    blur: bool = True  # so that totals cannot be subtracted
    tasks: tuple[Literal["train", "evaluate"], ...] = ("train", "evaluate")
    models: tuple[str, ...] = ("*",)
    plugins: tuple[str, ...] = ()
    approval: bool = True
    group_by: tuple[str, ...] = ()  # manifest columns that need no person, where `approval` is off
    barred_columns: tuple[str, ...] = ()
    max_message_mb: int = Field(2000, ge=1)

    @property
    def cap(self) -> Budget:
        """The most that one patient may spend over all studies."""
        return Budget(self.cap_epsilon, self.cap_delta)

    @property
    def floor(self) -> Floor:
        """The fewest images and patients behind an answer without DP."""
        return Floor(self.min_images, self.min_patients)

    def bars(self, column: str) -> bool:
        """Whether the lab acts as if it lacked this manifest column."""
        return _is_among(column, self.barred_columns)

    def asks_about(self, column: str) -> bool:
        """Whether scores by this column need a person's approval, even where studies do not."""
        return not (self.bars(column) or _is_among(column, self.group_by))

    def can_sum(self, plan: Plan) -> bool:
        """Whether the study has enough labs for this one to add to a sum."""
        return not plan.secure_sums or len(plan.labs) >= self.min_cohort

    def shortfall(self, training: "ImageSet") -> str | None:
        """Why these training images are too few for a study without DP, in words for the lab's own staff."""
        spare = most_left_out(len(training)) * self.blur
        if self.floor.is_met(training.patients) and len(training) - spare >= self.min_images:
            return None
        return (
            f"This lab trains on {len(training):,} images of {len(set(training.owners)):,} patients. Without DP its "
            f"policy needs {self.floor}{f', and {spare} images to spare' * bool(spare)}. "
            "Add data, keep to private studies, or lower min_images and min_patients."
        )

    def check(self, plan: Plan) -> None:
        """Refuses a plan that the policy does not allow. It looks at no data."""
        if plan.task not in self.tasks:
            raise Refusal(f"its policy does not accept the task {plan.task}")
        for name in (backbone.architecture.backbone for backbone in plan.backbones):
            if not any(fnmatchcase(name, pattern) for pattern in self.models):
                raise Refusal(f"its policy does not accept the model {name[:100]}")
        if plan.private and plan.task == "train" and not all(KINDS[kind].private for kind in plan.settings.heads.kinds):
            raise Refusal("one of the heads has no private mechanism")
        if barred := [name for name in plan.plugins() if name not in self.plugins]:
            raise Refusal(f"its policy does not allow the plugin {barred[0]}")
        if self.require_dp and not plan.private:
            raise Refusal("its policy requires differential privacy")
        if plan.private and plan.settings.privacy.unit == "image" and self.unit == "patient":
            raise Refusal("its policy requires privacy.unit=patient")
        if plan.settings.privacy.shared and not self.shared_noise:
            raise Refusal("its policy does not allow shared noise")
        if plan.settings.privacy.shared and plan.settings.privacy.colluders < self.min_colluders:
            raise Refusal(f"its policy requires privacy.colluders={self.min_colluders} or more with shared noise")
        if plan.secure_sums and plan.settings.selection.share < 1 and not self.answers_alone:
            raise Refusal("sums over changing groups would show its size, which its policy withholds")
        if self.secure_sums and not plan.secure_sums:
            raise Refusal("its policy requires secure sums")
        if plan.task == "train" and plan.trained and not plan.private:
            self.floor.check_training(plan)
        if plan.task == "train" and not self.can_sum(plan):
            raise Refusal(f"its policy requires at least {self.min_cohort} labs in a sum")

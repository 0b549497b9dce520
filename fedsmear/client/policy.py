"""What a lab is willing to release."""

from fnmatch import fnmatchcase
from typing import Literal

from pydantic import Field, PositiveFloat

from fedsmear.configs.base import Frozen
from fedsmear.configs.heads import KINDS
from fedsmear.errors import Refusal
from fedsmear.privacy.ledger import Budget
from fedsmear.protocol.plan import Plan

DEFAULT_CAP = Budget(10, 1e-4)


class Policy(Frozen):
    require_dp: bool = False
    unit: Literal["patient", "image"] = "patient"  # the weakest that is accepted
    cap_epsilon: PositiveFloat = DEFAULT_CAP.epsilon
    cap_delta: PositiveFloat = DEFAULT_CAP.delta
    secure_sums: bool = True
    min_cohort: int = Field(3, ge=2)
    answers_alone: bool = False  # answers that are not summed with other labs'
    tasks: tuple[Literal["train", "evaluate"], ...] = ("train", "evaluate")
    models: tuple[str, ...] = ("*",)
    plugins: tuple[str, ...] = ()
    approval: bool = True
    max_message_mb: int = Field(2000, ge=1)

    @property
    def cap(self) -> Budget:
        return Budget(self.cap_epsilon, self.cap_delta)

    def check(self, plan: Plan) -> None:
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
        if plan.secure_sums and plan.settings.selection.share < 1 and not self.answers_alone:
            raise Refusal("sums over changing groups would show its size, which its policy withholds")
        if self.secure_sums and not plan.secure_sums:
            raise Refusal("its policy requires secure sums")
        if plan.task == "train" and plan.secure_sums and len(plan.labs) < self.min_cohort:
            raise Refusal(f"its policy requires at least {self.min_cohort} labs in a sum")

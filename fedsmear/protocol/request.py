"""The kinds of request. Each declares what it discloses, and the shape of its answer from public values."""

import json
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar

import numpy as np
import pydantic
from pydantic import NonNegativeInt, PositiveInt

from fedsmear.arrays import Arrays, Shapes, shapes_of
from fedsmear.configs.base import ADDED, Growing
from fedsmear.errors import Refusal
from fedsmear.privacy.accounting import SHARED_GRID_BITS
from fedsmear.protocol.digests import digest
from fedsmear.protocol.fixed_point import Field, Layout
from fedsmear.protocol.plan import Plan
from fedsmear.registry import Registry

REAL = 24  # fraction bits: a step of 6e-8
VARIANCE = 44  # fraction bits. A variance is at most 1 and has few digits, but with many patients it is tiny
LOWEST_PRIOR = -8.0  # of what is added to a logit. Far lower, and only one class would have a gradient
GRID_BITS = 12  # noised sums are rounded to 1/4096 of one unit's greatest influence


class Request(Growing):
    """A question to the labs, which each answers with arrays. Defining one with a `kind` registers it.

    A lab answers it only as often as a stage of the approved plan lists it, and that puts it on the approval page.
    """

    kind: str
    discloses: ClassVar[str]  # in plain words, for the approval page
    risk: ClassVar[str] = ""  # a sentence for that page, on what a dishonest coordinator could do with it
    recipient: ClassVar[str] = ""  # for that page, if it is not the coordinator
    protection: ClassVar[str] = ""  # for that page, if it has its own
    topic: ClassVar[str] = ""  # shared by requests that show the same rows in other ways: see `question`
    summable: ClassVar[bool] = True
    may_stand_alone: ClassVar[bool] = False  # where the lab consents
    keeps_cohort: ClassVar[bool] = False  # even without secure aggregation
    sums_by_class: ClassVar[bool] = False  # so a class below the lab's floor is left out
    by_patient: ClassVar[bool] = False  # it counts whole patients: validation is not sampled, and blurring drops some
    adds_noise: ClassVar[bool] = False  # of its own, with no guarantee, instead of being blurred

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        if "kind" in vars(cls).get("__annotations__", ()):
            if not (issubclass(cls, Broadcast) or hasattr(cls, "discloses")):
                raise TypeError(f"{cls.__name__} must say what it discloses")
            REQUESTS.add(cls.model_fields["kind"].default, cls)

    @classmethod
    def meaning(cls, plan: Plan) -> str:
        """Its row's text on this plan's approval page."""
        return cls.discloses

    @classmethod
    def sketch(cls, **fields: Any) -> "Request":
        """A request with just the fields that decide its size, for estimates. It is never sent."""
        return cls.model_construct(**fields)

    @classmethod
    def typical(cls, plan: Plan, most: int) -> Iterator[tuple["Request", float]]:
        """Sketches of the requests that a study with `most` such answers puts, and how often it puts each."""
        for member in range(len(plan.backbones)):
            yield cls.sketch(member=member), most / len(plan.backbones)

    def layout(self, plan: Plan) -> Layout:
        """The shape and scale of each array in the answer."""
        raise NotImplementedError

    def question(self) -> str:
        """What requests share that must be summed over the same labs, since their difference would show one."""
        return self.topic or self.model_dump_json()

    def attachment(self, plan: Plan) -> Shapes:
        """The shapes of the arrays that come with the request."""
        return {}

    def content(self, attached: Arrays) -> str:
        """A digest of the request and of the arrays that come with it."""
        layout = {name: (array.dtype.str, array.shape) for name, array in attached.items()}
        header = json.dumps([self.model_dump(mode="json"), layout], sort_keys=True).encode()
        return digest(header, [attached[name] for name in sorted(attached)])

    def times(self) -> int:
        """How much of its row on the approval page one answer uses up."""
        return 1

    def singles_out(self) -> bool:
        """Whether even the sum may be one lab's own answer."""
        return False

    def is_planned(self, plan: Plan) -> bool:
        """Whether its own fields lie within what the plan allows."""
        return True

    def check_attached(self, plan: Plan, attached: Arrays) -> None:
        """Raises if arrays of the right shapes are still malformed."""

    def check(self, plan: Plan, attached: Arrays) -> None:
        """Refuses a malformed request before any data is touched, so that it cannot fail according to the data."""
        members = len(plan.members)
        mixes = [getattr(self, "temperatures", None), getattr(self, "weights", None)]
        mixes += [getattr(model, "weights", None) for model in getattr(self, "models", ())]
        planned = (
            getattr(self, "member", 0) < len(plan.backbones)
            and self.is_planned(plan)
            and (plan.private or getattr(self, "round", 0) <= plan.settings.train.rounds)
            and all(len(mix) == members for mix in mixes if mix is not None)
        )
        if not planned:
            raise Refusal("this question is not in the plan")
        if shapes_of(attached) != self.attachment(plan):
            raise Refusal("the arrays attached do not have the plan's shapes")
        try:
            self.check_attached(plan, attached)
        except (ValueError, TypeError, IndexError) as error:
            raise Refusal("the model attached is malformed") from error


class WithPrior(Request):
    """A request whose losses add a number to each class's logit, where a class is rare.

    All labs get the same numbers, from the summed census. A loss that used a lab's own mix would give its counts away.
    """

    prior: Annotated[tuple[Annotated[float, pydantic.Field(ge=LOWEST_PRIOR, le=0)], ...], ADDED] = ()

    def check(self, plan: Plan, attached: Arrays) -> None:
        """Also refuses a prior that the plan does not allow."""
        if self.prior and not (plan.settings.train.rare_classes and len(self.prior) == len(plan.classes)):
            raise Refusal("this question is not in the plan")
        super().check(plan, attached)

    @property
    def offsets(self) -> np.ndarray:
        """The prior, to add to logits (..., classes)."""
        return np.array(self.prior or 0.0)


class WithWeights(Request):
    """A request that comes with one backbone's weights."""

    member: NonNegativeInt

    def attachment(self, plan: Plan) -> Shapes:
        """The shapes of the member's flat weights."""
        return plan.backbones[self.member].shapes()


class Broadcast(Request):
    """A request that has the lab work something out and keep it. Nothing comes back."""

    def layout(self, plan: Plan) -> Layout:
        """No array."""
        return {}


class Noised(Request):
    """A request under differential privacy. Its answer is one draw of a release, made by `private_sum`."""

    release: ClassVar[str]  # its name in the budget, the ledger and the release log
    splits: ClassVar[tuple[str, ...]]  # whose patients pay for it
    share: ClassVar[float] = 0  # of their budget, for one that needs less than an equal part
    bits: ClassVar[int] = 64

    @classmethod
    def sample_rate(cls, plan: Plan) -> float:
        """The chance that a unit takes part in one draw."""
        return 1.0

    @classmethod
    def learns(cls, plan: Plan) -> int:
        """How many weights of one model it is the gradient of, for the forecast. 0 leaves it out of that."""
        return 0

    def question(self) -> str:
        """The release's name: whatever else the request says, it gets the one stored draw."""
        return self.release

    def shape(self, plan: Plan) -> tuple[int, ...]:
        """Of the vector that one unit adds."""
        raise NotImplementedError

    def number(self, plan: Plan) -> int:
        """Which of the release's draws this is."""
        return 0

    def layout(self, plan: Plan) -> Layout:
        """One noised sum, rounded to a public grid."""
        if plan.settings.privacy.shared:
            return {"sums": Field(self.shape(plan), SHARED_GRID_BITS)}
        return {"sums": Field(self.shape(plan), GRID_BITS, self.bits)}


class ByRound(Noised, WithWeights):
    """A noised request that is drawn once for each backbone and round."""

    round: PositiveInt

    @classmethod
    def rounds(cls, plan: Plan) -> Sequence[int]:
        """The numbers of the rounds in which it may be asked."""
        raise NotImplementedError

    def question(self) -> str:
        """The release, member and round, which have one stored draw."""
        return f"{self.release} {self.member} {self.round}"

    def number(self, plan: Plan) -> int:
        """The draw's place among all members' rounds."""
        rounds = self.rounds(plan)
        if self.round not in rounds:
            raise Refusal("this round is not in the plan")
        return self.member * len(rounds) + rounds.index(self.round)


REQUESTS = Registry[str, type[Request]]("fedsmear.tasks", "task")

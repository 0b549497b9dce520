"""The questions a coordinator can ask. Each declares the shape and scale of its answer from public values."""

import hashlib
import json
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import pydantic
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from fedsmear.configs.base import ADDED, Frozen
from fedsmear.errors import Refusal
from fedsmear.fusion.calibration import TEMPERATURES
from fedsmear.fusion.choose import largest_counts
from fedsmear.fusion.counts import FOLDS
from fedsmear.fusion.histograms import scored_classes
from fedsmear.heads.fitted import Fitted, under
from fedsmear.models.drift import SHAPES, DriftReference
from fedsmear.protocol.fixed_point import ANY_LENGTH, Arrays, Field, Layout
from fedsmear.protocol.plan import SPLITS, Plan
from fedsmear.report.metrics import SPREAD
from fedsmear.report.tally import tally_shapes
from fedsmear.strategies import strategy_for
from fedsmear.strategies.compression import BITS

REAL = 24  # fraction bits: a step of 6e-8
VARIANCE = 44  # fraction bits. A variance is at most 1 and has few digits, but with many patients it is tiny
MOST_IMAGES = 10**7  # in a study. With more, a small lab's part would round to nothing, and hide no other's
LOWEST_PRIOR = -8.0  # of what is added to a logit. Far lower, and only one class would have a gradient
Shapes = dict[str, tuple[int, ...]]
GainIn = Literal["accuracy", "balanced_accuracy"]


def shapes_of(arrays: Arrays) -> Shapes:
    return {name: array.shape for name, array in arrays.items()}


def heads_in(plan: Plan, member: int, arrays: Arrays) -> list[Fitted]:
    features, classes = plan.backbones[member].features, len(plan.classes)
    return [Fitted.of(kind, arrays, features, classes) for kind in plan.settings.heads.kinds]


class Request(Frozen):
    kind: str
    summable: ClassVar[bool] = True
    may_stand_alone: ClassVar[bool] = False  # where the lab consents
    evaluates: ClassVar[bool] = False  # allowed in a study that only evaluates
    keeps_cohort: ClassVar[bool] = False  # even without secure sums
    sums_by_class: ClassVar[bool] = False  # so a class below the lab's floor is left out
    tasks: ClassVar[tuple[str, ...]] = ("classify",)

    @pydantic.model_serializer(mode="wrap")
    def _without_unused_additions(self, dump: pydantic.SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A lab knows a question by its content, so an upgrade must not change that of a stopped study's."""
        fields = type(self).model_fields
        unused = {name for name, own in self if ADDED in fields[name].metadata and own == fields[name].default}
        return {name: part for name, part in dump(self).items() if name not in unused}

    def layout(self, plan: Plan) -> Layout:
        raise NotImplementedError

    def question(self) -> str:
        """Requests with the same question must be summed over the same labs, or their difference would show one."""
        return self.model_dump_json()

    def attachment(self, plan: Plan) -> Shapes:
        """The shapes of the arrays that come with the request."""
        return {}

    def content(self, attached: Arrays) -> str:
        """A digest of the request and of the arrays that come with it."""
        layout = {name: (array.dtype.str, array.shape) for name, array in attached.items()}
        digest = hashlib.sha256(json.dumps([self.model_dump(mode="json"), layout], sort_keys=True).encode())
        for name in sorted(attached):
            digest.update(np.ascontiguousarray(attached[name]).reshape(-1).view("u1").data)
        return digest.hexdigest()

    def times(self) -> int:
        """How much of its row on the approval page one answer uses up."""
        return 1

    def singles_out(self) -> bool:
        """Whether even the sum may be one lab's own answer."""
        return False

    def is_planned(self, plan: Plan) -> bool:
        return True

    def check_attached(self, plan: Plan, attached: Arrays) -> None:
        """Raises if arrays of the right shapes are still malformed."""

    def check(self, plan: Plan, attached: Arrays) -> None:
        """Before any data is touched, so that a malformed request cannot fail in a way that depends on it."""
        members = len(plan.members)
        mixes = [getattr(self, "temperatures", None), getattr(self, "weights", None)]
        mixes += [getattr(model, "weights", None) for model in getattr(self, "models", ())]
        planned = (
            (plan.task == "train" or self.evaluates)
            and plan.settings.task in self.tasks
            and getattr(self, "member", 0) < len(plan.backbones)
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
    """Where a class is rare, its losses add a number to each class's logit.

    All labs get the same numbers, from the summed census. A loss that used a lab's own mix would give its counts away.
    """

    prior: Annotated[tuple[Annotated[float, pydantic.Field(ge=LOWEST_PRIOR, le=0)], ...], ADDED] = ()

    def check(self, plan: Plan, attached: Arrays) -> None:
        if self.prior and not (plan.settings.train.rare_classes and len(self.prior) == len(plan.classes)):
            raise Refusal("this question is not in the plan")
        super().check(plan, attached)

    @property
    def offsets(self) -> np.ndarray:
        """To add to logits (..., classes)."""
        return np.array(self.prior or 0.0)


class WithWeights(Request):
    """Comes with one backbone's weights."""

    member: NonNegativeInt

    def attachment(self, plan: Plan) -> Shapes:
        return plan.backbones[self.member].shapes()


class Census(Request):
    """Images by split and class, and patients by split."""

    kind: Literal["census"] = "census"
    may_stand_alone: ClassVar[bool] = True

    def layout(self, plan: Plan) -> Layout:
        return {
            "images": Field((len(SPLITS), len(plan.classes))),
            "patients": Field((len(SPLITS),)),
            "labs_without_ids": Field(()),
        }


class Train(WithWeights, WithPrior):
    """One round from the weights attached. The answer is the change, times the lab's share of all images."""

    kind: Literal["train"] = "train"
    tasks: ClassVar[tuple[str, ...]] = ("classify", "detect")
    round: PositiveInt
    all_images: PositiveInt

    def is_planned(self, plan: Plan) -> bool:
        return bool(plan.trained) and self.all_images <= MOST_IMAGES

    def question(self) -> str:
        return f"train {self.member} {self.round}"

    def attachment(self, plan: Plan) -> Shapes:
        shapes = super().attachment(plan)
        return shapes | dict.fromkeys(strategy_for(plan.settings.strategy).extra_vectors, shapes["parameters"])

    def layout(self, plan: Plan) -> Layout:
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


class Validate(WithWeights, WithPrior):
    """How the weights attached do on the validation images."""

    kind: Literal["validate"] = "validate"
    round: PositiveInt

    def is_planned(self, plan: Plan) -> bool:
        return bool(plan.trained)

    def layout(self, plan: Plan) -> Layout:
        return {"images": Field(()), "right": Field(()), "loss": Field((), REAL)}


class Predict(WithWeights, WithPrior):
    """The lab runs the backbone and heads attached on one split and keeps the probabilities. Nothing comes back."""

    kind: Literal["predict"] = "predict"
    evaluates: ClassVar[bool] = True
    split: Literal["validation", "test"]
    shapes: Shapes = {}  # of the heads
    personal: bool = False  # the lab first makes the weights its own

    def is_planned(self, plan: Plan) -> bool:
        return not self.personal or bool(plan.settings.personal)

    def attachment(self, plan: Plan) -> Shapes:
        return self.shapes | super().attachment(plan)

    def check_attached(self, plan: Plan, attached: Arrays) -> None:
        heads_in(plan, self.member, attached)

    def layout(self, plan: Plan) -> Layout:
        return {}


class Extract(WithWeights):
    """The lab runs the weights attached on its images and keeps the features. Nothing comes back."""

    kind: Literal["extract"] = "extract"

    def layout(self, plan: Plan) -> Layout:
        return {}


class DriftMoments(WithWeights):
    """The noised mean, principal axes and variances of the training patients' features."""

    kind: Literal["drift_moments"] = "drift_moments"
    may_stand_alone: ClassVar[bool] = True

    def is_planned(self, plan: Plan) -> bool:
        return plan.measures_drift and not self.member

    def layout(self, plan: Plan) -> Layout:
        return {name: Field(shape, REAL) for name, shape in SHAPES.items()} | {"patients": Field(())}


class ValidationRows(Request):
    """Each validation image's probabilities and label, shuffled."""

    kind: Literal["validation_rows"] = "validation_rows"
    may_stand_alone: ClassVar[bool] = True
    summable: ClassVar[bool] = False

    def layout(self, plan: Plan) -> Layout:
        return {
            "probabilities": Field((ANY_LENGTH, len(plan.members), len(plan.classes)), 52),
            "labels": Field((ANY_LENGTH,)),
        }


class TemperatureLosses(WithPrior):
    kind: Literal["temperature_losses"] = "temperature_losses"

    def layout(self, plan: Plan) -> Layout:
        return {"losses": Field((len(plan.members), len(TEMPERATURES)), REAL)}

    def question(self) -> str:
        return "fusion"


class BlendCounts(Request):
    """Validation counts for each row of the fusion weights attached."""

    kind: Literal["blend_counts"] = "blend_counts"
    temperatures: tuple[PositiveFloat, ...]
    blends: PositiveInt
    bins: NonNegativeInt

    def is_planned(self, plan: Plan) -> bool:
        scored = len(scored_classes(len(plan.classes), plan.positive))
        sizes = largest_counts(len(plan.members), len(plan.classes), scored, plan.settings.fusion)
        return any(self.blends <= blends and self.bins <= bins for blends, bins in sizes)

    def attachment(self, plan: Plan) -> Shapes:
        return {"weights": (self.blends, len(plan.members))}

    def layout(self, plan: Plan) -> Layout:
        classes = len(plan.classes)
        scored = len(scored_classes(classes, plan.positive))
        return {
            "hits": Field((FOLDS, self.blends, classes), bits=32),
            "calls": Field((FOLDS, self.blends, classes), bits=32),
            "support": Field((FOLDS, 1, classes), bits=32),
            "histogram": Field((FOLDS, self.blends, scored, 2, self.bins), bits=32),
        }

    def question(self) -> str:
        return "fusion"


class TestedModel(Frozen):
    name: str
    weights: tuple[float, ...]
    threshold: float | None = None


class OnTestImages(Request):
    """A pass of the test round, on all test images or on those with one value in a manifest column."""

    may_stand_alone: ClassVar[bool] = True
    evaluates: ClassVar[bool] = True
    keeps_cohort: ClassVar[bool] = True  # the variances must be of the patients in the totals
    temperatures: tuple[PositiveFloat, ...]
    models: tuple[TestedModel, ...] = pydantic.Field(min_length=1)
    subgroup: tuple[str, str] | None = None
    personal: bool = False

    def is_planned(self, plan: Plan) -> bool:
        most = len(plan.members) + 2  # each member, the equal pair and the fused model
        return len(self.models) <= most and (not self.personal or bool(plan.settings.personal))

    def totals(self, plan: Plan) -> Shapes:
        return tally_shapes(len(self.models), len(plan.classes), plan.positive)

    def question(self) -> str:
        return "test"

    def singles_out(self) -> bool:
        return self.subgroup is not None  # a microscope, say, that only one lab has


class TestTally(OnTestImages):
    """Each model's confusion matrix, score histogram and confidence counts, over all patients together."""

    kind: Literal["test_tally"] = "test_tally"

    def layout(self, plan: Plan) -> Layout:
        return {
            name: Field(shape, REAL) if name == "reliability" else Field(shape, bits=32)
            for name, shape in self.totals(plan).items()
        }

    def spread(self, own_totals: bool, rival: int | None = None, gain_in: GainIn = "accuracy") -> "TestSpread":
        """The second pass over the same images and models."""
        return TestSpread(**self.model_dump(exclude={"kind"}), own_totals=own_totals, rival=rival, gain_in=gain_in)


class TestSpread(OnTestImages):
    """One number for each score: the summed squares of the patients' influences on it, given the totals attached."""

    kind: Literal["test_spread"] = "test_spread"
    own_totals: bool = False  # nothing is attached, and the lab takes its own
    rival: NonNegativeInt | None = None  # one more number, for the last model's gain over this one
    gain_in: Annotated[GainIn, ADDED] = "accuracy"

    def is_planned(self, plan: Plan) -> bool:
        return super().is_planned(plan) and (self.rival or 0) < len(self.models)

    def attachment(self, plan: Plan) -> Shapes:
        return {} if self.own_totals else self.totals(plan)

    def layout(self, plan: Plan) -> Layout:
        gain = {} if self.rival is None else {"gain_variance": Field((), VARIANCE)}
        return {"variances": Field((len(self.models), SPREAD), VARIANCE)} | gain


class Deliver(Request):
    """The final model, for the lab to keep and to score for itself. Nothing comes back."""

    kind: Literal["deliver"] = "deliver"
    evaluates: ClassVar[bool] = True
    temperatures: tuple[PositiveFloat, ...]
    weights: tuple[float, ...]
    threshold: float | None
    synthetic: bool
    usual: DriftReference | None = None
    shapes: Shapes = {}  # of the heads

    def check_attached(self, plan: Plan, attached: Arrays) -> None:
        for member in range(len(plan.backbones)):
            heads_in(plan, member, under(f"{member}.", attached))

    def attachment(self, plan: Plan) -> Shapes:
        shapes = [backbone.shapes() for backbone in plan.backbones]
        return self.shapes | {
            f"{member}.{kind}": shape for member, each in enumerate(shapes) for kind, shape in each.items()
        }

    def layout(self, plan: Plan) -> Layout:
        return {}

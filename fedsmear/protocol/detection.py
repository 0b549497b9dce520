"""The questions of a study that trains a detector. It shares `Train` with the classifiers. No box leaves a lab."""

from typing import ClassVar, Literal

import pydantic

from fedsmear.detection.bundle import DetectorBundle
from fedsmear.detection.combination import Combination, Source
from fedsmear.detection.matching import BINS, ROWS
from fedsmear.detection.network import Detector
from fedsmear.detection.roles import roles_of
from fedsmear.heads.fitted import under
from fedsmear.models.architecture import DetectorArchitecture
from fedsmear.protocol.fixed_point import Arrays, Field, Layout
from fedsmear.protocol.noised import NetworkGradient, Noised
from fedsmear.protocol.plan import SPLITS, Plan
from fedsmear.protocol.promise import model_guarantee
from fedsmear.protocol.requests import VARIANCE, Request, Shapes, WithWeights
from fedsmear.report.detection import BOX_TITLES
from fedsmear.report.match_tally import tally_shapes

MOST_VALIDATED = 26  # the plain methods, and the grid of weights for box fusion
MOST_TESTED = 5  # one model for each method


def member_of(source: Source) -> int:
    return int(source == "transfer")


def detector_of(plan: Plan, source: Source) -> Detector:
    architecture = plan.backbones[member_of(source)].architecture
    assert isinstance(architecture, DetectorArchitecture)
    return Detector(architecture)


class OnFields(Request):
    tasks: ClassVar[tuple[str, ...]] = ("detect",)


class FieldCensus(OnFields):
    kind: Literal["field_census"] = "field_census"
    may_stand_alone: ClassVar[bool] = True

    def layout(self, plan: Plan) -> Layout:
        by_split = dict.fromkeys(("fields", "negatives", "patients"), Field((len(SPLITS),)))
        return by_split | {"boxes": Field((len(SPLITS), len(plan.classes))), "labs_without_ids": Field(())}


def _matches(plan: Plan, *models: int) -> Layout:
    classes = len(plan.classes)
    return {"matches": Field((*models, classes, ROWS, BINS), bits=32), "boxes": Field((classes,), bits=32)}


class ValidateBoxes(OnFields, WithWeights):
    """Match counts of the weights attached, on the validation fields."""

    kind: Literal["validate_boxes"] = "validate_boxes"
    round: pydantic.PositiveInt

    def layout(self, plan: Plan) -> Layout:
        return _matches(plan)


class FindBoxes(OnFields, WithWeights):
    """The lab runs the weights attached on one split and keeps the boxes. Nothing comes back."""

    kind: Literal["find_boxes"] = "find_boxes"
    evaluates: ClassVar[bool] = True
    source: Source
    split: Literal["validation", "test"]

    def layout(self, plan: Plan) -> Layout:
        return {}


class WithModels(OnFields):
    models: tuple[Combination, ...] = pydantic.Field(min_length=1, max_length=MOST_VALIDATED)

    def is_planned(self, plan: Plan) -> bool:
        return all(
            len(model.thresholds) == len(plan.classes) and max(map(member_of, model.sources)) < len(plan.backbones)
            for model in self.models
        )


class MatchCounts(WithModels):
    """On the validation fields."""

    kind: Literal["match_counts"] = "match_counts"

    def layout(self, plan: Plan) -> Layout:
        return _matches(plan, len(self.models))

    def question(self) -> str:
        return "fusion"


class OnTestFields(WithModels):
    """A pass of the test round."""

    may_stand_alone: ClassVar[bool] = True
    evaluates: ClassVar[bool] = True
    keeps_cohort: ClassVar[bool] = True  # the variances must be of the patients in the totals
    models: tuple[Combination, ...] = pydantic.Field(min_length=1, max_length=MOST_TESTED)

    def totals(self, plan: Plan) -> Shapes:
        return tally_shapes(len(self.models), len(plan.classes))

    def question(self) -> str:
        return "test"


class MatchTally(OnTestFields):
    """Each model's match counts and miscounts, over all patients together."""

    kind: Literal["match_tally"] = "match_tally"

    def layout(self, plan: Plan) -> Layout:
        return {name: Field(shape, bits=32) for name, shape in self.totals(plan).items()}

    def spread(self, own_totals: bool) -> "MatchSpread":
        """The second pass over the same fields and models."""
        return MatchSpread(models=self.models, own_totals=own_totals)


class MatchSpread(OnTestFields):
    """One number for each score: the summed squares of the patients' influences on it, given the totals attached."""

    kind: Literal["match_spread"] = "match_spread"
    own_totals: bool = False  # nothing is attached, and the lab takes its own

    def attachment(self, plan: Plan) -> Shapes:
        return {} if self.own_totals else self.totals(plan)

    def layout(self, plan: Plan) -> Layout:
        return {"variances": Field((len(self.models), 1 + len(plan.classes), len(BOX_TITLES)), VARIANCE)}


class DeliverDetector(WithModels):
    """The final detector, for the lab to keep and to score for itself. Nothing comes back."""

    kind: Literal["deliver_detector"] = "deliver_detector"
    evaluates: ClassVar[bool] = True
    models: tuple[Combination]
    synthetic: bool

    def attachment(self, plan: Plan) -> Shapes:
        shapes = {source: plan.backbones[member_of(source)].shapes() for source in self.models[0].sources}
        return {f"{source}.{kind}": shape for source, each in shapes.items() for kind, shape in each.items()}

    def layout(self, plan: Plan) -> Layout:
        return {}

    def bundle(self, plan: Plan, attached: Arrays) -> DetectorBundle:
        networks = {source: detector_of(plan, source) for source in self.models[0].sources}
        for source, network in networks.items():
            network.load_weights(under(f"{source}.", attached))
        roles = roles_of(plan.classes, plan.settings.detect)
        return DetectorBundle(plan.classes, networks, self.models[0], roles, model_guarantee(plan), self.synthetic)


class NoisedFieldCensus(OnFields, Noised):
    """A unit adds 1 to its split."""

    kind: Literal["noised_field_census"] = "noised_field_census"
    release: ClassVar[str] = "census"

    def shape(self, plan: Plan) -> tuple[int, ...]:
        return (len(SPLITS), 1)


class DetectorGradient(OnFields, NetworkGradient):
    kind: Literal["detector_gradient"] = "detector_gradient"  # type: ignore[assignment]

    def rounds(self, plan: Plan) -> list[int]:
        return list(range(1, plan.settings.detect.private_rounds + 1))


class NoisedMatches(WithModels, Noised):
    """For each class, a unit adds its right, found and labelled test boxes, scaled to one length."""

    kind: Literal["noised_matches"] = "noised_matches"
    release: ClassVar[str] = "matches"
    evaluates: ClassVar[bool] = True
    models: tuple[Combination]

    def shape(self, plan: Plan) -> tuple[int, ...]:
        return (len(plan.classes), 3)

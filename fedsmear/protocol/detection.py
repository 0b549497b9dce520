"""The questions of a study that trains a detector. It shares `Train` with the classifiers. No box leaves a lab."""

from typing import ClassVar, Literal

import pydantic

from fedsmear.detection.bundle import DetectorBundle
from fedsmear.detection.combination import Combination, Source
from fedsmear.detection.matching import BINS, ROWS, tally_shapes
from fedsmear.detection.network import Detector
from fedsmear.detection.roles import roles_of
from fedsmear.heads.fitted import under
from fedsmear.models.architecture import DetectorArchitecture
from fedsmear.protocol import noised
from fedsmear.protocol.fixed_point import Arrays, Field, Layout
from fedsmear.protocol.plan import SPLITS, Plan
from fedsmear.protocol.promise import model_guarantee
from fedsmear.protocol.requests import Request, Shapes, WithWeights

MOST_MODELS = 64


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
    models: tuple[Combination, ...] = pydantic.Field(min_length=1, max_length=MOST_MODELS)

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


class MatchTally(WithModels):
    kind: Literal["match_tally"] = "match_tally"
    may_stand_alone: ClassVar[bool] = True
    evaluates: ClassVar[bool] = True

    def layout(self, plan: Plan) -> Layout:
        return {
            name: Field(shape, bits=32) for name, shape in tally_shapes(len(self.models), len(plan.classes)).items()
        }

    def question(self) -> str:
        return "test"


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


class NoisedFieldCensus(OnFields, noised.Noised):
    """A unit adds 1 to its split."""

    kind: Literal["noised_field_census"] = "noised_field_census"
    release: ClassVar[str] = "census"

    def shape(self, plan: Plan) -> tuple[int, ...]:
        return (len(SPLITS), 1)


class DetectorGradient(OnFields, noised.NetworkGradient):
    kind: Literal["detector_gradient"] = "detector_gradient"  # type: ignore[assignment]

    def rounds(self, plan: Plan) -> list[int]:
        return list(range(1, plan.settings.detect.private_rounds + 1))


class NoisedMatches(WithModels, noised.Noised):
    """For each class, a unit adds its right, found and labelled test boxes, scaled to one length."""

    kind: Literal["noised_matches"] = "noised_matches"
    release: ClassVar[str] = "matches"
    evaluates: ClassVar[bool] = True
    models: tuple[Combination]

    def shape(self, plan: Plan) -> tuple[int, ...]:
        return (len(plan.classes), 3)

"""The questions a coordinator can ask. Each declares the shape and scale of its answer from public values."""

from typing import ClassVar, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from fedsmear.configs.schema import Frozen
from fedsmear.fusion.calibration import TEMPERATURES
from fedsmear.fusion.counts import FOLDS
from fedsmear.fusion.histograms import scored_classes
from fedsmear.protocol.fixed_point import ANY_LENGTH, Field, Layout
from fedsmear.protocol.plan import SPLITS, Plan
from fedsmear.report.tally import REPLICATES, tally_shapes

REAL = 24  # fraction bits: a step of 6e-8


class Request(Frozen):
    kind: str
    summable: ClassVar[bool] = True

    def layout(self, plan: Plan) -> Layout:
        raise NotImplementedError

    def question(self) -> str:
        """Requests with the same question must be summed over the same labs, or their difference would show one."""
        return self.model_dump_json()


class Census(Request):
    """Images by split and class, and patients by split."""

    kind: Literal["census"] = "census"

    def layout(self, plan: Plan) -> Layout:
        return {"images": Field((len(SPLITS), len(plan.classes))), "patients": Field((len(SPLITS),))}


class Train(Request):
    """One round from the weights attached. The answer is the change, times the lab's share of all images."""

    kind: Literal["train"] = "train"
    member: NonNegativeInt
    round: PositiveInt
    all_images: PositiveInt

    def question(self) -> str:
        return f"train {self.member} {self.round}"

    def layout(self, plan: Plan) -> Layout:
        backbone = plan.backbones[self.member]
        return {
            "parameters": Field((backbone.parameters,), REAL, bits=32),
            "buffers": Field((backbone.buffers,), REAL),  # a BatchNorm variance can be in the thousands
            "share": Field((), 40),
            "loss": Field((), REAL),
        }


class Validate(Request):
    """How the weights attached do on the validation images."""

    kind: Literal["validate"] = "validate"
    member: NonNegativeInt
    round: PositiveInt

    def layout(self, plan: Plan) -> Layout:
        return {"images": Field(()), "right": Field(()), "loss": Field((), REAL)}


class Predict(Request):
    """The lab runs the weights attached on one split and keeps the probabilities. Nothing comes back."""

    kind: Literal["predict"] = "predict"
    member: NonNegativeInt
    split: Literal["validation", "test"]

    def layout(self, plan: Plan) -> Layout:
        return {}


class Extract(Request):
    """The lab runs the weights attached on its training images and keeps the features. Nothing comes back."""

    kind: Literal["extract"] = "extract"
    member: NonNegativeInt

    def layout(self, plan: Plan) -> Layout:
        return {}


class ValidationRows(Request):
    """Each validation image's probabilities and label, shuffled."""

    kind: Literal["validation_rows"] = "validation_rows"
    summable: ClassVar[bool] = False

    def layout(self, plan: Plan) -> Layout:
        return {
            "probabilities": Field((ANY_LENGTH, len(plan.members), len(plan.classes)), 52),
            "labels": Field((ANY_LENGTH,)),
        }


class TemperatureLosses(Request):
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


class TestTally(Request):
    """The test round, on all test images or on those with one value in a manifest column."""

    kind: Literal["test_tally"] = "test_tally"
    temperatures: tuple[PositiveFloat, ...]
    models: tuple[TestedModel, ...]
    subgroup: tuple[str, str] | None = None

    def layout(self, plan: Plan) -> Layout:
        shapes = tally_shapes(len(self.models), len(plan.classes), plan.positive, REPLICATES)
        return {
            name: Field(shape, REAL) if name == "reliability" else Field(shape, bits=32)
            for name, shape in shapes.items()
        }

    def question(self) -> str:
        return "test"

"""The questions from which heads learn. `member` is the backbone whose features they concern."""

from typing import ClassVar, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from fedsmear.arrays import Arrays, Shapes
from fedsmear.fusion.calibration import TEMPERATURES
from fedsmear.heads.bins import CELLS
from fedsmear.heads.fitted import model_from, scaler_from
from fedsmear.heads.forest import boosted_classes
from fedsmear.heads.scaler import ROW_BITS
from fedsmear.protocol.fixed_point import Field, Layout
from fedsmear.protocol.plan import Plan
from fedsmear.protocol.request import REAL, Broadcast, Request, WithPrior
from fedsmear.protocol.task import Releases

GRADIENT_BITS = 20  # each row's gradient is rounded to this before any sum
VOTE_BITS = 8  # and its weight in a tree that is not boosted, so that those many histograms fit in 32 bits
HIDDEN_UNITS = 100
WAVES = 2048
MOST_CELLS = 1024  # of one class, for kNN
TREES = ("xgboost", "decision_tree", "random_forest", "gradient_boosting", "adaboost")
LINE_SEARCHES = 41  # L-BFGS looks at its limit only between line searches, of 20 sums each, and may restart one


class OnFeatures(Request):
    member: NonNegativeInt
    serves: ClassVar[tuple[str, ...]] = ()  # the heads that need it; none stands for all
    keeps_cohort = True
    sums_by_class = True

    def question(self) -> str:
        """All show the same rows in other ways, and a node's histogram is taken from its parent's."""
        return "heads"

    def is_planned(self, plan: Plan) -> bool:
        kinds = plan.settings.heads.kinds
        return bool(set(kinds) & set([self.head] if hasattr(self, "head") else self.serves or kinds))

    def width(self, plan: Plan) -> int:
        return plan.head_inputs(self.member)


class FeatureMoments(OnFeatures):
    kind: Literal["feature_moments"] = "feature_moments"
    discloses = "sums of the features and their squares, and training images by class"

    def layout(self, plan: Plan) -> Layout:
        sums = Field((plan.backbones[self.member].features,), ROW_BITS)
        return {"images": Field((len(plan.classes),)), "sums": sums, "squares": sums}


class FeatureProducts(OnFeatures):
    """The summed outer products of the features, standardised as attached."""

    kind: Literal["feature_products"] = "feature_products"
    discloses = "sums of products of the features"

    def is_planned(self, plan: Plan) -> bool:
        return super().is_planned(plan) and plan.settings.heads.bottleneck is not None

    def attachment(self, plan: Plan) -> Shapes:
        return dict.fromkeys(("mean", "scale"), (plan.backbones[self.member].features,))

    def layout(self, plan: Plan) -> Layout:
        return {"products": Field((plan.backbones[self.member].features,) * 2, 2 * VOTE_BITS)}


class Prepare(OnFeatures, Broadcast):
    """The lab turns its features into the heads' inputs with the scaler attached."""

    kind: Literal["prepare"] = "prepare"
    shapes: Shapes

    def attachment(self, plan: Plan) -> Shapes:
        return self.shapes

    def check_attached(self, plan: Plan, attached: Arrays) -> None:
        if scaler_from(attached, plan.backbones[self.member].features).width != self.width(plan):
            raise ValueError("another width")


class ClassMoments(OnFeatures):
    kind: Literal["class_moments"] = "class_moments"
    discloses = "sums of the features and their squares, by class"
    serves: ClassVar[tuple[str, ...]] = ("naive_bayes", "knn")

    def layout(self, plan: Plan) -> Layout:
        return dict.fromkeys(("sums", "squares"), Field((len(plan.classes), self.width(plan)), ROW_BITS))


class FineCounts(OnFeatures):
    kind: Literal["fine_counts"] = "fine_counts"
    discloses = "a fine histogram of each feature"
    serves: ClassVar[tuple[str, ...]] = TREES

    def layout(self, plan: Plan) -> Layout:
        return {"counts": Field((self.width(plan), CELLS), bits=32)}


class Bin(OnFeatures, Broadcast):
    """The lab sorts its inputs into bins with the edges attached."""

    kind: Literal["bin"] = "bin"
    serves: ClassVar[tuple[str, ...]] = TREES

    def attachment(self, plan: Plan) -> Shapes:
        return {"edges": (self.width(plan), plan.settings.heads.bins - 1)}


class WithModel(OnFeatures, WithPrior):
    head: str
    shapes: Shapes

    def attachment(self, plan: Plan) -> Shapes:
        return self.shapes

    def check_attached(self, plan: Plan, attached: Arrays) -> None:
        model_from(self.head, attached, self.width(plan), len(plan.classes))


class Histograms(WithModel):
    """For some leaves of the trees that are growing. All trees come attached, so a lab needs no memory of them."""

    kind: Literal["histograms"] = "histograms"
    discloses = "histograms of the features in one node of a tree, with boosting's validation loss"
    head: Literal["xgboost", "decision_tree", "random_forest", "gradient_boosting", "adaboost"]
    finished: NonNegativeInt  # trees of earlier boosting rounds
    nodes: tuple[tuple[NonNegativeInt, NonNegativeInt], ...]  # each as (tree, node)
    columns: tuple[tuple[NonNegativeInt, ...], ...] = ()  # for each node, the inputs it may split on; else all
    class_weights: tuple[NonNegativeFloat, ...]
    shift: float = 0  # keeps AdaBoost's weights near 1

    def check_attached(self, plan: Plan, attached: Arrays) -> None:
        super().check_attached(plan, attached)
        trees = len(attached["roots"]) - self.finished
        if any(not 0 <= tree - self.finished < trees for tree, _ in self.nodes):
            raise ValueError("no such tree")
        if self.by_gradient and self.nodes and trees != len(boosted_classes(len(plan.classes))):
            raise ValueError("not one round of trees")
        if any(column >= self.width(plan) for columns in self.columns for column in columns):
            raise ValueError("no such input")

    def times(self) -> int:
        return max(1, len(self.nodes))

    @property
    def by_gradient(self) -> bool:
        return self.head in ("xgboost", "gradient_boosting")

    @property
    def boosted(self) -> bool:
        return self.by_gradient or self.head == "adaboost"

    @property
    def step(self) -> float:
        """What one count in a histogram stands for."""
        return 2.0 ** -(GRADIENT_BITS if self.boosted else VOTE_BITS)

    def layout(self, plan: Plan) -> Layout:
        channels = {"xgboost": 2, "gradient_boosting": 3}.get(self.head, len(plan.classes) + 1)
        width = len(self.columns[0]) if self.columns else self.width(plan)
        shape = (len(self.nodes), channels, width, plan.settings.heads.bins)
        histograms = {"histograms": Field(shape, bits=64 if self.boosted else 32)}
        return histograms | ({"validation_loss": Field((), ROW_BITS)} if self.by_gradient else {})


class FourierFeatures(OnFeatures, Broadcast):
    """The lab works out the SVM's random features with the waves attached."""

    kind: Literal["lift"] = "lift"
    serves: ClassVar[tuple[str, ...]] = ("svm",)

    def attachment(self, plan: Plan) -> Shapes:
        return {"waves": (self.width(plan) + 1, WAVES)}


class LossGradient(OnFeatures):
    """The training loss of the layers attached, and its gradient."""

    kind: Literal["loss_gradient"] = "loss_gradient"
    discloses = "a head's training loss and gradient"
    head: Literal["logistic_regression", "mlp", "svm"]
    class_weights: tuple[NonNegativeFloat, ...]

    def attachment(self, plan: Plan) -> Shapes:
        width, classes = self.width(plan), len(plan.classes)
        if self.head == "mlp":
            return {"hidden": (width + 1, HIDDEN_UNITS), "weights": (HIDDEN_UNITS + 1, classes)}
        return {"weights": ((WAVES if self.head == "svm" else width) + 1, classes)}

    def layout(self, plan: Plan) -> Layout:
        return {name: Field(shape, REAL) for name, shape in (self.attachment(plan) | {"loss": ()}).items()}


class CellPatients(OnFeatures):
    """An image belongs to the cell of its own class whose direction, from the class mean, is most like its own."""

    kind: Literal["cell_patients"] = "cell_patients"
    discloses = "sizes of groups of like images"
    serves: ClassVar[tuple[str, ...]] = ("knn",)
    cells: PositiveInt

    def is_planned(self, plan: Plan) -> bool:
        return super().is_planned(plan) and self.cells <= MOST_CELLS * len(plan.classes)

    def attachment(self, plan: Plan) -> Shapes:
        width = self.width(plan)
        return {"means": (len(plan.classes), width), "directions": (self.cells, width), "classes": (self.cells,)}

    def layout(self, plan: Plan) -> Layout:
        return {"patients": Field((self.cells,), bits=32)}


class CellSums(CellPatients):
    """Each patient adds the mean of their images in the cell."""

    kind: Literal["cell_sums"] = "cell_sums"  # type: ignore[assignment]
    discloses = "sums of patients' mean features in those groups"

    def layout(self, plan: Plan) -> Layout:
        return {**super().layout(plan), "sums": Field((self.cells, self.width(plan)), ROW_BITS)}


class HeadLosses(WithModel):
    """How the model attached does on the validation images."""

    kind: Literal["head_losses"] = "head_losses"
    discloses = "a head's validation loss and right answers"

    def layout(self, plan: Plan) -> Layout:
        return {"images": Field(()), "right": Field(()), "losses": Field((len(TEMPERATURES),), REAL)}


def _nodes(plan: Plan, kind: str) -> int:
    """The most that growing one head asks for. In boosting, a node's sibling comes from their parent."""
    heads = plan.settings.heads
    depths = [int(depth) for depth in heads.grid_of(kind)]
    if kind in ("decision_tree", "random_forest"):
        return (2 ** max(depths) - 1) * (heads.forest_size if kind == "random_forest" else 1)
    trees = 1 if kind == "adaboost" else len(boosted_classes(len(plan.classes)))
    return trees * sum(heads.rounds * 2 ** (depth - 1) + 1 for depth in depths)


def head_releases(plan: Plan) -> Releases:
    """The most sums of each kind that the plan's heads need, without differential privacy."""
    heads = plan.settings.heads
    grids = {kind: heads.grid_of(kind) for kind in heads.kinds}
    descents = sum(len(grids.get(kind, ())) for kind in ("logistic_regression", "mlp", "svm"))
    each: Releases = {
        FeatureMoments: bool(grids),
        FeatureProducts: bool(grids and heads.bottleneck),
        ClassMoments: "naive_bayes" in grids or "knn" in grids,
        FineCounts: any(kind in grids for kind in TREES),
        Histograms: sum(_nodes(plan, kind) for kind in TREES if kind in grids),
        LossGradient: descents * (heads.steps + LINE_SEARCHES),
        CellPatients: ("knn" in grids) * (MOST_CELLS.bit_length() + 2),  # each time, half of the small groups go
        CellSums: "knn" in grids,
        HeadLosses: sum(map(len, grids.values())),
    }
    return {request: times * len(plan.backbones) for request, times in each.items()}

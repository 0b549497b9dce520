"""The requests from which heads learn. `member` is the backbone whose features they concern."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, product
from typing import Annotated, ClassVar, Literal, cast

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from fedsmear.arrays import Arrays, Shapes
from fedsmear.configs.base import ADDED
from fedsmear.fusion.calibration import TEMPERATURES
from fedsmear.heads.bins import CELLS
from fedsmear.heads.dense import WAVES, GradientKind
from fedsmear.heads.fitted import model_from, scaler_from
from fedsmear.heads.growing import TreeKind
from fedsmear.heads.kind import HEAD_KINDS
from fedsmear.heads.knn import MOST_CELLS
from fedsmear.heads.scaler import ROW_BITS
from fedsmear.protocol.fixed_point import Field, Layout
from fedsmear.protocol.plan import Plan
from fedsmear.protocol.request import REAL, REQUESTS, Broadcast, Request, WithPrior
from fedsmear.protocol.task import Releases

GRADIENT_BITS = 20  # each row's gradient is rounded to this before any sum
VOTE_BITS = 8  # and its weight in a tree that is not boosted, so that those many histograms fit in 32 bits


class OnFeatures(Request):
    """A request about one backbone's features. A lab answers it only if one of the plan's heads needs it."""

    member: NonNegativeInt
    shared: ClassVar[bool] = False  # whether one answer serves all heads
    keeps_cohort = True
    sums_by_class = True

    def question(self) -> str:
        """One for all: they show the same rows in other ways, and a node's histogram is taken from its parent's."""
        return "heads"

    def is_planned(self, plan: Plan) -> bool:
        heads = [head for head in plan.settings.heads.kinds if head == getattr(self, "head", head)]
        weighed = len(getattr(self, "class_weights", plan.classes))  # with fewer, a lab would fail by its classes
        return weighed == len(plan.classes) and any(_needs(plan, head)[self.kind] for head in heads)

    def width(self, plan: Plan) -> int:
        """The number of the heads' inputs."""
        return plan.head_inputs(self.member)


class FeatureMoments(OnFeatures):
    """The sums from which the features are standardised."""

    kind: Literal["feature_moments"] = "feature_moments"
    shared, discloses = True, "sums of the features and their squares, and training images by class"

    def layout(self, plan: Plan) -> Layout:
        sums = Field((plan.backbones[self.member].features,), ROW_BITS)
        return {"images": Field((len(plan.classes),)), "sums": sums, "squares": sums}


class FeatureProducts(OnFeatures):
    """The summed outer products of the features, standardised as attached."""

    kind: Literal["feature_products"] = "feature_products"
    shared, discloses = True, "sums of products of the features"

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
    """For each class, the sums of the inputs and of their squares."""

    kind: Literal["class_moments"] = "class_moments"
    shared, discloses = True, "sums of the features and their squares, by class"

    def layout(self, plan: Plan) -> Layout:
        return dict.fromkeys(("sums", "squares"), Field((len(plan.classes), self.width(plan)), ROW_BITS))


class FineCounts(OnFeatures):
    """Counts of each input on a fine public grid, from which the bin edges are read."""

    kind: Literal["fine_counts"] = "fine_counts"
    shared, discloses = True, "a fine histogram of each feature"

    def layout(self, plan: Plan) -> Layout:
        return {"counts": Field((self.width(plan), CELLS), bits=32)}


class Bin(OnFeatures, Broadcast):
    """The lab sorts its inputs into bins with the edges attached."""

    kind: Literal["bin"] = "bin"

    def attachment(self, plan: Plan) -> Shapes:
        return {"edges": (self.width(plan), plan.settings.heads.bins - 1)}


class WithModel(OnFeatures, WithPrior):
    """A request that comes with a model of the kind `head`."""

    head: str
    shapes: Shapes

    def attachment(self, plan: Plan) -> Shapes:
        return self.shapes

    def check_attached(self, plan: Plan, attached: Arrays) -> None:
        model_from(self.head, attached, self.width(plan), len(plan.classes))


class Histograms(WithModel):
    """Histograms in some leaves of the growing trees. All trees come attached, so a lab needs no memory of them."""

    kind: Literal["histograms"] = "histograms"
    discloses = "histograms of the features in one node of a tree, with boosting's validation loss"
    finished: NonNegativeInt  # trees of earlier boosting rounds
    nodes: tuple[tuple[NonNegativeInt, NonNegativeInt], ...]  # each as (tree, node)
    columns: tuple[tuple[NonNegativeInt, ...], ...] = ()  # for each node, the inputs it may split on; else all
    class_weights: tuple[NonNegativeFloat, ...]
    shift: float = 0  # keeps AdaBoost's weights near 1
    shares: Annotated[tuple[tuple[NonNegativeInt, ...], ...], ADDED] = ()  # the inputs of each round, if several grow

    @classmethod
    def typical(cls, plan: Plan, most: int) -> Iterator[tuple[Request, float]]:
        """One request for each level of the trees. `most` counts nodes."""
        settings = plan.settings.heads
        for head, member in product(settings.kinds, range(len(plan.backbones))):
            if isinstance(kind := HEAD_KINDS[head], TreeKind):
                depths, width = settings.grid_of(head), plan.head_inputs(member)
                at_once = kind.rounds_at_once(settings, width)
                levels = math.ceil(settings.rounds / at_once) * sum(depths) if kind.boosted else max(depths)
                nodes = range(math.ceil(_needs(plan, head)["histograms"] / levels))
                columns = [range(math.isqrt(width) if kind.resampled else width // at_once)]
                yield cls.sketch(head=head, member=member, nodes=nodes, columns=columns), levels

    def check_attached(self, plan: Plan, attached: Arrays) -> None:
        super().check_attached(plan, attached)
        trees = len(attached["roots"]) - self.finished
        if any(not 0 <= tree - self.finished < trees for tree, _ in self.nodes):
            raise ValueError("no such tree")
        if len(set(self.nodes)) < len(self.nodes):
            raise ValueError("a node is asked for twice")
        kind, settings, width = self.head_kind, plan.settings.heads, self.width(plan)
        rounds = max(1, len(self.shares))
        if kind.gradient_channels and self.nodes and trees != rounds * kind.trees(settings, len(plan.classes)):
            raise ValueError("not whole rounds of trees")
        if max(chain(*self.columns, *self.shares), default=0) >= width or (self.columns and not kind.resampled):
            raise ValueError("no such input")
        if self.shares:
            at_once, dealt = kind.rounds_at_once(settings, width), list(chain(*self.shares))
            if at_once == 1 or {len(share) for share in self.shares} != {width // at_once}:
                raise ValueError("not the plan's shares")
            # With the same gradients, two nodes that are an image apart would differ by that image's inputs.
            if len(set(dealt)) < len(dealt):
                raise ValueError("an input is in two shares")

    def share_of(self, tree: int, plan: Plan) -> Sequence[int]:
        """The inputs of one growing tree. It is empty where the tree has all."""
        a_round = self.head_kind.trees(plan.settings.heads, len(plan.classes))
        return self.shares[(tree - self.finished) // a_round] if self.shares else ()

    def times(self) -> int:
        return max(1, len(self.nodes))

    @property
    def head_kind(self) -> TreeKind:
        """The declaration of `head`."""
        return cast(TreeKind, HEAD_KINDS[self.head])

    @property
    def step(self) -> float:
        """What one count in a histogram stands for."""
        return 2.0 ** -(GRADIENT_BITS if self.head_kind.boosted else VOTE_BITS)

    def layout(self, plan: Plan) -> Layout:
        channels = self.head_kind.gradient_channels or len(plan.classes) + 1
        width = len(chosen[0]) if (chosen := self.columns or self.shares) else self.width(plan)
        shape = (len(self.nodes), channels, width, plan.settings.heads.bins)
        histograms = {"histograms": Field(shape, bits=64 if self.head_kind.boosted else 32)}
        return histograms | ({"validation_loss": Field((), ROW_BITS)} if self.head_kind.gradient_channels else {})


class FourierFeatures(OnFeatures, Broadcast):
    """The lab works out the SVM's random features with the waves attached."""

    kind: Literal["lift"] = "lift"

    def attachment(self, plan: Plan) -> Shapes:
        return {"waves": (self.width(plan) + 1, WAVES)}


class LossGradient(OnFeatures):
    """The training loss of the layers attached, and its gradient."""

    kind: Literal["loss_gradient"] = "loss_gradient"
    discloses = "a head's training loss and gradient"
    head: str
    class_weights: tuple[NonNegativeFloat, ...]

    @classmethod
    def typical(cls, plan: Plan, most: int) -> Iterator[tuple[Request, float]]:
        for head, member in product(plan.settings.heads.kinds, range(len(plan.backbones))):
            if steps := _needs(plan, head)["loss_gradient"]:
                yield cls.sketch(head=head, member=member), steps

    @property
    def head_kind(self) -> GradientKind:
        """The declaration of `head`."""
        return cast(GradientKind, HEAD_KINDS[self.head])

    def attachment(self, plan: Plan) -> Shapes:
        return self.head_kind.layers(self.width(plan), len(plan.classes))

    def layout(self, plan: Plan) -> Layout:
        return {name: Field(shape, REAL) for name, shape in (self.attachment(plan) | {"loss": ()}).items()}


class CellPatients(OnFeatures):
    """The patients in each cell. An image is in its class's cell whose direction from the mean is most like its own."""

    kind: Literal["cell_patients"] = "cell_patients"
    discloses = "sizes of groups of like images"
    cells: PositiveInt

    def is_planned(self, plan: Plan) -> bool:
        return super().is_planned(plan) and self.cells <= MOST_CELLS * len(plan.classes)

    def attachment(self, plan: Plan) -> Shapes:
        width = self.width(plan)
        return {"means": (len(plan.classes), width), "directions": (self.cells, width), "classes": (self.cells,)}

    def layout(self, plan: Plan) -> Layout:
        return {"patients": Field((self.cells,), bits=32)}


class CellSums(CellPatients):
    """For each cell, the sum of its patients' mean inputs."""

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


def _needs(plan: Plan, head: str) -> Counter[str]:
    """The most requests of each kind for one head on one backbone, with those that every head needs."""
    settings = plan.settings.heads
    needs = Counter(feature_moments=1, feature_products=bool(settings.bottleneck), prepare=1)
    needs.update(HEAD_KINDS[head].needs(settings, len(plan.classes)), head_losses=len(settings.grid_of(head)))
    return needs


def head_releases(plan: Plan) -> Releases:
    """The most sums of each kind that the plan's heads need, without differential privacy.

    They stand in the order in which they are defined here, and an approval code hashes that order.
    """
    needs = [_needs(plan, head) for head in plan.settings.heads.kinds]
    return {
        request: len(plan.backbones) * (any if request.shared else sum)(each[kind] for each in needs)
        for kind, request in REQUESTS.items()
        if issubclass(request, OnFeatures) and not issubclass(request, Broadcast)
    }

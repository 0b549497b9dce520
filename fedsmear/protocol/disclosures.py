"""Every exact release of a study without DP. The approval page lists them, and the gate answers nothing else."""

from dataclasses import dataclass

from fedsmear.fusion.choose import MOST_COUNTS
from fedsmear.heads.forest import boosted_classes
from fedsmear.protocol.heads import MOST_CELLS, TREES
from fedsmear.protocol.plan import Plan
from fedsmear.strategies import strategy_for

LINE_SEARCHES = 41  # L-BFGS looks at its limit only between line searches, of 20 sums each, and may restart one


@dataclass(frozen=True)
class Disclosure:
    meaning: str
    times: int  # at most, counting requests of the same content once
    summed: bool = True
    alone: bool = False  # also given as the lab's own, where it consents
    noised: bool = False  # instead of blurred


def disclosures(plan: Plan) -> dict[str, Disclosure]:
    """By the kind of request, in the order of the study."""
    rows = _testing(plan)
    if plan.task == "train":
        rows = (_detecting(plan) if plan.detects else _classifying(plan) | _heads(plan)) | rows
    return {kind: row for kind, row in rows.items() if row.times and not plan.private}


def _training(plan: Plan) -> Disclosure:
    name, strategy = plan.settings.strategy.name, strategy_for(plan.settings.strategy)
    extras = [
        "mean gradient" if (name, extra) == ("scaffold", "control") else extra
        for extra in strategy.extra_vectors + strategy.extra_numbers
    ]
    return Disclosure(
        "a round's change to the model's weights, the training loss and the lab's share of all training images"
        + f"; for {name} also its {', '.join(extras)}" * bool(extras),
        plan.settings.train.rounds * len(plan.trained),
    )


def _classifying(plan: Plan) -> dict[str, Disclosure]:
    validations = _training(plan).times * (1 + (plan.settings.selection.by == "loss"))
    return {
        "census": Disclosure(
            "numbers of images and patients, by split and class, and whether there are patient ids", 1, alone=True
        ),
        "train": _training(plan),
        "validate": Disclosure("the validation loss, and numbers of validation images and right answers", validations),
        "validation_rows": Disclosure(
            "each validation image's probabilities and label, shuffled", 1, summed=False, alone=True
        ),
        "temperature_losses": Disclosure("validation losses, to calibrate the models", 1),
        "blend_counts": Disclosure(
            "right answers and score histograms of blends of the models, on the validation images", MOST_COUNTS
        ),
        "drift_moments": Disclosure(
            "noised moments of training patients' features, to measure drift",
            int(plan.measures_drift),
            alone=True,
            noised=True,
        ),
    }


def _detecting(plan: Plan) -> dict[str, Disclosure]:
    boxes = "numbers of labelled, found and right validation boxes, by class and score"
    return {
        "field_census": Disclosure(
            "numbers of fields, empty fields, patients and boxes, by split and class, and whether there are ids",
            1,
            alone=True,
        ),
        "train": _training(plan),
        "validate_boxes": Disclosure(f"{boxes}, after a round", _training(plan).times),
        "match_counts": Disclosure(f"{boxes}, to choose among checkpoints", 1),
    }


def _testing(plan: Plan) -> dict[str, Disclosure]:
    times = 1 + bool(plan.settings.personal) + sum(map(len, plan.subgroups.values()))
    kind, counts = (
        ("match", "numbers of test fields and patients, miscounts, and labelled, found and right boxes by score")
        if plan.detects
        else ("test", "the number of test patients, confusion matrices, and histograms of scores and confidence")
    )
    counts += "; once more for the lab's personal model" * bool(plan.settings.personal)
    return {
        f"{kind}_tally": Disclosure(counts, times, alone=True),
        f"{kind}_spread": Disclosure("the variance of each test score over patients, for intervals", times, alone=True),
    }


def _heads(plan: Plan) -> dict[str, Disclosure]:
    heads = plan.settings.heads
    grids = {kind: heads.grid_of(kind) for kind in heads.kinds}
    descents = sum(len(grids.get(kind, ())) for kind in ("logistic_regression", "mlp", "svm"))
    each = {
        "feature_moments": ("sums of the features and their squares, and training images by class", bool(grids)),
        "feature_products": ("sums of products of the features", bool(grids and heads.bottleneck)),
        "class_moments": ("sums of the features and their squares, by class", "naive_bayes" in grids or "knn" in grids),
        "fine_counts": ("a fine histogram of each feature", any(kind in grids for kind in TREES)),
        "histograms": (
            "histograms of the features in one node of a tree, with boosting's validation loss",
            sum(_nodes(plan, kind) for kind in TREES if kind in grids),
        ),
        "loss_gradient": ("a head's training loss and gradient", descents * (heads.steps + LINE_SEARCHES)),
        # Each time, half of the groups that are too small go.
        "cell_patients": ("sizes of groups of like images", ("knn" in grids) * (MOST_CELLS.bit_length() + 2)),
        "cell_sums": ("sums of patients' mean features in those groups", "knn" in grids),
        "head_losses": ("a head's validation loss and right answers", sum(map(len, grids.values()))),
    }
    return {kind: Disclosure(meaning, times * len(plan.backbones)) for kind, (meaning, times) in each.items()}


def _nodes(plan: Plan, kind: str) -> int:
    """The most that growing one head asks for. In boosting, a node's sibling comes from their parent."""
    heads = plan.settings.heads
    depths = [int(depth) for depth in heads.grid_of(kind)]
    if kind in ("decision_tree", "random_forest"):
        return (2 ** max(depths) - 1) * (heads.forest_size if kind == "random_forest" else 1)
    trees = 1 if kind == "adaboost" else len(boosted_classes(len(plan.classes)))
    return trees * sum(heads.rounds * 2 ** (depth - 1) + 1 for depth in depths)

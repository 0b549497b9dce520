"""Every release of a private study. Each lab works out the noise for itself, from epsilon and the plan's shape."""

from fedsmear.privacy.accounting import Release, with_noise
from fedsmear.protocol.plan import SPLITS, Plan

CENSUS_SHARE = 0.05
MEANINGS = {
    "census": "how many there are, by split and class",
    "head": "gradients of the head",
    "finetune": "gradients of the whole network",
    "moments": "feature moments, for scaling and bin edges",
    "logistic": "gradients of logistic regression",
    "leaves": "gradients in the leaves of trees",
    "accuracy": "accuracy, to choose a round",
    "reliability": "confidence counts, to calibrate",
    "blends": "accuracy of blends, to choose weights",
    "positives": "scores of diseased images, for the threshold",
    "test": "confusion and score counts",
    "matches": "right, found and labelled boxes",
}


def checkpoints(plan: Plan) -> list[int]:
    """The rounds among which validation may choose: the middle and the end of each phase."""
    head, finetune = plan.settings.privacy.head_rounds, plan.settings.privacy.finetune_rounds
    return sorted({-(-head // 2), head, head + -(-finetune // 2), head + finetune})


def releases(plan: Plan) -> dict[str, Release]:
    privacy, kinds = plan.settings.privacy, plan.settings.heads.kinds
    trained, backbones = len(plan.trained), len(plan.backbones)
    assert privacy.epsilon is not None
    counts = {
        "train": {
            "head": trained * privacy.head_rounds,
            "finetune": trained * privacy.finetune_rounds,
            "moments": backbones * bool(kinds),
            "logistic": backbones * privacy.head_rounds * ("logistic_regression" in kinds),
            "leaves": backbones * privacy.tree_rounds * ("xgboost" in kinds),
        },
        "validation": {
            "accuracy": trained * len(checkpoints(plan)),
            "reliability": 1,
            "blends": int(len(plan.members) > 1),
            "positives": int(plan.settings.fusion.target_sensitivity is not None),
        },
        "test": {"test": 1},
    }
    if plan.detects:
        counts = {"train": {"finetune": trained * plan.settings.detect.private_rounds}, "test": {"matches": 1}}
    if plan.task == "evaluate":
        (name,) = counts["test"]
        return {name: with_noise((Release(name, ("test",), 1, 1.0),), privacy.epsilon, privacy.delta)[0]}
    wanted = [Release("census", SPLITS, 1, CENSUS_SHARE)]
    for split, planned in counts.items():
        used = {name: count for name, count in planned.items() if count}
        for name, count in used.items():
            rate = privacy.sample_rate if name == "finetune" else 1.0
            wanted.append(Release(name, (split,), count, (1 - CENSUS_SHARE) / len(used), rate))
    return {release.name: release for release in with_noise(tuple(wanted), privacy.epsilon, privacy.delta)}

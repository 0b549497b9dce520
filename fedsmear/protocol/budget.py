"""Every release of a private study. Each lab works out the noise for itself, from epsilon and the plan's shape."""

from fedsmear.privacy.accounting import Release, with_noise
from fedsmear.protocol.plan import SPLITS, Plan

CENSUS_SHARE = 0.05
MEANINGS = {
    "census": "how many there are, by split and class",
    "head": "gradients of the head",
    "finetune": "gradients of the whole network",
    "accuracy": "accuracy, to choose a round",
    "reliability": "confidence counts, to calibrate",
    "blends": "accuracy of blends, to choose weights",
    "positives": "scores of diseased images, for the threshold",
    "test": "confusion and score counts",
}


def checkpoints(plan: Plan) -> list[int]:
    """The rounds among which validation may choose: the middle and the end of each phase."""
    head, finetune = plan.settings.privacy.head_rounds, plan.settings.privacy.finetune_rounds
    return sorted({-(-head // 2), head, head + -(-finetune // 2), head + finetune})


def releases(plan: Plan) -> dict[str, Release]:
    privacy, members = plan.settings.privacy, len(plan.members)
    assert privacy.epsilon is not None
    counts = {
        "train": {"head": members * privacy.head_rounds, "finetune": members * privacy.finetune_rounds},
        "validation": {
            "accuracy": members * len(checkpoints(plan)),
            "reliability": 1,
            "blends": int(members > 1),
            "positives": int(plan.settings.fusion.target_sensitivity is not None),
        },
        "test": {"test": 1},
    }
    if plan.task == "evaluate":
        return {"test": with_noise((Release("test", ("test",), 1, 1.0),), privacy.epsilon, privacy.delta)[0]}
    wanted = [Release("census", SPLITS, 1, CENSUS_SHARE)]
    for split, kinds in counts.items():
        used = {name: count for name, count in kinds.items() if count}
        for name, count in used.items():
            rate = privacy.sample_rate if name == "finetune" else 1.0
            wanted.append(Release(name, (split,), count, (1 - CENSUS_SHARE) / len(used), rate))
    return {release.name: release for release in with_noise(tuple(wanted), privacy.epsilon, privacy.delta)}

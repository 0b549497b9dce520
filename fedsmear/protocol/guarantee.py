"""A study's privacy guarantee, in numbers and in words."""

import math
from dataclasses import replace
from typing import Any

from fedsmear.privacy.accounting import epsilon_of
from fedsmear.protocol.budget import cost_of_folds, releases, trust, units_needed_to_choose, validation_noise
from fedsmear.protocol.plan import Plan
from fedsmear.report.rounding import percent
from fedsmear.report.wording import meaning_of

NO_GUARANTEE = {
    "differential_privacy": False,
    "statement": "No image left a lab. The model was trained without differential privacy, "
    "so nothing bounds what it may reveal about a patient.",
}


def guarantee(plan: Plan) -> dict[str, Any]:
    """What this study alone guarantees, as metrics.json and the approval page give it."""
    privacy = plan.settings.privacy
    if privacy.epsilon is None:
        return NO_GUARANTEE | {"secure_sums": plan.secure_sums}
    protected = "any one patient, with all of their images" if privacy.unit == "patient" else "any one image"
    stated = {
        "differential_privacy": True,
        "secure_sums": plan.secure_sums,
        "unit": privacy.unit,
        "epsilon": privacy.epsilon,
        "delta": privacy.delta,
        "labs": {lab: {"epsilon": privacy.epsilon, "delta": privacy.delta} for lab in plan.labs},
        "statement": f"Differential privacy with epsilon {privacy.epsilon:g} and delta {privacy.delta:g}, at each lab: "
        f"it covers {protected}. {meaning_of(privacy.epsilon, privacy.delta, privacy.unit)}"
        + (" A patient with many images is protected far less." if privacy.unit == "image" else ""),
        "covers": "Every number that a lab computed from its images and sent in this study, "
        "and so the model and the noised scores.",
        "trusts": "Each lab's own machine. Every lab adds its full noise, so neither the coordinator nor another "
        "lab has to be trusted for this guarantee.",
        "excludes": "Which lab a patient attends, the class names, how long a lab takes, a lab's refusals and "
        "faults, other studies (a patient at two labs spends at "
        "both), settings that were tuned on the same data, and a simulation's exact scores and split lists.",
        "releases": [release.stored() for release in releases(plan).values()],
        "units_needed_to_choose": units_needed_to_choose(plan) or None,
        **({"all_folds": vars(cost_of_folds(plan))} if plan.settings.folds else {}),
    }
    return _with_shared_noise(stated, plan) if privacy.shared else stated


def _epsilon_among(plan: Plan, honest: int) -> float:
    """A bound on the study's epsilon where only so many labs' parts of the noise stay secret. It ignores sampling."""
    left = [replace(release, shared_among=honest, sample_rate=1) for release in releases(plan).values()]
    return math.ceil(10 * epsilon_of(left, plan.settings.privacy.delta)) / 10


def _with_shared_noise(stated: dict[str, Any], plan: Plan) -> dict[str, Any]:
    """The guarantee, with whom it trusts and what is left of it if that trust is misplaced."""
    fewest, colluders, alone = trust(plan).labs, trust(plan).colluders, _epsilon_among(plan, 1)
    terms = {"noise": "shared", "quorum": fewest, "colluders": colluders}
    if fewest - colluders == 1:
        return stated | terms | {"trusts": f"{stated['trusts']} With so few labs, sharing the noise saves none."}
    trusts = [
        f"Each lab's own machine, and the other labs ({', '.join(plan.labs)} take part).",
        f"Every lab adds only a part of the noise, and lets it be opened only in one masked sum of {fewest} labs or "
        "more. The coordinator need not be trusted, but a lab that it runs counts as colluding, as does any that adds "
        "no noise or gives its part away.",
    ]
    if colluders:
        condition = f"all but {colluders} of them to add their parts and keep them secret"
        trusts.append(f"If all other labs collude, a lab's own part still gives epsilon {alone:g}.")
    else:
        condition = "all of them to add their parts and keep them secret, and is weaker towards the labs themselves"
        trusts.append(
            "Each lab knows its own part, and can take it off what it is sent: towards any one of them epsilon is "
            f"{_epsilon_among(plan, fewest - 1):g}, and towards all the others together {alone:g}."
        )
    return stated | {
        **terms,
        "statement": f"{stated['statement']} The labs share one noise, so the bound trusts {condition}.",
        "trusts": " ".join(trusts),
        "excludes": f"{stated['excludes']} A patient at two labs counts twice against one noise, and loses more than "
        "two studies would cost.",
    }


def model_guarantee(plan: Plan) -> dict[str, Any]:
    """The guarantee of the final model, which also carries whatever the model that it began as reveals."""
    stated = guarantee(plan)
    if plan.started_from is None:
        return stated
    if plan.task == "evaluate":
        return {"differential_privacy": None, "statement": plan.started_from}
    earlier = f" That is for this study alone. It started from an earlier model, which says: {plan.started_from}"
    return stated | {"statement": stated["statement"] + earlier}


def describe(plan: Plan) -> str:
    """The privacy plan as text, which is shown before anything is spent."""
    stated, unit = guarantee(plan), plan.settings.privacy.unit
    lines = [
        f"Privacy plan. {stated['statement']}",
        f"  {'release':<46}{'split':<12}{'times':>6}{'sampled':>9}{'noise':>8}",
    ]
    for release in releases(plan).values():
        split = "each" if len(release.splits) > 1 else release.splits[0]
        lines.append(
            f"  {release.meaning:<46}{split:<12}{release.count:>6}"
            f"{percent(release.sample_rate, 0):>9}{release.noise_multiplier:>8.2f}"
        )
    lines.append(f"Each lab adds that noise, as a standard deviation, to sums that one {unit} moves by at most 1.")
    if plan.settings.privacy.shared:
        lines.append(f"It trusts: {stated['trusts']}")
    if folds := plan.settings.folds:
        lines.append(f"This is one of {folds} folds. Together they cost epsilon {stated['all_folds']['epsilon']:g}.")
    validating = {name for name, release in releases(plan).items() if release.splits == ("validation",)}
    if validating <= {"errors"}:  # the rule for patients chooses no round
        return "\n".join(lines)
    lines += [
        f"Validation counts carry noise of about {validation_noise(plan):.0f} {unit}s. With fewer than "
        f"{units_needed_to_choose(plan):,} validation {unit}s they are mostly noise: the study then keeps the last "
        "round and equal weights, with no calibration or threshold.",
    ]
    return "\n".join(lines)

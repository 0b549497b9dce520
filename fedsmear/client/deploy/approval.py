"""A person approves each study, from a page that lists all it would release."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fedsmear.client.policy import Policy
from fedsmear.errors import NotYet, Refusal, UserError
from fedsmear.files import write_atomically
from fedsmear.progress import say
from fedsmear.protocol.budget import MEANINGS, releases
from fedsmear.protocol.heads import TREES
from fedsmear.protocol.plan import Plan
from fedsmear.protocol.promise import guarantee
from fedsmear.report.page import TEMPLATES
from fedsmear.strategies import strategy_for

CODE_LENGTH = 12


class Approvals:
    """The pages in a lab's folder, as the person who approves sees them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def waiting(self) -> dict[str, Path]:
        """Each page that has no approval yet, by its code, oldest first."""
        pages = sorted(self.folder.glob("*.html"), key=lambda page: page.stat().st_mtime)
        return {page.stem[:CODE_LENGTH]: page for page in pages if not page.with_suffix(".approved").exists()}

    def approve(self, code: str) -> Path:
        pages = [page for page in self.folder.glob("*.html") if page.stem.startswith(code.lower())]
        if len(code) < CODE_LENGTH or len(pages) != 1:
            raise UserError(
                f"{code} is not the code of exactly one study. `fedsmear lab status` lists those that wait."
            )
        write_atomically(pages[0].with_suffix(".approved"), b"")
        return pages[0]


@dataclass(frozen=True)
class PageApprover:
    """A page is named by the digest of the plan and of what it lists, so its approval fits nothing else."""

    folder: Path
    lab: str
    policy: Policy
    recipient: str
    check_data: Callable[[Plan], object]

    def check(self, plan: Plan) -> None:
        if (self.folder / f"{plan.study}.closed").exists():
            raise Refusal("this study is over")
        rows = _releases(plan, self.policy)
        digest = hashlib.sha256(json.dumps([plan.digest(), self.recipient, rows]).encode()).hexdigest()
        page = self.folder / f"{digest}.html"
        if not page.exists():
            self.check_data(plan)  # so that nobody approves what cannot run
            shown = {"plan": plan, "promise": guarantee(plan), "releases": rows, "code": digest[:CODE_LENGTH]}
            text = TEMPLATES.get_template("approval.html").render(
                shown, lab=self.lab, recipient=self.recipient, cap=self.policy.cap
            )
            write_atomically(page, text.encode())
            say(f"A new study: {page}")
        if self.policy.approval and not page.with_suffix(".approved").exists():
            raise NotYet("it is waiting for a person to approve the study")

    def retire(self, plan: Plan) -> None:
        write_atomically(self.folder / f"{plan.study}.closed", b"")


def _releases(plan: Plan, policy: Policy) -> list[dict[str, str]]:
    summed = "the coordinator"
    if plan.secure_sums:
        summed += f", only as a sum over at least {policy.min_cohort} labs"
    rows: list[tuple[str, object, str, str]] = []
    if plan.private:
        for name, release in releases(plan).items():
            rows.append((MEANINGS[name], release.count, summed, f"noise of {release.noise:.2f}"))
    else:
        rounds = plan.settings.train.rounds * len(plan.trained)
        exact: list[tuple[str, object]] = [("test counts, with resampled copies for intervals", 1)]
        if plan.task == "train" and plan.detects:
            exact[:0] = [
                ("numbers of fields, patients and boxes, by split and class", 1),
                ("changes to the model's weights, and the training loss", rounds),
                ("numbers of found and right validation boxes, by class and score", rounds + 1),
            ]
        elif plan.task == "train":
            exact[:0] = [
                ("numbers of images and patients, by split and class", 1),
                ("changes to the model's weights, and the training loss", rounds),
                ("validation loss and accuracy", rounds),
                ("validation counts, to calibrate and fuse the models", "about 10"),
            ]
            exact += _for_heads(plan)
            exact += [
                ("test counts of the lab's personal model", int(bool(plan.settings.personal))),
                ("sums of patients' mean features, to measure drift", int(plan.measures_drift)),
            ]
        if plan.task == "train":
            strategy = strategy_for(plan.settings.strategy)
            extras = ", ".join(strategy.extra_vectors + strategy.extra_numbers)
            exact += [(f"what {plan.settings.strategy.name} adds to each change: {extras}", rounds * bool(extras))]
            by = plan.settings.selection.by
            exact += [(f"the lab's {by} again, to select who trains", rounds * (by != "random"))]
        rows += [(meaning, times, summed, "no noise") for meaning, times in exact if times]
    if policy.answers_alone and not plan.private:
        alone = "the coordinator, as this lab's own"
        rows.append(("this lab's size and test counts", 1, alone, "none"))
        if plan.task == "train" and not plan.detects:
            rows.append(("each validation image's probabilities and label, shuffled", 1, alone, "none"))
        if plan.measures_drift:
            rows.append(("this lab's sums of mean features", 1, alone, "none"))
    return [dict(zip(("meaning", "times", "recipient", "protection"), map(str, row), strict=True)) for row in rows]


def _for_heads(plan: Plan) -> list[tuple[str, object]]:
    heads, backbones = plan.settings.heads, len(plan.backbones)

    groups = f"at least {heads.prototype_patients} patients, or images where there are no ids"

    def among(*kinds: str) -> bool:
        return bool(set(kinds) & set(heads.kinds))

    return [
        (
            "sums of the features, their squares" + " and products" * bool(heads.bottleneck),
            backbones * bool(heads.kinds),
        ),
        ("sums of the features and their squares, by class", backbones * among("naive_bayes", "knn")),
        ("histograms of the features in the nodes of trees, and validation losses", "hundreds" * among(*TREES)),
        ("losses and gradients of the heads", "hundreds" * among("logistic_regression", "mlp", "svm")),
        (f"sizes and mean features of groups, which the coordinator keeps to {groups}", "tens" * among("knn")),
        (
            "validation loss and accuracy of the heads",
            backbones * sum(len(heads.grid_of(kind)) for kind in heads.kinds),
        ),
    ]

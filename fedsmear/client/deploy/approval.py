"""A person approves each study, from a page that lists all it would release."""

from pathlib import Path

from fedsmear.client.policy import Policy
from fedsmear.errors import UserError
from fedsmear.files import write_atomically
from fedsmear.protocol.budget import MEANINGS, releases
from fedsmear.protocol.plan import Plan
from fedsmear.protocol.promise import guarantee
from fedsmear.report.page import TEMPLATES

CODE_LENGTH = 12


class Approvals:
    """Files are named by the plan's whole digest, so an approval fits no other plan."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def page(self, plan: Plan) -> Path:
        return self._folder / f"{plan.digest()}.html"

    def given(self, plan: Plan) -> bool:
        return self.page(plan).with_suffix(".approved").exists()

    def request(self, plan: Plan, lab: str, policy: Policy, recipient: str) -> None:
        page = TEMPLATES.get_template("approval.html").render(
            plan=plan,
            lab=lab,
            recipient=recipient,
            cap=policy.cap,
            promise=guarantee(plan),
            releases=_releases(plan, policy),
            code=plan.digest()[:CODE_LENGTH],
        )
        write_atomically(self.page(plan), page.encode())

    def waiting(self) -> dict[str, Path]:
        """Each page that has no approval yet, by its code, oldest first."""
        pages = sorted(self._folder.glob("*.html"), key=lambda page: page.stat().st_mtime)
        return {page.stem[:CODE_LENGTH]: page for page in pages if not page.with_suffix(".approved").exists()}

    def approve(self, code: str) -> Path:
        pages = [page for page in self._folder.glob("*.html") if page.stem.startswith(code.lower())]
        if len(code) < CODE_LENGTH or len(pages) != 1:
            raise UserError(
                f"{code} is not the code of exactly one study. `fedsmear lab status` lists those that wait."
            )
        write_atomically(pages[0].with_suffix(".approved"), b"")
        return pages[0]


def _releases(plan: Plan, policy: Policy) -> list[dict[str, str]]:
    summed = "the coordinator"
    if plan.secure_sums:
        summed += f", only as a sum over at least {policy.min_cohort} labs"
    rows: list[tuple[str, object, str, str]] = []
    if plan.private:
        for name, release in releases(plan).items():
            rows.append((MEANINGS[name], release.count, summed, f"noise of {release.noise:.2f}"))
    else:
        rounds = plan.settings.train.rounds * len(plan.members)
        exact: list[tuple[str, object]] = [("test counts, with resampled copies for intervals", 1)]
        if plan.task == "train":
            exact[:0] = [
                ("numbers of images and patients, by split and class", 1),
                ("changes to the model's weights, and the training loss", rounds),
                ("validation loss and accuracy", rounds),
                ("validation counts, to calibrate and fuse the models", "about 10"),
            ]
        rows += [(meaning, times, summed, "no noise") for meaning, times in exact]
    if policy.answers_alone and not plan.private:
        alone = "the coordinator, as this lab's own"
        rows.append(("this lab's size and test counts", 1, alone, "none"))
        if plan.task == "train":
            rows.append(("each validation image's probabilities and label, shuffled", 1, alone, "none"))
    return [dict(zip(("meaning", "times", "recipient", "protection"), map(str, row), strict=True)) for row in rows]

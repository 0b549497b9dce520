"""A run's results as JSON, as a tidy table and as a page."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedsmear.files import read_versioned, write_atomically, write_csv, write_json
from fedsmear.models.bundle import Bundle
from fedsmear.models.detector.bundle import DetectorBundle
from fedsmear.report.detection import BOX_TITLES
from fedsmear.report.earlier import upgraded
from fedsmear.report.metrics import TITLES
from fedsmear.report.page import TEMPLATES, render

FORMAT = 1
OUTSIDE = "exact, outside the guarantee"
COLUMNS = ("scope", "group", "model", "metric", "value", "low", "high", "images", "patients")


def publish(run: Path, results: dict[str, Any]) -> None:
    results = upgraded(results)  # a resumed study may have been tested by an earlier release
    write_json(run / "metrics.json", {"format": FORMAT} | results)
    write_csv(run / "metrics.csv", COLUMNS, _tidy(results))
    write_atomically(run / "report.html", render(read_results(run)).encode(errors="replace"))


def publish_scores(
    folder: Path, bundle: Bundle | DetectorBundle, groups: dict[str, Any], about: str, with_patients: bool
) -> None:
    """A lab's own report."""
    scores = {
        "classes": bundle.classes,
        "detects": isinstance(bundle, DetectorBundle),
        "positive": bundle.positive_name if isinstance(bundle, Bundle) else None,
        "privacy": bundle.privacy,
        "groups": groups,
    }
    write_json(folder / "scores.json", {"format": FORMAT} | scores)
    page = TEMPLATES.get_template("scores.html").render(scores, about=about, with_patients=with_patients)
    write_atomically(folder / "report.html", page.encode())


def read_results(run: Path) -> dict[str, Any]:
    return dict(upgraded(read_versioned(run / "metrics.json", FORMAT)))


def _tidy(results: dict[str, Any]) -> Iterator[tuple[object, ...]]:
    test = results["test"]
    scopes = [("overall", {"all": test["overall"]}), ("lab", test["labs"]), *test["subgroups"].items()]
    if exact := results.get("exact"):
        scopes += [(f"{OUTSIDE}: overall", {"all": exact["overall"]}), (f"{OUTSIDE}: lab", exact["labs"])]
    for scope, groups in scopes:
        for group, summary in groups.items():
            for model, scores in summary["models"].items() if summary else ():
                named = {metric: scores[metric] for metric in (BOX_TITLES if results.get("detects") else TITLES)}
                for label, own in scores["per_class"].items() if results.get("detects") else ():
                    named |= {f"{metric}: {label}": own[metric] for metric in BOX_TITLES}
                for metric, score in named.items():
                    figures = (score[part] for part in ("value", "low", "high"))
                    yield (scope, group, model, metric, *figures, summary["images"], summary["patients"])

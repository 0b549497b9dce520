"""A run's results as JSON, as a tidy table and as a page."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedsmear.files import read_versioned, write_csv, write_json
from fedsmear.report.benefit import shown
from fedsmear.report.exports import export, tables_of
from fedsmear.report.jackknife import estimate
from fedsmear.report.metrics import BALANCED, FUSED, OWN_METRICS, balanced_accuracy
from fedsmear.report.page import write_page
from fedsmear.report.patients import TITLES as PATIENT_TITLES
from fedsmear.report.task_report import REPORTS, report_for

if TYPE_CHECKING:
    from fedsmear.models.bundle import AnyBundle


FORMAT = 1
OUTSIDE = "exact, outside the guarantee"
COLUMNS = ("scope", "group", "model", "metric", "value", "low", "high", "images", "patients")


def publish(run: Path, results: dict[str, Any]) -> None:
    """Writes metrics.json, metrics.csv, report.html, the tables and the charts into the folder `run`."""
    results = upgraded(results)  # a resumed study may have been tested by an earlier release
    write_json(run / "metrics.json", {"format": FORMAT} | results)
    write_csv(run / "metrics.csv", COLUMNS, tidy(results))
    results = read_results(run)
    export(run, tables_of(results), _write_report(run / "report.html", results))


def _write_report(file: Path, results: dict[str, Any]) -> dict[str, str]:
    """Returns the page's charts."""
    report = report_for(results)
    if results["task"] == "evaluate":
        test = results["test"]
        groups = ({"All labs together": test["overall"]} if test["overall"] else {}) | test["labs"]
        about = "An earlier model, scored on the labs' test patients without any training."
        write_page(file, "scores.html", results, report=report, groups=groups, about=about, with_patients=True)
        return {}
    template, values = report.page(results)
    write_page(file, template, values, report=report, cautions=report.cautions(results))
    return dict(values["charts"])


def publish_scores(
    folder: Path,
    bundle: "AnyBundle",
    groups: dict[str, Any],
    about: str,
    with_patients: bool,
    remark: str = "",
    benefit: dict[str, Any] | None = None,
) -> None:
    """Writes a lab's own scores.json and report.html."""
    report = REPORTS[bundle.task]
    scores: dict[str, Any] = {"classes": bundle.classes, **report.marker, "positive": bundle.positive_name}
    scores |= {"privacy": bundle.privacy, "groups": groups} | ({"benefit": benefit} if benefit else {})
    write_json(folder / "scores.json", {"format": FORMAT} | scores)
    scores |= {"remark": remark, "answers": benefit and shown(benefit)}
    write_page(folder / "report.html", "scores.html", scores, report=report, about=about, with_patients=with_patients)


def read_results(run: Path) -> dict[str, Any]:
    """What a run's metrics.json holds, brought up to this release."""
    return dict(upgraded(read_versioned(run / "metrics.json", FORMAT)))


def upgraded(stored: Any) -> Any:
    """Results of an earlier release, with a balanced accuracy beside each confusion matrix that lacks one."""
    if not isinstance(stored, dict):
        return stored
    if BALANCED in stored or not isinstance(stored.get("confusion"), list):
        return {key: upgraded(part) for key, part in stored.items()}
    score = estimate(float(balanced_accuracy(np.array(stored["confusion"])).clip(0, 1)), np.nan, 0)
    # Noised scores must show their noise. The mean of two intervals is wide enough for the mean of their scores.
    if "per_class" not in stored and score["value"] is not None:
        parts = [stored["sensitivity"], stored["specificity" if len(stored["confusion"]) == 2 else "sensitivity"]]
        score = {end: (parts[0][end] + parts[1][end]) / 2 for end in score}
    return stored | {BALANCED: score}


def tidy(results: dict[str, Any]) -> Iterator[tuple[object, ...]]:
    """The rows of metrics.csv."""
    test = results["test"]
    scopes = [("overall", {"all": test["overall"]}), ("lab", test["labs"]), *test["subgroups"].items()]
    if exact := results.get("exact"):
        scopes += [(f"{OUTSIDE}: overall", {"all": exact["overall"]}), (f"{OUTSIDE}: lab", exact["labs"])]
    for scope, groups in scopes:
        for group, summary in groups.items():
            for model, scores in summary["models"].items() if summary else ():
                for metric, score in report_for(results).table_scores(scores).items():
                    figures = (score[part] for part in ("value", "low", "high"))
                    yield (scope, group, model, metric, *figures, summary["images"], summary["patients"])
    for metric, value in results.get(OWN_METRICS, {}).items():
        yield (
            "own metrics",
            "all",
            FUSED,
            metric,
            value,
            None,
            None,
            test["overall"]["images"],
            test["overall"]["patients"],
        )
    if tested := results.get("patient_test"):
        patients = np.sum(tested["results"]) if "results" in tested else None
        for metric in PATIENT_TITLES:
            yield ("patients", "all", FUSED, f"patient_{metric}", *tested[metric].values(), None, patients)

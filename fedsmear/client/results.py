"""A lab keeps the final model and writes its own report. Nothing goes back."""

from collections.abc import Callable
from pathlib import Path

from fedsmear.arrays import Arrays
from fedsmear.client.context import LabContext
from fedsmear.data.splits import write_splits
from fedsmear.files import write_json
from fedsmear.inference.predictor import PREDICTORS
from fedsmear.models.bundle import AnyBundle, load_bundle
from fedsmear.report.publish import publish_scores


def keep_result(context: LabContext, build: Callable[[], AnyBundle]) -> Arrays:
    """Saves the final model in the lab's results folder, beside the lab's own report."""
    if context.lab.results is None:  # a simulated lab shares the run's folder
        return {}
    folder, bundle = context.lab.results / context.plan.study, build()
    bundle.save(folder / "model")
    write_json(folder / "plan.json", context.plan.model_dump(mode="json"))  # for `lab audit`
    try:
        _list_patients(context, folder)
        _write_report(context, folder)
    except Exception as error:  # whether scoring fails depends on the images, so the coordinator must not learn it
        context.lab.store.note_error(error)
    return {}


def _list_patients(context: LabContext, folder: Path) -> None:
    """Writes splits.csv, by which `evaluate` leaves out patients whom the model has seen."""
    rows = (
        ("", "", owner * context.has_patient_ids, context.lab.name, split, digest)
        for split, images in context.splits.items()
        for digest, owner in images.owners_by_digest().items()
    )
    write_splits(folder, rows)


def _write_report(context: LabContext, folder: Path) -> None:
    bundle = load_bundle(folder / "model", context.lab.device)
    scores = PREDICTORS[bundle.task](bundle).score(context.splits["test"])
    about = "These are this lab's own exact scores. They were worked out here, and this report was sent to nobody."
    publish_scores(folder, bundle, {context.lab.name: scores}, about, context.has_patient_ids)

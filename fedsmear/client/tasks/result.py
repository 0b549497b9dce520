"""The final model arrives, and the lab writes its own report. Nothing goes back."""

from pathlib import Path

from fedsmear.client.lab import Work
from fedsmear.data.seen import write_splits
from fedsmear.detection.bundle import load_either
from fedsmear.files import write_json
from fedsmear.inference.evaluate import find_in_set, predict_set, score_fields, score_set
from fedsmear.models.bundle import Bundle
from fedsmear.protocol.detection import DeliverDetector
from fedsmear.protocol.fixed_point import Arrays
from fedsmear.protocol.outcome import attach, bundle_of
from fedsmear.protocol.requests import Deliver
from fedsmear.report.publish import publish_scores


def deliver(work: Work, request: Deliver | DeliverDetector, attached: Arrays) -> Arrays:
    if isinstance(request, Deliver) and work.store.has("personal-0"):
        own = attach([work.store.recall(f"personal-{member}") for member in range(len(work.plan.backbones))])
        bundle_of(work.plan, request.model_copy(update={"usual": None}), own).save(
            work.lab.store.personal / work.plan.study
        )
    if work.lab.results is None:  # a simulated lab shares the run's folder
        return {}
    folder = work.lab.results / work.plan.study
    bundle = (
        bundle_of(work.plan, request, attached) if isinstance(request, Deliver) else request.bundle(work.plan, attached)
    )
    bundle.save(folder / "model")
    write_json(folder / "plan.json", work.plan.model_dump(mode="json"))  # for `lab audit`
    try:
        _list_patients(work, folder)
        _write_report(work, folder)
    except Exception as error:  # whether scoring fails depends on the images, so the coordinator must not learn it
        work.lab.store.note_error(error)
    return {}


def _list_patients(work: Work, folder: Path) -> None:
    """For `evaluate`, which leaves out those whom a model may have seen."""
    rows = (
        ("", "", owner * work.has_patient_ids, work.lab.name, split, digest)
        for split, images in work.splits.items()
        for digest, owner in images.owners_by_digest().items()
    )
    write_splits(folder, rows)


def _write_report(work: Work, folder: Path) -> None:
    bundle, images = load_either(folder / "model", work.lab.device), work.splits["test"]
    if isinstance(bundle, Bundle):
        scores = score_set(bundle, images, predict_set(bundle, images))
    else:
        scores = score_fields(bundle, images, find_in_set(bundle, images))
    about = "These are this lab's own exact scores. They were worked out here, and this report was sent to nobody."
    publish_scores(folder, bundle, {work.lab.name: scores}, about, work.has_patient_ids)

"""Who holds what."""

from typing import Any

from fedsmear.protocol.detection import FieldCensus
from fedsmear.protocol.fixed_point import Arrays
from fedsmear.protocol.plan import SPLITS, Plan
from fedsmear.protocol.requests import Census
from fedsmear.server.attendance import StudyFailed
from fedsmear.server.federation import Federation


def census_for(plan: Plan) -> Census | FieldCensus:
    return FieldCensus() if plan.detects else Census()


def take_census(federation: Federation) -> dict[str, Any]:
    plan, request = federation.plan, census_for(federation.plan)

    def by_split(answer: Arrays) -> dict[str, Any]:
        counts = {name: own.astype(int).tolist() for name, own in answer.items() if own.ndim}
        return {
            split: {
                name: dict(zip(plan.classes, own[row], strict=True)) if answer[name].ndim == 2 else own[row]
                for name, own in counts.items()
            }
            for row, split in enumerate(SPLITS)
        }

    total = federation.aggregate(request)
    if empty := [split for split, patients in zip(SPLITS, total["patients"], strict=True) if not patients]:
        raise StudyFailed(
            f"No lab has a patient in the {empty[0]} split. Patients keep their split for good, and anyone who was "
            "ever trained on stays out of validation and test. Add patients, or labs."
        )
    return {
        "split_by": "image" if total["labs_without_ids"] else "patient",
        "overall": by_split(total),
        "labs": {lab: answer and by_split(answer) for lab, answer in federation.collect(request).items()},
    }


def training_classes(census: dict[str, Any]) -> list[str]:
    return [name for name, count in census["overall"]["train"]["images"].items() if count]


def training_images(census: dict[str, Any]) -> int:
    return training_size(census["overall"])


def training_size(splits: dict[str, Any]) -> int:
    """Of one lab, or of all."""
    held = splits["train"]
    return int(held["fields"] if "fields" in held else sum(held["images"].values()))

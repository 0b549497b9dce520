"""Who holds what."""

from typing import Any

from fedsmear.protocol.fixed_point import Arrays
from fedsmear.protocol.plan import SPLITS
from fedsmear.protocol.requests import Census
from fedsmear.server.federation import Federation


def take_census(federation: Federation) -> dict[str, Any]:
    def by_split(answer: Arrays) -> dict[str, Any]:
        return {
            split: {
                "patients": int(patients),
                "images": dict(zip(federation.plan.classes, map(int, images), strict=True)),
            }
            for split, images, patients in zip(SPLITS, answer["images"], answer["patients"], strict=True)
        }

    total = federation.ask_sum(Census())
    return {
        "split_by": "image" if total["labs_without_ids"] else "patient",
        "overall": by_split(total),
        "labs": {lab: answer and by_split(answer) for lab, answer in federation.ask_each(Census()).items()},
    }


def training_images(census: dict[str, Any]) -> int:
    held = census["overall"]["train"]
    return int(held["fields"] if "fields" in held else sum(held["images"].values()))

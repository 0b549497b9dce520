"""A data set, read once and shared out among simulated labs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedsmear.client.lab import Lab, Splits
from fedsmear.client.policy import Policy
from fedsmear.client.store import Store
from fedsmear.configs.schema import Settings
from fedsmear.data.cache import PixelCache
from fedsmear.data.classes import positive_class, study_classes
from fedsmear.data.imageset import ImageSet
from fedsmear.data.inventory import Inventory, take_inventory
from fedsmear.data.listing import Listing, list_images
from fedsmear.errors import UserError
from fedsmear.models.compute import choose_device
from fedsmear.protocol.plan import SPLITS
from fedsmear.simulation.allocation import Allocation, allocate, lab_names

MAX_SUBGROUPS = 50


@dataclass(frozen=True)
class Survey:
    """What names and labels show, before the slow work of opening images."""

    listing: Listing
    classes: tuple[str, ...]
    positive: int | None
    subgroups: dict[str, tuple[str, ...]]


def survey(settings: Settings) -> Survey:
    listing = list_images(settings.data, by_site=settings.partition == "site")
    classes = study_classes(listing.records)
    lab_names(settings, listing.records)
    choose_device(settings.device)
    subgroups = {
        column: tuple(sorted({record.columns[column] for record in listing.records}))
        for column in settings.data.group_by
    }
    for column, values in subgroups.items():
        if len(values) > MAX_SUBGROUPS:
            raise UserError(f"The column {column} has {len(values)} values; data.group_by allows {MAX_SUBGROUPS}.")
    return Survey(listing, classes, positive_class(classes, settings.data.positive), subgroups)


class World:
    def __init__(self, settings: Settings, found: Survey, cache: PixelCache) -> None:
        self.settings, self._found = settings, found
        self.inventory: Inventory = take_inventory(found.listing.records, settings.image, cache.append)
        self.allocation: Allocation = allocate(settings, self.inventory, found.classes)
        records = self.inventory.records
        columns = {name: np.array([record.columns[name] for record in records]) for name in found.subgroups}
        labels = self.inventory.labels(found.classes)
        self.images = ImageSet(cache, np.arange(len(records)), labels, self.inventory.groups, columns)

    def notes(self) -> dict[str, Any]:
        return {
            "simulated": True,
            "synthetic": self._found.listing.synthetic,
            "partition": self.settings.partition,
            "split_by": "patient" if self.inventory.has_patients else "image",
            "copies": len(self.inventory.copies),
            "other_files": len(self._found.listing.other_files),
        }

    def splits(self, lab: int) -> Splits:
        own = self.allocation.labs == lab
        return {name: self.images.subset(own & (self.allocation.splits == index)) for index, name in enumerate(SPLITS)}

    def lab(self, number: int, stores: Path) -> Lab:
        name = self.allocation.names[number]
        return Lab(
            name=name,
            policy=Policy(answers_alone=True),
            store=Store(stores / str(number + 1)),
            load_splits=lambda _: self.splits(number),
            secret=f"{self.settings.seed} {number}".encode(),  # no secret here: the run must repeat
            device=choose_device(self.settings.device),
        )

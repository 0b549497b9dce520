"""A data set, read once and shared out among simulated labs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedsmear.client.lab import Holdings, Lab, Splits
from fedsmear.configs.schema import Settings
from fedsmear.data.cache import PixelCache
from fedsmear.data.classes import positive_class
from fedsmear.data.imageset import ImageSet
from fedsmear.data.inventory import Inventory, take_inventory
from fedsmear.data.listing import Listing
from fedsmear.data.sources import classes_of, list_for
from fedsmear.errors import UserError
from fedsmear.models.compute import choose_device
from fedsmear.protocol.plan import SPLITS
from fedsmear.server.planning import Outline
from fedsmear.simulation.allocation import Allocation, allocate, lab_names
from fedsmear.simulation.labs import simulated_labs, uses_secure_sums

MAX_SUBGROUPS = 50


@dataclass(frozen=True)
class Survey:
    """What names and labels show, before the slow work of opening images."""

    listing: Listing
    outline: Outline


def survey(settings: Settings) -> Survey:
    data = settings.data.model_copy(update={"patient_pattern": "none"}) if settings.split == "image" else settings.data
    listing = list_for(data, settings.detects, by_site=settings.partition == "site")
    classes, labs = classes_of(listing.records), lab_names(settings, listing.records)
    choose_device(settings.device)
    subgroups = {
        column: tuple(sorted({record.columns[column] for record in listing.records}))
        for column in settings.data.group_by
    }
    for column, values in subgroups.items():
        if len(values) > MAX_SUBGROUPS:
            raise UserError(f"The column {column} has {len(values)} values; data.group_by allows {MAX_SUBGROUPS}.")
    privacy = settings.privacy
    if privacy.epsilon is not None and privacy.unit == "patient" and listing.records[0].patient is None:
        raise UserError(
            "privacy.unit=patient needs patient ids, and none were found. Give a manifest or "
            "data.patient_pattern, or protect single images with privacy.unit=image."
        )
    if uses_secure_sums(settings) and len(labs) < settings.lab.min_cohort:
        raise UserError(
            f"Secure sums need at least {settings.lab.min_cohort} labs. Add labs, or set privacy.secure_sums=false."
            + (" Two labs can each work out the other's part; lab.min_cohort=2 accepts that." * (len(labs) == 2))
        )
    positive = None if settings.detects else positive_class(classes, settings.data.positive)
    return Survey(listing, Outline(tuple(labs), classes, positive, subgroups, uses_secure_sums(settings)))


class World:
    def __init__(self, settings: Settings, found: Survey, cache: PixelCache) -> None:
        self.settings, self.outline, self._found = settings, found.outline, found
        self.inventory: Inventory = take_inventory(found.listing.records, settings.image, cache.append)
        self.allocation: Allocation = allocate(settings, self.inventory, found.outline.classes)
        self.images = ImageSet.of(self.inventory, cache, found.outline.classes)

    def notes(self) -> dict[str, Any]:
        notes = {
            "simulated": True,
            "synthetic": self._found.listing.synthetic,
            "partition": self.settings.partition,
            "split_by": "patient" if self.inventory.has_patients else "image",
            "patients_ignored": self.settings.split == "image",
        }
        exact_counts = {"copies": len(self.inventory.copies), "other_files": len(self._found.listing.other_files)}
        if self.settings.detects:
            exact_counts |= self.inventory.box_flaws()
        return notes | exact_counts if self.settings.privacy.epsilon is None else notes

    def splits(self, lab: int) -> Splits:
        own = self.allocation.labs == lab
        return {name: self.images.subset(own & (self.allocation.splits == index)) for index, name in enumerate(SPLITS)}

    def labs(self, stores: Path) -> list[Lab]:
        names, has_ids = self.allocation.names, self.inventory.has_patients
        return simulated_labs(
            self.settings, {name: Holdings(self.splits(lab), has_ids) for lab, name in enumerate(names)}, stores
        )

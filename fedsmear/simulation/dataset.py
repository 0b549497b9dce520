"""A data set, read once and shared out among simulated labs."""

from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fedsmear.client.lab import Lab, LocalDataset, Splits
from fedsmear.configs.schema import Settings
from fedsmear.data.arrays import lent_data
from fedsmear.data.cache import PixelCache
from fedsmear.data.decoding import decode_all
from fedsmear.data.imageset import ImageSet
from fedsmear.data.inventory import Inventory, take_inventory
from fedsmear.data.listing import Listing, describe_joined
from fedsmear.data.sources import classes_of, list_for, ungrouped
from fedsmear.errors import UserError
from fedsmear.models.compute import choose_device
from fedsmear.plugins import require
from fedsmear.progress import say
from fedsmear.server.planning import StudySpec
from fedsmear.simulation.allocation import Allocation, allocate, lab_names
from fedsmear.simulation.labs import simulated_labs, uses_secure_sums
from fedsmear.simulation.shift import check_shift, shift_pixels, shifted_labels
from fedsmear.splits import NO_SPLIT, SPLITS, TEST

MAX_SUBGROUPS = 50


@dataclass(frozen=True)
class DatasetIndex:
    """What names and labels show, before the slow work of opening images."""

    listing: Listing
    spec: StudySpec


def index_dataset(settings: Settings) -> DatasetIndex:
    """Lists the images and their classes, and refuses settings that do not fit them."""
    data = settings.data.model_copy(update={"patient_pattern": "none"}) if settings.split == "image" else settings.data
    listing = list_for(data, settings.rules.labels, settings.partition == "site", values=settings.image.values)
    if listing.joined_ids:
        say(describe_joined(listing.joined_ids))
    if any(record.split is not None for record in listing.records):
        say("The folds replace the data's own split." if settings.folds else "The data's own split is kept.")
    if settings.private:
        listing = replace(listing, records=ungrouped(listing.records))
    classes, labs = classes_of(listing.records), lab_names(settings, listing.records)
    if data.arrays:
        classes = lent_data().in_order(classes, mapped=bool(data.class_map))
    choose_device(settings.device)
    check_shift(settings, len(labs))
    if settings.runtime == "ray":
        require("ray", "ray")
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
    if (secure_sums := uses_secure_sums(settings, len(labs))) and len(labs) < settings.lab.min_cohort:
        raise UserError(
            f"Secure sums need at least {settings.lab.min_cohort} labs. Add labs, or set privacy.secure_sums=false."
            + (" Two labs can each work out the other's part; lab.min_cohort=2 accepts that." * (len(labs) == 2))
        )
    positive = settings.rules.positive(classes, settings.data.positive)
    return DatasetIndex(listing, StudySpec(tuple(labs), classes, positive, subgroups, secure_sums))


class FederatedDataset:
    """A data set, decoded once and dealt to simulated labs and their splits."""

    def __init__(self, settings: Settings, found: DatasetIndex, cache: PixelCache) -> None:
        self.settings, self.spec, self._found = settings, found.spec, found
        self.inventory: Inventory = take_inventory(found.listing.records, settings.image, cache.append)
        self._dealt = allocate(settings, self.inventory, found.spec.classes)
        images, dealt, labs = (
            ImageSet.of(self.inventory, cache, found.spec.classes),
            self._dealt,
            len(found.spec.labs),
        )
        shift_pixels(images, dealt.labs, labs, settings)
        labels = shifted_labels(images, dealt.labs, dealt.splits, labs, len(found.spec.classes), settings)
        self.images = replace(images, labels=labels)
        self._caches = {settings.image: cache}

    def under(self, settings: Settings) -> "FederatedDataset":
        """The same images, labs and splits for another study. They are read again only for other `image` settings."""
        other, image = copy(self), settings.image
        if image not in self._caches:  # a recipe's
            cache = PixelCache(image.size, self.images.cache.folder)
            for decoded in decode_all([record.path for record in self.inventory.records], image):
                cache.append(decoded.pixels)
            shift_pixels(replace(self.images, cache=cache), self._dealt.labs, len(self.spec.labs), settings)
            self._caches[image] = cache
        other.settings, other.images = settings, replace(self.images, cache=self._caches[image])
        return other

    @property
    def allocation(self) -> Allocation:
        """Each image's lab and split. Baselines move or drop training and validation images, but never test images."""
        dealt, learning = self._dealt, self._dealt.splits != TEST
        idle = learning & ~np.isin(dealt.labs + 1, self.settings.train_at or dealt.labs + 1)
        return replace(
            dealt,
            labs=np.where(learning & self.settings.pooled, 0, dealt.labs),
            splits=np.where(idle, NO_SPLIT, dealt.splits),
        )

    def notes(self) -> dict[str, Any]:
        """What the report says of the data. Under DP it holds no exact count."""
        notes = {
            "simulated": True,
            "synthetic": self._found.listing.synthetic,
            "partition": self.settings.partition,
            "split_by": "patient" if self.inventory.has_patients else "image",
            "shift": self.settings.shift.model_dump(mode="json", exclude_defaults=True),
            "patients_ignored": self.settings.split == "image",
        }
        exact_counts = {"copies": len(self.inventory.copies), "other_files": len(self._found.listing.other_files)}
        if self.inventory.placed:
            exact_counts |= self.inventory.box_flaws()
        return notes | exact_counts if not self.settings.private else notes

    def splits(self, lab: int) -> Splits:
        """One lab's images, by split."""
        allocation = self.allocation
        return self._by_split(np.flatnonzero(allocation.labs == lab), allocation)

    def _by_split(self, own: np.ndarray, allocation: Allocation) -> Splits:
        return {name: self.images.subset(own[allocation.splits[own] == index]) for index, name in enumerate(SPLITS)}

    def local_datasets(self) -> dict[str, LocalDataset]:
        """Every lab's images, by its name."""
        allocation = self.allocation
        ends = np.bincount(allocation.labs, minlength=len(self.spec.labs)).cumsum()
        each = np.split(np.argsort(allocation.labs, kind="stable"), ends[:-1])
        return {
            name: LocalDataset(self._by_split(own, allocation), self.inventory.has_patients)
            for name, own in zip(self.spec.labs, each, strict=True)
        }

    def labs(self, stores: Path) -> list[Lab]:
        """The labs, which keep their records in `stores`."""
        return simulated_labs(self.settings, self.local_datasets(), stores)

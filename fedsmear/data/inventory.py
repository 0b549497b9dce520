"""What opening every image once shows: its stain, its copies, and which images must stay together."""

import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from fedsmear.configs.images import ImageSettings
from fedsmear.data.boxes.placing import Placed, place
from fedsmear.data.decoding import decode_all
from fedsmear.data.images import Decoded, file_digest
from fedsmear.data.records import Marks, Record
from fedsmear.errors import UserError
from fedsmear.spelling import fold


@dataclass(frozen=True)
class Inventory:
    """The distinct images of a data set, with an entry for each in every list but `copies`."""

    records: list[Record]
    digests: list[bytes]
    stains: np.ndarray
    groups: np.ndarray  # a patient, or several who share an image; without ids, the image itself
    copies: list[tuple[Record, Record]]  # (kept, set aside)
    placed: Sequence[Placed] = ()  # of fields
    sides: Sequence[float] = ()  # of a square as large as the image in the file
    microns: Sequence[float | None] = ()  # a pixel, of a field in its file, where that was given or estimated
    unscaled: int = 0  # fields that were to be resized by their magnification, which is unknown

    @property
    def has_patients(self) -> bool:
        """Whether the images have patient ids."""
        return self.records[0].patient is not None

    def labels(self, classes: Sequence[str]) -> np.ndarray:
        """Each image's class, as an index into `classes`."""
        index = {name: number for number, name in enumerate(classes)}
        return np.array([index[record.label] if record.label else 0 for record in self.records])

    def owners(self) -> np.ndarray:
        """Each image's name in a ledger: its patient's id or, without one, its digest."""
        return np.array(list(self.owners_by_digest().values()))

    def owners_by_digest(self) -> dict[str, str]:
        """From each image's digest to its name in a ledger."""
        return dict(map(digest_and_owner, self.records, self.digests))

    def box_flaws(self) -> dict[str, int]:
        """How many boxes were clipped, dropped or difficult, and how many fields have no label file or scale."""
        unscaled = {"unscaled": self.unscaled} if self.unscaled else {}
        return unscaled | {
            "clipped": sum(each.clipped for each in self.placed),
            "dropped": sum(each.dropped for each in self.placed),
            "difficult": sum(int(each.difficult.sum()) for each in self.placed),
            "without_label_file": sum(record.marks == Marks() for record in self.records),
        }

    def check_no_shared_images(self) -> None:
        """Raises if two patients share an image. Under DP, joining them would let one move the other."""
        for kept, copy in self.copies:
            if kept.patient != copy.patient:
                raise UserError(
                    f"{kept.name} and {copy.name} are the same image under two patients. "
                    "Remove one of them before a private study."
                )

    def has_fingerprint(self, stored: str) -> bool:
        """Whether these are the images that a run began with. Under 0.3.0 it did not read which boxes are difficult."""
        return stored == self.fingerprint() or stored == self.fingerprint(difficult=False)

    def fingerprint(self, difficult: bool = True) -> str:
        """A digest of the images and of their labels as written, whatever a release makes of those."""
        total = hashlib.sha256()
        for record, digest in zip(self.records, self.digests, strict=True):
            facts = (record.name, record.label, record.patient, record.site, sorted(record.columns.items()))
            total.update(digest + ascii(facts).encode())
            if record.marks:
                total.update(ascii((record.marks.names, record.marks.corners)).encode())
                if record.microns_per_pixel:
                    total.update(ascii(record.microns_per_pixel).encode())
                if difficult and record.marks.difficult:
                    total.update(ascii(sorted(record.marks.difficult)).encode())
        return total.hexdigest()


def digest_and_owner(record: Record, digest: bytes) -> tuple[str, str]:
    """An image's digest in hexadecimal, and its name in a ledger."""
    return digest.hex(), fold(record.patient) if record.patient else digest.hex()


def read_owners(records: Iterable[Record]) -> list[tuple[str, str]]:
    """Each file's digest and its name in a ledger, without decoding it."""
    return [digest_and_owner(record, file_digest(record.path)) for record in records]


def take_inventory(
    records: Sequence[Record], settings: ImageSettings, keep: Callable[[np.ndarray], object] | None = None
) -> Inventory:
    """Opens every image once, and sets copies aside. `keep` is handed each distinct image's pixels, in order."""
    microns = [record.microns_per_pixel for record in records]
    decoded = decode_all([record.path for record in records], settings, bool(records[0].marks), microns)
    return inventory_of(records, decoded, settings, keep)


def label_conflict(first: Record, copy: Record) -> str | None:
    """What is wrong if two records of one image have different labels."""
    if set(first.names) == set(copy.names):
        return None
    one, other = (" + ".join(sorted(set(each.names))) or "empty" for each in (first, copy))
    return f"{first.name} and {copy.name} are the same image, labelled both {one} and {other}. Remove the wrong one."


def inventory_of(
    records: Sequence[Record],
    decoded: Iterable[Decoded],
    settings: ImageSettings,
    keep: Callable[[np.ndarray], object] | None = None,
) -> Inventory:
    """What `take_inventory` gives, from each record's decoded image."""
    distinct: dict[bytes, Record] = {}
    stains, copies, placed, sides, scales = [], [], [], [], []
    for image, record in zip(decoded, records, strict=True):
        if first := distinct.get(image.digest):
            if conflict := label_conflict(first, record):
                raise UserError(conflict)
            copies.append((first, record))
            continue
        distinct[image.digest] = record
        stains.append(image.stain)
        sides.append(math.sqrt(math.prod(image.size)))
        scales.append(image.microns_per_pixel)
        if record.marks:
            placed.append(place(record, image))
        if keep:
            keep(image.pixels)
    kept = list(distinct.values())
    unscaled = scales.count(None) if settings.cell else 0
    return Inventory(
        kept, list(distinct), np.array(stains), _groups(kept, copies), copies, placed, sides, scales, unscaled
    )


def _groups(records: list[Record], copies: list[tuple[Record, Record]]) -> np.ndarray:
    if records[0].patient is None:
        first: dict[object, int] = {}
        return np.array([first.setdefault(record.original or row, len(first)) for row, record in enumerate(records)])
    everyone = sorted({str(record.patient) for record in [*records, *(copy for _, copy in copies)]})
    number = {patient: index for index, patient in enumerate(everyone)}
    links = np.array([[number[str(record.patient)] for record in pair] for pair in copies], int).reshape(-1, 2)
    graph = scipy.sparse.coo_array((np.ones(len(links)), tuple(links.T)), shape=(len(everyone), len(everyone)))
    _, component = scipy.sparse.csgraph.connected_components(graph, directed=False)
    return np.unique(component[[number[str(record.patient)] for record in records]], return_inverse=True)[1]

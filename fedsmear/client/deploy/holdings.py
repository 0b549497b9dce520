"""What a lab holds, as its index has it: its counts, under the labels that later studies will use."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from fedsmear.client.deploy.home import LabHome, settings_digest
from fedsmear.client.deploy.index import Reading


@dataclass(frozen=True)
class PatientCounts:
    """A patient's number of images, and their images or boxes of each class."""

    patient: str
    images: int
    classes: Counter[str]


class Holdings:
    """A view of the lab's index, for one page or one command."""

    def __init__(self, home: LabHome, reading: Reading) -> None:
        self._home, self._index, self.reading = home, home.index, reading
        self.images, self.patients = self._index.image_count(), self._index.patient_count()

    @property
    def unit(self) -> str:
        """What a class's count is of."""
        return "boxes" if self.reading.boxes else "images"

    def is_outdated(self) -> bool:
        """Whether the policy has changed, since the reading, in a way that bears on it."""
        return self.reading.settings != settings_digest(self._home.settings())

    @cached_property
    def corrected(self) -> dict[str, str]:
        """The class of each image that has been corrected to another, by its digest."""
        return {} if self.reading.boxes else self._index.relabelled(self._home.store().corrections.in_force())

    def class_counts(self) -> dict[str, int]:
        """The images, or the boxes, of each class."""
        return dict(self._index.class_counts())

    def patient_counts(self, rows: slice) -> list[PatientCounts]:
        """Those rows of the patients, who are in the order of their ids."""
        return [PatientCounts(*row) for row in self._index.patients(rows.start, rows.stop - rows.start)]


def holdings(home: LabHome) -> Holdings | None:
    """What the lab holds, or None if its data has not been read yet."""
    reading = home.index.reading()
    return Holdings(home, reading) if reading else None

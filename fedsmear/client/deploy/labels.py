"""A lab's labels as they stand: those that a model doubts, and keeping, correcting and undoing."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from fedsmear.client.corrections import Decision, sources_of
from fedsmear.client.deploy.home import LabHome, settings_digest
from fedsmear.client.deploy.index import IndexedImage
from fedsmear.client.deploy.indexing import refresh_index
from fedsmear.configs.base import Frozen
from fedsmear.data.images import file_digest
from fedsmear.data.npz import array_image_at
from fedsmear.errors import UserError, some
from fedsmear.files import write_json
from fedsmear.sealed import read_if_sound
from fedsmear.spelling import fold, typed_name, value_key

FORMAT = 1
AboutImage = TypeVar("AboutImage", Decision, IndexedImage)
NO_BOXES = "This lab's labels are boxes on fields. Only images with one class each can be reviewed and corrected here."
FLATTERY = (
    "Correcting only where a model disagrees flatters later scores, since wrong labels of test images that it agrees "
    "with stay. Judge each image by what you see."
)


class Doubt(Frozen):
    """An image that a study's model takes for another class. It names no file and no patient."""

    digest: str
    suggested: str
    score: float  # the probability of `suggested`
    study: str
    title: str
    trained: bool  # whether the model may have trained on the image


class Review(Frozen):
    """The doubts among so many `images`, surest first."""

    format: int = FORMAT
    at: str
    images: int
    classes: tuple[str, ...]  # of the models that judged
    doubts: tuple[Doubt, ...]


@dataclass(frozen=True)
class Doubted:
    """A doubt that waits for a person, with its place in the review and its image."""

    place: int
    doubt: Doubt
    image: IndexedImage


class Labels:
    """A view of the index, the last review and the decisions, for one page or one change."""

    def __init__(self, home: LabHome) -> None:
        self._home, self._store, self._settings = home, home.store(), home.settings()
        self._review_file = self._store.cache / "review.json"

    @cached_property
    def review(self) -> Review | None:
        """The last review, unless it was purged or is damaged."""
        return read_if_sound(Review, self._review_file, FORMAT)

    def keep_review(self, review: Review) -> None:
        """Replaces the last review."""
        write_json(self._review_file, review.model_dump(mode="json"))

    @cached_property
    def standing(self) -> dict[str, list[Decision]]:
        """By each image's digest, its decisions that were not undone."""
        return self._store.corrections.standing()

    @cached_property
    def _own_classes(self) -> list[str]:
        return self._home.index.classes()

    @cached_property
    def _corrected(self) -> dict[str, str]:
        return self._store.corrections.labels(self._own_classes, self._settings.data.class_map)

    @cached_property
    def classes(self) -> list[str]:
        """What an image can be corrected to: the lab's classes, and any others that its models know."""
        own = set(map(value_key, self._own_classes))
        others = {value_key(name): name for name in self.review.classes} if self.review else {}
        return [*self._own_classes, *(name for key, name in others.items() if key not in own)]

    def is_current(self) -> bool:
        """Whether the index was built under today's settings, so that its classes can be trusted."""
        return (reading := self._home.index.reading()) is not None and reading.settings == settings_digest(
            self._settings
        )

    def label_of(self, image: IndexedImage) -> str:
        """The image's label, after any correction."""
        return self._corrected.get(image.digest, image.label)

    def waiting(self) -> list[Doubted]:
        """The doubts that nobody has decided, surest first, but those about patients who withdrew."""
        doubts = self.review.doubts if self.review else ()
        images = self._home.index.by_digest(each.digest for each in doubts if each.digest not in self.standing)
        images = {image.digest: image for image in self._consenting(list(images.values()))}
        return [
            Doubted(place, doubt, image)
            for place, doubt in enumerate(doubts)
            if (image := images.get(doubt.digest)) and value_key(image.label) != value_key(doubt.suggested)
        ]

    def history(self) -> list[Decision]:
        """Every decision, newest first, but those about patients who withdrew."""
        return self._consenting([each for each in self._store.corrections.history() if each.image])[::-1]

    def erase_withdrawn(self) -> None:
        """Erases from the decisions the ids and files' names of patients who withdrew."""
        named = [each for each in self._store.corrections.history() if each.image]
        self._store.corrections.erase_names({*named} - {*self._consenting(named)})

    def _consenting(self, about: list[AboutImage]) -> list[AboutImage]:
        owners = {each.digest: fold(each.patient or each.digest) for each in about}
        gone = self._store.patients.withdrawn(owners)
        return [each for each in about if owners[each.digest] not in gone]

    def can_undo(self, decision: Decision) -> bool:
        """Whether it is the last that stands on its image."""
        return self.standing.get(decision.digest, [])[-1:] == [decision]

    def decide(self, image: IndexedImage, label: str | None, by: str) -> Decision:
        """Corrects an image to `label`. With none, or with its present one, it is kept as it is."""
        if not self.is_current():
            raise UserError("The lab's settings have changed since its data was read. Look for doubtful labels again.")
        if (reading := self._home.index.reading()) and reading.boxes:
            raise UserError(NO_BOXES)
        by, was = typed_name(by, "your name"), self.label_of(image)
        chosen = was if label is None else {value_key(name): name for name in self.classes}.get(value_key(label))
        if chosen is None:
            raise UserError(f"This lab has no class {label}. Its classes are {some(self.classes, 20)}.")
        if chosen == was and (last := self.standing.get(image.digest, [])[-1:]) and last[0].by == by:
            return last[0]  # a key that was pressed twice
        about = (
            image.digest,
            image.name,
            image.patient,
            was,
            chosen,
            sources_of(chosen, self._settings.data.class_map),
        )
        return self._add(Decision("keep" if chosen == was else "correct", by, *about))

    def undo(self, decision: Decision, by: str) -> Decision:
        """Takes a decision back, and returns the new line of the history."""
        if not self.can_undo(decision):
            raise UserError("That decision was undone already, or a later one on the same image must be undone first.")
        by = typed_name(by, "your name")
        return self._add(replace(decision, action="undo", by=by, was=decision.label, label=decision.was, sources=()))

    def _add(self, decision: Decision) -> Decision:
        added = self._store.corrections.add(decision)
        for outdated in ("standing", "_corrected"):
            vars(self).pop(outdated, None)
        if image := self._home.index.by_digest([decision.digest]).get(decision.digest):
            self._home.index.relabel({image.digest: self.label_of(image)})
        return added


def find_image(home: LabHome, typed: str) -> IndexedImage:
    """The lab's image with the content of this file, whose path may also begin in the data folder."""
    for afresh in (not Labels(home).is_current(), True):
        if afresh:
            refresh_index(home)
        root = Path(reading.root) if (reading := home.index.reading()) else Path()
        files = [array_image_at(path) or (path.is_file() and path) for path in (root / typed, Path(typed))]
        if not (digests := [file_digest(file).hex() for file in files if file]):
            raise UserError(f"There is no image {typed}, here or in {root}.")
        if image := home.index.by_digest(digests[:1]).get(digests[0]):
            return image
    raise UserError(f"{typed} is none of the images that this lab uses. `fedsmear lab data` says what needs mending.")

"""Reading a lab's data into its index, and finding all that needs mending. Unchanged files are not opened again."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
from filelock import FileLock

from fedsmear.client.deploy.dataset import THUMBNAILS, preview_dataset, withdrawn_owners
from fedsmear.client.deploy.home import LabHome, LabSettings, settings_digest
from fedsmear.client.deploy.index import Finding, IndexedImage, OpenedFile, Reading, storable
from fedsmear.client.deploy.thumbnails import file_stamp, lies_in
from fedsmear.data.boxes.placing import place
from fedsmear.data.check import check_for
from fedsmear.data.decoding import decode_each
from fedsmear.data.images import Decoded
from fedsmear.data.inventory import Inventory, digest_and_owner, inventory_of, label_conflict
from fedsmear.data.listing import Listing, describe_joined
from fedsmear.data.own_split import own_splits
from fedsmear.data.records import Record
from fedsmear.data.sources import list_either
from fedsmear.errors import UserError
from fedsmear.folders import remove

MOST_EXAMPLES = 100
NO_IDS = (
    "The images have no patient ids, so splits are by image, patients cannot be protected and none can withdraw. "
    "In policy.yaml, give a manifest with a patient column, or a patient_pattern that finds the id in a file's name."
)
_NO_STAIN = np.zeros(3)


@dataclass(frozen=True)
class OpenedData:
    """A listing's readable records, each with its file, and why the others cannot be read."""

    listing: Listing
    readable: list[tuple[Record, OpenedFile]]
    unreadable: list[str]

    def inventory(self) -> Inventory:
        """The inventory of the readable images, without their stains."""
        return _inventory(self.readable)


def _decoded(file: OpenedFile) -> Decoded:
    """A stand-in with the file's digest and size, and no pixels."""
    pixels = np.empty((file.height, file.width, 0), np.uint8)
    return Decoded(pixels, _NO_STAIN, bytes.fromhex(file.digest), (file.width, file.height))


def _inventory(readable: Sequence[tuple[Record, OpenedFile]]) -> Inventory:
    return inventory_of([record for record, _ in readable], (_decoded(file) for _, file in readable), THUMBNAILS)


def open_data(listing: Listing, known: Mapping[bytes, OpenedFile]) -> OpenedData:
    """Opens each listed image, unless it is `known` with the same size and time."""
    stamps = {record.path: file_stamp(record.path) for record in listing.records}  # first, in case one is being written
    files = {path: file for path, stamp in stamps.items() if (file := known.get(bytes(path))) and file.stamp == stamp}
    new, unreadable = [path for path in stamps if path not in files], []
    for image, path in zip(decode_each(new, THUMBNAILS, bool(listing.records[0].marks)), new, strict=True):
        if isinstance(image, str):
            unreadable.append(image)
        else:
            files[path] = OpenedFile(stamps[path], image.digest.hex(), *image.size)
    return OpenedData(listing, [(each, files[each.path]) for each in listing.records if each.path in files], unreadable)


def refresh_index(home: LabHome, opened: OpenedData | None = None) -> None:
    """Reads the lab's data, unless it has just been `opened`, and rebuilds the index."""
    with FileLock(home.folder / "index.lock"):
        settings, index = home.settings(), home.index
        for draft in index.folder.glob(".*"):  # of a reading that was killed
            remove(draft)
        now = datetime.now(UTC).isoformat(timespec="seconds")
        reading = Reading(at=now, settings=settings_digest(settings))
        try:
            opened = opened or open_data(list_either(settings.data), index.opened_files())
        except UserError as error:
            mend = (
                "If the images have moved, or their drive is not connected, restore them or mend `data` in policy.yaml."
            )
            fault = _finding(f"The data cannot be read. {error} {mend}", stops=True)
            earlier = index.reading()
            change = {"at": now, "settings": reading.settings, "findings": (fault,)}
            (index.note if earlier else index.replace)((earlier or reading).model_copy(update=change))
            return
        _rebuild(home, settings, opened, reading)
        index.forget(home.store().patients.withdrawn())  # anyone who withdrew meanwhile
        if not opened.listing.records[0].marks:
            index.relabel(home.store().corrections.labels(index.classes(), settings.data.class_map))


def _rebuild(home: LabHome, settings: LabSettings, opened: OpenedData, reading: Reading) -> None:
    owners = [digest_and_owner(record, bytes.fromhex(file.digest)) for record, file in opened.readable]
    gone = withdrawn_owners(owners, home.store())
    readable = [pair for pair, (_, owner) in zip(opened.readable, owners, strict=True) if owner not in gone]
    sound, mislabelled = _well_labelled(readable)
    findings = [
        _finding(f"{what}: {len(cases):,}. No study can run until they are mended.", cases, stops=True)
        for what, cases in (("Files that cannot be read", opened.unreadable), ("Labels that do not fit", mislabelled))
        if cases
    ]
    root, images, labels = opened.listing.root.resolve(), [], []
    if sound:
        inventory, files = _inventory(sound), {record.path: file for record, file in sound}
        images = [_indexed(record, files[record.path]) for record in inventory.records]
        labels = [Counter(map(storable, each.names)) for each in inventory.placed or inventory.records]
        if not findings:
            findings += [_finding(text, stops=True) for text in floor_warnings(home, inventory.records)]
        findings += _flaws(opened.listing, inventory, settings.policy.require_dp, root)
    elif not findings:
        findings.append(_finding("Every patient has withdrawn, so no study can run.", stops=True))
    found = {"root": storable(str(root)), "boxes": bool(opened.listing.records[0].marks), "counted_at": reading.at}
    reading = reading.model_copy(update=found | {"findings": tuple(findings)})
    home.index.replace(reading, ((record.path, record.patient, file) for record, file in readable), images, labels)


def _well_labelled(readable: Sequence[tuple[Record, OpenedFile]]) -> tuple[list[tuple[Record, OpenedFile]], list[str]]:
    """The images whose labels a study accepts, and what is wrong with each of the others."""
    first: dict[str, Record] = {}
    sound, faults = [], []
    for record, file in readable:
        try:
            if record.marks:
                place(record, _decoded(file))
            if conflict := label_conflict(first.setdefault(file.digest, record), record):
                raise UserError(conflict)
            sound.append((record, file))
        except UserError as error:
            faults.append(str(error))
    return sound, faults


def _indexed(record: Record, file: OpenedFile) -> IndexedImage:
    image_id = hashlib.sha256(ascii((record.name, record.patient)).encode()).hexdigest()[:20]
    name, label, patient = storable(record.name), storable(record.label), record.patient and storable(record.patient)
    return IndexedImage(image_id, record.path, name, label, patient, file.digest, file.stamp)


def _finding(text: str, cases: Sequence[str] = (), stops: bool = False) -> Finding:
    examples = tuple(map(storable, cases[:MOST_EXAMPLES]))
    return Finding(text=storable(text), stops=stops, examples=examples, more=len(cases) - len(examples))


def _flaws(listing: Listing, inventory: Inventory, require_dp: bool, root: Path) -> Iterator[Finding]:
    try:
        own_splits(inventory.records, inventory.groups)
    except UserError as error:
        yield _finding(str(error), stops=True)
    pairs = [(f"{copy.name} = {kept.name}", copy.patient != kept.patient) for kept, copy in inventory.copies]
    if shared := [pair for pair, differ in pairs if differ]:
        text = "Find whose each is, and remove the other. A study with differential privacy stops at them."
        yield _finding(f"Images that lie under two patients: {len(shared):,}. {text}", shared, stops=require_dp)
    if not inventory.has_patients:
        yield _finding(NO_IDS)
    if copies := [pair for pair, differ in pairs if not differ]:
        yield _finding(f"Exact copies: {len(copies):,}. Studies set them aside, so you may delete them.", copies)
    if listing.joined_ids:
        yield _finding(f"{describe_joined(listing.joined_ids)} If those are different people, give them different ids.")
    check = check_for(listing)
    if unused := [path.relative_to(listing.root).as_posix() for path in listing.other_files]:
        yield _finding(f"Some {check.unused}, and are not used: {len(unused):,}.", unused)
    yield from map(_finding, check.own_flaws(check.own_facts(inventory)))
    if outside := [record.name for record in inventory.records if not lies_in(record.path, root)]:
        text = "Studies use them, but the console shows no picture of them. Move them into the folder to see them."
        yield _finding(f"Images that lie outside the data folder: {len(outside):,}. {text}", outside)


def floor_warnings(home: LabHome, records: Sequence[Record]) -> list[str]:
    """Why the lab, which has these images, could not train without differential privacy."""
    settings = home.settings()
    policy, patients = settings.policy, len({record.patient or record.name for record in records})
    if policy.require_dp or (len(records) > 10 * policy.min_images and patients > 10 * policy.min_patients):
        return []  # a large lab need not read its images again
    try:
        training = preview_dataset(settings.data, home.store(), home.keys().secret).splits["train"]
    except UserError as error:
        return [f"Its data needs mending: {error}"]
    return [f"Too small for its floor. {shortfall}"] if (shortfall := policy.shortfall(training)) else []

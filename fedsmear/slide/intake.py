"""The images that `predict` is given, and whose they are."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from fedsmear.configs.data import DataSettings
from fedsmear.configs.validation import validated
from fedsmear.data.arrays import HeldImages
from fedsmear.data.listing import KNOWN_NAMES, describe_joined, join_spellings, patient_in
from fedsmear.data.manifest import Manifest, read_manifest
from fedsmear.data.records import Record
from fedsmear.data.tables import TABLE_SUFFIXES
from fedsmear.errors import UserError, some
from fedsmear.inference.predict import images_in
from fedsmear.slide.patient_folders import full_path, patients_by_folder
from fedsmear.slide.white_cells import listed_white_cells, white_cells_in
from fedsmear.spelling import tidy, value_key

GIVE_IDS = "Give --patient-pattern, a manifest with a column `patient`, or a folder that holds one folder a patient."


@dataclass(frozen=True)
class Intake:
    """The images to read, each once. Either all have a patient or none has."""

    records: list[Record]
    origin: str  # a sentence on where the ids are from, or why there are none
    manifests: dict[Path, Manifest] = field(default_factory=dict)

    def as_one_patient(self) -> Self:
        """The same, but that the images of a single folder without ids are one patient's, named after it."""
        folders = {full_path(record.path).parent for record in self.records}
        if self.origin != GIVE_IDS or len(folders) > 1:
            return self
        return self.all_of(folders.pop().name)

    def all_of(self, patient: str) -> Self:
        """The same images, all taken as this patient's."""
        records = [replace(record, patient=patient) for record in self.records]
        return replace(self, records=records, origin="All images are taken as one patient's.")

    def with_scales(self) -> list[Record]:
        """The records, each with the microns per pixel that its manifest states."""
        stated = {path: own for file, manifest in self.manifests.items() for path, own in manifest.scales(file).items()}
        return [replace(record, microns_per_pixel=stated.get(record.path)) for record in self.records]

    def white_cells(self, given: str | float | None) -> dict[str | Path, float]:
        """The white cells in a microlitre, for each patient who has a count. Without ids, it is for each image."""
        whose = {record.path: record.patient or record.path for record in self.records}
        stated = [
            (whose[manifest.records[place].path], value)
            for file, manifest in self.manifests.items()
            for place, value in listed_white_cells(file, manifest)
        ]
        if given is not None:
            if len({record.patient or record.path.parent for record in self.records}) > 1:
                raise UserError("--white-cells is for one patient's images. For several, add `wbc` to a manifest.")
            stated += [(who, white_cells_in(str(given), "--white-cells")) for who in set(whose.values())]
        counts: dict[str | Path, float] = {}
        for who, value in stated:
            if counts.setdefault(who, value) != value:
                raise UserError(f"{who} has two white-cell counts, {counts[who]:,g} and {value:,g} per µL. Keep one.")
        return counts


def take_in(
    sources: Sequence[Path], pattern: str | None, classes: Sequence[str], strict: bool, patient: str | None = None
) -> Intake:
    """The images of files, folders and manifests, with ids from a manifest, `pattern`, known names or folders.

    Ids that only some images have are an error if `strict`, and otherwise the reason why there are no patients.
    With a `patient`, all images are theirs.
    """
    if patient is not None:
        if pattern or not tidy(patient):
            raise UserError("--as-patient takes one patient's id, and no --patient-pattern beside it.")
        return _listed(sources, GIVE_IDS, ids=False).all_of(tidy(patient))
    pattern = validated(DataSettings, {"patient_pattern": pattern}).patient_pattern
    if pattern == "none":
        return _listed(sources, "--patient-pattern is none.", ids=False)
    try:
        return _identified(_listed(sources, GIVE_IDS, ids=True), sources, pattern, classes)
    except UserError as error:
        if strict or pattern:
            raise
        return _listed(sources, str(error), ids=False)


def _listed(sources: Sequence[Path], origin: str, ids: bool) -> Intake:
    data = DataSettings(patient_pattern=None if ids else "none", own_split=False)
    tables = [source for source in sources if source.suffix.lower() in TABLE_SUFFIXES and source.is_file()]
    manifests = {file: read_manifest(file, file.parent, data, labelled=False) for file in tables}
    records: dict[Path, Record] = {}
    for source in sources:
        for record in manifests[source].records if source in manifests else images_in(source, data):
            earlier, records[record.path] = records.get(record.path, record).patient, record
            if earlier and record.patient and value_key(earlier) != value_key(record.patient):
                clash = f"{record.name} is listed for both {earlier} and {record.patient}. Keep one of the rows."
                return _listed(sources, clash, ids=False)
    return Intake(list(records.values()), origin, manifests)


def _identified(listed: Intake, sources: Sequence[Path], pattern: str | None, classes: Sequence[str]) -> Intake:
    records, ids = listed.records, [record.patient for record in listed.records]
    if listed.origin != GIVE_IDS:
        return listed
    if any(ids) and all(isinstance(source, HeldImages) for source in sources):
        origin, mend = "patients=", "Give patients= for all images."
    elif any(ids):
        origin, mend = "the manifest" + ", not --patient-pattern" * bool(pattern), "List all images in one manifest."
    elif pattern:
        ids = [patient_in(pattern, record) for record in records]
        if not all(ids) and "/" in pattern:  # the id may be in the name of the very folder that was given
            ids = [patient_in(pattern, replace(each, name=full_path(each.path).as_posix())) for each in records]
        origin, mend = "--patient-pattern", "Rename the file, or change --patient-pattern."
    elif any(ids := [patient_in(KNOWN_NAMES, record) for record in records]):
        origin, mend = "the files' names, as NIH and C-NMC write them", GIVE_IDS
    elif all(source.is_dir() for source in sources):
        named, why_not = patients_by_folder(sources, [record.path for record in records], classes)
        if not named:
            return replace(listed, origin=why_not or GIVE_IDS)
        ids, origin, mend = list(named), "the folders' names", GIVE_IDS
    else:
        return listed
    if nameless := [record.name for record, patient in zip(records, ids, strict=True) if not patient]:
        others = ", though other images have one" if len(nameless) < len(records) else ""
        raise UserError(f"No patient id for {some(nameless, 1)}{others}. {mend}")
    records, joined = join_spellings([replace(each, patient=own) for each, own in zip(records, ids, strict=True)])
    return replace(
        listed, records=records, origin=f"Ids are from {origin}." + f" {describe_joined(joined)}" * bool(joined)
    )

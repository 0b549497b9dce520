"""A detector's boxes for unlabelled fields, and what they add up to."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedsmear.data.decoding import decode_all
from fedsmear.data.records import Record
from fedsmear.files import write_csv
from fedsmear.fusion.boxes import SCORE
from fedsmear.inference.parasitaemia import Load, estimate, load_of, unit_of
from fedsmear.models.detector.bundle import DetectorBundle
from fedsmear.models.detector.matching import by_class
from fedsmear.models.detector.roles import Roles, describe_roles

Summary = dict[str, Any]


@dataclass(frozen=True)
class Detections:
    paths: list[Path]
    classes: tuple[str, ...]
    boxes: list[np.ndarray]  # for each image, rows of x1, y1, x2, y2, class and score
    images: list[Summary]
    patients: list[Summary]  # none, without ids
    counted: str  # which classes the parasitaemia rests on, in words

    def write_csv(self, file: str | Path) -> None:
        """The boxes, and beside them the summaries."""
        rows = (
            [path, self.classes[int(label)], round(score, 5), *(round(side, 1) for side in corners)]
            for path, own in zip(self.paths, self.boxes, strict=True)
            for *corners, label, score in own.tolist()
        )
        write_csv(Path(file), ["path", "label", "score", "x1", "y1", "x2", "y2"], rows)
        for target, table in zip(summary_files(Path(file)), (self.images, self.patients), strict=True):
            if table:
                write_csv(target, list(table[0]), (list(row.values()) for row in table))
            else:  # one from an earlier run would pass for this one's
                target.unlink(missing_ok=True)


def summary_files(boxes: Path) -> list[Path]:
    return [boxes.with_name(f"{boxes.stem}-{kind}.csv") for kind in ("images", "patients")]


def detect(bundle: DetectorBundle, records: Sequence[Record], min_score: float | None) -> Detections:
    """`min_score` changes which boxes are listed. The summaries always count those that the thresholds pass."""
    paths, listed, counted, digests = [record.path for record in records], [], [], []
    for image in decode_all(paths, bundle.image, fields=True):
        boxes = bundle.combination.boxes(bundle.find(image.pixels))
        boxes[:, :4] *= np.tile(np.divide(image.size, image.pixels.shape[1::-1]), 2)
        counted.append(bundle.combination.decided(boxes, bundle.roles))
        own = counted[-1] if min_score is None else boxes[boxes[:, SCORE] >= min_score]
        listed.append(own[np.argsort(-own[:, SCORE], kind="stable")])
        digests.append(image.digest)
    of_patient = defaultdict[str, dict[bytes, np.ndarray]](dict)  # a copy of a field is not more blood
    for record, digest, own in zip(records, digests, counted, strict=True):
        if record.patient:
            of_patient[record.patient][digest] = own
    return Detections(
        paths,
        bundle.classes,
        listed,
        [
            {"path": record.path, "patient": record.patient} | _summary([own], bundle.classes, bundle.roles)
            for record, own in zip(records, counted, strict=True)
        ],
        [
            {"patient": patient, "images": len(own)} | _summary(list(own.values()), bundle.classes, bundle.roles)
            for patient, own in of_patient.items()
        ],
        describe_roles(bundle.classes, bundle.roles),
    )


def _summary(fields: list[np.ndarray], classes: tuple[str, ...], roles: Roles) -> Summary:
    counts = by_class(np.concatenate(fields), len(classes)).tolist()
    value, low, high = estimate(sum((load_of(own, roles) for own in fields), Load()), roles)
    summary: Summary = {f"n_{name}": count for name, count in zip(classes, counts, strict=True)}
    return summary | {"parasitaemia": value, "low": low, "high": high, "unit": unit_of(roles)}

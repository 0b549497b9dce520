"""Writing a simulation's predictions.csv. It names patients, so only its owner can read it."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedsmear.client.context import LabContext
from fedsmear.client.results import TEST_ROWS
from fedsmear.data.imageset import ImageSet
from fedsmear.report.predictions import PERSONAL_PREDICTIONS, PREDICTIONS, WHOSE
from fedsmear.report.table import Table
from fedsmear.server.checkpoint import Checkpoint
from fedsmear.server.observer import Observer
from fedsmear.simulation.dataset import FederatedDataset


def write_predictions(file: Path, dataset: FederatedDataset, parts: Iterable[tuple[ImageSet, Table]]) -> None:
    """Writes some images' rows in the order of splits.csv, each after its path, lab and patient."""
    allocation, rows, columns = dataset.allocation, {}, []
    for images, table in parts:
        columns = table.columns
        for place, cells in zip(images.rows.tolist(), table.rows, strict=True):
            record = dataset.inventory.records[place]
            rows[place] = (Path(record.name), allocation.names[allocation.labs[place]], record.patient, *cells)
    Table([*WHOSE, *columns], map(rows.__getitem__, sorted(rows))).write(file)


@dataclass(frozen=True)
class PredictionWriter(Observer):
    """Writes the scores that the labs kept in the test round, before they drop them. No image is read again."""

    dataset: FederatedDataset
    stores: Path
    checkpoint: Checkpoint

    def published(self, results: dict[str, Any]) -> None:
        settings, checkpoint = self.dataset.settings, self.checkpoint
        if settings.private or not settings.lab.exact_scores:  # under DP they come with the exact scores
            return
        plan, labs = checkpoint.plan(), self.dataset.labs(self.stores)
        contexts = [LabContext(lab, plan, lab.load(plan).splits) for lab in labs]
        for name in [PREDICTIONS] + [PERSONAL_PREDICTIONS] * bool(settings.personal):
            rows_at, personal = TEST_ROWS[settings.task], name == PERSONAL_PREDICTIONS
            parts = ((own.splits["test"], rows_at(own, results["fusion"], personal)) for own in contexts)
            write_predictions(checkpoint.run / name, self.dataset, parts)

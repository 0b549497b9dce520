"""Labs that hold given feature vectors instead of images, so that heads can be held against pooled ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

import fedsmear
from fedsmear.client.admission import admit
from fedsmear.client.gate import Gate
from fedsmear.client.lab import Lab, LocalDataset
from fedsmear.client.policy import Policy
from fedsmear.client.store import Store
from fedsmear.data.imageset import ImageSet
from fedsmear.models.architecture import Architecture
from fedsmear.models.compute import choose_device
from fedsmear.privacy.secure_aggregation import Masker
from fedsmear.protocol.plan import Plan, PlannedBackbone
from fedsmear.server.checkpoint import Checkpoint
from fedsmear.server.client_manager import FaultTolerance
from fedsmear.server.federation import Federation
from fedsmear.splits import SPLITS
from fedsmear.transport.channel import Channel
from fedsmear.transport.embedded import EmbeddedGrid


@dataclass(frozen=True)
class Table:
    features: np.ndarray
    labels: np.ndarray
    patients: np.ndarray
    splits: np.ndarray  # 0, 1 and 2 for training, validation and test
    labs: np.ndarray

    def part(self, split: int) -> tuple[np.ndarray, np.ndarray]:
        return self.features[self.splits == split], self.labels[self.splits == split]


def gates_for(table: Table, folder: Path, *overrides: str) -> tuple[Plan, list[Gate]]:
    settings = fedsmear.settings("backbones=[given]", "heads=all", "heads.frozen=true", *overrides).study()
    classes, names = table.labels.max() + 1, [f"lab {lab}" for lab in range(table.labs.max() + 1)]
    architecture = Architecture(backbone="given", classes=classes, image=settings.image)
    sizes = {"parameters": 0, "buffers": 0, "features": table.features.shape[1]}
    plan = Plan(
        study="0" * 16,
        labs=names,
        classes=[str(label) for label in range(classes)],
        positive=None,
        backbones=[PlannedBackbone(name="given", architecture=architecture, lr=1, freeze_batch_norm=True, **sizes)],
        secure_sums=bool(settings.privacy.secure_sums),
        settings=settings,
    )
    keys = {name: X25519PrivateKey.generate() for name in names}
    roster, gates = {name: key.public_key().public_bytes_raw() for name, key in keys.items()}, []
    everything = ImageSet(None, np.arange(len(table.labels)), table.labels, table.patients, table.patients.astype(str))
    for number, name in enumerate(names):
        splits = {
            split: everything.subset((table.labs == number) & (table.splits == index))
            for index, split in enumerate(SPLITS)
        }
        lab = Lab(
            Policy(secure_sums=False, min_images=0, min_patients=0, blur=False),
            Store(folder / name),
            Masker(name, keys[name], roster),
            lambda _, splits=splits: LocalDataset(splits, True),
            name.encode(),
            choose_device("cpu"),
        )
        context = admit(lab, plan)
        for split in SPLITS[:2]:
            context.keep_rows("features", 0, table.features[splits[split].rows].astype(np.float32), split)
        gates.append(Gate(lab))
    return plan, gates


@contextmanager
def federation_on(table: Table, folder: Path, *overrides: str, grid: type = EmbeddedGrid) -> Iterator[Federation]:
    plan, gates = gates_for(table, folder, *overrides)
    Checkpoint(folder).keep_plan(plan)
    with grid(gates) as carrier:
        federation = Federation(Channel(carrier), Checkpoint(folder), FaultTolerance())
        federation.grid = carrier
        yield federation

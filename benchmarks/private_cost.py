"""What privacy costs in time, through the real gate, on synthetic cells at 64 pixels. Needs no data."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median

import numpy as np
from common import Targets

import fedsmear
from fedsmear.client.admission import admit
from fedsmear.client.context import LabContext
from fedsmear.client.gate import Gate
from fedsmear.data.cache import PixelCache
from fedsmear.privacy.accounting import Release
from fedsmear.privacy.mechanism import private_sum
from fedsmear.protocol.training import Train
from fedsmear.server.checkpoint import Checkpoint
from fedsmear.server.client_manager import FaultTolerance
from fedsmear.server.federation import Federation
from fedsmear.server.planning import InitialState, open_study
from fedsmear.simulation.dataset import FederatedDataset, index_dataset
from fedsmear.simulation.synthetic import write_smears
from fedsmear.tasks.classification.lab.noised_gradients import network_gradient
from fedsmear.tasks.classification.lab.training import train
from fedsmear.tasks.classification.noised_requests import NetworkGradient
from fedsmear.transport.channel import Channel
from fedsmear.transport.embedded import EmbeddedGrid

BATCH = 64
PLAIN_STEPS = 8


@contextmanager
def study(data: Path, *overrides: str) -> Iterator[tuple[InitialState, list[Gate], Checkpoint]]:
    settings = fedsmear.settings(f"data.root={data}", "strategy=fedavg", *overrides)
    found = index_dataset(settings)
    initial = open_study(settings.study(), found.spec)
    with tempfile.TemporaryDirectory() as folder, closing(PixelCache(settings.image.size)) as cache:
        initial.keep(Checkpoint(Path(folder)))
        yield (
            initial,
            [Gate(lab) for lab in FederatedDataset(settings, found, cache).labs(Path(folder))],
            Checkpoint(Path(folder)),
        )


def side_by_side(*jobs: Callable[[], object], repeats: int = 5) -> list[float]:
    """Median seconds of each job. They take turns, and the first turn only warms up."""

    def seconds(job: Callable[[], object]) -> float:
        started = time.perf_counter()
        job()
        return time.perf_counter() - started

    turns = [[seconds(job) for job in jobs] for _ in range(repeats + 1)]
    return [median(times) for times in zip(*turns[1:], strict=True)]


def private_step(targets: Targets, data: Path, backbone: str, unit: str) -> None:
    """The plain step is the product's own, in bfloat16 where that is faster. The private one includes its noise."""
    words = (
        f"backbones=[{backbone}]",
        "labs=1",
        "privacy.secure_sums=false",
        "privacy.epsilon=8",
        f"privacy.unit={unit}",
    )
    steps = (f"train.batch_size={BATCH}", f"train.min_steps={PLAIN_STEPS}", "train.local_epochs=0.01")
    with study(data, *words, *steps) as (initial, (gate,), _), EmbeddedGrid([gate]):
        context, weights = admit(gate.lab, initial.plan), initial.weights[0]
        images = context.splits["train"]
        one_batch = LabContext(
            context.lab, context.plan, {"train": images.subset(np.argsort(images.owners, kind="stable")[:BATCH])}
        )

        def private() -> None:
            query = network_gradient(one_batch, NetworkGradient(member=0, round=1), weights)
            private_sum(query, Release("finetune", (), 1, 1, noise_multiplier=1), len(weights["parameters"]))

        plain, noised = side_by_side(partial(train, context, Train(member=0, round=1, all_images=1), weights), private)
    print(f"{backbone}, {BATCH} images: plain {plain / PLAIN_STEPS:.2f} s, private by {unit} {noised:.2f} s")
    targets.at_most(f"private step over plain, {backbone}, by {unit}", noised * PLAIN_STEPS / plain, 4)


def secure_sum(targets: Targets, data: Path) -> None:
    """Five labs take 8 steps of 32 images each: a shorter round than the default study's, so a harder test."""
    with (
        study(data, "backbones=[resnet18]") as (initial, plain_gates, plain_checkpoint),
        study(data, "backbones=[resnet18]", "privacy.secure_sums=true") as (_, gates, checkpoint),
        EmbeddedGrid(plain_gates) as plain_grid,
        EmbeddedGrid(gates) as grid,
    ):

        def rounds(grid: EmbeddedGrid, checkpoint: Checkpoint) -> Callable[[], object]:
            federation, numbers = Federation(Channel(grid), checkpoint, FaultTolerance()), count(1)
            return lambda: federation.aggregate(
                Train(member=0, round=next(numbers), all_images=700), initial.weights[0]
            )

        plain, secure = side_by_side(rounds(plain_grid, plain_checkpoint), rounds(grid, checkpoint))
    print(f"A ResNet-18 round: plain {plain:.2f} s, secure {secure:.2f} s")
    targets.at_most("secure sums add to a round, %", 100 * (secure / plain - 1), 15)


if __name__ == "__main__":
    all_targets = Targets()
    with tempfile.TemporaryDirectory() as scratch:
        write_smears(Path(scratch), cells=16)
        for name in ("resnet18", "efficientnet_b0"):
            for protected in ("image", "patient"):
                private_step(all_targets, Path(scratch), name, protected)
        secure_sum(all_targets, Path(scratch))
    all_targets.exit()

import numpy as np
import pytest
import torch

from fedsmear.client.handlers import HANDLERS
from fedsmear.client.training import shuffled_batches
from fedsmear.models.network import Network
from fedsmear.protocol.training import Train
from fedsmear.seeds import derive_seed
from fedsmear.server.checkpoint import Checkpoint
from fedsmear.server.client_manager import StudyFailed
from fedsmear.tasks.classification.coordinator.training import train_backbones
from fedsmear.tasks.classification.lab import training as training_task
from fedsmear.tasks.classification.requests import Validate
from tests.helpers import federation_of, opened_study


def train(initial, gates, folder):
    initial.keep(Checkpoint(folder))
    with federation_of(gates, folder) as federation:
        train_backbones(federation)
    return Checkpoint(folder).state(0)


def test_one_lab_with_everything_equals_plain_training(smears, tmp_path):
    overrides = ("labs=1", "augment=false", "train.rounds=3", "train.mixed_precision=false", "train.lr=0.001")
    with opened_study(smears, tmp_path, *overrides) as (initial, dataset, gates):
        images = dataset.splits(0)["train"]
        federated = train(initial, gates, tmp_path).current

        network = Network(initial.plan.backbones[0].architecture).train()
        network.load_weights(initial.weights[0])
        optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.01)
        order = shuffled_batches(len(images), 16, derive_seed(0, "lab 1", "test_resnet@4"))
        for done, batch in zip((np.arange(18) + 0.5) / 18, order, strict=False):
            optimiser.param_groups[0]["lr"] = 0.001 * min(done / 0.08, np.cos(np.pi * done / 2) ** 2)
            optimiser.zero_grad()
            logits = network(network.standardise(images.pixels(batch)))
            torch.nn.functional.cross_entropy(logits, torch.as_tensor(images.labels[batch])).backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
            optimiser.step()
    for kind, plain in network.weights().items():
        assert np.linalg.norm(federated[kind] - plain) < 2e-3 * np.linalg.norm(plain - initial.weights[0][kind])


def test_batches_cover_each_epoch_and_can_start_anywhere():
    drawn = [batch for batch, _ in zip(shuffled_batches(10, 4, seed=1), range(10), strict=False)]
    assert (np.sort(np.reshape(drawn, (4, 10))) == np.arange(10)).all()
    assert np.array_equal(next(shuffled_batches(10, 4, seed=1, first=7)), drawn[7])


def test_training_stops_early_and_keeps_the_best_round(smears, tmp_path, monkeypatch):
    seen = {}

    def scripted(context, request, weights):
        seen[request.round] = weights["parameters"].copy()
        return training_task.validate(context, request, weights) | {"loss": np.array(abs(request.round - 2.0))}

    monkeypatch.setitem(HANDLERS.entries, Validate, scripted)
    with opened_study(smears, tmp_path, "train.rounds=9", "train.patience=2") as (initial, _, gates):
        progress = train(initial, gates, tmp_path)
    assert (progress.best_round, len(progress.history)) == (2, 4)
    assert np.array_equal(progress.best["parameters"], seen[2]) and not np.array_equal(seen[2], seen[4])


def test_a_round_asked_twice_gives_the_same_answer(smears, tmp_path):
    with opened_study(smears, tmp_path) as (initial, _, gates), federation_of(gates, tmp_path) as federation:
        sums = [
            federation.aggregate(Train(member=0, round=number, all_images=250), initial.weights[0])
            for number in (1, 2, 2)
        ]
    assert np.array_equal(sums[1]["parameters"], sums[2]["parameters"])


def test_weights_that_are_not_finite_stop_the_study(smears, tmp_path):
    with opened_study(smears, tmp_path) as (initial, _, gates):
        initial.weights[0]["parameters"][0] = np.nan
        with pytest.raises(StudyFailed, match=r"lab \d.*not finite"):
            train(initial, gates, tmp_path)


def test_batch_norm_trains_on_batches_of_one_image(smears, tmp_path):
    whole = ("backbones=[test_resnet]", "train.batch_size=1", "train.local_epochs=0.01", "train.rounds=1")
    with opened_study(smears, tmp_path, *whole) as (initial, _, gates):
        assert not initial.plan.backbones[0].freeze_batch_norm
        trained = train(initial, gates, tmp_path).current
    assert all(np.isfinite(own).all() and (own != initial.weights[0][kind]).any() for kind, own in trained.items())

import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedsmear
from fedsmear.configs.schema import Settings
from fedsmear.data.inventory import Inventory
from fedsmear.data.records import Record
from fedsmear.simulation.allocation import allocate
from fedsmear.splits import TEST, TRAIN
from tests.helpers import opened_study, write_images

PARTITIONS = ["iid", "label", "quantity", "stain", "site"]
CLASSES = ["a", "b", "c"]


def inventory_of(seed, patients=90):
    rng = np.random.default_rng(seed)
    groups = np.arange(patients).repeat(rng.integers(1, 12, patients))
    records = [
        Record(Path(str(i)), str(i), CLASSES[group % 3], f"P{group}", f"site {group % 4}")
        for i, group in enumerate(groups)
    ]
    return Inventory(records, [], 60 * (groups % 4)[:, None] + rng.random((len(groups), 3)), groups, [])


@given(st.integers(0, 10**6), st.sampled_from([0.05, 0.5, 10]))
def test_patients_stay_whole_and_test_patients_depend_on_the_seed_alone(seed, alpha):
    inventory, test_sets = inventory_of(seed), set()
    for partition, labs in [*((name, 4) for name in PARTITIONS), ("iid", 1), ("label", 9)]:
        allocation = allocate(Settings(seed=seed, labs=labs, partition=partition, alpha=alpha), inventory, CLASSES)
        assert len(set(zip(inventory.groups, allocation.labs, allocation.splits, strict=True))) == 90
        assert set(allocation.labs[allocation.splits == TRAIN]) == set(range(labs))
        test_sets.add(frozenset(inventory.groups[allocation.splits == TEST]))
    assert len(test_sets) == 1


def test_each_lab_splits_70_10_20_in_every_class():
    inventory = inventory_of(0, patients=1200)
    allocation = allocate(Settings(labs=4), inventory, CLASSES)
    for lab in range(4):
        for label in range(3):
            own = (allocation.labs == lab) & (inventory.labels(CLASSES) == label)
            assert np.bincount(allocation.splits[own]) / own.sum() == pytest.approx([0.7, 0.1, 0.2], abs=0.06)
    assert (allocate(Settings(labs=4, seed=1), inventory, CLASSES).splits != allocation.splits).any()


def test_alpha_sets_the_skew_and_stain_follows_colour():
    inventory = inventory_of(0, patients=600)

    def held(partition, alpha=0.5):
        table = np.zeros((4, 3))
        labs = allocate(Settings(labs=4, partition=partition, alpha=alpha), inventory, CLASSES).labs
        np.add.at(table, (labs, inventory.labels(CLASSES)), 1)
        return table / table.sum(axis=0), labs

    assert held("label", 0.05)[0].max(axis=0).mean() > 0.7 and held("label", 0.05)[0].min() == 0
    assert held("label", 1000)[0] == pytest.approx(0.25, abs=0.07)
    assert np.ptp(held("quantity", 0.1)[0], axis=0).min() > 0.4 > 0.1 > np.ptp(held("quantity", 0.1)[0], axis=1).max()
    assert len(set(zip(held("stain")[1], inventory.groups % 4, strict=True))) == 4


def test_patients_who_share_an_image_stay_together(smears, tmp_path):
    root = shutil.copytree(smears, tmp_path / "data")
    for patient in range(8):
        original = next((root / "Uninfected").glob(f"C{patient}_*"))
        shutil.copy(original, root / "Uninfected" / f"C{patient + 10}_copy_cell_0.png")
    with opened_study(root, tmp_path / "labs", "partition=iid") as (_, dataset, _):
        places = defaultdict(set)
        for record, *place in zip(
            dataset.inventory.records, dataset.allocation.labs, dataset.allocation.splits, strict=True
        ):
            places[record.patient].add(tuple(place))
    assert len(dataset.inventory.copies) == 8
    assert all(len(places[f"C{patient}"] | places[f"C{patient + 10}"]) == 1 for patient in range(8))


def test_one_patient_at_two_sites_is_asked_about(tmp_path):
    write_images(tmp_path / "data", ["x/all/C1_cell_1.png", "y/hem/C1_cell_2.png"])
    with pytest.raises(fedsmear.UserError, match=r"C1 is at both x and y.*ids_per_lab"):
        fedsmear.simulate(f"data.root={tmp_path / 'data'}", "partition=site", f"out={tmp_path / 'run'}")

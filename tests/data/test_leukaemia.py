import numpy as np
import pytest
from PIL import Image, ImageDraw

import fedsmear
from fedsmear.data.image_files import open_upright
from fedsmear.data.images import crop_to_cell
from tests.helpers import SHARED_DATA, TINY, opened_study, read_csv, write_images

pytestmark = pytest.mark.slow

SAMPLES = SHARED_DATA / "samples"
real = pytest.mark.skipif(not SAMPLES.exists(), reason="the C-NMC samples are not here")


def cell_on_black(centre, radius):
    image = Image.new("RGB", (450, 450))
    ImageDraw.Draw(image).circle(centre, radius, (70, 30, 110))
    ImageDraw.Draw(image).circle((440, 8), 3, "white")  # dust
    return image


@pytest.mark.parametrize(
    ("centre", "radius", "side"), [((120, 330), 100, 300), ((225, 225), 60, 300), ((230, 220), 160, 321)]
)
def test_a_cell_is_centred_whole_and_at_its_own_size(centre, radius, side):
    lit = np.asarray(crop_to_cell(cell_on_black(centre, radius)))[..., 2] == 110
    assert lit.shape == (side, side) and lit.sum() == pytest.approx(np.pi * radius**2, rel=0.02)
    assert np.argwhere(lit).mean(axis=0) == pytest.approx([side / 2] * 2, abs=1.5)


def test_a_field_or_a_blank_is_left_whole():
    for image in (Image.new("RGB", (300, 200), "pink"), Image.new("RGB", (300, 200))):
        assert crop_to_cell(image).size == (300, 200)


@real
def test_real_cells_lose_nothing_to_the_crop():
    for file in (SAMPLES / "c-nmc").rglob("*.bmp"):
        image = open_upright(file)
        assert crop_to_cell(image).size == (300, 300) and np.sum(crop_to_cell(image)) == np.sum(image)


@real
def test_c_nmc_as_it_ships_keeps_identical_files_in_one_split(tmp_path):
    rows = read_csv(SAMPLES / "c-nmc-file-list.csv")
    by_hash = {}
    for row in rows:
        by_hash.setdefault(row["sha256_first16"], []).append(row)
    kept = [row for number, row in enumerate(rows) if number % 10 == 0 or len(by_hash[row["sha256_first16"]]) > 1]
    for row in kept:
        (tmp_path / "data" / row["path"]).parent.mkdir(parents=True, exist_ok=True)
        Image.frombytes("L", (4, 2), bytes.fromhex(row["sha256_first16"])).save(tmp_path / "data" / row["path"])
    with opened_study(tmp_path / "data", tmp_path / "run", "partition=iid") as (initial, dataset, _):
        assert (initial.plan.classes, initial.plan.positive) == (("all", "hem"), 0)
        places = {}
        for record, *place in zip(
            dataset.inventory.records, dataset.allocation.labs, dataset.allocation.splits, strict=True
        ):
            places.setdefault(record.patient.upper(), set()).add(tuple(place))
    assert all(len(each) == 1 for each in places.values())
    linked = [pair for pair in by_hash.values() if len({row["subject"].upper() for row in pair}) > 1]
    assert len(linked) == 99
    for pair in linked:  # a subject may be nothing but copies here, and so have no place
        assert len(set().union(*(places.get(row["subject"].upper(), set()) for row in pair))) == 1


@pytest.mark.parametrize("preset", ["leukemia", "paper_leukemia"])
def test_a_reduced_round_of_each_preset(preset, tmp_path):
    names = [
        f"fold_{n % 3}/{kind}/UID_{mark}{n}_{cell}_1_{kind}.bmp"
        for kind, mark in (("all", ""), ("hem", "H"))
        for n in range(7)
        for cell in range(2)
    ]
    words = ("pretrained=false", "image.size=32", "labs=1", "train.rounds=1", "train.min_steps=1", "train.batch_size=4")
    words += (
        "heads.rounds=2",
        "heads.steps=2",
        "heads.bottleneck=16",
        *(word for word in TINY if word.startswith("fusion")),
    )
    results = fedsmear.simulate(
        f"preset={preset}", *words, f"data.root={write_images(tmp_path / 'data', names)}", f"out={tmp_path / 'run'}"
    )
    assert any(name.endswith("/xgboost") for name in results["members"]) and results["notes"]["split_by"] == "patient"

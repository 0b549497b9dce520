import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from torchvision.ops import box_iou

from fedsmear.configs.images import ImageSettings
from fedsmear.models.detector import scanning
from fedsmear.models.detector.proposal_head import Examples, ProposalHead
from fedsmear.models.detector.proposals import INPUTS, Proposals, _resized, propose
from fedsmear.simulation.synthetic import STAINS, draw_field


def best_overlaps(truth, boxes):
    return box_iou(torch.tensor(truth[:, :4]).double(), torch.tensor(boxes)).amax(1).numpy()


@pytest.mark.parametrize("cell", [46, None])
def test_every_drawn_cell_is_proposed_whether_or_not_the_scale_is_known(cell):
    for seed, stain in enumerate(STAINS):
        pixels, truth = draw_field(stain, 4, 3, np.random.default_rng(seed))
        assert best_overlaps(truth, propose(pixels, cell).boxes()).min() > 0.5


def test_specks_and_nuclei_are_proposed_where_there_is_no_red_cell():
    image = Image.new("RGB", (300, 200), (170, 165, 175))
    for corners in ([30, 40, 42, 52], [90, 150, 101, 161], [170, 50, 240, 120]):
        ImageDraw.Draw(image).ellipse(corners, fill=(90, 60, 130))
    noisy = np.asarray(image) + np.random.default_rng(0).normal(0, 2, (200, 300, 3))
    found = propose(noisy.astype(np.uint8), 36)
    truth = np.array([[28, 38, 45, 55], [88, 148, 104, 164], [166, 46, 245, 125]])
    assert best_overlaps(truth[:2], found.boxes()[found.kinds == 1]).min() > 0.5
    assert best_overlaps(truth[2:], found.boxes()[found.kinds == 2]).min() > 0.5


def test_levels_are_resized_as_pillow_does():
    rng = np.random.default_rng(0)
    for rows, length in [(1, 2), (2, 2), *rng.integers(2, 300, (30, 2))]:
        levels = rng.uniform(0, 255, (rows, 3)).astype(np.float32)
        expected = Image.fromarray(levels).resize((3, length), Image.Resampling.BILINEAR)
        assert _resized(levels, length) == pytest.approx(np.asarray(expected), abs=0.02)


def test_a_tiled_field_has_each_cell_once(monkeypatch):
    pixels, truth = draw_field(STAINS[0], 7, 6, np.random.default_rng(0))
    monkeypatch.setattr(scanning, "TILE", 320)
    found = propose(pixels, 46)
    table = box_iou(torch.tensor(truth[:, :4]).double(), torch.tensor(found.boxes()[found.kinds == 0]))
    assert ((table > 0.6).sum(1) == 1).all()


def test_no_field_and_no_weights_make_it_fail():
    """Under differential privacy a failure would be a release."""
    rng, head = np.random.default_rng(0), ProposalHead.untrained(2, ImageSettings())
    for trial in range(24):
        shape = (*rng.choice([1, 2, 9, 70], 2), 3)
        pixels = rng.normal(rng.choice([0, 160, 255]), rng.choice([0, 3, 200]), shape).clip(0, 255).astype(np.uint8)
        found = propose(pixels, rng.choice([None, 16, 100]))
        assert np.isfinite(found.inputs).all() and np.linalg.norm(found.inputs, axis=1).max(initial=0) < 7
        truth = np.array([[0, 0, 1, 1, 0], [0, 0, *shape[1::-1], -2]], float)[: trial % 3]
        assert len(Examples.of(found, truth, 2).labels) == len(found.kinds)
        level = rng.choice([1, 1e38, np.nan])
        head.load_weights({kind: level * rng.uniform(-1, 1, own.shape) for kind, own in head.weights().items()})
        assert np.isfinite(head.boxes(found)).all()


def test_a_label_goes_to_one_proposal_and_a_difficult_one_teaches_nothing():
    places = [[20, 20, 40], [23, 20, 40], [20, 20, 16], [70, 20, 40], [120, 20, 40], [170, 20, 40], [220, 20, 16]]
    found = Proposals(np.array(places, float), np.zeros(7, int), np.zeros((7, INPUTS)), (300, 40))
    truth = [[0, 0, 40, 40, 1], [50, 0, 90, 40, 0], [50, 0, 90, 40, 1], [100, 0, 140, 40, -1], [205, 5, 235, 35, 2]]
    assert Examples.of(found, np.array(truth, float), 3).labels.tolist() == [1, -1, 3, 0, -1, 3, 2]

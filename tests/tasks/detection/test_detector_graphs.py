"""A detector's ONNX graphs, against the same bundle in torch."""

import shutil
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import fedsmear
from fedsmear.inference import predictor
from fedsmear.inference.predictor import quickest_predictor
from fedsmear.models.compute import CPU
from fedsmear.models.detector import scanning
from fedsmear.models.detector.bundle import DetectorBundle
from fedsmear.models.detector.network import Detector
from fedsmear.models.detector.saved import GraphDetector

FORMATS = Path(__file__).parents[2] / "formats"
FIELD = FORMATS / "5/P0_field.png"


def in_order(boxes):
    return boxes[np.argsort(boxes[:, :5] @ [1, np.pi, np.e, 7, 10**5])]


def with_last(change):
    """The stored detector, with a last checkpoint whose class scores have another bias."""
    bundle = DetectorBundle.load(FORMATS / "5/detector", CPU)
    last = deepcopy(best := bundle.networks["best"])
    last.yolo.model[-1].cv3[0][-1].bias.data += change
    combination = bundle.combination.model_copy(update={"method": "weighted"})
    return replace(bundle, networks={"best": best, "last": last}, combination=combination)


@pytest.mark.parametrize("stored", ["2/detector", "5/proposals"])
def test_an_earlier_detector_gets_a_graph_that_says_all_that_it_said(stored, tmp_path):
    fedsmear.convert(FORMATS / stored, tmp_path / "new")
    assert isinstance(quickest_predictor(tmp_path / "new", "cpu").bundle, GraphDetector)
    Image.new("RGB", (3, 1), "navy").save(tmp_path / "blank.png")
    before, after = (
        fedsmear.predict(model, FIELD, tmp_path / "blank.png", min_score=0.005, as_patient="P")
        for model in (FORMATS / stored, tmp_path / "new")
    )
    assert len(before.boxes[0]) > 10 and (after.images, after.patients) == (before.images, before.patients)
    for own, expected in zip(after.boxes, before.boxes, strict=True):
        assert in_order(own) == pytest.approx(in_order(expected), abs=1e-3)


def test_each_checkpoint_runs_on_its_own_weights_in_tiles_of_any_shape(tmp_path, monkeypatch):
    (bundle := with_last(-1)).save(tmp_path)
    monkeypatch.setattr(scanning, "TILE", 384)
    field = np.tile(np.asarray(Image.open(FIELD).reduce(2)), (1, 4, 1))[:101, :401]
    graphs = GraphDetector.load(tmp_path)
    found, expected = graphs.find(field), bundle.find(field)
    assert expected["best"][:, 5].sum() > expected["last"][:, 5].sum() + 0.1
    assert graphs.knows_stages() == bundle.knows_stages()
    for source in ("best", "last"):
        assert in_order(found[source]) == pytest.approx(in_order(expected[source]), abs=1e-3)


def test_a_graph_of_attention_and_group_norm_takes_any_size_and_gives_stages(tmp_path):
    torch.manual_seed(0)
    bundle = DetectorBundle.load(FORMATS / "5/detector", CPU)
    changes = {"backbone": "yolo12n", "width": None, "group_norm": True}
    network = Detector(bundle.architecture.model_copy(update=changes))
    for each in network.staging.parameters():
        torch.nn.init.normal_(each, std=0.1)
    replace(bundle, networks={"best": network}).save(tmp_path)
    graphs, pixels = GraphDetector.load(tmp_path), np.random.default_rng(0).integers(255, size=(96, 224, 3), dtype="u1")
    (rows,), (expected,) = graphs.networks["best"].graph(pixels), network(torch.tensor(pixels))
    assert graphs.knows_stages() and rows == pytest.approx(expected.detach().numpy(), rel=1e-3, abs=1e-3)


def test_a_checkpoint_that_is_not_finite_is_refused(tmp_path):
    with_last(np.nan).save(tmp_path)
    with pytest.raises(fedsmear.UserError, match=r"damaged.*last\.safetensors.*not finite"):
        fedsmear.predict(tmp_path, FIELD)


@pytest.mark.parametrize("name", ["best.onnx", "best.safetensors"])
def test_a_changed_file_is_refused_by_its_name(name, tmp_path):
    file = shutil.copytree(FORMATS / "7/detector", tmp_path / "model") / name
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    with pytest.raises(fedsmear.UserError, match=f"damaged.*{name}"):
        fedsmear.predict(file.parent, FIELD)


def test_a_gpu_gets_all_but_a_few_fields(monkeypatch):
    monkeypatch.setattr(predictor, "_has_gpu", lambda: True)
    kinds = [type(quickest_predictor(FORMATS / "7/proposals", "auto", images=count).bundle) for count in (8, 9)]
    assert kinds == [GraphDetector, DetectorBundle]

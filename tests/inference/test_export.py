import numpy as np
import onnxruntime
import pytest

import fedsmear
from fedsmear.cli.main import main
from fedsmear.models.bundle import Bundle
from fedsmear.models.members import Backbone, Ensemble
from tests.helpers import TINY
from tests.models.test_backbones import network

pytestmark = pytest.mark.slow

SMALL_HEADS = ("heads=all", "heads.rounds=3", "heads.steps=5", "heads.forest_size=3", "heads.bottleneck=8")
EVEN = ("fusion.tta=true", "fusion.target_sensitivity=0.9")


def test_onnx_agrees_with_predict_for_a_backbone_and_every_head(smears, tmp_path, monkeypatch):
    run, out = tmp_path / "run", tmp_path / "export"
    monkeypatch.setattr("fedsmear.fusion.choose._Chooser.decide", lambda self, scarce: {"weights": [1 / 11] * 11})
    fedsmear.simulate(*TINY, *SMALL_HEADS, *EVEN, f"data.root={smears}", f"out={run}")
    assert main(["export", str(run), "--out", str(out)]) == 0
    session = onnxruntime.InferenceSession(out / "model.onnx")
    for files in (sorted(smears.rglob("*.png"))[::9], [next(smears.rglob("*.png"))]):
        (theirs,) = session.run(None, {"pixels": fedsmear.pixels_for(run / "model", *files)})
        assert theirs == pytest.approx(fedsmear.predict(run / "model", *files).probabilities, abs=1e-4)
    card = (out / "model-card.html").read_text()
    assert "test_resnet@4/knn" in card and "not a medical device" in card and "from a probability of" in card
    assert b"graph.py" not in (out / "model.onnx").read_bytes()
    assert main(["export", str(run), "--out", str(out)]) == 1


def test_onnx_enlarges_a_transformers_images_alike(tmp_path):
    built = network("test_vit", "image.size=40")
    model = Ensemble("fused", [Backbone("vit", built)], [1.0])
    privacy = {"statement": ""}
    Bundle(("a", "b", "c"), None, built.architecture.image, model, None, privacy).save(tmp_path / "model")
    assert built.architecture.enlarged == 48 and fedsmear.export(tmp_path / "model", tmp_path / "out") < 1e-4
    pixels = np.random.default_rng(0).integers(255, size=(3, 40, 40, 3), dtype=np.uint8)
    (theirs,) = onnxruntime.InferenceSession(tmp_path / "out/model.onnx").run(None, {"pixels": pixels})
    assert theirs == pytest.approx(model.predict(pixels), abs=1e-4)

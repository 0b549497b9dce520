import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import fedsmear
from fedsmear.cli.main import main
from fedsmear.inference import int8
from fedsmear.models.classifier import GraphBundle

FORMATS = Path(__file__).parents[1] / "formats"
CELL = FORMATS / "1/synthetic-cell.png"


def test_an_int8_export_is_a_model_and_a_plain_file(smears, tmp_path, capsys):
    model, out = FORMATS / "7/model", tmp_path / "small"
    assert main(["export", str(model), "--out", str(out), "--int8", str(smears)]) == 0
    assert "images of other patients" in capsys.readouterr().out
    assert "computes in int8" in (out / "model-card.html").read_text()
    graph = onnx.load(out / "model.onnx")
    assert onnx.TensorProto.INT8 in {each.data_type for each in graph.graph.initializer}
    assert {node.domain for node in graph.graph.node} == {""} and b"/tmp" not in graph.SerializeToString()
    full, small = (fedsmear.predict(each, smears) for each in (model, out))
    assert 0 < np.abs(full.probabilities - small.probabilities).mean() < 0.02
    alone = onnxruntime.InferenceSession(shutil.copy(out / "model.onnx", tmp_path))
    theirs = alone.run(["probabilities"], {"pixels": fedsmear.pixels_for(out, *small.paths[:3])})[0]
    assert theirs == pytest.approx(small.probabilities[:3], abs=1e-5)
    assert not json.loads((out / "manifest.json").read_text())["privacy"]["differential_privacy"]
    with pytest.raises(fedsmear.UserError, match="only an int8 graph"):
        fedsmear.predict(out, CELL, explain=tmp_path / "overlays")


def test_no_patient_is_both_measured_and_held_out(smears):
    bundle, files = GraphBundle.load(FORMATS / "7/model"), sorted(smears.rglob("*.png"))
    pixels = fedsmear.pixels_for(FORMATS / "7/model", *files)
    whose = {image.tobytes(): file.name.partition("_")[0] for image, file in zip(pixels, files, strict=True)}
    sample = int8.sample_of([smears], bundle, None)
    measured, held_out = ({whose[image.tobytes()] for image in part} for part in (sample.measured, sample.held_out))
    assert (len(measured), len(held_out), len(measured | held_out)) == (7, 23, 30)
    with pytest.raises(fedsmear.UserError, match="checked on 50 images of other patients"):
        int8.sample_of(files[:40], bundle, None)


def test_an_int8_graph_that_disagrees_is_not_written(smears, tmp_path, monkeypatch):
    def on_blanks(graph, pixels):
        return int8.quantised(graph, np.full_like(pixels[:2], 128))

    monkeypatch.setattr("fedsmear.inference.export.quantised", on_blanks)
    with pytest.raises(fedsmear.UserError, match=r"held-out images int8 changes .* nothing was written"):
        fedsmear.export(FORMATS / "5/model", tmp_path / "small", int8=smears)
    assert not list(tmp_path.iterdir())


def test_a_stored_int8_model_predicts_the_same():
    assert fedsmear.predict(FORMATS / "7/int8", CELL).probabilities[0, 0] == pytest.approx(0.98974, abs=0.01)

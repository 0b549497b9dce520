"""Prediction by a bundle's ONNX graph, against the same bundle in torch."""

import json
import shutil
import subprocess
import sys
import tomllib
from dataclasses import replace
from importlib.metadata import packages_distributions, requires
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from PIL import Image
from torch import nn

import fedsmear
from fedsmear import devices
from fedsmear.cli.main import main
from fedsmear.data.splits import write_splits
from fedsmear.inference import predictor
from fedsmear.inference.predictor import Options, load_predictor, quickest_predictor
from fedsmear.models.bundle import Bundle
from fedsmear.models.classifier import GraphBundle
from fedsmear.models.manifest import write_manifest
from fedsmear.models.members import Backbone, Ensemble
from fedsmear.models.tracing import Untraceable, write_graph
from tests.models.test_backbones import network

ROOT = Path(__file__).parents[2]
FORMATS = ROOT / "tests/formats"
MODEL, CELL, FIELD = FORMATS / "7/model", FORMATS / "1/synthetic-cell.png", FORMATS / "5/P0_field.png"
LIGHT = [line for line in (ROOT / "requirements-predict.txt").read_text().splitlines() if not line.startswith("#")]
# Runs commands where the packages named in its first argument are not installed.
WITHOUT = """
import json, os, sys
sys.modules |= dict.fromkeys(json.loads(sys.argv[1]))
from fedsmear.cli.main import main
print([main(words) for words in json.loads(sys.argv[2])], os.environ["ORT_DISABLE_TELEMETRY"])
"""


def installed_with(lines):
    """The distributions that these requirements bring."""
    wanted = [each for each in map(Requirement, lines) if not each.marker or each.marker.evaluate({"extra": ""})]
    own = {canonicalize_name(each.name) for each in wanted}
    return own.union(*(installed_with(requires(name) or ()) for name in own))


def test_the_light_install_predicts_and_checks_data_and_says_what_else_to_install(smears, fields, tmp_path):
    assert set(LIGHT) <= set(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    kept = installed_with(LIGHT) | {"fedsmear"}
    absent = [name for name, own in packages_distributions().items() if not kept & set(map(canonicalize_name, own))]
    assert {"torch", "torchvision", "ultralytics", "onnx", "matplotlib", "sklearn", "flwr"} <= set(absent)
    (tmp_path / "list.csv").write_text(f"path,patient\n{CELL},P1\n")
    commands = [
        ["predict", MODEL, tmp_path / "list.csv", "--out", tmp_path / "a.csv"],
        ["evaluate", MODEL, smears],
        ["predict", FORMATS / "7/detector", FIELD, "--classifier", MODEL, "--explain", "--out", tmp_path / "c.csv"],
        ["evaluate", FORMATS / "7/proposals", fields],
        ["data", "check", smears],
        ["data", "check", fields],
        ["predict", FORMATS / "5/model", CELL, "--out", tmp_path / "b.csv"],
        ["simulate", "preset=demo"],
    ]
    absent = [name for name in absent if name not in sys.stdlib_module_names]
    words = [sys.executable, "-c", WITHOUT, json.dumps(absent), json.dumps(commands, default=str)]
    done = subprocess.run(words, capture_output=True, text=True, cwd=ROOT)
    assert done.stdout.endswith("[0, 0, 0, 0, 0, 0, 1, 1] 1\n"), done.stderr
    assert done.stderr.count("run: pip install .\n") == 2 and (tmp_path / "a-patients/P1.html").exists()
    assert (tmp_path / "c-explained/00001-P0_field.jpg").exists()


@pytest.mark.parametrize("stored", ["1/model", "2/heads", "4/adapted", "5/model"])
def test_an_earlier_bundle_gets_a_graph_that_says_all_that_it_said(stored, smears, tmp_path):
    earlier, new = shutil.copytree(FORMATS / stored, tmp_path / "run/model"), tmp_path / "new"
    Image.new("RGB", (48, 48), "navy").save(tmp_path / "C1_odd.png")
    images = [*sorted(smears.rglob("*.png"))[::9], tmp_path / "C1_odd.png"]
    write_splits(earlier.parent, [("a.png", "", "P7", "", "train", "")])
    assert "P7" in fedsmear.convert(earlier, new).read_text()
    assert isinstance(quickest_predictor(new, "cpu").bundle, GraphBundle)
    before, after = (fedsmear.predict(model, *images, as_patient="P") for model in (earlier, new))
    assert after.probabilities == pytest.approx(before.probabilities, abs=1e-5)
    assert (after.labels, after.patients) == (before.labels, before.patients)
    assert after.unfamiliar.tolist() == before.unfamiliar.tolist() and after.drift == pytest.approx(
        before.drift, abs=1e-4
    )
    in_torch = load_predictor(new, "cpu").predict(images, Options())
    assert in_torch.probabilities == pytest.approx(before.probabilities, abs=1e-7)
    graph = (new / "model.onnx").read_bytes()
    assert b".py" not in graph and str(tmp_path).encode() not in graph
    assert main(["convert", str(earlier), "--out", str(new)]) == 1


@pytest.mark.parametrize(
    ("backbone", "tta", "image"),
    [
        ("{name:test_convnext,stride:8,pool:nuclei}", False, ("image.colour=nuclear", "image.views=[1,0.7]")),
        ("{name:test_efficientnet,stride:4,pool:peaks}", True, ("image.colour=faint", "image.views=[1]")),
    ],
)
def test_the_graph_makes_each_view_and_fills_a_black_surround(backbone, tta, image, tmp_path):
    built = network(backbone, *image)
    model = Ensemble("fused", [Backbone("one", built, temperature=3.0, tta=tta)], [1.0])
    Bundle(("a", "b", "c"), None, built.architecture.image, model, None, {}).save(tmp_path)
    pixels = np.random.default_rng(0).integers(90, 255, (9, 32, 32, 3), dtype=np.uint8)
    pixels[::2, :9] = 0
    found = np.concatenate([each for each, _ in GraphBundle.load(tmp_path).read([pixels[:1], pixels[1:]])])
    assert found == pytest.approx(model.predict(pixels), abs=1e-5)


def test_saving_again_leaves_no_stale_graph_and_tiny_probabilities_keep_their_digits(tmp_path):
    bundle = Bundle.load(shutil.copytree(MODEL, tmp_path, dirs_exist_ok=True), torch.device("cpu"))
    members = [replace(each, temperature=each.temperature / 5) for each in bundle.model.members]
    (surer := replace(bundle, model=replace(bundle.model, members=members))).save(tmp_path)
    doubt = 1 - surer.predict(fedsmear.pixels_for(tmp_path, CELL))[0, 0]
    assert doubt < 1e-8 and 1 - fedsmear.predict(tmp_path, CELL).probabilities[0, 0] == pytest.approx(doubt, rel=1e-3)


class Branching(nn.Module):
    def forward(self, rows):
        return (rows * 2 if rows.mean() > 100 else rows,)


class ThroughNumpy(nn.Module):
    def forward(self, rows):
        return (rows * 2 if np.percentile(rows, 90) > 100 else rows + 1,)


class Counting(nn.Module):
    def forward(self, rows):
        return (rows.reshape(len(rows), -1),)


class Unknown(nn.Module):
    def forward(self, rows):
        return (torch.fft.fft(rows).abs(),)


@pytest.mark.parametrize("module", [Branching, ThroughNumpy, Counting, Unknown])
def test_a_module_that_tracing_would_get_wrong_gets_no_graph(module, tmp_path, capfd):
    rows = np.ones((5, 6), np.float32)
    with pytest.raises(Untraceable):
        write_graph(tmp_path / "a.onnx", module(), {}, {"a": {0: "n"}, "b": {0: "n"}}, [rows[:2], rows[2:]])
    assert not list(tmp_path.iterdir()) and capfd.readouterr() == ("", "")


class Wary(nn.Sequential):
    def forward(self, images):
        return super().forward(images if images.std() > 0 else 0 * images)


def test_a_study_of_such_a_module_ends_and_predicts_through_torch(tmp_path, capsys):
    images = np.random.default_rng(0).integers(255, size=(60, 16, 16, 3), dtype=np.uint8)
    given = {
        "model": Wary(nn.Flatten(), nn.Linear(768, 2)),
        "data": fedsmear.Data(images, ["healthy", "infected"] * 30),
    }
    result = fedsmear.simulate("labs=1", "train.rounds=1", "train.min_steps=1", f"out={tmp_path}", **given)
    assert "gets no ONNX graph" in capsys.readouterr().err and not list(result.model.glob("*.onnx"))
    assert len(fedsmear.predict(result.model, images).labels) == 60


@pytest.mark.parametrize("where", ["../outside", "{}/outside", "outside", "unlisted"])
@pytest.mark.parametrize("as_node", [False, True])
def test_a_graph_reads_no_file_but_the_bundles_own(where, as_node, tmp_path, monkeypatch):
    model, weights = shutil.copytree(MODEL, tmp_path / "model"), "test_resnet@2.safetensors"
    for copy in (tmp_path / "outside", model / "unlisted"):
        shutil.copy(model / weights, copy)
    monkeypatch.chdir(tmp_path)
    graph = onnx.load(model / "model.onnx", load_external_data=False)
    tensor = graph.graph.initializer[0]
    tensor.external_data[0].value = where.format(tmp_path)
    if as_node:
        graph.graph.node.insert(0, onnx.helper.make_node("Constant", [], [tensor.name], value=tensor))
        del graph.graph.initializer[0]
    (model / "model.onnx").write_bytes(graph.SerializeToString())
    manifest = json.loads((model / "manifest.json").read_text())
    write_manifest(model, {key: manifest[key] for key in list(manifest)[2:-1]}, [weights], ordinary=True)
    with pytest.raises(fedsmear.UserError, match=r"damaged.*model\.onnx: ONNX Runtime cannot load it"):
        fedsmear.predict(model, CELL)


def test_a_gpu_gets_many_images_and_the_cpu_a_few(smears, tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(devices, "DRIVERS", [str(tmp_path)])
    assert devices.may_have_gpu()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not devices.may_have_gpu()
    asked = []
    monkeypatch.setattr(predictor, "_has_gpu", lambda: True)
    monkeypatch.setattr(
        predictor, "load_predictor", lambda *given: asked.append(given[1]) or load_predictor(MODEL, "cpu")
    )
    for images, device in [(CELL, "auto"), (smears, "cpu"), (smears, "auto"), (CELL, "cuda")]:
        fedsmear.predict(MODEL, images, device=device)
    assert asked == ["auto", "cuda"]

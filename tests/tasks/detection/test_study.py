import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image, ImageFilter

import fedsmear
from fedsmear.cli.main import main
from fedsmear.client.handlers import HANDLERS
from fedsmear.data.records import Record
from fedsmear.models.detector import network, scanning, yolo
from fedsmear.models.detector.bundle import DetectorBundle
from fedsmear.models.detector.matching import match
from fedsmear.models.detector.reading import read_fields
from fedsmear.models.detector.starting import starting_detectors
from fedsmear.privacy.randomness import KeyStream
from fedsmear.protocol.messages import Ask, Join
from fedsmear.server.averaging import Averaging
from fedsmear.simulation.synthetic import STAINS, draw_field
from fedsmear.tasks.classification.noised_requests import NoisedCensus
from fedsmear.tasks.detection.lab import scoring as box_tasks
from fedsmear.tasks.detection.requests import DetectorGradient, FindBoxes
from tests.helpers import TINY_DETECTOR, files_in, opened_study, put, read_csv

pytestmark = pytest.mark.slow

BRIEF = (*TINY_DETECTOR, "train.rounds=2", "train.min_steps=2")
PRIVATE = (*TINY_DETECTOR, "privacy.epsilon=8", "privacy.secure_sums=false")


@pytest.fixture(scope="module")
def study(fields, tmp_path_factory):
    out, before = tmp_path_factory.mktemp("detect") / "run", files_in(fields)
    results = fedsmear.simulate(*TINY_DETECTOR, f"data.root={fields}", f"out={out}")
    assert files_in(fields) == before
    return out, results


def test_each_fields_counts_add_up_to_the_reported(study):
    _, results = study
    rows, overall = results.predictions, results["test"]["overall"]
    assert len(rows) == overall["images"]
    for name, own in overall["models"]["fused"]["per_class"].items():
        assert [sum(rows[f"{kind}_{name}"]) for kind in ("labelled", "found")] == [own["labelled"], own["found"]]
        assert sum(rows[f"right_{name}"]) == pytest.approx((own["recall"]["value"] or 0) * own["labelled"])


def test_it_learns_and_ships_what_validation_chose(study, fields, tmp_path):
    out, results = study
    fitness = {name: own["map50"] + own["map"] for name, own in results["fusion"]["validation"].items()}
    assert fitness.keys() == {"best", "last", "joined", "weighted"}
    assert fitness[results["fusion"]["choice"]] == pytest.approx(max(fitness.values()), abs=1e-5)
    assert fitness["weighted"] / 2 == pytest.approx(
        max(score for _, score in results["fusion"]["weight_curve"]), abs=1e-5
    )
    shipped = results["test"]["overall"]["models"]["fused"]
    assert shipped["map50"]["value"] > 0.6 and "weighted box fusion" in (out / "report.html").read_text()

    tested = [row["path"] for row in read_csv(out / "splits.csv") if row["split"] == "test"]
    (tmp_path / "test.csv").write_text("\n".join(["path", *tested]))
    alone = fedsmear.evaluate(out / "model", fields, f"data.manifest={tmp_path / 'test.csv'}")
    for metric in ("map", "precision", "count_error"):
        assert alone[metric]["value"] == pytest.approx(shipped[metric]["value"], abs=2e-3)
    found = fedsmear.predict(out / "model", *(fields / name for name in tested))
    assert sum(map(len, found.boxes)) == sum(own["found"] for own in alone["per_class"].values())


def test_predict_writes_boxes_summaries_and_pictures(study, fields, tmp_path, capsys):
    images = tmp_path / "new"
    images.mkdir()
    for name, copy in (("P1_0", "=A_0"), ("P1_1", "=A_1"), ("P1_1", "=A_copy"), ("P2_0", "B_0")):
        shutil.copy(fields / f"images/{name}.png", images / f"{copy}.png")
    words = ["predict", str(study[0] / "model"), str(images), "--out", str(tmp_path / "cells.csv")]
    assert main([*words, "--patient-pattern", "^[^_]+", "--annotate"]) == 0
    boxes, each, patients = (read_csv(tmp_path / f"cells{end}.csv") for end in ("", "-images", "-patients"))
    assert list(boxes[0]) == ["path", "label", "score", "x1", "y1", "x2", "y2", "stage"]
    assert sum(int(row["n_infected"]) + int(row["n_red blood cell"]) for row in each) == len(boxes)
    assert [(row["patient"], row["images"]) for row in patients] == [("'=A", "2"), ("B", "1")]
    infected, red = (sum(int(row[f"n_{name}"]) for row in each[:2]) for name in ("infected", "red blood cell"))
    assert float(patients[0]["parasitaemia"]) == pytest.approx(100 * infected / (infected + red), abs=1e-3)
    assert len(list((tmp_path / "cells-explained").iterdir())) == 4

    (tmp_path / "cells.csv").unlink()
    assert main(words) == 1 and "cells-images.csv exists" in capsys.readouterr().err


def test_predict_and_evaluate_mark_the_same_fields(study, fields, tmp_path, capsys):
    folder = shutil.copytree(fields, tmp_path / "fields")
    soft, blank = folder / "images/P0_0.png", folder / "images/P1_0.png"
    Image.open(soft).filter(ImageFilter.GaussianBlur(3.5)).save(soft)
    Image.new("RGB", (320, 256), "pink").save(blank)
    assert main(["predict", str(study[0] / "model"), str(folder / "images"), "--out", str(tmp_path / "a.csv")]) == 0
    marks = {row["path"]: row["unfamiliar"] + row["blurred"] for row in read_csv(tmp_path / "a-images.csv")}
    assert {path: own for path, own in marks.items() if own != "00"} == {str(soft): "01", str(blank): "10"}
    assert "too few pixels a cell: 1 of 40." in capsys.readouterr().err
    scores = fedsmear.evaluate(study[0] / "model", folder, include_seen=True)
    assert (scores["unfamiliar"], scores["blurred"]) == (1, 1)


def test_a_field_of_a_thousand_cells_is_tiled_and_loses_none(study, tmp_path, monkeypatch):
    pixels, truth = draw_field(STAINS[0], 44, 36, np.random.default_rng(0))
    Image.fromarray(pixels).save(tmp_path / "large.bmp")
    (tiled,) = fedsmear.predict(study[0] / "model", tmp_path / "large.bmp").boxes
    monkeypatch.setattr(scanning, "TILE", 10**4)
    (whole,) = fedsmear.predict(study[0] / "model", tmp_path / "large.bmp").boxes
    right = [match(boxes * [1, 1, 1, 1, 0, 1], truth * [1, 1, 1, 1, 0])[:, 0].sum() for boxes in (tiled, whole)]
    assert right[0] > 1000 and right[0] >= right[1] - 3 and abs(len(tiled) - len(whole)) <= 10


def test_another_camera_gives_the_same_cells_and_unstaged_labels_no_stage(study, fields, tmp_path):
    bundle, image = DetectorBundle.load(study[0] / "model", torch.device("cpu")), Image.open(fields / "images/P1_0.png")
    records = [Record(tmp_path / f"{zoom}.bmp", "", "") for zoom in (1, 0.5, 3)]
    for record, zoom in zip(records, (1, 0.5, 3), strict=True):
        image.resize((round(image.width * zoom), round(image.height * zoom))).save(record.path)
    usual, *others = read_fields(bundle, records)
    for field, zoom in zip(others, (0.5, 3), strict=True):
        same = match(field.decided * [*[1 / zoom] * 4, 0, 1], usual.decided * [1, 1, 1, 1, 0, 1])[:, 0]
        assert same.sum() >= 0.8 * len(usual.decided) > 5 and set(field.stages) == {None}
        assert zoom * field.microns_per_pixel == pytest.approx(usual.microns_per_pixel, rel=0.06)
    assert not any(each.any() for network in bundle.networks.values() for each in network.staging.parameters())
    assert "stages" not in study[1]["test"]["overall"]["models"]["fused"]


def test_mirror_images_are_turned_back_before_they_are_averaged(study):
    detector = next(iter(DetectorBundle.load(study[0] / "model", torch.device("cpu")).networks.values()))
    field = np.asarray(Image.fromarray(draw_field(STAINS[0], 5, 4, np.random.default_rng(0))[0]).reduce(2))
    straight, mirrored = detector.find(field)[:8], detector.find(field[:, ::-1])[:8]
    assert straight[:, 4:] == pytest.approx(mirrored[:, 4:], abs=1e-4)
    assert straight[:, :4] == pytest.approx(mirrored[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [160, 0, 160, 0], abs=0.01)


def test_a_stopped_study_resumes_to_the_same_model(fields, tmp_path, monkeypatch):
    fedsmear.simulate(*BRIEF, f"data.root={fields}", f"out={tmp_path / 'calm'}")
    take = Averaging.take_round
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            Averaging,
            "take_round",
            lambda self, number: take(self, number) if number < 2 else (take(self, number), 1 / 0),
        )
        fedsmear.simulate(*BRIEF, f"data.root={fields}", f"out={tmp_path / 'run'}")
    fedsmear.resume(tmp_path / "run")
    assert files_in(tmp_path / "run/model") == files_in(tmp_path / "calm/model")


def test_transfer_keeps_the_backbone_of_an_ultralytics_file(study, fields, tmp_path, monkeypatch):
    architecture = DetectorBundle.load(study[0] / "model", torch.device("cpu")).architecture
    theirs = yolo.build_model(architecture.model_copy(update={"classes": 5}))
    del theirs.args
    torch.save({"model": theirs}, tmp_path / "theirs.pt")
    seen, honest = {}, box_tasks.find_boxes
    spy = lambda context, request, weights: seen.update({request.source: weights}) or honest(context, request, weights)  # noqa: E731
    monkeypatch.setitem(HANDLERS.entries, FindBoxes, spy)
    words = (*BRIEF, f"detect.weights={tmp_path / 'theirs.pt'}", f"data.root={fields}")
    results = fedsmear.simulate(*words, f"out={tmp_path / 'run'}")
    assert "transfer" in results["test"]["overall"]["models"]
    for source, frozen in (("transfer", True), ("best", False)):
        ours = network.Detector(architecture)
        ours.load_weights(seen[source])
        pairs = [
            zip(ours.yolo.model[part].state_dict().values(), theirs.model[part].state_dict().values(), strict=True)
            for part in (slice(10), 10)
        ]
        assert [all(torch.equal(*pair) for pair in part) for part in pairs] == [frozen, False]
    with pytest.raises(fedsmear.UserError, match="does not fit yolov8n"):
        fedsmear.simulate(*words, "detect.model=yolov8n", f"out={tmp_path / 'other'}")


def test_weights_come_only_from_a_safe_local_file(study, tmp_path):
    class Trap:
        def __reduce__(self):
            return (open, (str(tmp_path / "sprung"), "w"))

    torch.save({"model": Trap()}, tmp_path / "trap.pt")
    for name, message in (("yolov5nu.pt", "Nothing is downloaded"), (tmp_path / "trap.pt", "cannot be read")):
        with pytest.raises(fedsmear.UserError, match=message):
            starting_detectors(fedsmear.settings(*BRIEF, f"detect.weights={name}"), 2)
    assert not (tmp_path / "sprung").exists()
    ours = next((study[0] / "model").glob("*.safetensors"))
    state = starting_detectors(fedsmear.settings(*BRIEF, f"detect.weights={ours}"), 2)[0].state_dict()
    assert all(torch.equal(state[name], value) for name, value in safetensors.torch.load_file(ours).items())


def test_starting_weights_are_found_under_a_prefix(tmp_path):
    (theirs,) = starting_detectors(fedsmear.settings(*BRIEF, "seed=5"), 2)
    weights = theirs.yolo.state_dict()
    torch.save({"state_dict": {f"module.{name}": value for name, value in weights.items()}}, tmp_path / "w.pt")
    ours = starting_detectors(fedsmear.settings(*BRIEF, f"detect.weights={tmp_path / 'w.pt'}"), 2)[0].yolo.state_dict()
    assert all(torch.equal(ours[name], value) for name, value in weights.items())


@pytest.mark.parametrize("model", ["yolov8n", "yolo11n", "yolo12n"])
def test_other_families_train_and_find(model):
    (detector,) = starting_detectors(fedsmear.settings("preset=detect", f"detect.model={model}"), 1)
    pixels = np.random.default_rng(0).integers(255, size=(2, 64, 64, 3), dtype=np.uint8)
    loss = detector.train().loss(detector.standardise(pixels), [np.array([[8, 8, 40, 40, 0.0]]), np.empty((0, 5))])
    assert loss.isfinite() and loss.requires_grad and detector.find(pixels[0, :50]).shape[1] == 7


def test_the_paper_preset_runs_one_reduced_round_in_folds(fields, tmp_path):
    paper = fedsmear.settings("preset=paper_detect")
    assert (paper.detect.depth, paper.detect.width, paper.image.size) == (1.33, 1.25, 416)
    reduced = ("detect.width=0.1", "image.size=64", "labs=2", "train.rounds=1", "train.min_steps=1", "folds=2")
    results = fedsmear.simulate("preset=paper_detect", *reduced, f"data.root={fields}", f"out={tmp_path}")
    assert results["models"]["fused"]["map50"]["folds"] == 2 and "mAP@0.5" in (tmp_path / "report.html").read_text()


def test_the_private_path_learns_without_its_noise(fields, tmp_path, monkeypatch):
    monkeypatch.setattr(KeyStream, "add_gaussian", lambda *_: None)
    words = ("detect.private_rounds=70", "privacy.sample_rate=0.15", "detect.private_crops=4")
    results = fedsmear.simulate(*PRIVATE, *words, f"data.root={fields}", f"out={tmp_path}")
    exact, counted = (
        results[part]["overall"]["models"]["fused"]["per_class"]["red blood cell"] for part in ("exact", "test")
    )
    assert exact["map50"]["value"] > 0.3 and counted["recall"]["value"] == pytest.approx(
        exact["recall"]["value"], abs=0.1
    )
    assert "outside the guarantee" in (tmp_path / "report.html").read_text()


def test_a_private_lab_refuses_other_tasks_questions_and_a_failed_self_test(fields, tmp_path, monkeypatch):
    with opened_study(fields, tmp_path, *PRIVATE, base=()) as (initial, _, (gate, *_)):
        put(gate, Join(plan=initial.plan))
        asked = {"study": initial.plan.study, "cohort": initial.plan.labs}
        assert put(gate, Ask(request=NoisedCensus(), **asked))[0].reason == "this question is not in the plan"
        monkeypatch.setattr(fedsmear.privacy.gradients.PatientGradient, "norms", lambda _: np.array([1e-3]))
        request = DetectorGradient(member=0, round=1)
        assert "self-test failed" in put(gate, Ask(request=request, **asked), initial.weights[0])[0].reason


def test_ultralytics_is_optional_and_leaves_no_trace(fields, tmp_path):
    without_graph = Path(__file__).parents[2] / "formats/5/detector"
    script = f"""
import sys, fedsmear, torch, PIL.Image
def watch(event, arguments):
    assert event not in ("socket.connect", "socket.getaddrinfo", "socket.sendto"), arguments
sys.addaudithook(watch)
import fedsmear.simulation.run
assert "ultralytics" not in sys.modules
before = PIL.Image.open, torch.save
fedsmear.predict({str(without_graph)!r}, {str(fields / "images/P1_0.png")!r})
assert "ultralytics" in sys.modules and before == (PIL.Image.open, torch.save)
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path) == b"" and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("detect.model=yolov5s",), "Add preset=detect"),
        (("preset=detect", "backbones=[resnet18]"), "nothing for a detector"),
        (("preset=detect", "image.size=100"), "multiple of 32"),
        (("preset=detect", "detect.model=../evil"), "detect.model"),
    ],
)
def test_settings_that_cannot_hold(words, message):
    with pytest.raises(fedsmear.UserError, match=message):
        fedsmear.settings(*words)

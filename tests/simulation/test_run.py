import json
import re
import shutil
import subprocess
import sys
import time
from collections import Counter

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix, roc_auc_score

import fedsmear
from fedsmear import UserError
from fedsmear.data import decoding
from fedsmear.report.publish import read_results
from fedsmear.server.study import RUNNERS
from fedsmear.tasks.classification.task import TRAINING
from tests.helpers import TINY, files_in, predictions_agree, read_csv

pytestmark = pytest.mark.slow


def test_the_study_learns_and_leaves_a_tidy_folder(run):
    assert read_results(run)["test"]["overall"]["models"]["fused"]["accuracy"]["value"] > 0.8
    assert {path.name for path in run.glob("[!.]*")} == {
        "config.yaml", "labs", "metrics.csv", "metrics.json", "model",
        "receipts.json", "report.html", "run.json", "splits.csv", "predictions.csv", "tables", "charts",
    }  # fmt: skip
    assert {path.suffix for path in (run / "model").iterdir()} == {".json", ".onnx", ".safetensors"}
    assert (run / "predictions.csv").stat().st_mode & 0o077 == 0
    assert not list((run / "labs").rglob("*.safetensors"))


def test_the_federated_test_round_equals_predicting_the_test_split(run, smears):
    results = read_results(run)
    for lab, reported in [(None, results["test"]["overall"]), *results["test"]["labs"].items()]:
        rows = [row for row in read_csv(run / "splits.csv") if row["split"] == "test" and lab in (None, row["lab"])]
        assert reported["patients"] == len({row["patient"] for row in rows})
        if rows:
            found = fedsmear.predict(run / "model", *(smears / row["path"] for row in rows))
            truth, fused = [row["label"] for row in rows], reported["models"]["fused"]
            assert fused["confusion"] == confusion_matrix(truth, found.labels, labels=found.classes).tolist()
            written = [row for row in fedsmear.results(run).predictions if lab in (None, row["lab"])]
            assert [(row["path"], row["patient"], row["label"], row["predicted"]) for row in written] == [
                (row["path"], row["patient"], row["label"], own) for row, own in zip(rows, found.labels, strict=True)
            ]
            assert [row["p_Parasitized"] for row in written] == pytest.approx(found.probabilities[:, 0], abs=1e-5)
            auc = roc_auc_score(np.array(truth) == "Parasitized", found.probabilities[:, 0])
            assert fused["roc_auc"]["value"] == pytest.approx(auc, abs=5e-3)
    tidy = {(row["scope"], row["model"], row["metric"]): row["value"] for row in read_csv(run / "metrics.csv")}
    assert (
        float(tidy["overall", "equal pair", "mcc"])
        == results["test"]["overall"]["models"]["equal pair"]["mcc"]["value"]
    )


def test_the_page_stands_alone(run):
    page = (run / "report.html").read_text()
    assert "The images are synthetic" in page and "not a medical device" in page and page.count("<svg") == 3
    assert not re.search(r"""<script|<link|<img|(src|href)=["'](?!#)|url\((?!#)""", page)


def test_fusing_again_needs_no_training_and_counts_match_rows(run, tmp_path, monkeypatch):
    monkeypatch.setitem(RUNNERS.entries, TRAINING, None)
    before = files_in(run)
    again = fedsmear.fuse(run, "validation=counts", "fusion.target_sensitivity=1", f"out={tmp_path / 'again'}")
    first = read_results(run)["fusion"]
    assert again["fusion"]["validation"] == "counts" and again["fusion"]["temperatures"] == first["temperatures"]
    for name, candidate in first["candidates"].items():
        assert again["fusion"]["candidates"][name]["score"] == pytest.approx(candidate["score"], abs=0.002)
    threshold = json.loads((tmp_path / "again/model/manifest.json").read_text())["threshold"]
    assert threshold == again["fusion"]["threshold"] is not None
    assert files_in(run) == before and predictions_agree(again)
    with pytest.raises(UserError, match="Changing seed"):
        fedsmear.fuse(run, "seed=5", f"out={tmp_path / 'other'}")


def test_a_killed_run_resumes_to_the_same_result(smears, tmp_path):
    root = shutil.copytree(smears, tmp_path / "data")
    words = (*TINY, "backbones=[test_resnet@4,test_resnet@2]", "train.rounds=8", f"data.root={root}")
    killed = tmp_path / "killed"
    process = subprocess.Popen([sys.executable, "-m", "fedsmear", "simulate", *words, f"out={killed}"])
    try:
        while not list(killed.glob("labs/*/cache/*/optimiser-0/[3-8].safetensors")):
            assert process.poll() is None
            time.sleep(0.01)
    finally:
        process.kill()
        process.wait()
    assert not (killed / "model").exists()
    with pytest.raises(UserError, match="fedsmear resume"):
        fedsmear.simulate(*words, f"out={killed}")

    image = next(root.rglob("*.png"))
    image.rename(tmp_path / "away.png")
    with pytest.raises(UserError, match="have changed"):
        fedsmear.resume(killed)
    (tmp_path / "away.png").rename(image)

    resumed, whole = fedsmear.resume(killed), fedsmear.simulate(*words, f"out={tmp_path / 'whole'}")
    sent = [own.pop("bytes")["lab 1"]["sent"] for own in (resumed, whole)]
    assert resumed == whole and sent[0] == pytest.approx(sent[1], rel=0.1)
    assert resumed.predictions == whole.predictions
    assert files_in(killed / "model") == files_in(tmp_path / "whole/model")
    fedsmear.simulate(*words, "seed=1", "train.rounds=1", f"out={tmp_path / 'other'}")
    assert read_csv(tmp_path / "other/splits.csv") != read_csv(killed / "splits.csv")


def test_a_manifest_with_sites_three_classes_and_hostile_names(smears, tmp_path, monkeypatch):
    hostile, formula = "<script>$x^$</script>", "=HYPERLINK(1)"
    lines = ["Study of thick and thin films", "", "File;Class;Lab;Smear"]
    for number, image in enumerate(sorted(smears.rglob("*.png"))):
        site = ["../Zürich", formula, hostile][number % 3]
        label = formula if image.parent.name == "Uninfected" else hostile if site == formula else "vivax"
        lines.append(f"{image};{label};{site};{['thick', 'Thin', 'thin'][number % 7 % 3]}")
    (tmp_path / "list.csv").write_text("\n".join(lines), encoding="utf-8")
    decoded, decode = Counter(), decoding.decode
    monkeypatch.setattr(decoding, "decode", lambda path, settings: (decoded.update([path]), decode(path, settings))[1])
    before, out = files_in(smears), tmp_path / "run"

    words = ("partition=site", "data.group_by=smear", "data.patient_pattern=none", "fusion.tta=true")
    results = fedsmear.simulate(*TINY, *words, f"data.manifest={tmp_path / 'list.csv'}", f"out={out}")

    assert set(decoded.values()) == {1} and files_in(smears) == before and predictions_agree(results)
    assert not [row for row in read_csv(out / "predictions.csv") if formula in row.values()]
    assert results["positive"] is None and results["census"]["labs"][formula]["train"]["images"]["vivax"] == 0
    by_smear = results["test"]["subgroups"]["smear"]
    assert (
        len(by_smear) == 2
        and sum(group["images"] for group in by_smear.values()) == results["test"]["overall"]["images"]
    )
    page = (out / "report.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;" in page and "the split is by image" in page
    fedsmear.predict(out / "model", smears).write_csv(tmp_path / "cells.csv")
    for file in (out / "splits.csv", out / "metrics.csv", tmp_path / "cells.csv"):
        cells = {cell for row in read_csv(file) for cell in row.values()}
        assert formula not in cells and f"'{formula}" in cells


def test_the_paper_preset_runs_one_reduced_round(smears, tmp_path):
    paper = fedsmear.settings("preset=paper_fusion")
    assert ([each.name for each in paper.backbones], paper.image.size) == (["EfficientNetV2S", "ConvNeXtLarge"], 224)
    reduced = ("backbones=[EfficientNetV2S@8,ConvNeXtLarge@4]", "image.size=32", "pretrained=false", "labs=2")
    briefly = ("train.rounds=1", "train.local_epochs=0.1", "train.min_steps=1", "train.batch_size=8")
    results = fedsmear.simulate("preset=paper_fusion", *reduced, *briefly, f"data.root={smears}", f"out={tmp_path}")
    assert [len(each["history"]) for each in results["training"].values()] == [1, 1]
    assert fedsmear.evaluate(tmp_path / "model", smears)["images"] == results["test"]["overall"]["images"]

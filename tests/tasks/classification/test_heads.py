import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import xgboost

import fedsmear
from fedsmear.arrays import shapes_of
from fedsmear.configs.heads import KINDS, all_kinds
from fedsmear.data.images import decode
from fedsmear.heads.dense import MLP
from fedsmear.heads.forest import Forest
from fedsmear.models.bundle import Bundle
from fedsmear.models.compute import choose_device
from fedsmear.protocol.messages import Ask, Join
from fedsmear.server.client_manager import StudyFailed
from fedsmear.tasks.classification.coordinator.heads import stage
from fedsmear.tasks.classification.coordinator.heads.fitting import Fitting
from fedsmear.tasks.classification.head_requests import FeatureMoments, Histograms, LossGradient
from tests.faults import flaky_federation
from tests.helpers import TINY, opened_study, put, read_csv

pytestmark = pytest.mark.slow

SMALL = (*TINY, "heads.rounds=4", "heads.steps=8", "heads.forest_size=3")
NAME = "test_resnet@4"


@pytest.fixture(scope="module")
def study(smears, tmp_path_factory):
    out = tmp_path_factory.mktemp("heads") / "run"
    return out, fedsmear.simulate(*SMALL, "heads=all", f"data.root={smears}", f"out={out}")


def pixels_of(paths, bundle):
    return np.stack([decode(path, bundle.image).pixels for path in paths])


def test_every_head_is_a_member_that_the_bundle_reproduces(study, smears):
    run, results = study
    assert results["members"] == [NAME, *(f"{NAME}/{kind}" for kind in all_kinds())]
    assert len(results["fusion"]["pairs"]) == 55 and len(set(results["fusion"]["temperatures"])) > 3
    bundle = Bundle.load(run / "model", choose_device("cpu"))
    tested = [row for row in read_csv(run / "splits.csv") if row["split"] == "test"]
    pixels, labels = pixels_of([smears / row["path"] for row in tested], bundle), [row["label"] for row in tested]
    for member in (*bundle.model.members, bundle.model):
        right = np.array(bundle.classes)[member.predict(pixels).argmax(axis=1)] == labels
        assert right.mean() == pytest.approx(results["test"]["overall"]["models"][member.name]["accuracy"]["value"])
    assert {file.suffix for file in (run / "model").iterdir()} == {".json", ".onnx", ".safetensors"}
    page = (run / "report.html").read_text()
    for text in ("Backbones and heads", "Validation ", "mattered most", "Weighted average", KINDS["svm"].differs):
        assert text in page


def test_xgboost_reads_the_bundle_as_the_docs_say(study, smears, tmp_path, monkeypatch):
    example = re.search(r"```python\n(.*?)```", (Path(__file__).parents[3] / "docs/heads.md").read_text(), re.S)[1]
    (tmp_path / "cells").symlink_to(smears)
    (tmp_path / "heads-run").symlink_to(study[0])
    monkeypatch.chdir(tmp_path)
    exec(example.replace("resnet18@8", NAME), theirs := {})
    bundle = Bundle.load(study[0] / "model", choose_device("cpu"))
    head, pixels = bundle.model.heads[0], pixels_of(map(Path, theirs["files"]), bundle)
    ours = head.fitted.probabilities(head.backbone.network.embed(pixels))[:, 1]
    assert theirs["probabilities"] == pytest.approx(ours, abs=1e-6)
    with pytest.raises(fedsmear.UserError, match=f"It has {NAME}"):
        fedsmear.features_for("heads-run/model", "resnet18", *theirs["files"])


def test_fusing_again_keeps_the_heads(study, tmp_path):
    again = fedsmear.fuse(study[0], "validation=probabilities", f"out={tmp_path / 'again'}")
    assert again["heads"] == study[1]["heads"]
    for name, scores in again["test"]["overall"]["models"].items():
        assert scores["confusion"] == study[1]["test"]["overall"]["models"][name]["confusion"]


def test_a_damaged_head_is_named(study, smears, tmp_path):
    model = shutil.copytree(study[0] / "model", tmp_path / "model")
    saved = json.loads((model / f"{NAME}.xgboost.json").read_text())
    saved["learner"]["gradient_booster"]["model"]["trees"][0]["left_children"][0] = 0
    (model / f"{NAME}.xgboost.json").write_text(json.dumps(saved))
    with pytest.raises(fedsmear.UserError, match="damaged"):
        fedsmear.predict(model, smears)


def test_frozen_heads_resume_to_the_same_model_and_explain_themselves(smears, tmp_path, monkeypatch):
    words = (*SMALL, "heads=[xgboost,mlp]", "heads.frozen=true", "heads.bottleneck=8", f"data.root={smears}")
    whole = fedsmear.simulate(*words, f"out={tmp_path / 'whole'}")
    assert whole["members"] == [f"{NAME}/xgboost", f"{NAME}/mlp"] and not whole["training"]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(MLP, "fit", lambda *_: 1 / 0)
        fedsmear.simulate(*words, f"out={tmp_path / 'stopped'}")
    assert fedsmear.resume(tmp_path / "stopped")["test"] == whole["test"]
    fedsmear.predict(tmp_path / "whole/model", next(smears.rglob("*.png")), explain=tmp_path / "maps")
    assert len(list((tmp_path / "maps").iterdir())) == 1


def test_private_heads_learn(smears, tmp_path):
    words = ("heads=[xgboost,logistic_regression,naive_bayes]", "heads.frozen=true", "backbones=[resnet18@4]")
    privacy = ("privacy.epsilon=50", "privacy.unit=image", "privacy.head_rounds=10", "privacy.tree_rounds=6")
    results = fedsmear.simulate(*TINY, *words, *privacy, f"data.root={smears}", f"out={tmp_path / 'run'}")
    counts = {release["name"]: release["count"] for release in results["privacy"]["releases"]}
    assert (counts["moments"], counts["logistic"], counts["leaves"]) == (1, 10, 6) and "head" not in counts
    assert all(scores["roc_auc"]["value"] > 0.8 for scores in results["exact"]["members"].values())
    assert xgboost.Booster(model_file=tmp_path / "run/model/resnet18@4.xgboost.json").num_boosted_rounds() == 6


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("privacy.epsilon=8", "heads=[xgboost,svm,knn]"), "no private mechanism for svm, knn"),
        (("privacy.epsilon=8", "heads=[xgboost]", "heads.bottleneck=8"), "heads.bottleneck"),
        (("heads=[xgbost]",), "Did you mean xgboost"),
        (("heads.frozen=true",), "leave no model"),
        (("heads.grid.xgboost=[2.5]",), "usable values"),
    ],
)
def test_settings_that_cannot_hold(words, message):
    with pytest.raises(fedsmear.UserError, match=message):
        fedsmear.settings(*words)


def test_a_class_of_two_images_is_not_summed(smears, tmp_path):
    root = shutil.copytree(smears, tmp_path / "data")
    (root / "Rare").mkdir()
    for patient in range(5):
        next(root.glob(f"Uninfected/C{patient}_*")).rename(root / f"Rare/C{patient}_cell_999.png")
    with pytest.raises(fedsmear.UserError, match=r"Rare has \d training images"):
        fedsmear.simulate(*SMALL, "heads=[naive_bayes]", f"data.root={root}", f"out={tmp_path / 'run'}")


def test_the_gate_refuses_unplanned_and_malformed_questions(smears, tmp_path):
    with opened_study(smears, tmp_path, "heads=[xgboost]") as (initial, _, (gate, *_)):
        plan = initial.plan
        put(gate, Join(plan=plan))

        def reason(request, arrays):
            return put(gate, Ask(study=plan.study, request=request, cohort=plan.labs), arrays)[0].reason

        unplanned = LossGradient(member=0, head="mlp", class_weights=(1, 1))
        assert reason(unplanned, {}) == reason(FeatureMoments(member=1), {}) == "this question is not in the plan"
        looping = Forest.empty(np.zeros(2)).with_leaves(1, as_roots=True).with_leaves(2)
        looping.left[0] = 0
        request = Histograms(
            member=0, head="xgboost", shapes=shapes_of(vars(looping)), finished=0, nodes=[(0, 0)], class_weights=(1, 1)
        )
        assert "malformed" in reason(request, vars(looping))
        # With too few class weights, only a lab that has the last class would fail.
        root = vars(Forest.empty(np.zeros(2)).with_leaves(1, as_roots=True))
        short = request.model_copy(update={"shapes": shapes_of(root), "class_weights": (1,)})
        assert reason(short, root) == "this question is not in the plan"


def test_heads_never_change_cohort_midway(smears, tmp_path):
    """A child's histogram is taken from its parent's, so one lab less would give wrong trees, and give it away."""
    with (
        opened_study(smears, tmp_path, "heads=[xgboost]", "labs=4") as (initial, _, gates),
        flaky_federation(gates, tmp_path, {}) as (federation, grid),
    ):
        federation.broadcast(stage.Extract(member=0), initial.weights[0])
        fitting = Fitting(federation, 0)
        grid.faults["lab 2", "ask"] = "dies"
        with pytest.raises(StudyFailed, match="who began this sum"):
            stage.search(fitting, "xgboost")

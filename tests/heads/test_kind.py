import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import fedsmear
from fedsmear.configs.heads import all_kinds
from fedsmear.heads.fitted import model_from
from fedsmear.heads.kind import HeadKind
from fedsmear.protocol.messages import Join
from tests.helpers import TINY, put
from tests.hospitals import Hospitals

EXAMPLE = Path(__file__).parents[1] / "examples/nearest_mean_head.py"
ALONE = ("heads=[nearest_mean]", "heads.only=true")


@pytest.mark.slow
def test_a_head_in_one_file_is_fitted_kept_and_exported(smears, tmp_path, open_registries):
    runpy.run_path(EXAMPLE)
    run, files = tmp_path / "run", sorted(smears.rglob("*.png"))[::9]
    results = fedsmear.simulate(*TINY, *ALONE, f"data.root={smears}", f"out={run}")
    (name,) = results["members"]
    assert name == "test_resnet@4/nearest_mean" and len(results["heads"][name]["grid"]) == 2
    assert results["test"]["overall"]["models"][name]["roc_auc"]["value"] > 0.7
    assert "Nearest class mean" in (run / "report.html").read_text()
    fedsmear.export(run, tmp_path / "export")
    session = onnxruntime.InferenceSession(tmp_path / "export/model.onnx")
    (theirs,) = session.run(None, {"pixels": fedsmear.pixels_for(run / "model", *files)})
    assert theirs == pytest.approx(fedsmear.predict(run / "model", *files).probabilities, abs=1e-4)


def test_a_new_heads_sums_stand_on_the_approval_page(tmp_path, open_registries):
    runpy.run_path(EXAMPLE)
    labs = Hospitals(tmp_path, approval=True)
    assert put(labs.gate("A"), Join(plan=labs.initial(*ALONE).plan))[0].outcome == "waiting"
    page = next(labs.home("A").approvals.folder.glob("*.html")).read_text()
    assert "Sums of the features and their squares, by class</th>" in page and "histogram of each feature" not in page
    assert all_kinds()[-1] == "nearest_mean"
    with pytest.raises(fedsmear.UserError, match="no private mechanism for nearest_mean"):
        fedsmear.settings(*ALONE, "privacy.epsilon=8")


def test_a_head_is_found_by_its_file_and_only_once_one_is_named():
    script = f"""
import sys, fedsmear, fedsmear.heads
fedsmear.settings("preset=demo", "privacy.epsilon=8")
assert "torch" not in sys.modules
import shutil, tempfile
with tempfile.TemporaryDirectory() as folder:
    shutil.copy({str(EXAMPLE)!r}, folder)
    fedsmear.heads.__path__.append(folder)
    print(*fedsmear.settings("heads=all").heads.kinds)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == (  # a plan's digest covers this order
        "xgboost decision_tree random_forest gradient_boosting adaboost logistic_regression mlp naive_bayes svm knn "
        "nearest_mean\n"
    ), done.stderr


def test_a_head_cannot_claim_a_private_mechanism_that_it_lacks():
    with pytest.raises(TypeError, match="or neither"):

        class Boastful(HeadKind):
            private = "It adds noise."


@pytest.mark.parametrize("shape", [(3, 2), (5, 3), (5,)])
def test_weights_of_the_wrong_shape_are_refused(shape):
    with pytest.raises((ValueError, IndexError)):
        model_from("logistic_regression", {"weights": np.zeros(shape, np.float32)}, width=4, classes=2)

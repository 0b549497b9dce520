import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import fedsmear
from fedsmear.cli.main import main
from fedsmear.errors import UserError
from fedsmear.heads import correction
from fedsmear.models.bundle import Bundle
from fedsmear.models.members import Ensemble
from tests.helpers import TINY, files_in, read_csv, write_images

FORMATS = Path(__file__).parents[1] / "formats"
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def model(smears, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "run"
    fedsmear.simulate(*TINY, "train.rounds=4", f"data.root={smears}", f"out={out}")
    return out / "model"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """Class folders of other patients, whose names give no ids."""
    from fedsmear.simulation.synthetic import write_smears

    folder = tmp_path_factory.mktemp("lab")
    write_smears(folder / "drawn", patients=12, cells=12, size=36)
    for number, file in enumerate(sorted((folder / "drawn").rglob("*.png"))):
        (folder / "cells" / file.parent.name).mkdir(parents=True, exist_ok=True)
        file.rename(folder / "cells" / file.parent.name / f"{number:03}.png")
    return folder / "cells"


def some_of(lab, name, count):
    return sorted((lab / name).iterdir())[:count]


def copied(files, folder):
    folder.mkdir(parents=True)
    for file in files:
        shutil.copy(file, folder)
    return folder


def test_the_new_model_says_what_it_is_and_the_old_one_is_untouched(model, lab, tmp_path, capsys):
    before, new = files_in(model.parent), tmp_path / "new"
    assert main(["adapt", str(model), str(lab), "--out", str(new)]) == 0
    assert "fitted to 144 labelled images" in capsys.readouterr().out and files_in(model.parent) == before
    manifest = json.loads((new / "manifest.json").read_text())
    assert manifest["adapted"] == {"labelled": 144, "unlabelled": 0}
    assert "nothing bounds what it may reveal about those" in manifest["privacy"]["statement"]
    assert {file.name for file in new.iterdir()} == {file.name for file in model.iterdir()}
    together, old = (fedsmear.predict(each, lab) for each in (new, model))
    assert not np.allclose(together.probabilities, old.probabilities, atol=1e-3)
    assert fedsmear.predict(new, together.paths[5]).probabilities[0] == pytest.approx(together.probabilities[5], 1e-4)
    written = files_in(tmp_path)
    assert main(["adapt", str(model), str(lab), "--out", str(new)]) == 1 and files_in(tmp_path) == written


def test_ignored_labels_have_no_say(model, lab, tmp_path):
    flat = copied(lab.rglob("*.png"), tmp_path / "flat")
    one = fedsmear.adapt(model, flat, out=tmp_path / "one")
    other = fedsmear.adapt(model, lab, out=tmp_path / "other", unlabelled=True)
    assert (one.labelled, one.unlabelled, one.declined) == (other.labelled, other.unlabelled, other.declined)
    first, second = (fedsmear.predict(each.out, flat).probabilities for each in (one, other))
    assert one.unlabelled == 144 and first == pytest.approx(second, abs=1e-4)


def test_labels_are_found_in_folders_and_manifests_and_mixed_with_the_rest(model, lab, tmp_path):
    sick, well = some_of(lab, "Parasitized", 6), some_of(lab, "Uninfected", 6)
    root = tmp_path / "mixed"
    copied(sick, root / "sick" / "slide 1")
    copied(well, root / "uninfected")
    copied(some_of(lab, "Uninfected", 10), root / "unlabelled")  # six of them are labelled too
    with pytest.raises(UserError, match=r"not sick.*data\.class_map"):
        fedsmear.adapt(model, root, out=tmp_path / "a")
    done = fedsmear.adapt(model, root, "data.class_map.sick=Parasitized", out=tmp_path / "a")
    assert (done.labelled, done.unlabelled, done.found) == (12, 0, 22)  # too few others to trust
    done = fedsmear.adapt(model, root / "sick", lab / "Uninfected", out=tmp_path / "b")
    assert (done.unlabelled, done.unread_folders) == (6, ["slide 1"]) and done.labelled > 6
    done = fedsmear.adapt(model, sick[0], copied(some_of(lab, "Parasitized", 5), tmp_path / "flat"), out=tmp_path / "e")
    assert (done.labelled, done.unlabelled) == (1, 4)  # the copy counts once
    rows = [f"{file},parasitized" for file in sick] + [f"{file},{'' if file in well[:2] else 'ok'}" for file in well]
    (listed := tmp_path / "list.csv").write_text("\n".join(["path,label", *rows]))
    done = fedsmear.adapt(model, listed, "data.class_map.ok=Uninfected", out=tmp_path / "c")
    assert (done.labelled, done.found) == (10, 12)
    assert fedsmear.adapt(model, listed, out=tmp_path / "d", unlabelled=True).unlabelled == 12


@pytest.mark.parametrize("count", [1, 60])
def test_few_images_or_one_class_change_nothing(model, lab, tmp_path, capsys, count):
    found = fedsmear.predict(model, lab)
    alike = [path for path, label in zip(found.paths, found.labels, strict=True) if label == "Uninfected"][:count]
    assert main(["adapt", str(model), str(copied(alike, tmp_path / "flat")), "--out", str(tmp_path / "new")]) == 0
    assert "It was not fitted" in capsys.readouterr().out and files_in(tmp_path / "new") == files_in(model)


def test_evaluate_leaves_out_what_either_model_has_seen(model, smears, lab, tmp_path):
    labelled = [*some_of(lab, "Parasitized", 8), *some_of(lab, "Uninfected", 8)]
    done = fedsmear.adapt(model, *labelled, out=tmp_path / "new")
    assert done.changed and done.seen_list.stat().st_mode & 0o077 == 0
    moved = done.out.rename(tmp_path / "renamed")
    assert fedsmear.evaluate(moved, lab)["seen"]["images"] == 16
    trained = [row for row in read_csv(model.parent / "splits.csv") if row["split"] != "test"]
    assert fedsmear.evaluate(moved, smears)["seen"]["images"] == len(trained)
    assert not any(row["sha256"].encode() in b"".join(files_in(moved).values()) for row in read_csv(done.seen_list))


def test_a_large_folder_is_sampled_before_it_is_opened(model, tmp_path, monkeypatch):
    monkeypatch.setattr(correction, "MOST_IMAGES", 25)
    opened, decode = [], fedsmear.data.decoding.decode
    monkeypatch.setattr("fedsmear.data.decoding.decode", lambda path, image: opened.append(path) or decode(path, image))
    done = fedsmear.adapt(model, write_images(tmp_path / "many", [f"{n}.png" for n in range(80)]), out=tmp_path / "new")
    assert (done.found, done.unlabelled, len(opened)) == (80, 25, 25)


@pytest.mark.parametrize("old", ["1/model", "2/heads", "3/model"])
def test_every_member_of_an_old_bundle_gets_its_correction(old, lab, tmp_path, monkeypatch):
    bundle, rng, given = Bundle.load(FORMATS / old, CPU), np.random.default_rng(0), []

    def planted(features, logits, weights, labels, classes):
        given.extend(rng.normal(0, 0.1, (len(classes), each.shape[2] + 1)) for each in features)
        given.extend([features, logits, weights])
        return given[:-3]

    monkeypatch.setattr("fedsmear.tasks.classification.adapt.fit_corrections", planted)
    members = [replace(each, temperature=1.5) for each in bundle.model.members]
    every = Ensemble("fused", members, [1 / len(members)] * len(members))
    (tmp_path / "old").mkdir()
    replace(bundle, model=every).save(tmp_path / "old")
    fedsmear.adapt(tmp_path / "old", lab, out=tmp_path / "new", unlabelled=True)
    *changes, features, logits, weights = given
    parts = zip(changes, features, logits, strict=True)
    each = [
        torch.tensor(own + rows.mean(1) @ change[:, :-1].T + change[:, -1]).softmax(1) for change, rows, own in parts
    ]
    expected = np.tensordot(weights, np.array(each), 1)
    assert fedsmear.predict(tmp_path / "new", lab).probabilities == pytest.approx(expected, abs=0.01)


@pytest.mark.slow
def test_adapted_heads_export_and_the_threshold_loses_its_claim(smears, lab, tmp_path, capsys):
    more = ("heads=[xgboost,knn]", "heads.rounds=3", "fusion.tta=true", "fusion.target_sensitivity=0.9")
    fedsmear.simulate(*TINY, *more, f"data.root={smears}", f"out={tmp_path / 'run'}")
    new = tmp_path / "run" / "new"
    assert main(["adapt", str(tmp_path / "run/model"), str(lab), "--out", str(new)]) == 0
    assert "sensitivity is no longer known" in capsys.readouterr().out
    fedsmear.export(new, tmp_path / "onnx")
    found, session = fedsmear.predict(new, lab), onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx")
    (theirs,) = session.run(None, {"pixels": fedsmear.pixels_for(new, *found.paths)})
    assert theirs == pytest.approx(found.probabilities, abs=1e-3)
    card = (tmp_path / "onnx/model-card.html").read_text()
    assert all(words in card for words in ("144 labelled", "no longer known", "not been tested", "nothing bounds"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["labs=3"], "nor a setting of `adapt`"),
        (["missing"], "does not exist"),
        (["data.class_map.sick=Parasitized"], "class_map names sick"),
        (["--unlabelled", "data.class_map.Uninfected=ignore"], "Drop one"),
    ],
)
def test_a_mistake_writes_nothing(model, lab, tmp_path, capsys, words, message):
    assert main(["adapt", str(model), str(lab), "--out", str(tmp_path / "new"), *words]) == 1
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_detector_is_refused(lab, tmp_path):
    with pytest.raises(UserError, match="Only classifiers can be adapted"):
        fedsmear.adapt(FORMATS / "2/detector", lab, out=tmp_path / "new")


def test_nothing_is_written_among_the_images(model, lab):
    with pytest.raises(fedsmear.UserError, match="inside the images' folder"):
        fedsmear.adapt(model, lab, out=lab / "new")
    assert not (lab / "new").exists()

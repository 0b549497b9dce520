"""Who can be told from what a study releases for drift, and what its noise costs the drift score.

usage: drift.py CELLS IML OUT

One model's features stand for every study's, so that thousands of studies can be drawn.
"""

import csv
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from common import Targets
from drift_attacks import Release, answer_of, attack, summed
from federation import BATCH, cut_cells, drift_run

from fedsmear.data.decoding import decode_all
from fedsmear.models.bundle import Bundle
from fedsmear.models.drift import LIMIT, DriftReference, Moments, folded, lab_against_rest

Patients = Sequence[np.ndarray]  # each one's features (images, features)
CONSORTIA = {"five labs": (22,) * 5, "three small labs": (7,) * 3}  # training patients at each
STUDIES = 2400  # for the attacks, with their shadows
REPEATS = 200  # for the score
IMAGES = 48  # read of each patient
rng = np.random.default_rng(0)


def study(patients: Patients, sizes: Sequence[int]) -> tuple[np.ndarray, list[Moments]]:
    """Who was drawn into labs of these sizes, and the labs' answers."""
    drawn = rng.permutation(len(patients))[: sum(sizes)]
    labs = np.split(drawn, np.cumsum(sizes)[:-1])
    return drawn, [answer_of([patients[each] for each in lab], rng) for lab in labs]


def membership(targets: Targets, name: str, patients: Patients) -> None:
    members, alone = np.zeros((2, STUDIES, len(patients)), bool)
    views, sizes = defaultdict(list), CONSORTIA[name]
    for number in range(STUDIES):
        drawn, answers = study(patients, sizes)
        members[number, drawn] = alone[number, drawn[: sizes[0]]] = True
        views["sum"].append(Release.of_answer(summed(answers)))
        views["bundle"].append(Release.of_bundle(DriftReference.of(summed(answers))))
        views["one lab alone"].append(Release.of_answer(answers[0]))
    known = {"patient": np.array([own.mean(axis=0) for own in patients]), "image": np.array([p[0] for p in patients])}
    for view, releases in views.items():
        consented = view == "one lab alone"
        for unit, aucs in zip(known, attack(releases, alone if consented else members, [*known.values()]), strict=True):
            line = f"{name}, {view}, by {unit}: " + ", ".join(f"{kind} {auc:.3f}" for kind, auc in aucs.items())
            if consented:
                print(f"       {line}")
            else:
                targets.at_most(f"{line}; highest AUC", max(aucs.values()), 0.55)


def detection(name: str, training: Patients, unseen: Patients, foreign: Patients) -> None:
    """Over many draws of the labs and their noise, where federation.py has one."""
    flagged, sizes = defaultdict(list), CONSORTIA[name]
    for _ in range(REPEATS):
        answers = study(training, sizes)[1]
        usual, odd = DriftReference.of(summed(answers)), study(foreign, sizes[:1])[1][0]
        for kind, batches in (("IML batches", foreign), ("unseen NIH patients", unseen)):
            means = [(folded(own[:BATCH]).mean(axis=0), len(own[:BATCH])) for own in batches]
            flagged[kind] += [usual.score(*each) > LIMIT for each in means]
        flagged["NIH labs"] += [lab_against_rest(own, summed(answers))["unlike"] for own in answers]
        flagged["added IML labs"].append(lab_against_rest(odd, summed([*answers, odd]))["unlike"])
    print(f"       {name}, flagged:", ", ".join(f"{np.mean(own):.1%} of {kind}" for kind, own in flagged.items()))


def main(cells: Path, iml: Path, out: Path) -> None:
    targets, run = Targets(), drift_run(cells, out)
    bundle, files = Bundle.load(run / "model", torch.device("cpu")), defaultdict(lambda: defaultdict(list))

    def features(paths: Sequence[Path]) -> np.ndarray:
        pixels = np.stack([image.pixels for image in decode_all(paths, bundle.image)])
        return bundle.drift_features(pixels, {})

    with (run / "splits.csv").open() as file:
        for row in csv.DictReader(file):
            files[row["split"]][row["patient"]].append(cells / row["path"])
    splits = {name: [features([*rng.permutation(own)[:IMAGES]]) for own in files[name].values()] for name in files}
    # The design was chosen on every third of these fields, and without the test patients.
    foreign = [features(batch) for number, batch in enumerate(cut_cells(iml, out / "iml-cells")) if number % 3]
    for name in CONSORTIA:
        membership(targets, name, [own for split in splits.values() for own in split])
        detection(name, splits["train"], splits["test"], foreign)
    targets.exit()


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*map(Path, sys.argv[1:]))

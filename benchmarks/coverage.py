"""How often the 95% intervals hold the true score, on simulated patients of uneven size whose images are alike.

python benchmarks/coverage.py [--studies 1000] [--patients 8 16 32 100]
"""

import argparse
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit

from fedsmear.models.detector.combination import Combination
from fedsmear.models.detector.roles import Roles
from fedsmear.report.detection import BOX_TITLES, own_match_sums, summarise_matches
from fedsmear.report.match_tally import count_fields
from fedsmear.report.metrics import TITLES, accuracy_gain, own_sums, summarise
from fedsmear.report.tally import count_images

Scores = Mapping[str, Mapping[str, Any]]
Study = Callable[[np.random.Generator, int], Scores]  # draws that many patients, and scores them
NAMES = TITLES | BOX_TITLES | {"gain": "Paired gain"}
POPULATION = 20_000  # patients behind a true score


def _owners(rng: np.random.Generator, patients: int, median: int) -> np.ndarray:
    """Each image's patient. Sizes are log-normal: the largest tenth hold about a third of the images."""
    return np.arange(patients).repeat(np.ceil(rng.lognormal(np.log(median), 0.8, patients)).astype(int))


def cells(rng: np.random.Generator, patients: int, separation: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Two overconfident models' probabilities, labels and patients. Patients differ in load, difficulty and stain."""
    owner = _owners(rng, patients, median=60)
    labels = (rng.random(len(owner)) < rng.beta(2, 2, patients)[owner]).astype(int)
    ease, stain = rng.normal(separation, 0.35, patients), rng.normal(0, 0.3, patients)
    evidence = (2 * labels - 1) * ease[owner] + stain[owner] + rng.normal(size=len(owner))
    rival = evidence + rng.normal(0, 0.2, patients)[owner] + rng.normal(0, 0.4, len(owner))
    positive = expit(3 * separation * np.column_stack([rival, evidence]))
    return np.stack([1 - positive, positive], axis=-1), labels, owner


def classifier(rng: np.random.Generator, patients: int, separation: float = 1.2) -> Scores:
    probabilities, labels, owner = cells(rng, patients, separation)
    sums = own_sums(count_images(probabilities, [None, None], labels, owner, 1), 1, rival=0)
    scores = summarise(sums, ["rival", "model"], "ab", 1)["models"]["model"]
    return {name: scores[name] for name in TITLES} | {"gain": accuracy_gain(sums, 0)}


def fields(rng: np.random.Generator, patients: int) -> tuple[list[Any], list[np.ndarray], np.ndarray]:
    """Found boxes, labelled boxes and patients, field by field. Patients differ in how well boxes are placed."""
    owner, found, truths = _owners(rng, patients, median=2), [], []
    for blur in rng.lognormal(np.log(2.5), 0.3, patients)[owner]:
        count = 1 + rng.poisson(20)
        corners = 60.0 * np.column_stack([np.arange(count), np.zeros(count)])
        truth = np.column_stack([corners, corners + 30, rng.random(count) < 0.3])
        guess = np.vstack([truth, truth[rng.random(count) < 0.3] + [0, 60, 0, 60, 0]])
        error = rng.normal(0, blur, (len(guess), 4))
        score = expit(np.where(np.arange(len(guess)) < count, 3, 0) - blur / 2 + rng.normal(size=len(guess)))
        found.append({"best": np.column_stack([guess[:, :4] + error, guess[:, 4], score])})
        truths.append(truth)
    return found, truths, owner


MODEL, ROLES = Combination(method="best", thresholds=(0.5, 0.5)), Roles(parasites=(), red_cells=(), white_cells=())


def detector(rng: np.random.Generator, patients: int) -> Scores:
    sums = own_match_sums(count_fields(*fields(rng, patients), [MODEL], ROLES))
    scores = summarise_matches(sums, ["model"], "ab")["models"]["model"]
    return {name: scores[name] for name in BOX_TITLES}


def true_scores(study: Study, patients: int = POPULATION) -> dict[str, float]:
    return {name: own["value"] for name, own in study(np.random.default_rng(0), patients).items()}


def coverage(study: Study, truth: Mapping[str, float], patients: int, studies: int) -> dict[str, float]:
    """For each score, the share of studies whose interval holds the truth. No interval counts as a miss."""
    rng = np.random.default_rng(patients)
    drawn = [study(rng, patients) for _ in range(studies)]
    return {
        name: float(
            np.mean([own[name]["low"] is not None and own[name]["low"] <= value <= own[name]["high"] for own in drawn])
        )
        for name, value in truth.items()
    }


def print_table(title: str, study: Study, sizes: Sequence[int], studies: int) -> None:
    truth = true_scores(study)
    columns = [coverage(study, truth, patients, studies) for patients in sizes]
    print(f"\n| {title} | true | {' | '.join(f'{size} patients' for size in sizes)} |\n|---|---|{'---|' * len(sizes)}")
    for name, value in truth.items():
        print(f"| {NAMES[name]} | {value:.3f} | {' | '.join(f'{own[name]:.1%}' for own in columns)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=1000)
    parser.add_argument("--patients", type=int, nargs="+", default=[8, 16, 32, 100])
    options = parser.parse_args()
    studies = {
        "Fair classifier": classifier,
        "Good classifier": partial(classifier, separation=2),
        "Detector": detector,
    }
    for title, study in studies.items():
        print_table(title, study, options.patients, options.studies)


if __name__ == "__main__":
    main()

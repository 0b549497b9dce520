"""What real gates release in the test round does not give each patient's confusion matrix."""

from dataclasses import replace

import numpy as np
import pytest

from fedsmear.client.gate import Gate
from fedsmear.client.lab import LocalDataset
from fedsmear.protocol.fixed_point import decode
from fedsmear.protocol.messages import Ask, Join
from fedsmear.report.metrics import SPREAD, TITLES, decision_scores
from fedsmear.tasks.classification.requests import TestedModel, TestTally
from tests.helpers import opened_study, put

MODEL = TestedModel(name="m", weights=(1,))
TALLY = TestTally(temperatures=(1,), models=(MODEL,))
PATIENTS = np.random.default_rng(0).choice(16, 360, p=np.arange(4, 20) / 184)


@pytest.fixture
def lab(smears, tmp_path, monkeypatch):
    """(ask, matrices): a lab that tests every image, and answers alone. Both take each image's patient."""
    with opened_study(smears, tmp_path) as (initial, dataset, gates):
        plan, labels = initial.plan, dataset.images.labels
        scores = np.random.default_rng(1).normal(2 * labels - 1)
        probabilities = 1 / (1 + np.exp(np.column_stack([scores, -scores])))
        monkeypatch.setattr(
            "fedsmear.tasks.classification.lab.scoring.kept_probabilities", lambda *_: probabilities[:, None]
        )

        def ask(request, patients=PATIENTS, attached=None):
            splits = {**dataset.splits(0), "test": replace(dataset.images, patients=patients)}
            gate = Gate(replace(gates[0].lab, load=lambda _: LocalDataset(splits, True)))
            put(gate, Join(plan=plan))
            reply, answer = put(gate, Ask(study=plan.study, request=request, cohort=None), attached)
            return decode(answer, request.layout(plan)) if reply.outcome == "done" else reply.outcome

        def matrices(patients):
            return np.bincount(4 * patients + 2 * labels + (scores > 0)).reshape(-1, 4)

        yield ask, matrices, plan.positive


def solve(confusion, variances, patients, positive):
    """Whole confusion matrices (patients, 4) that add up to the total and give the variances, and how far off they are.

    It moves one image at a time from one patient to another, and starts anew when no move helps.
    """
    whole = {name: own for name, own in decision_scores(confusion, positive).items() if name in list(TITLES)[:SPREAD]}
    wanted, cells = np.array([variances[list(TITLES).index(name)] for name in whole]), np.eye(4)

    def squares(own):
        rest = decision_scores(confusion - own.reshape(*own.shape[:-1], 2, 2), positive)
        return np.stack([(rest[name] - whole[name]) ** 2 for name in whole], axis=-1) / wanted

    def descend(rng):
        guess = rng.multinomial(confusion.ravel().astype(int), rng.dirichlet(np.full(patients, 5))).T
        while True:
            now = squares(guess)
            gives, takes = (squares(guess[:, None] + step * cells) - now[:, None] for step in (-1, 1))
            misses = np.linalg.norm(now.sum(axis=0) - 1 + gives[:, None] + takes, axis=-1)
            misses[(guess == 0)[:, None] | np.eye(patients, dtype=bool)[..., None]] = np.inf
            if np.nanmin(misses) >= np.linalg.norm(now.sum(axis=0) - 1) - 1e-12:
                return guess, np.abs(now.sum(axis=0) - 1).max()
            giver, taker, cell = np.unravel_index(np.nanargmin(misses), misses.shape)
            guess[[giver, taker], cell] += (-1, 1)

    return min(map(descend, np.random.default_rng(0).spawn(640 // patients)), key=lambda found: found[1])


def test_the_release_has_too_few_equations(lab):
    ask, matrices, _ = lab
    answers = [
        ask(TALLY, patients) | ask(TALLY.spread(own_totals=True), patients) for patients in (PATIENTS, PATIENTS[::-1])
    ]
    # Only a figure that changes when the same images belong to other patients says anything about who has which.
    equations = sum((answers[0][name] != answers[1][name]).sum() for name in answers[0])
    assert 0 < equations <= SPREAD < matrices(PATIENTS).size / 6


def test_solving_fits_the_release_and_finds_the_wrong_patients(lab):
    ask, matrices, positive = lab
    totals = ask(TALLY)
    variances = ask(TALLY.spread(own_totals=False), attached=totals)["variances"][0]
    guess, miss = solve(totals["confusion"][0], variances, 16, positive)
    assert miss < 1 / 64  # within the release's own rounding
    assert len(set(map(tuple, guess)) & set(map(tuple, matrices(PATIENTS)))) <= 2


def test_two_patients_could_be_solved_for_so_a_lab_alone_sends_zeros(lab, monkeypatch):
    (ask, matrices, positive), two = lab, (PATIENTS < 7).astype(int)
    assert not ask(TALLY.spread(own_totals=True), two)["variances"].any()
    monkeypatch.setattr("fedsmear.report.jackknife.FEWEST_PATIENTS", 0)
    monkeypatch.setattr("fedsmear.report.jackknife.SIGNIFICANT_BITS", 50)
    variances = ask(TALLY.spread(own_totals=True), two)["variances"][0]
    guess, _ = solve(ask(TALLY, two)["confusion"][0], variances, 2, positive)
    assert sorted(guess.tolist()) == sorted(matrices(two).tolist())


def test_more_models_than_the_plan_needs_are_refused(lab):
    ask = lab[0]
    enough, many = (TALLY.model_copy(update={"models": (MODEL,) * count}) for count in (3, 4))
    assert ask(enough)["confusion"].shape == (3, 2, 2)
    assert ask(many) == ask(many.spread(True)) == ask(enough.spread(True, rival=3)) == "refused"


def test_wild_weights_raise_no_error(lab):
    wild = TALLY.model_copy(update={"models": (TestedModel(name="m", weights=(-1e308,)),)})
    assert lab[0](wild)["confusion"].sum() == len(PATIENTS)

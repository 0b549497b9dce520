"""What real gates release for drift: who can be told from it, and whether its noise can be removed."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest

from benchmarks.drift_attacks import Release, answer_of, attack, summed
from fedsmear.client.gate import Gate
from fedsmear.client.lab import LocalDataset
from fedsmear.client.store import Store
from fedsmear.models import drift_release
from fedsmear.models.drift import DriftReference, lab_against_rest
from fedsmear.protocol.fixed_point import decode
from fedsmear.protocol.messages import Ask, Join
from fedsmear.simulation.synthetic import write_smears
from fedsmear.tasks.classification.bundle import network_of
from fedsmear.tasks.classification.requests import DriftMoments
from tests.helpers import opened_study, put

PATIENTS = 60
REQUEST = DriftMoments(member=0)


class Labs:
    """Makes real labs out of any of one collection's patients."""

    def __init__(self, initial, images, lab, folder):
        self.plan, self.weights, self._images, self._lab = initial.plan, initial.weights[0], images, lab
        self._stores = (folder / str(number) for number in count())
        network = network_of(self.plan, 0).eval()
        network.load_weights(self.weights)
        features = network.early(images.pixels(np.arange(len(images))))
        self.features = [features[images.patients == patient] for patient in np.unique(images.patients)]

    def gate(self, patients, secret=b"", **policy):
        train = self._images.subset(np.isin(self._images.patients, np.unique(self._images.patients)[patients]))
        none = train.subset(np.arange(0))
        lab = replace(
            self._lab,
            policy=self._lab.policy.model_copy(update=policy),
            store=Store(next(self._stores)),
            load=lambda _: LocalDataset({"train": train, "validation": none, "test": none}, True),
            secret=secret,
        )
        gate = Gate(lab)
        assert put(gate, Join(plan=self.plan))[0].outcome == "done"
        return gate

    def ask(self, gate, weights=None):
        reply, answer = put(gate, Ask(study=self.plan.study, request=REQUEST, cohort=None), weights or self.weights)
        assert reply.outcome == "done", reply.reason
        return decode(answer, REQUEST.layout(self.plan))


@pytest.fixture(scope="module")
def labs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drift")
    write_smears(folder / "smears", patients=PATIENTS, cells=8, size=32)
    with opened_study(folder / "smears", folder / "study") as (initial, dataset, gates):
        yield Labs(initial, dataset.images, gates[0].lab, folder)


def highest_aucs(labs, studies):
    """Against the sum and the bundle of three labs of 7 patients. The attacker's own studies need no gates."""
    rng, members, sums = np.random.default_rng(0), np.zeros((4 * studies, PATIENTS), bool), []
    for number, own in enumerate(members):
        own[drawn := rng.permutation(PATIENTS)[:21].reshape(3, 7)] = True
        if number < 3 * studies:
            sums.append(summed([answer_of([labs.features[each] for each in lab], rng) for lab in drawn]))
        else:
            sums.append(summed([labs.ask(labs.gate(lab, rng.bytes(8))) for lab in drawn]))
    known = [np.array([own.mean(axis=0) for own in labs.features])]
    views = ([Release.of_answer(each) for each in sums], [Release.of_bundle(DriftReference.of(each)) for each in sums])
    return [max(attack(view, members, known)[0].values()) for view in views]


def test_membership_is_near_chance(labs):
    assert max(highest_aucs(labs, 60)) < 0.59  # 0.55, and four standard errors


def test_the_attacks_succeed_on_exact_moments(labs, monkeypatch):
    for name in ("NOISE", "AXIS_NOISE", "VARIANCE_NOISE", "COUNT_NOISE"):
        monkeypatch.setattr(drift_release, name, 0)
    assert min(highest_aucs(labs, 20)) > 0.7


def test_asking_again_gives_the_same_noise(labs):
    first = labs.ask(labs.gate(range(20)))
    blurring = labs.gate(range(20), blur=True)
    blurring.lab.store.answers.first_audience("other labs")
    np.testing.assert_equal(labs.ask(blurring), first)


def test_other_data_weights_or_secrets_give_independent_noise(labs):
    """The exact means hardly differ, so noise that the two answers shared would cancel."""
    first, nudged = labs.ask(labs.gate(range(20))), {name: each * 1.0001 for name, each in labs.weights.items()}
    for other in (
        labs.ask(labs.gate(range(21))),
        labs.ask(labs.gate(range(20)), nudged),
        labs.ask(labs.gate(range(20), b"another")),
    ):
        gap = other["means"] / other["patients"] - first["means"] / first["patients"]
        assert gap.std() > 0.7 * np.sqrt(first["noise"]) / first["patients"]  # at least 1.4 is expected


def test_the_count_is_noised_alike_under_any_weights(labs):
    halved = {name: each / 2 for name, each in labs.weights.items()}
    counts = [
        [labs.ask(labs.gate(range(20), bytes(secret)), weights)["patients"] for secret in range(12)]
        for weights in (labs.weights, halved)
    ]
    assert counts[0] == counts[1] and len(np.unique(counts)) > 2


def test_a_tiny_lab_says_nothing_and_gets_no_score(labs):
    tiny, large = labs.ask(labs.gate(range(4))), labs.ask(labs.gate(range(4, 40)))
    assert not any(each.any() for each in tiny.values())
    assert lab_against_rest(tiny, summed([tiny, large])) is None


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_the_noise_follows_the_scale_of_the_features(labs, scale):
    plain, scaled = (
        answer_of([own.astype(float) * by for own in labs.features[:7]], np.random.default_rng(0)) for by in (1, scale)
    )
    np.testing.assert_allclose(scaled["means"] / scale, plain["means"], rtol=1e-5)


def test_one_patient_moves_the_answer_only_so_far(labs):
    """As under weights that were chosen to fire for that patient alone."""
    near, far = (
        answer_of([labs.features[0] + boost * np.eye(32)[0], *labs.features[1:7]], np.random.default_rng(0))
        for boost in (1e3, 1e6)
    )
    assert np.trace(far["squares"]) == pytest.approx(np.trace(near["squares"]), rel=0.05)


def test_a_reference_from_exact_moments_scores_as_it_did():
    """Bundles of 0.3.0 hold a precision of full rank."""
    usual = DriftReference(mean=[1] * 64, precision=np.diag([4.0] * 32 + [1.0] * 32).tolist(), between=6, within=32)
    assert usual.score(np.full(64, 1.5), images=8) == pytest.approx(4)

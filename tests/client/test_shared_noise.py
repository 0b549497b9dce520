"""Shared noise between real gates: honest studies, dropouts, and a coordinator that tries to open too little noise."""

import itertools
import json
import math
import secrets
from dataclasses import replace

import numpy as np
import pytest

import fedsmear
from fedsmear import UserError
from fedsmear.client.deploy.approval import ApprovalRequest
from fedsmear.client.deploy.approver import PageApprover
from fedsmear.client.gate import Gate
from fedsmear.client.policy import Policy
from fedsmear.configs import compose
from fedsmear.privacy import mechanism
from fedsmear.privacy.accounting import SHARED_GRID_BITS, epsilon_of
from fedsmear.privacy.ledger import Ledger, Trust
from fedsmear.privacy.mechanism import Query
from fedsmear.privacy.secure_aggregation import unmask
from fedsmear.protocol.budget import releases, summed_noise
from fedsmear.protocol.guarantee import guarantee
from fedsmear.protocol.messages import Ask, Close, Join, Unmask
from fedsmear.protocol.rules import check_feasible, smallest_cohort
from fedsmear.server.client_manager import StudyFailed
from fedsmear.tasks.classification.noised_requests import NoisedCensus
from tests.faults import flaky_federation
from tests.helpers import TINY, opened_study, put

SHARED = ("privacy.epsilon=4", "privacy.head_rounds=2", "privacy.noise=shared")
SEQUENCE = itertools.count(1)


def changed(plan, **privacy):
    settings = plan.settings.model_copy(update={"privacy": plan.settings.privacy.model_copy(update=privacy)})
    return plan.model_copy(update={"settings": settings})


class Coordinator:
    """Says what it likes to labs, which restart before every message."""

    def __init__(self, plan, gates):
        self.plan, self.labs = plan, {gate.name: gate.lab for gate in gates}

    def tell(self, lab, instruction):
        return put(Gate(self.labs[lab]), instruction)

    def ask(self, cohort, only=None):
        """The question, and each lab's (reply, arrays)."""
        attempt, sequence = secrets.token_hex(16), next(SEQUENCE)
        ask = Ask(study=self.plan.study, request=NoisedCensus(), cohort=cohort, attempt=attempt, sequence=sequence)
        return ask, {lab: self.tell(lab, ask) for lab in only or cohort}

    def open(self, ask, answers, lab):
        sealed = {peer: reply.envelopes[lab] for peer, (reply, _) in answers.items() if peer != lab}
        return self.tell(lab, Unmask(study=ask.study, attempt=ask.attempt, envelopes=sealed))[0]

    def seeds(self, ask, answers, labs):
        return [bytes.fromhex(seed) for lab in labs for seed in self.open(ask, answers, lab).seeds.values()]


def is_readable(answers, seeds):
    """Whether the sum, less these seeds' masks, looks like counts. Under a mask it is uniform over 2**64."""
    total = {"sums": sum(arrays["sums"] for _, arrays in answers.values())}
    unmask(total, seeds)
    return np.abs(total["sums"] / 2**SHARED_GRID_BITS).max() < 1e4


@pytest.fixture
def study(smears, tmp_path):
    """Five joined labs, of which any three may be summed and one may collude."""
    with opened_study(smears, tmp_path, *SHARED, "labs=5", "privacy.quorum=3") as (initial, _, gates):
        assert all(put(gate, Join(plan=initial.plan))[0].outcome == "done" for gate in gates)
        yield initial.plan, gates, Coordinator(initial.plan, gates)


def test_a_study_says_whom_it_trusts_and_the_ledger_records_it(smears, tmp_path, capsys):
    words = ("privacy.finetune_rounds=1", f"data.root={smears}", f"lab.stores={tmp_path}", f"out={tmp_path / 'run'}")
    fedsmear.simulate(*TINY, *SHARED, *words)
    stated = json.loads((tmp_path / "run/model/manifest.json").read_text())["privacy"]
    assert (stated["noise"], stated["quorum"], stated["colluders"]) == ("shared", 3, 1)
    for text in (stated["statement"], capsys.readouterr().err, (tmp_path / "run/report.html").read_text()):
        assert "trusts all but 1 of them" in text
    ledger = Ledger(tmp_path / "ledger.sqlite")
    assert [ledger.trust(each) for each in ledger.costs()] == [Trust("shared", 3, 1)]


def test_the_parts_of_the_fewest_honest_labs_make_the_whole_noise(study):
    plan, _, _ = study
    local = releases(changed(plan, noise="local"))
    for quorum, colluders in [(5, 0), (3, 1), (3, 2)]:
        shared = changed(plan, quorum=quorum, colluders=colluders)
        for name, part in releases(shared).items():
            assert (quorum - colluders) * part.noise_multiplier**2 == pytest.approx(local[name].noise_multiplier ** 2)
        assert epsilon_of(list(releases(shared).values()), 1e-5) == pytest.approx(4)
    assert "shared_among" not in local["census"].stored() and "noise" not in guarantee(changed(plan, noise="local"))


@pytest.mark.parametrize("dead", [0, 2])
def test_an_opened_sum_has_the_planned_variance_when_labs_drop_out(study, tmp_path, monkeypatch, dead):
    plan, gates, _ = study
    monkeypatch.setattr(NoisedCensus, "shape", lambda *_: (4000,))
    gates = [Gate(gate.lab, {NoisedCensus: lambda *_: Query(0, lambda _: [])}) for gate in gates]
    with flaky_federation(gates, tmp_path, {(lab, "ask"): "late" for lab in plan.labs[:dead]}) as (federation, _):
        noise = federation.aggregate(NoisedCensus())["sums"]
    whole = releases(changed(plan, noise="local"))["census"].noise_multiplier
    assert noise.std() == pytest.approx(whole * math.sqrt((5 - dead) / 2), rel=0.06)
    assert summed_noise(plan, "census") == pytest.approx(whole * math.sqrt(5 / 2))


def test_the_sum_is_of_the_labs_counts(study, tmp_path, monkeypatch):
    _, gates, _ = study
    monkeypatch.setattr(mechanism, "discrete_gaussian", lambda _, count: np.zeros(count, np.int64))
    with flaky_federation(gates, tmp_path, {}) as (federation, _):
        assert federation.aggregate(NoisedCensus())["sums"].sum() == pytest.approx(30, abs=0.05)


def test_below_the_plans_quorum_the_coordinator_waits_whatever_its_own_says(smears, tmp_path):
    with opened_study(smears, tmp_path, *SHARED, "labs=5") as (_, _, gates):
        faults = {("lab 1", "ask"): "dies", ("lab 2", "ask"): "dies"}
        with flaky_federation(gates, tmp_path, faults, patience=0.1) as (federation, _):
            with pytest.raises(StudyFailed, match="needs 4 labs"):
                federation.aggregate(NoisedCensus())


def test_a_lab_that_dies_before_opening_is_waited_for(study, tmp_path):
    _, gates, _ = study
    with flaky_federation(gates, tmp_path, {("lab 1", "open"): "dies"}, patience=0.1) as (federation, _):
        with pytest.raises(StudyFailed, match="needs all of"):
            federation.aggregate(NoisedCensus())
    with flaky_federation([Gate(gate.lab) for gate in gates], tmp_path, {}) as (federation, _):
        first, again = (federation.aggregate(NoisedCensus())["sums"] for _ in range(2))
    assert np.abs(first).max() < 1e3 and np.array_equal(first, again)


def test_a_lab_refuses_a_small_cohort_no_masks_and_an_answer_alone(study, monkeypatch):
    plan, gates, _ = study
    monkeypatch.setattr(NoisedCensus, "may_stand_alone", True)
    lab = gates[0].lab
    gate = Gate(replace(lab, policy=lab.policy.model_copy(update={"min_cohort": 2, "answers_alone": True})))
    for cohort, attempt, words in [
        (plan.labs[:2], "ab" * 16, "at least 3 labs"),
        (plan.labs[:2] * 2, "ab" * 16, "at least 3 labs"),
        ((*plan.labs[:2], "made up"), "ab" * 16, "roster"),
        (plan.labs, None, "unmasked"),
        (None, None, "withheld"),
    ]:
        reply, arrays = put(gate, Ask(study=plan.study, request=NoisedCensus(), cohort=cohort, attempt=attempt))
        assert not arrays and words in reply.reason + reply.outcome


def test_a_draw_is_never_opened_for_a_second_cohort(study, monkeypatch):
    plan, _, coordinator = study
    ask, answers = coordinator.ask(plan.labs)
    assert is_readable(answers, coordinator.seeds(ask, answers, plan.labs))
    monkeypatch.setattr(NoisedCensus, "question", lambda _: "another name")
    assert all("already summed" in reply.reason for reply, _ in coordinator.ask(plan.labs[:4])[1].values())
    for instruction in (Close(study=plan.study), Join(plan=plan)):
        coordinator.tell("lab 1", instruction)
    assert not coordinator.ask(plan.labs[:4], only=["lab 1"])[1]["lab 1"][1]


def test_two_labs_cannot_open_a_sum_that_the_other_three_abandon(study):
    plan, _, coordinator = study
    first, all_five = coordinator.ask(plan.labs)
    second, three = coordinator.ask(plan.labs[2:])
    assert is_readable(three, coordinator.seeds(second, three, plan.labs[2:]))
    seeds = coordinator.seeds(first, all_five, plan.labs)
    assert len(seeds) == 2 and not is_readable(all_five, seeds)


def test_a_colluder_cannot_open_a_sum_that_the_honest_labs_abandon(study):
    plan, gates, coordinator = study
    ask, answers = coordinator.ask(plan.labs)
    colluder = gates[0].lab
    with colluder.store.secagg_rounds.unmasking(ask.study, ask.attempt) as attempt:
        sealed = {lab: bytes.fromhex(answers[lab][0].envelopes[colluder.name]) for lab in plan.labs[1:]}
        known = [*colluder.masker.open(sealed, attempt).values(), colluder.masker.kept_seed(attempt)]
    assert not is_readable(answers, known)
    assert is_readable(answers, [gate.lab.masker.kept_seed(attempt) for gate in gates])


def test_labs_that_were_told_different_plans_open_nothing(study):
    plan, _, coordinator = study
    plan = coordinator.plan = plan.model_copy(update={"study": "1" * 16})
    for lab in plan.labs:  # the others would add less noise than the first counts on
        coordinator.labs[lab].store.ledger = Ledger(coordinator.labs[lab].store.errors.with_name("own.sqlite"))
        coordinator.tell(lab, Join(plan=plan if lab == "lab 1" else changed(plan, quorum=5, colluders=0)))
    ask, answers = coordinator.ask(plan.labs)
    assert "told different things" in coordinator.open(ask, answers, "lab 1").reason


@pytest.mark.parametrize(
    ("policy", "privacy", "masked", "words"),
    [
        ({}, {}, True, "does not allow shared noise"),
        ({"shared_noise": True}, {"colluders": 0}, True, "privacy.colluders=1 or more"),
        ({"shared_noise": True, "secure_sums": False}, {}, False, "without masks"),
        ({"shared_noise": True}, {"colluders": 3}, True, "leaves no lab"),
        ({"shared_noise": True}, {"quorum": 6}, True, "has 5 labs"),
    ],
)
def test_a_lab_refuses_a_plan_that_its_policy_or_the_rules_forbid(study, policy, privacy, masked, words):
    plan, gates, _ = study
    plan = changed(plan, **privacy).model_copy(update={"study": "2" * 16, "secure_sums": masked})
    reply, _ = put(Gate(replace(gates[0].lab, policy=Policy(**policy))), Join(plan=plan))
    assert reply.outcome == "refused" and words in reply.reason


def test_the_page_says_who_is_trusted_and_what_is_left_without_them(study, tmp_path):
    plan, _, _ = study
    approver = PageApprover(tmp_path, "lab 1", Policy(min_cohort=2), "here", None, None)
    for colluders, words in [(1, "If all other labs collude"), (0, "towards any one of them epsilon is 5.1")]:
        request = ApprovalRequest(tmp_path / "page.html")
        approver._present(request, changed(plan, colluders=colluders), 0)
        page = request.page.read_text()
        assert all(each in page for each in (words, "Whom this study trusts", "at least 3 labs", "this lab adds"))
        assert "still with all its noise" not in page


def test_the_quorum_follows_the_studys_and_settings_that_cannot_hold_are_refused():
    privacy = fedsmear.settings(*TINY, *SHARED).privacy
    assert [smallest_cohort(privacy, labs) for labs in (2, 3, 4, 5, 10, 20)] == [2, 3, 3, 4, 8, 16]
    assert compose.deployed_settings("preset=private", "privacy.noise=shared", "quorum=5").study().privacy.quorum == 5
    assert compose.deployed_settings("preset=private", "quorum=5").study().privacy.quorum is None
    with pytest.raises(UserError, match="needs differential privacy"):
        fedsmear.settings("privacy.noise=shared")
    with pytest.raises(UserError, match="nobody to share"):
        check_feasible(fedsmear.settings(*TINY, *SHARED), 1, True)

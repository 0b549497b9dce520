"""What a coordinator that may send anything gets from labs with the default policy."""

import re
import secrets
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedsmear
from fedsmear.arrays import shapes_of
from fedsmear.client.admission import admit
from fedsmear.client.blur import Blur
from fedsmear.client.floor import Floor, most_left_out
from fedsmear.client.gate import Gate
from fedsmear.client.handlers import HANDLERS
from fedsmear.data.imageset import ImageSet
from fedsmear.errors import Refusal
from fedsmear.heads.forest import Forest
from fedsmear.heads.knn import NearestNeighbours
from fedsmear.heads.scaler import Scaler
from fedsmear.models.drift import WIDTH, DriftReference
from fedsmear.protocol.messages import Ask, Join
from fedsmear.protocol.request import REQUESTS, Broadcast, Noised
from fedsmear.protocol.task import planned_releases
from fedsmear.protocol.training import Train
from fedsmear.server.client_manager import StudyFailed
from fedsmear.server.planning import StudySpec, open_study
from fedsmear.server.study import coordinate
from fedsmear.simulation.synthetic import write_smears
from fedsmear.tasks.classification.bundle import network_of
from fedsmear.tasks.classification.head_requests import (
    Bin,
    CellPatients,
    CellSums,
    ClassMoments,
    FeatureMoments,
    Histograms,
    Prepare,
)
from fedsmear.tasks.classification.lab import drift
from fedsmear.tasks.classification.noised_requests import HeadGradient, NoisedCensus, NoisedTestCounts
from fedsmear.tasks.classification.requests import (
    BlendCounts,
    Census,
    DriftCounts,
    Extract,
    Predict,
    TestedModel,
    TestTally,
    Validate,
)
from tests.helpers import put
from tests.hospitals import Hospitals

pytestmark = pytest.mark.slow

TALLY = TestTally(temperatures=(1,), models=(TestedModel(name="m", weights=(1,)),))
TOLD_DIFFERENTLY = "told different things"


@pytest.fixture
def three(tmp_path):
    return Hospitals(tmp_path)


@pytest.fixture
def four(tmp_path):
    return Hospitals(tmp_path, "ABCD")


def nudged(weights, by=1e-3):
    return weights | {"parameters": weights["parameters"] + np.float32(by)}


def train(number=1, all_images=210):
    return Train(member=0, round=number, all_images=all_images)


def test_three_small_labs_run_the_demo_and_get_exact_scores(three):
    results = three.run("backbones=[resnet18@4,mobilenetv2_100@4]", "train.min_steps=8", "train.batch_size=32")
    assert sum(sum(split["images"].values()) for split in results["census"]["overall"].values()) == 300
    assert (results["test"]["overall"]["images"], results["test"]["overall"]["patients"]) == (60, 6)
    page = next(three.home("A").approvals.folder.glob("*.html")).read_text()
    sent = [entry["kind"] for entry in three.home("A").store().releases.verified() if entry["data"]]
    assert len(set(sent)) == page.count("only as a sum over at least 3 labs") == 11


def test_labs_told_another_total_open_nothing(three):
    study = three.joined()
    drowned = dict.fromkeys("BC", (train(all_images=10**7), study.weights))
    with pytest.raises(Refusal, match=TOLD_DIFFERENTLY):
        study.sum(train(), study.weights, but=drowned)
    with pytest.raises(Refusal, match="not in the plan"):
        study.sum(train(2, 10**15), study.weights)
    with pytest.raises(Refusal, match="differs from that of an earlier round"):
        study.sum(train(2, 211), study.weights)


def test_labs_given_other_arrays_or_another_plan_open_nothing(three):
    study = three.joined()
    with pytest.raises(Refusal, match=TOLD_DIFFERENTLY):
        study.sum(train(), study.weights, but={"C": (train(), nudged(study.weights))})
    plan = three.initial().plan
    slow = plan.model_copy(update={"backbones": (plan.backbones[0].model_copy(update={"lr": 1e-20}),)})
    for name, gate in study.gates.items():
        put(gate, Join(plan=plan if name == "A" else slow))
    study.plan = plan
    with pytest.raises(Refusal, match=TOLD_DIFFERENTLY):
        study.sum(train(), study.weights)


def test_labs_briefed_with_other_weights_open_nothing(three):
    study = three.joined("heads=[naive_bayes]")
    study.broadcast(Extract(member=0), study.weights)
    study.broadcast(Extract(member=0), nudged(study.weights), labs="BC")
    scaler = vars(Scaler(*np.ones((2, study.plan.backbones[0].features))))
    study.broadcast(Prepare(member=0, shapes=shapes_of(scaler)), scaler)
    study.broadcast(Extract(member=0), study.weights)  # too late: the inputs came from the other features
    study.sum(FeatureMoments(member=0))
    with pytest.raises(Refusal, match=TOLD_DIFFERENTLY):
        study.sum(ClassMoments(member=0))

    study = three.joined()
    study.broadcast(Predict(member=0, split="test"), study.weights)
    study.broadcast(Predict(member=0, split="test"), nudged(study.weights), labs="C")
    with pytest.raises(Refusal, match=TOLD_DIFFERENTLY):
        study.sum(TALLY)


def test_noised_draws_for_different_heads_cannot_be_summed_by_a_replay(three):
    study, request = three.joined("privacy.epsilon=1"), HeadGradient(member=0, round=1)
    study.broadcast(Extract(member=0), study.weights)
    head = {"head": np.zeros(request.shape(study.plan))}
    for but in ({"C": (request, {"head": head["head"] + 1})}, None):
        with pytest.raises(Refusal, match=TOLD_DIFFERENTLY):
            study.sum(request, head, but=but)


def test_a_round_repeats_exactly_and_cannot_be_changed_at_one_lab(three):
    study = three.joined("train.rounds=4")
    first, again = (study.sum(train(2), study.weights)["parameters"] for _ in range(2))
    assert first.any() and np.array_equal(first, again)
    with pytest.raises(Refusal, match="later round"):
        study.sum(train(1), study.weights)


def test_a_plan_below_the_floor_is_refused_whatever_the_labs_size(three):
    plan = three.initial("train.batch_size=1", "train.min_steps=1", "train.local_epochs=0.001").plan
    reply, _ = put(three.gate("A"), Join(plan=plan))
    assert (
        reply.outcome == "refused" and "50 images of 5 patients" in reply.reason and "min_steps to 50" in reply.reason
    )


@pytest.mark.parametrize(
    "words",
    [
        ("train.batch_size=1", "train.min_steps=50"),
        ("strategy=fedprox", "strategy.mu=1e6"),
        ("train.weight_decay=100",),
        ("train.lr=10",),
        ("train.lr=1e-9", "train.head_lr_scale=1000", "train.weight_decay=9e6"),
    ],
)
def test_a_plan_in_which_one_step_drowns_the_rest_is_refused(three, words):
    assert "floor requires" in put(three.gate("A"), Join(plan=three.initial(*words).plan))[0].reason


def test_a_round_that_only_some_labs_were_told_leaves_no_mark(three, tmp_path):
    study = three.joined("strategy=fedprox", "train.rounds=3")
    study.sum(Census())
    twins = Hospitals.copy_of(three, tmp_path / "twins")
    for weights in (nudged(study.weights, 1e10), nudged(study.weights)):
        for name in "BC":
            ask = Ask(study=study.plan.study, request=train(), cohort=("A", "B", "C"), attempt=secrets.token_hex(16))
            put(study.gates[name], ask, weights)
    poisoned = study.sum(train(2), study.weights)["parameters"]
    study.gates = {name: twins.gate(name) for name in "ABC"}
    assert np.array_equal(poisoned, study.sum(train(2), study.weights)["parameters"])


def test_the_cohort_does_not_set_the_limit_at_which_a_lab_refuses(three):
    study = three.joined()
    loud = study.weights | {"parameters": study.weights["parameters"].copy()}
    loud["parameters"][-1] = 2**28
    asks = (
        Ask(study=study.plan.study, request=Validate(member=0, round=1), cohort=cohort, attempt=secrets.token_hex(16))
        for cohort in (tuple("ABC"), tuple("ABC" + "A" * 5000))
    )
    assert [put(study.gates["A"], ask, loud)[0].outcome for ask in asks] == ["done", "done"]


def test_folds_cannot_count_a_labs_patients_before_approval(tmp_path):
    group = Hospitals(tmp_path, approval=True)
    plans = (group.initial(f"folds={folds}", "fold=1").plan for folds in (2, 4, 5, 50))
    assert {put(group.gate("A"), Join(plan=plan))[0].outcome for plan in plans} == {"waiting"}


def test_a_study_that_is_resumed_after_a_withdrawal_stays_within_its_limits(three, monkeypatch):
    initial = three.initial("heads=[naive_bayes,knn]", "heads.frozen=true")
    with three.federation(initial) as (_, grid, run), monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(NearestNeighbours, "fit", lambda *_: 1 / 0)
        three.carry_on(grid, run)
    trained = next(name for name, split in three.home("A").store().patients.splits().items() if split == 0)
    three.type("A", "withdraw", trained)
    with three.federation(initial) as (_, grid, run):
        results = three.carry_on(grid, run)
    assert not results["heads"]["test_resnet@4/knn"]["never_calls"] and not results["events"]


@pytest.mark.parametrize("words", [(), ("privacy.epsilon=1", "privacy.head_rounds=1")])
def test_a_withdrawal_in_mid_test_costs_no_answer(three, words):
    study = three.joined(*words)
    request = NoisedTestCounts(temperatures=(1,), models=TALLY.models) if words else TALLY
    study.broadcast(Predict(member=0, split="test"), study.weights)
    three.type("A", "withdraw", "C3")
    study.gates["A"] = three.gate("A")
    with pytest.raises(Refusal, match="met an error"):  # the lab has dropped its kept scores
        study.sum(request)
    study.broadcast(Predict(member=0, split="test"), study.weights, labs="A")
    assert study.sum(request).keys() == request.layout(study.plan).keys()


@pytest.mark.parametrize("sequences", [(0, 0), (1, 2), (2, 1)])
def test_labs_cannot_be_given_two_cohorts_in_different_orders(four, sequences):
    study = four.joined("privacy.epsilon=1")
    asks = [
        Ask(study=study.plan.study, request=NoisedCensus(), cohort=tuple(labs), attempt=digit * 32, sequence=sequence)
        for labs, digit, sequence in zip(("ABCD", "ABC"), "12", sequences, strict=True)
    ]
    outcomes = [put(study.gates[name], ask)[0].outcome for name, own in (("A", asks), ("B", asks[::-1])) for ask in own]
    assert outcomes.count("refused") == 1


def test_a_lab_takes_few_models_and_no_deep_tree_that_could_be_timed(three):
    study = three.joined("privacy.epsilon=1")
    ask = Ask(study=study.plan.study, request=Predict(member=0, split="test"), cohort=None)
    outcomes = [put(study.gates["A"], ask, nudged(study.weights, number))[0].outcome for number in range(9)]
    assert outcomes == ["done"] * 8 + ["refused"]
    chain = Forest.empty(np.zeros(2)).with_leaves(1, as_roots=True).with_leaves(42)
    chain.left[0:40:2] = np.arange(1, 41, 2)
    chain.check(width=1, classes=2)
    chain.left[40] = 41
    with pytest.raises(ValueError, match="too deep"):
        chain.check(width=1, classes=2)


def test_refusals_of_large_numbers_cannot_be_searched(three):
    study, reasons = three.joined("train.rounds=8", "compression=4"), []
    for bias in (1, 1e20, 2e20, 3e20, 2):
        loud = study.weights | {"parameters": study.weights["parameters"].copy()}
        loud["parameters"][-1] = bias
        request = Validate(member=0, round=1)
        ask = Ask(study=study.plan.study, request=request, cohort=tuple("ABC"), attempt=secrets.token_hex(16))
        reasons.append(put(three.gate("A"), ask, loud)[0].reason)
    assert not reasons[0] and all("too large to be summed" in reason for reason in reasons[1:3])
    assert reasons[3] == reasons[4] and "too often" in reasons[4]
    context = admit(study.gates["A"].lab, study.plan)
    assert context.answering(request, loud, tuple("ABC")).headroom(request) > 3


def test_an_update_really_uses_enough_patients(three, monkeypatch):
    study, seen, pixels = three.joined("train.batch_size=10", "train.min_steps=5"), [], ImageSet.pixels
    context = admit(study.gates["A"].lab, study.plan)
    monkeypatch.setattr(
        ImageSet, "pixels", lambda self, rows: (seen.extend(self.patients[rows]), pixels(self, rows))[1]
    )

    def update(number, others):
        """At a lab where one patient has 400 images, and the others one each."""
        images = study.held("A", "train").subset(np.arange(400 + others) % 70)
        context.splits = context.splits | {"train": replace(images, patients=np.arange(-399, others + 1).clip(0))}
        HANDLERS[Train, "classify"](context, train(number), study.weights)

    update(1, others=4)
    assert len(set(seen)) == 5
    with pytest.raises(Refusal, match="fewer images or patients"):
        update(2, others=3)


def test_a_small_lab_is_told_so(tmp_path, capsys):
    group = Hospitals(tmp_path, cells=5, approval=True)
    assert capsys.readouterr().out.count("Too small for its floor. This lab trains on 35 images of 7 patients") == 3
    reply, _ = put(group.gate("A"), Join(plan=group.initial().plan))
    assert reply.outcome == "refused" and "floor" in reply.reason and not re.search(r"\d", reply.reason)
    assert "35 images" in group.home("A").store().errors.read_text()
    assert put(group.gate("A"), Join(plan=group.initial("privacy.epsilon=1").plan))[0].outcome == "waiting"


def test_weights_that_are_plainly_traps_are_refused(three):
    study = three.joined("strategy=scaffold")
    network, control = network_of(study.plan, 0), {"control": 0 * study.weights["parameters"]}
    next(network.parameters()).data *= 1e-6
    with pytest.raises(Refusal, match="first layer"):
        study.sum(train(), network.weights() | control)
    with pytest.raises(Refusal, match="control is longer"):
        study.sum(train(), study.weights | {"control": control["control"] + 1})


def exact_census(study, name):
    return np.array(
        [np.bincount(study.held(name, split).labels, minlength=2) for split in ("train", "validation", "test")]
    )


def everything_from(study):
    study.broadcast(Predict(member=0, split="test"), study.weights)
    return {
        "census": study.sum(Census()),
        "train": study.sum(train(), study.weights),
        "validate": study.sum(Validate(member=0, round=1), study.weights),
        "test": study.sum(TALLY),
    }


def sizes_in(sums):
    """The images in each split, by each release that counts them."""
    counted = [sums["train"]["share"] * 210, sums["validate"]["images"], sums["test"]["confusion"].sum()]
    return np.round([*sums["census"]["images"].sum(axis=1), *counted], 6)


def test_two_studies_do_not_differ_by_exactly_one_lab(four):
    with_d, without = four.joined(), four.joined(labs="ABC")
    before, after = everything_from(with_d), everything_from(without)
    assert np.array_equal(before["census"]["images"], sum(exact_census(with_d, name) for name in "ABCD"))
    own = np.tile(exact_census(with_d, "D").sum(axis=1), 2)
    assert (sizes_in(before) - sizes_in(after) > own).all() and (sizes_in(after) >= 0.6 * 3 * own).all()
    assert (before["census"]["patients"] - after["census"]["patients"] != [7, 1, 2]).all()
    # Asking again, in a new study, gives the same blur: it cannot be averaged away.
    assert np.array_equal(sizes_in(everything_from(four.joined(labs="ABC"))), sizes_in(after))
    assert np.array_equal(sizes_in(everything_from(four.joined())), sizes_in(before))


def test_a_lab_that_drops_out_is_not_shown_exactly(four):
    study = four.joined()
    before, after = (
        study.sum(Validate(member=0, round=number), study.weights, labs)["images"]
        for number, labs in ((1, "ABCD"), (2, "ABC"))
    )
    assert before - after > len(study.held("D", "validation"))


def test_a_withdrawal_does_not_show_the_patient_exactly(three):
    study = three.joined()
    before, patient = everything_from(study), study.held("A", "test").owners[0]
    assert three.type("A", "withdraw", patient) == 0
    assert (sizes_in(before) - sizes_in(everything_from(three.joined())) > [0, 0, 10] * 2).all()


def test_a_real_labs_batches_are_secret_and_new_in_each_study(three):
    first, second = three.joined(), three.joined()
    one, other = (study.sum(train(), first.weights)["parameters"] for study in (first, second))
    assert not np.allclose(one, other, atol=1e-4)
    lab = first.gates["A"].lab
    seeds = {admit(each, first.plan).batch_seed("x") for each in (lab, replace(lab, secret=b"another"))}
    assert len(seeds) == 2


def test_others_own_answers_do_not_give_a_withholding_lab_away(three):
    for name in "AB":
        three.edit(name, "answers_alone: false", "answers_alone: true")
    study = three.joined()
    total = study.sum(Census())["images"]
    for name in "AB":
        ask = Ask(study=study.plan.study, request=Census(), cohort=None)
        total = total - put(study.gates[name], ask)[1]["images"]
    assert (total.sum(axis=1) > exact_census(study, "C").sum(axis=1)).all()


@given(st.integers(0, 400), st.binary(min_size=8, max_size=8))
def test_blurring_leaves_out_a_few_whatever_the_order(count, secret):
    rows = np.arange(count)
    images = ImageSet(None, rows, rows, rows, rows.astype(str), digests=np.array([f"{row:03}" for row in rows], str))
    kept = Blur(secret, "audience").kept("test", images)
    assert min(1, count // 2) <= count - len(kept) <= most_left_out(count)
    assert set(Blur(secret, "audience").kept("test", images.subset(rows[::-1]))) == set(count - 1 - kept)
    assert (Blur(secret, "audience").patients("test", count) != count) == bool(count)


def test_the_pages_times_are_enforced_across_restarts(three):
    study = three.joined()
    page = next(three.home("A").approvals.folder.glob("*.html")).read_text()
    times = int(re.search(r"validation images and right answers</th><td[^>]*>(\d+)", page)[1])
    for number in range(times):
        study.sum(Validate(member=0, round=1), nudged(study.weights, number))
    three.type("A", "purge")
    study.gates["A"] = three.gate("A")
    put(study.gates["A"], Join(plan=study.plan))
    with pytest.raises(Refusal, match="as often as the approved plan allows"):
        study.sum(Validate(member=0, round=1), nudged(study.weights, times))
    study.sum(Validate(member=0, round=1), nudged(study.weights, 0))  # the same question again tells nothing new


def test_the_same_request_on_other_kept_scores_is_another_answer(three):
    study = three.joined()
    study.broadcast(Predict(member=0, split="test"), study.weights)
    study.sum(TALLY)
    study.broadcast(Predict(member=0, split="test"), nudged(study.weights))
    with pytest.raises(Refusal, match="as often as"):
        study.sum(TALLY)


def test_every_exact_request_has_a_row_on_some_page(three):
    every = ("heads=all", "heads.bottleneck=4", "group_by=[sex]")
    plan = three.initial(*every).plan
    detecting = open_study(
        fedsmear.settings("preset=detect").study(), StudySpec(plan.labs, plan.classes, None, {}, True)
    ).plan
    exact = {request for request in REQUESTS.values() if not issubclass(request, Broadcast | Noised)}
    choosing = three.initial("preset=auto", "pretrained=false").plan
    assert exact == {request for each in (plan, detecting, choosing) for request in planned_releases(each)}


@pytest.mark.parametrize(("blends", "bins"), [(10**6, 0), (1, 4096), (500, 64)])
def test_blend_counts_are_no_finer_than_fusion_needs(three, blends, bins):
    with pytest.raises(Refusal, match="not in the plan"):
        three.joined().sum(BlendCounts(temperatures=(1,), blends=blends, bins=bins), {"weights": np.ones((blends, 1))})


def test_a_trees_node_of_one_image_is_not_shown_even_by_subtraction(three):
    study = three.joined("heads=[decision_tree]", "heads.frozen=true")
    width, bins = study.plan.backbones[0].features, study.plan.settings.heads.bins
    scaler = vars(Scaler(np.zeros(width), np.ones(width)))
    study.broadcast(Extract(member=0), study.weights)
    study.broadcast(Prepare(member=0, shapes=shapes_of(scaler)), scaler)
    study.broadcast(Bin(member=0), {"edges": np.tile(np.linspace(-3, 3, bins - 1), (width, 1))})
    values = np.concatenate([admit(gate.lab, study.plan).rows("inputs", 0)[:, 0] for gate in study.gates.values()])

    def sizes(rank):
        tree = Forest.empty(np.zeros(2)).with_leaves(1, as_roots=True).with_leaves(2)
        tree.left[0], tree.threshold[0] = 1, np.sort(values)[rank]
        request = Histograms(
            member=0,
            head="decision_tree",
            shapes=shapes_of(vars(tree)),
            finished=0,
            nodes=[(0, 1), (0, 2)],
            class_weights=(1, 1),
        )
        return (study.sum(request, vars(tree))["histograms"][:, -1, 0].sum(axis=1) * request.step).tolist()

    assert sizes(1) == [0, len(values)] and min(sizes(len(values) // 2)) > len(values) / 4


def test_one_patients_class_and_one_images_group_are_in_no_sum(three):
    (three.data("A") / "Rare").mkdir()
    classes, words = ("Parasitized", "Uninfected", "Rare"), ("heads=[knn]", "heads.frozen=true")
    study = three.joined(*words)
    study.sum(Census())  # fixes the splits
    patient = study.held("A", "train").owners[0].upper()
    study.broadcast(Extract(member=0), study.weights)
    width = study.plan.backbones[0].features
    scaler = vars(Scaler(np.zeros(width), np.ones(width)))
    study.broadcast(Prepare(member=0, shapes=shapes_of(scaler)), scaler)
    rng = np.random.default_rng(0)
    cells = {"means": np.zeros((2, width)), "directions": rng.normal(size=(400, width)), "classes": np.arange(400) % 2}
    counts, sums = (study.sum(kind(member=0, cells=400), cells) for kind in (CellPatients, CellSums))
    assert counts.keys() == {"patients"} and counts["patients"].any() and 1 not in counts["patients"]
    assert np.array_equal(sums["sums"].any(axis=1), counts["patients"] > 0)

    for file in list(three.data("A").glob(f"[PU]*/{patient}_*")):
        file.rename(three.data("A") / "Rare" / file.name)
    with three.federation(three.initial(*words, classes=classes)) as (_, grid, run):
        with pytest.raises(StudyFailed, match="No lab has enough patients with Rare"):
            coordinate(grid, run)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 3)), max_size=60))
def test_large_groups_agree_with_counting(rows):
    groups, patients = np.array(rows, int).reshape(-1, 2).T
    expected = [(groups == each).sum() >= 5 and len(set(patients[groups == each])) > 1 for each in groups]
    assert Floor(50, 5).large_groups(groups, patients).tolist() == expected
    assert Floor().large_groups(groups, patients).all()


@pytest.mark.parametrize("words", [(), ("privacy.epsilon=1",), ("privacy.epsilon=11",)])
def test_class_names_cannot_be_tried_out_before_approval(tmp_path, words, capsys):
    group = Hospitals(tmp_path, approval=True)
    gate, guesses = group.gate("A"), [("Parasitized", "Uninfected"), ("Parasitized", "x"), ("x", "y")]
    replies = [put(gate, Join(plan=group.initial(*words, classes=classes).plan))[0] for classes in guesses]
    assert len({reply.model_copy(update={"receipt": None}).model_dump_json() for reply in replies}) == 1
    capsys.readouterr()
    group.type("A", "status")
    printed, affordable = capsys.readouterr().out, "privacy.epsilon=11" not in words
    assert (printed.count("lab approve"), printed.count("cannot run here")) == ((1, 2) if affordable else (0, 0))


def test_a_failure_in_building_a_noised_query_cannot_be_had_twice(three):
    study, calls = three.joined("privacy.epsilon=1"), []
    handlers = {NoisedCensus: lambda *_: calls.append(1) or 1 / 0}
    study.gates["A"] = Gate(study.gates["A"].lab, handlers)
    for message in ("met an error", "already answered"):
        with pytest.raises(Refusal, match=message):
            study.sum(NoisedCensus())
    assert calls == [1]


def test_a_small_labs_weight_in_two_sums_does_not_give_its_size(tmp_path):
    """Were its full size the same in both, their ratio would be that of two whole numbers near its size."""
    sizes = iter([(11, 8), (15, 12), (15, 12), (15, 12)])
    group = Hospitals(tmp_path, "ABCD", write=lambda folder, seed: write_smears(folder, *next(sizes), 24, seed))
    study = group.joined("train.equal_labs=true")
    first = 4 * study.sum(train(1), study.weights)["share"] - 3
    second = 4 * study.sum(train(2), study.weights, labs="ABC")["share"] - 2
    size = len(study.held("A", "train"))
    assert first < 1 and np.abs(np.arange(size) / size - second / first).min() > 1e-4


def test_the_drift_histograms_total_does_not_give_a_large_labs_size(three, monkeypatch):
    monkeypatch.setattr(drift, "MOST_COUNTED", 10)
    study = three.joined("unfamiliar=true")
    usual = DriftReference(mean=[0] * WIDTH, precision=np.eye(WIDTH).tolist(), between=1, within=0)
    assert all(len(study.held(name, "validation")) >= 10 for name in "ABC")
    assert 3 * 7 <= study.sum(DriftCounts(member=0, usual=usual), study.weights)["counts"].sum() < 3 * 10
    assert "confirm that it is among" in next(three.home("A").approvals.folder.glob("*.html")).read_text()

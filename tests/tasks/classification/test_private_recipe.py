import json
import math
import shutil

import numpy as np
import pytest
import torch

import fedsmear
from fedsmear.audit.run import audit_run
from fedsmear.client.deploy.approver import PageApprover
from fedsmear.client.gate import Gate
from fedsmear.client.policy import Policy
from fedsmear.configs.schema import StudySettings
from fedsmear.configs.training import BackboneSettings
from fedsmear.errors import NotYet
from fedsmear.models.bundle import load_bundle
from fedsmear.models.density import nuclei
from fedsmear.models.network import Network
from fedsmear.models.pretrained import starting_network
from fedsmear.privacy.randomness import KeyStream
from fedsmear.protocol.budget import releases, summed_noise
from fedsmear.protocol.forecast import declared_forecast, noise_to_signal
from fedsmear.protocol.messages import Ask, Join
from fedsmear.server.planning import StudySpec, open_from_bundle, open_study
from fedsmear.tasks.classification.coordinator.head_steps import AdaptiveSteps, class_offsets, shrunk
from fedsmear.tasks.classification.lab import votes
from fedsmear.tasks.classification.noised_requests import NoisedMean, NoisedVotes
from fedsmear.tasks.classification.requests import Extract
from tests.helpers import opened_study, put, write_faint_and_dense

pytestmark = pytest.mark.slow
DENSE = "backbones:[{name:test_vit,stride:16,blocks:2,pool:nuclei}],image:{size:48,colour:nuclear,views:[1,0.7]}"
# The preset on small random backbones.
RECIPES = (
    "preset=private_basic", "privacy.adaptive=true", "privacy.head_lr=40", "privacy.head_rounds=6", "pretrained=false",
    "backbones=[{name:test_resnet,stride:4,pool:peaks}]", "image={size:32,colour:faint,views:[1,1]}", "labs=3",
    f"recipes=[{{name:faint,most_contrast:0.7}},{{name:dense,changes:{{{DENSE}}}}}]", "privacy.unit=image",
)  # fmt: skip


@pytest.fixture(scope="module")
def cells(tmp_path_factory):
    return write_faint_and_dense(tmp_path_factory.mktemp("cells"), patients=20, cells=10)


def plan_of(*words):
    spec = StudySpec(("a", "b", "c"), ("ill", "well"), 0, {}, True)
    return open_study(fedsmear.settings(*RECIPES, *words).study(), spec).plan


@pytest.mark.parametrize(
    "words",
    [["backbones=[resnet18@8]"], ["pretrained=false"], ["image.colour=plain"], ["privacy.adaptive=false"]],
)
def test_the_recipes_give_way_to_a_model_or_stain_of_ones_own(words):
    assert fedsmear.settings("preset=private", *words) == fedsmear.settings("preset=private_basic", *words)


def test_the_preset_has_epsilon_3_and_other_presets_are_as_they_were():
    private = fedsmear.settings("preset=private", "heads=[xgboost]", "image.size=80")
    assert (private.privacy.epsilon, private.privacy.adaptive) == (3, True)
    assert {private.under(each).image.size for each in private.recipes} == {80}
    for words in (["preset=private", "privacy.epsilon=null"], ["preset=private", "task=detect"]):
        other = fedsmear.settings(*words)
        assert not other.recipes and not other.privacy.adaptive


def test_a_vote_chooses_and_the_study_resumes_and_pays_once(cells, tmp_path, monkeypatch, capsys):
    words = (f"data.root={cells / 'dense'}", f"out={tmp_path / 'run'}", "privacy.finetune_rounds=1", "drift=false")
    honest = AdaptiveSteps.step
    with monkeypatch.context() as patch:
        patch.setattr(AdaptiveSteps, "step", lambda self, number, head: honest(self, number, head) + 0 // (number - 3))
        with pytest.raises(ZeroDivisionError):
            fedsmear.simulate(*RECIPES, *words)
    printed = capsys.readouterr().err
    assert printed.index("Privacy plan") < printed.index("Forecast for these 200") < printed.index("A noised vote")
    results = fedsmear.resume(tmp_path / "run")
    assert results["recipe"]["name"] == "dense" and results["recipe"]["lead"] > 5
    assert {"votes", "mean"} <= {each["name"] for each in results["privacy"]["releases"]}
    assert "Forecast" not in json.dumps(results) + (tmp_path / "run/report.html").read_text()
    found = audit_run(tmp_path / "run", only=["accounts"])
    assert found["passed"], found

    # A further study asks no vote. It takes the long steps only on features of the length that they are made for.
    bundle, settings = load_bundle(tmp_path / "run/model", torch.device("cpu")), fedsmear.settings(*RECIPES).study()
    spec = StudySpec(("a", "b", "c"), bundle.classes, bundle.positive, {}, True)
    assert releases(open_from_bundle(settings, spec, bundle, False).plan).keys() & {"votes", "mean"} == {"mean"}
    bundle.model.backbones[0].network.norm.weight.data.fill_(1)
    privacy = open_from_bundle(settings, spec, bundle, False).plan.settings.privacy
    assert (privacy.adaptive, privacy.head_lr) == (False, 0.25)


def test_without_noise_it_finds_a_rare_class(cells, tmp_path, monkeypatch):
    monkeypatch.setattr(KeyStream, "add_gaussian", lambda *_: None)
    root = shutil.copytree(cells / "faint", tmp_path / "data")
    for number, file in enumerate(sorted(root.glob("Parasitized/*"))):
        if number % 4:
            file.unlink()
    words = ("privacy.epsilon=50", "privacy.head_rounds=20", "drift=false", "privacy.secure_sums=false")
    results = fedsmear.simulate(*RECIPES, *words, f"data.root={root}", f"out={tmp_path / 'run'}")
    assert results["recipe"]["name"] == "faint"
    assert fedsmear.evaluate(tmp_path / "run/model", cells / "faint")["balanced_accuracy"]["value"] > 0.75


def test_every_recipe_costs_the_same_before_and_after_the_vote():
    plan = plan_of()
    assert all(releases(candidate) == releases(plan) for candidate in plan.candidates())
    # Gaussian releases compose by the sum of count / noise squared. Epsilon 3 at delta 1e-5 is a noise of 1.3906.
    spent = sum(each.count / each.noise_multiplier**2 for each in releases(plan).values() if "train" in each.splits)
    assert spent**-0.5 == pytest.approx(1.3906, rel=2e-3)


def test_the_approval_page_names_the_vote_and_every_recipe(tmp_path):
    with pytest.raises(NotYet):
        PageApprover(tmp_path, "a", Policy(), "here", None, None).confirm(plan_of(), 0, {})
    (page,) = tmp_path.glob("*.html")
    text = page.read_text().partition("<details>")[0]
    assert "as the coordinator will choose after a noised vote" in text and "census will" not in text
    assert all(words in text for words in ("test_resnet", "test_vit", "Votes on size and stain", "Mean features"))


def test_a_lab_refuses_a_dearer_recipe_and_training_before_the_choice(cells, tmp_path):
    with opened_study(cells / "faint", tmp_path, "privacy.secure_sums=false", base=RECIPES) as (initial, _, gates):
        plan, gate = initial.plan, gates[0]
        dearer = plan.model_copy(update={"alternatives": (plan.alternatives[0], 2 * plan.alternatives[1])})
        assert "cost the same" in put(gate, Join(plan=dearer))[0].reason
        put(gate, Join(plan=plan))
        reply, _ = put(gate, Ask(study=plan.study, request=NoisedMean(member=0), cohort=plan.labs))
        assert "not in the plan" in reply.reason


def test_the_self_test_notices_a_batch_that_is_mixed(cells, tmp_path, monkeypatch):
    words = ("privacy.secure_sums=false", "recipes=[]", "chosen_from=[{name:one},{name:other}]")
    with opened_study(cells / "faint", tmp_path, *words, base=RECIPES) as (initial, _, gates):
        plan, gate, embed, contrast = initial.plan, Gate(gates[0].lab), Network.embed_views, votes.contrast
        put(gate, Join(plan=plan))
        monkeypatch.setattr(Network, "embed_views", lambda *both: np.roll(embed(*both), 1, axis=0))
        monkeypatch.setattr(votes, "contrast", lambda pixels: contrast(pixels) - contrast(pixels).mean())
        for request, attached, cohort in (
            (Extract(member=0), initial.weights[0], None),
            (NoisedVotes(), {}, plan.labs),
        ):
            reply, answer = put(gate, Ask(study=plan.study, request=request, cohort=cohort), attached)
            assert "self-test failed" in reply.reason and not answer


def test_the_forecast_is_the_noise_that_a_simulation_draws():
    plan, rng = plan_of("recipes=[]"), np.random.default_rng(0)
    weights = 2 * (plan.backbones[0].features + 1)
    noises = rng.normal(0, summed_noise(plan, "head"), (200, 6, weights)).mean(axis=1) / 50
    assert noise_to_signal(plan, 50) == pytest.approx(np.linalg.norm(noises, axis=1).mean(), rel=0.02)
    few, many, none = (declared_forecast(plan_of(f"privacy.declared_units={size}")) for size in (10, 5000, "null"))
    assert "hopeless" in few and "times in 100" in few and "privacy.declared_units" in none
    assert "little accuracy" in many and "hopeless" not in many and "vote" not in many


def test_noise_alone_moves_neither_the_centre_nor_the_classes():
    rng = np.random.default_rng(0)
    noise = rng.normal(0, 3, 400)
    assert np.linalg.norm(shrunk(noise, 3)) < 0.2 * np.linalg.norm(noise)
    assert shrunk(noise + 100, 3) == pytest.approx(noise + 100, rel=0.01)
    assert not class_offsets(np.array([-20.0, -3.0]), 10).any() and not class_offsets(np.array([40, 65]), 10).any()
    assert class_offsets(np.array([1e6, 1e5]), 10) == pytest.approx([0, 2 * math.log(0.1)], abs=0.01)


def test_a_nucleus_is_found_beside_a_denser_red_cell_and_a_transformer_is_cut_by_blocks():
    stain = torch.zeros(1, 3, 8, 8)
    stain[0, :, :2, :2], stain[0, :, 4:, 4:] = torch.tensor([[0.3, 0.5, 0.0], [0.3, 0.7, 0.7]])[..., None, None]
    assert nuclei(stain)[0, 0].nonzero().tolist() == [[0, 0], [0, 1], [1, 0], [1, 1]]
    cut = BackboneSettings(name="test_vit", stride=16, blocks=2, pool="nuclei")
    assert len(starting_network(cut, StudySettings(pretrained=False), 2).backbone.blocks) == 2


def test_a_budget_alone_takes_the_private_recipes():
    assert fedsmear.settings("privacy.epsilon=1") == fedsmear.settings("preset=private", "privacy.epsilon=1")

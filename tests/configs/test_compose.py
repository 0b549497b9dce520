import re
from pathlib import Path

import pytest

from fedsmear import UserError
from fedsmear.configs.compose import PRESETS, deployed_settings, settings, sweep
from fedsmear.configs.schema import Settings
from fedsmear.configs.validation import known_keys


@pytest.mark.parametrize("preset", PRESETS)
def test_printed_settings_read_back_the_same(preset, tmp_path):
    chosen = settings(f"preset={preset}", "seed=3")
    (tmp_path / "config.yaml").write_text(chosen.model_dump_json())
    assert settings("preset=demo", f"config={tmp_path / 'config.yaml'}") == chosen


def test_text_is_taken_as_typed(tmp_path):
    folder = tmp_path / "frottis é (2), a=b ${HOME}"
    chosen = settings(f"data.root={folder}", r"data.patient_pattern=^(\d{2,3})_", "data.positive=01", "augment=false")
    assert (chosen.data.root, chosen.data.patient_pattern, chosen.data.positive) == (folder, r"^(\d{2,3})_", "01")
    assert not chosen.augment.enabled


def test_backbones_in_short_and_in_full():
    first, second = settings("backbones=[resnet18@8,{name:VGG16,weights:/w.pth,lr_scale:0.5}]").backbones
    assert (first.name, first.stride, second.weights, second.lr_scale) == ("resnet18", 8, Path("/w.pth"), 0.5)


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("train.round=3", "no setting train.round. Did you mean train.rounds?"),
        ("trian.rounds=3", "no setting trian.rounds. Did you mean train.rounds?"),
        ("labs=0", "labs=0"),
        ("partition=colour", "quantity, stain"),
        ("preset=nope", "Choose from"),
        ("seed=1,2", "--multirun"),
        ("labs", "key=value"),
        ("train.lr=nan", "finite"),
        ("backbones=[a,a]", "twice"),
        ("backbones=[a", "Cannot read"),
        ("data.patient_pattern=(", "regular expression"),
    ],
)
def test_mistakes_are_explained(word, message):
    with pytest.raises(UserError, match=re.escape(message)):
        settings(word)


def test_sweep_is_the_product_of_choices():
    runs = sweep(["seed=range(2)", "partition=iid,stain", "data.root=a,b", "backbones=[x,y]"])
    runs = {"+".join(swept): words for swept, words in runs}
    assert list(runs) == [f"seed={seed}+partition={name}" for seed in (0, 1) for name in ("iid", "stain")]
    assert runs["seed=1+partition=iid"] == ["seed=1", "partition=iid", "data.root=a,b", "backbones=[x,y]"]


def test_every_setting_is_documented():
    page = (Path(__file__).parents[2] / "docs/settings.md").read_text()
    assert [key for key in known_keys(Settings) if f"`{key}`" not in page] == []


def test_a_file_that_asks_for_privacy_needs_a_budget(tmp_path):
    (tmp_path / "study.yaml").write_text("privacy:\n  unit: patient\n")
    with pytest.raises(UserError, match="does nothing without a budget"):
        settings(f"config={tmp_path / 'study.yaml'}")
    assert settings(f"config={tmp_path / 'study.yaml'}", "privacy.epsilon=3").privacy.epsilon == 3


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ((), "fedavg"),
        (("preset=malaria",), "scaffold"),
        (("preset=malaria", "strategy.faulty=2"), "scaffold"),
        (("preset=malaria", "strategy=FedAvg"), "fedavg"),
        (("strategy.name=krum",), "krum"),
        (("privacy.epsilon=8",), "fedavg"),
        (("preset=malaria", "compression=4"), "fedavg"),
        (("compression=4", "strategy=scaffold"), "scaffold"),
        (("preset=leukemia",), "fedavg"),
    ],
)
def test_the_presets_strategy_gives_way_but_the_users_never_does(words, name):
    assert settings(*words).strategy.name == deployed_settings(*words).strategy.name == name


def test_a_file_keeps_the_strategy_that_it_names_and_a_stored_run_the_one_it_had(tmp_path):
    (tmp_path / "study.yaml").write_text("strategy: fedavg")
    words = ("preset=malaria", f"config={tmp_path / 'study.yaml'}")
    assert settings(*words).strategy.name == "fedavg"
    (tmp_path / "study.yaml").write_text("seed: 1")
    assert settings(*words).strategy.name == "scaffold"
    (tmp_path / "run.json").touch()
    stored = settings(f"config={tmp_path / 'study.yaml'}")
    assert stored.strategy.name == "fedavg" and stored.heads.rounds_at_once == 1 < settings().heads.rounds_at_once

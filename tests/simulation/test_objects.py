import json
import threading
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fedsmear
from fedsmear import Data, UserError, plugins
from fedsmear.client.policy import Policy
from fedsmear.errors import Refusal
from fedsmear.models import recall
from fedsmear.models.bundle import Bundle
from fedsmear.runfolder import default_out
from fedsmear.server.planning import open_study
from fedsmear.simulation.dataset import index_dataset
from fedsmear.simulation.objects import given
from fedsmear.strategies import FedAvg, FedProx, strategy_for

ROWS = np.arange(330)
LABELS = ROWS % 11
# Tiny, grey, oblong and normalised, with one bright column for each class.
IMAGES = (
    np.random.default_rng(0).normal(0, 0.3, (330, 1, 8, 11)).astype(np.float32) + 2 * np.eye(11)[LABELS, None, None]
)
QUICK = {"train": {"rounds": 3, "lr": 0.01}, "drift": False, "unfamiliar": False}


def cells(images=IMAGES):
    return Data(images, LABELS, patients=ROWS // 11, sites=ROWS // 110)


def net(classes):
    return nn.Sequential(nn.Conv2d(1, 2, 1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(2 * 88, classes))


class Halved(FedAvg):
    def __init__(self, share):
        self.share, self.steps = share, 0

    def adjust(self, parameters, local):
        self.steps += 1
        assert self.steps <= local.steps, "labs share the strategy"

    def step(self, change, memory, round_number):
        return change * self.share


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("own") / "run"
    return fedsmear.simulate({"out": out}, settings=QUICK, model=net, data=cells(), strategy=Halved(0.9))


def test_the_module_comes_back_and_agrees_with_predict(trained):
    assert trained.accuracy > 0.9
    assert list(trained["test"]["labs"]) == ["0", "1", "2"]
    found = fedsmear.predict(trained.model, IMAGES[:22])
    assert found.classes == tuple(map(str, range(11)))
    assert found.labels == [str(each) for each in trained.module(torch.tensor(IMAGES[:22]).float()).argmax(1).tolist()]
    scores = fedsmear.evaluate(trained.model, cells())
    assert scores["accuracy"]["value"] == pytest.approx(trained.accuracy)
    assert not [file for file in trained.folder.rglob("*") if file.suffix in (".pt", ".pkl", ".npy", ".npz", ".bmp")]


def test_another_program_must_pass_the_module_for_all_but_its_graph(trained, monkeypatch):
    expected = fedsmear.predict(trained.model, IMAGES[:3]).probabilities
    monkeypatch.setattr(recall, "_trained", {})
    assert np.array_equal(fedsmear.predict(trained.model, IMAGES[:3]).probabilities, expected)
    with pytest.raises(UserError, match=r"Python object net.* module="):
        fedsmear.features_for(trained.model, "own.net", IMAGES[:3])
    with pytest.raises(UserError, match="its layers differ"):
        fedsmear.predict(trained.model, IMAGES[:3], module=nn.Sequential(nn.Flatten(), nn.Linear(88, 11)))
    assert fedsmear.predict(trained.model, IMAGES[:3], module=net(11)).probabilities == pytest.approx(
        expected, abs=1e-5
    )
    assert isinstance(fedsmear.results(trained.folder, model=net).module, nn.Sequential)


def test_the_pinned_bundle_opens():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(3, 2)

        def forward(self, images):
            return self.fc(images.mean((2, 3)) - 0.4)

    images = np.random.default_rng(0).random((2, 16, 16, 3)) * np.array([1, 0.5])[:, None, None, None]
    found = fedsmear.predict(Path(__file__).parents[1] / "formats" / "6/own-module", images, module=Net)
    assert found.probabilities[:, 0] == pytest.approx([0.465449, 0.876423], abs=1e-5)


def test_export_needs_no_module_afterwards(trained, tmp_path):
    pytest.importorskip("onnxruntime")
    assert fedsmear.export(trained.folder, tmp_path / "onnx") < 1e-4


def test_resume_needs_the_same_objects_and_repeats_dropout(trained, tmp_path, monkeypatch):
    objects, out = {"model": net, "data": cells(), "strategy": Halved(0.9)}, tmp_path / "run"
    rounds, mean_change = iter([1]), FedAvg.mean_change

    def stopping(self, sums):
        if not next(rounds, None):
            raise KeyboardInterrupt
        return mean_change(self, sums)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(FedAvg, "mean_change", stopping)
        fedsmear.simulate(out=out, settings=QUICK, **objects)
    for changed in ({"strategy": Halved(0.8)}, {"model": lambda classes: net(classes).append(nn.Identity())}):
        with pytest.raises(UserError, match=f"another {min(changed)}: its code"):
            fedsmear.resume(out, **objects | changed)
    for keyword in objects:
        with pytest.raises(UserError, match=f"again as {keyword}="):
            fedsmear.resume(out, **objects | {keyword: None})
    with pytest.raises(UserError, match="have changed"):
        fedsmear.resume(out, **objects | {"data": cells(IMAGES * 0.9)})
    assert torch.equal(fedsmear.resume(out, **objects).module[3].weight, trained.module[3].weight)


def test_dp_trains_a_copy_of_the_whole_module(tmp_path):
    module, private = net(11), {"epsilon": 8, "finetune_rounds": 2}
    before = deepcopy(module.state_dict())
    with pytest.raises(UserError, match="strategy=fedavg"):
        fedsmear.simulate({"privacy": private, "out": tmp_path / "a"}, model=module, data=cells(), strategy=Halved(1))
    result = fedsmear.simulate({"privacy": private, "out": tmp_path / "a"}, model=module, data=cells())
    for name, value in result.module.state_dict().items():
        assert torch.equal(module.state_dict()[name], before[name])
        assert not torch.equal(value, before[name])


def test_objects_last_for_one_call_on_one_thread():
    seen = []
    with given(strategy=Halved(0.25)) as words:
        assert strategy_for(fedsmear.settings(*words).strategy).share == 0.25
        (other := threading.Thread(target=lambda: seen.extend(plugins.lent("strategies")))).start()
        other.join()
    assert not seen
    assert not plugins.lent("strategies")
    with given(strategy=FedProx(mu=2)) as words:
        assert fedsmear.settings(*words) == fedsmear.settings("strategy=fedprox", "strategy.mu=2")


def test_defaults_for_objects_give_way_to_the_user():
    def composed(*words):
        with given(*words, model=net, data=cells()) as named:
            chosen = fedsmear.settings(*named)
        return chosen.partition, chosen.image.size, chosen.image.colour, chosen.train.rounds

    assert composed() == ("site", 22, "plain", 20)
    assert composed("preset=demo", "image.size=32") == ("site", 32, "plain", 10)
    assert composed(fedsmear.settings("partition=label", "train.rounds=3")) == ("label", 22, "plain", 3)


@pytest.mark.parametrize("images", [IMAGES, IMAGES.clip(0, 1)])
def test_one_odd_image_does_not_set_a_private_studys_range(images):
    def seen(images):
        with given("privacy.epsilon=3", data=(data := cells(images))) as words:
            values = fedsmear.settings(*words).image.values
        return values, data.records(values)[-1].path.pixels.tolist()

    odd = images.copy()
    odd[0, 0, 0, 0] = 5
    assert seen(odd) == seen(images)


def test_without_a_graph_only_a_bundle_that_release_0_6_cannot_read_has_format_6(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(Bundle, "_save_graph", lambda self, folder: {})

    def saved_as(bundle):
        bundle.save(tmp_path)
        return json.loads((tmp_path / "manifest.json").read_text())["format"]

    usual = Bundle.load(Path(__file__).parents[1] / "formats/5/model", torch.device("cpu"))
    assert saved_as(usual) == 5
    assert saved_as(replace(usual, image=usual.image.model_copy(update={"values": (-4, 4)}))) == 6
    own = Bundle.load(trained.model, torch.device("cpu"))
    assert saved_as(replace(own, image=usual.image)) == 6


def test_a_real_lab_refuses_the_name_of_an_object():
    with given(model=net, data=cells()) as words:
        settings = fedsmear.settings(*words)
        plan = open_study(settings.study(), index_dataset(settings).spec).plan
    with pytest.raises(Refusal, match=r"does not allow the plugin own\.net"):
        Policy(require_dp=False).check(plan)


def test_a_dict_says_what_words_do():
    odd = "/a, ${b} [c]"
    tree = {"labs": np.int64(3), "train": {"lr": np.float32(0.5), "patience": None}, "train_at": np.array([1, 2])}
    tree |= {"data.root": Path(odd), "data": {"class_map": {"a.b": 1}, "positive": 1}, "privacy": {"epsilon": 2}}
    words = "labs=3", "train.lr=0.5", "train.patience=null", "train_at=[1,2]", f"data.root={odd}", "privacy.epsilon=2"
    assert fedsmear.settings(tree) == fedsmear.settings(*words, "data.class_map={a.b:1}", "data.positive=1")
    with pytest.raises(UserError, match="does nothing without a budget"):
        fedsmear.settings({"privacy": {"clip": 1}})


def test_quick_calls_get_their_own_folders():
    assert len({default_out() for _ in range(3)}) == 3

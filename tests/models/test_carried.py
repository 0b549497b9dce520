import numpy as np
import pytest
import timm

from fedsmear import UserError
from fedsmear.cli.main import main
from fedsmear.configs.compose import settings
from fedsmear.models.pretrained import starting_network

STUDY = (
    "preset=auto",
    "image.size=32",
    "backbones=[test_resnet]",
    "recipes=[{name:a,most_side:9},{name:b,changes:{backbones:[test_vit.r160_in1k]}}]",
)


def starts():
    study = settings(*STUDY)
    return [starting_network(own.backbones[0], own, 2).weights() for own in map(study.under, study.recipes)]


def test_carried_weights_start_every_recipe_as_the_hub_does(tmp_path, monkeypatch):
    hub = {f"timm/{name}.r160_in1k": timm.create_model(name).state_dict() for name in ("test_resnet", "test_vit")}
    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", lambda name, **_: dict(hub[name]))
    monkeypatch.setenv("HOME", str(tmp_path))
    online = starts()
    assert main(["weights", str(tmp_path / "stick"), *STUDY]) == 0
    hub.clear()
    with pytest.raises(UserError, match="fedsmear weights"):
        starts()
    monkeypatch.setenv("FEDSMEAR_WEIGHTS", str(tmp_path / "stick"))
    np.testing.assert_equal(starts(), online)
    monkeypatch.delenv("FEDSMEAR_WEIGHTS")
    (tmp_path / ".fedsmear").mkdir()
    (tmp_path / "stick").rename(tmp_path / ".fedsmear/weights")
    np.testing.assert_equal(starts(), online)


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        (["stick", "preset=demo"], 0, "downloads no weights"),
        (["stick", "preset=detect"], 0, "downloads no weights"),
        (["stick", "backbones=[test_resnet]"], 1, "Run this on a machine with internet"),  # tests run offline
        (["preset=private"], 1, "Name the folder first"),
    ],
)
def test_where_nothing_is_fetched_nothing_is_written(tmp_path, monkeypatch, capsys, words, status, said):
    monkeypatch.chdir(tmp_path)
    assert main(["weights", *words]) == status
    assert said in "".join(capsys.readouterr()) and not list(tmp_path.iterdir())

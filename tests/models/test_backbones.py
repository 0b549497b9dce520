import argparse

import numpy as np
import pytest
import safetensors.torch
import timm
import torch

from fedsmear import UserError
from fedsmear.configs.compose import settings
from fedsmear.inference.grad_cam import heat_map
from fedsmear.models.architecture import Architecture
from fedsmear.models.members import Backbone
from fedsmear.models.names import PAPER_NAMES, stand_in_note, timm_name
from fedsmear.models.network import Network
from fedsmear.models.pretrained import starting_network

PIXELS = np.random.default_rng(0).integers(50, 255, (3, 32, 32, 3), dtype=np.uint8)


def network(backbone, *overrides):
    study = settings("pretrained=false", "image.size=32", f"backbones=[{backbone}]", *overrides)
    built = starting_network(study.backbones[0], study, classes=3)
    torch.nn.init.normal_(built.head.weight, generator=torch.Generator().manual_seed(0))
    return built


def test_paper_names():
    assert all(timm.is_model(timm_name(name)) for name in PAPER_NAMES)
    assert (timm_name("convnext-large"), timm_name("efficientnet_b0")) == ("convnext_large", "efficientnet_b0")
    assert "stand-in" in stand_in_note("NASNetMobile")


@pytest.mark.parametrize("backbone", ["resnet18@8", "convnext_atto@8", "MobileNetV2", "test_vit", "Xception"])
def test_families_predict_explain_and_survive_saving(backbone, tmp_path):
    member = Backbone("m", network(backbone), temperature=2.0)
    loaded = Backbone.load(tmp_path, member.save(tmp_path, {}), torch.device("cpu"), {})
    assert member.predict(PIXELS).sum(axis=1) == pytest.approx(1)
    assert np.array_equal(loaded.predict(PIXELS), member.predict(PIXELS))
    heat = heat_map(member, PIXELS[0], 0)
    assert heat.shape == (32, 32) and np.isfinite(heat).all()


@pytest.mark.parametrize("save", [("w.safetensors", safetensors.torch.save_file), ("w.pth", torch.save)])
def test_local_weights_are_the_ones_used(tmp_path, save):
    original = timm.create_model("test_resnet")
    save[1](original.state_dict(), tmp_path / save[0])
    loaded = network(f"{{name:test_resnet,weights:'{tmp_path / save[0]}'}}")
    assert torch.equal(loaded.backbone.layer1[0].conv1.weight, original.layer1[0].conv1.weight)
    with pytest.raises(UserError, match="does not hold timm weights"):
        network(f"{{name:test_vit,weights:'{tmp_path / save[0]}'}}")


def under(prefix, weights):
    return {prefix + name: value for name, value in weights.items()}


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_weights_are_found_under_any_prefix(tmp_path, name):
    own, other = (timm.create_model(name, num_classes=2) for _ in range(2))
    weights, rest = own.state_dict(), {"epoch": 3, "optimizer": {"state": {0: {"step": torch.ones(1)}}}}
    checkpoints = [
        under("model.", weights),
        {"state_dict": under("module.model.backbone.", weights) | {"loss.weight": torch.ones(2)}} | rest,
        {"model": name, "model_state_dict": under("_orig_mod.", weights), "args": argparse.Namespace(lr=1)},
        {"model": other.state_dict(), "model_ema": under("module.", weights)},
    ]
    files = [tmp_path / f"{number}.ckpt" for number in range(len(checkpoints))]
    for checkpoint, file in zip(checkpoints, files, strict=True):
        torch.save(checkpoint, file)
    safetensors.torch.save_file(checkpoints[0], tmp_path / "w.safetensors")
    for file in (*files, tmp_path / "w.safetensors"):
        loaded = network(f"{{name:{name},weights:'{file}'}}").backbone.state_dict()
        assert all(torch.equal(value, weights[key]) for key, value in loaded.items() if key != "pos_embed")


def test_weights_that_are_partial_or_not_finite_are_refused(tmp_path):
    weights = timm.create_model("test_resnet").state_dict()
    spoilt = weights | {"conv1.0.weight": weights["conv1.0.weight"] * np.nan}
    del weights["conv1.0.weight"]
    for checkpoint, message in ((weights, "it has no conv1.0.weight"), (spoilt, "not finite")):
        torch.save(under("model.", checkpoint), tmp_path / "w.pt")
        with pytest.raises(UserError, match=message):
            network(f"{{name:test_resnet,weights:'{tmp_path / 'w.pt'}'}}")


@pytest.mark.parametrize(("backbone", "size"), [("vit_tiny_patch16_224", 44), ("test_convnext", 35)])
def test_every_pixel_counts_when_patches_do_not_fill_the_image(backbone, size, tmp_path):
    def unseen(built):
        images = torch.randn(1, 3, size, size, requires_grad=True)
        return int((torch.autograd.grad(built.pool(built.feature_map(images))[0, 0], images)[0][0, 0] == 0).sum())

    built = network(backbone, f"image.size={size}")
    entry = Backbone("m", built).save(tmp_path, {})
    assert unseen(built) == unseen(Backbone.load(tmp_path, entry, torch.device("cpu"), {}).network) == 0
    del entry["architecture"]["enlarged"]  # as earlier releases wrote it
    assert unseen(Network(Architecture(**entry["architecture"]))) == size**2 - 32**2


@pytest.mark.parametrize(
    ("backbone", "overrides", "message"),
    [
        ("resnet81", [], "Did you mean resnet"),
        ("InceptionV3", [], "Raise image.size"),
        ("test_vit@8", [], "cannot be cut"),
        ("resnet10t", ["pretrained=true"], "Could not get pretrained weights"),  # tests run offline
    ],
)
def test_mistakes_are_explained(backbone, overrides, message):
    with pytest.raises(UserError, match=message):
        network(backbone, *overrides)


def test_relative_colour_removes_a_stain():
    pixels = PIXELS // 4 * 4
    built = network("test_resnet@4")
    restained = pixels // np.array([1, 2, 4], dtype=np.uint8)
    assert torch.allclose(built.standardise(pixels), built.standardise(restained), atol=1e-4)


def test_tta_makes_turns_and_flips_irrelevant():
    turned = np.rot90(PIXELS, axes=(1, 2))[:, ::-1].copy()
    with_tta, without = (Backbone("m", network("test_resnet@4"), tta=tta) for tta in (True, False))
    assert with_tta.predict(turned) == pytest.approx(with_tta.predict(PIXELS), abs=1e-5)
    assert without.predict(turned) != pytest.approx(without.predict(PIXELS), abs=1e-5)

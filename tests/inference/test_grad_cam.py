import numpy as np
import pytest
import torch
from PIL import Image

from fedsmear.inference.grad_cam import heat_map
from fedsmear.models.members import Backbone
from tests.models.test_backbones import network

PIXELS = np.random.default_rng(0).integers(50, 255, (64, 64, 3), dtype=np.uint8)


def patches(tokens):
    return tokens[-16:].reshape(4, 4, -1)


@pytest.mark.parametrize(
    ("backbone", "layer", "as_grid"),
    [
        ("test_resnet", "layer4", lambda maps: np.moveaxis(maps, 0, 2)),
        ("test_resnet@4", "layer1", lambda maps: np.moveaxis(maps, 0, 2)),
        ("test_mambaout", "stages", lambda maps: maps),
        ("test_vit", "blocks.4", patches),
        ("test_vit2", "norm", patches),  # it has a register, and its head reads the patches
    ],
)
def test_the_map_is_the_papers_formula(backbone, layer, as_grid):
    built, outputs = network(backbone, "image.size=64"), []
    found = [heat_map(Backbone("m", built), PIXELS, target) for target in range(3)]
    built.backbone.get_submodule(layer).register_forward_hook(lambda *call: outputs.append(call[2]))
    for target, heat in enumerate(found):
        logits = built(built.standardise(PIXELS[None]))[0]
        (gradient,) = torch.autograd.grad(logits[target] - logits.mean(), outputs[-1])
        maps, slopes = (as_grid(each[0].detach().numpy()) for each in (outputs[-1], gradient))
        coarse = np.maximum(maps @ slopes.mean(axis=(0, 1)), 0)
        expected = np.asarray(Image.fromarray(coarse).resize((64, 64), Image.Resampling.BILINEAR))
        assert heat == pytest.approx(expected / max(expected.max(), 1e-12), abs=1e-3)
    assert np.any(found)


def test_the_map_is_pytorch_grad_cams():
    built = network("test_resnet@4", "image.size=64")
    ours = heat_map(Backbone("m", built), PIXELS, 0)
    with pytest.importorskip("pytorch_grad_cam").GradCAM(built, [built.backbone.layer1]) as cam:
        (theirs,) = cam(built.standardise(PIXELS[None]), [lambda logits: logits[0] - logits.mean()])
    assert ours.max() == 1 and ours == pytest.approx(theirs, abs=1e-4)


def test_a_map_without_evidence_is_dark():
    built = network("test_resnet@4", "image.size=64")
    built.norm = torch.nn.Identity()
    with torch.no_grad():
        built.head.weight.zero_()[0] = -1  # every feature speaks against the first class
        assert not heat_map(Backbone("m", built), PIXELS, 0).any()
        assert heat_map(Backbone("m", built), PIXELS, 1).max() == 1


@pytest.mark.parametrize("backbone", ["test_vit3", "test_convnext", "crossvit_tiny_240", "pit_ti_224", "densenet121@8"])
def test_frozen_backbones_of_any_layout_give_a_map_that_varies(backbone):
    member = Backbone("m", network(backbone).requires_grad_(False))
    assert np.ptp([heat_map(member, PIXELS[:32, :32], target) for target in range(3)], axis=(1, 2)).max() > 0.2

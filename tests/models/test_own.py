import numpy as np
import pytest
import timm
import torch
from torch import nn
from torch.nn import functional

import fedsmear
from fedsmear import UserError
from fedsmear.models.cpu_kernels import CpuKernels
from fedsmear.models.pretrained import starting_network
from fedsmear.simulation.objects import given

PIXELS = np.random.default_rng(0).integers(256, size=(4, 16, 16, 3), dtype=np.uint8)
IMAGES = torch.tensor(PIXELS).permute(0, 3, 1, 2).contiguous() / 255


class Small(nn.Module):
    def __init__(self, classes=3, between=lambda self, x: x, end=lambda features, logits: logits):
        super().__init__()
        self.between, self.end = between, end
        self.fc = nn.Linear(128 * 4, classes)  # the order of definition says nothing
        self.conv1, self.conv2 = nn.Conv2d(3, 128, 8, 8), nn.Conv2d(128, 128, 3, padding=1)
        self.gate = nn.Parameter(torch.zeros(()))
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        x = self.between(self, self.conv2(self.conv1(x).relu_()).view(len(x), -1))
        return self.end(x, self.fc(x))


def tied():
    one, other = nn.Linear(3, 3), nn.Linear(3, 3)
    other.weight = one.weight
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(3), one, other)


def network_for(model, *words):
    with given("image.size=16", *words, model=model) as named:
        settings = fedsmear.settings(*named)
        return starting_network(settings.backbones[0], settings, 3)


@pytest.mark.parametrize(
    "make",
    [
        Small,
        lambda: Small(end=lambda _, logits: functional.log_softmax(logits, 1)),
        lambda: Small(end=lambda features, logits: (features, logits)),
        lambda: nn.Sequential(nn.Conv2d(3, 3, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        lambda: nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(768, 3, bias=False)).double(),
        tied,
        lambda: timm.create_model("test_resnet", num_classes=3),
    ],
)
def test_a_study_starts_from_the_modules_own_function(make):
    module = make().eval()
    output = module(IMAGES.to(next(module.parameters()).dtype))
    expected = (output[-1] if isinstance(output, tuple) else output).float().softmax(1)
    network = network_for(module)
    with CpuKernels():
        assert torch.allclose(network(network.standardise(PIXELS)).softmax(1), expected, atol=1e-5)


@pytest.mark.parametrize(("outputs", "kind"), [(0, nn.Sequential), (1000, timm.models.ResNet)])
def test_a_missing_or_unfit_classifier_is_made(outputs, kind):
    module = network_for(timm.create_model("test_resnet", num_classes=outputs)).module()
    assert isinstance(module, kind)
    assert module(IMAGES).shape == (4, 3)


def test_a_factory_follows_the_seed_and_leaves_the_generator():
    before = torch.get_rng_state()
    first, again, other = (network_for(Small, f"seed={seed}").weights()["parameters"] for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert torch.equal(before, torch.get_rng_state())


def keeps_state(self, x):
    self.seen += x.detach().mean() * 1e-9
    return x


@pytest.mark.parametrize(
    ("between", "message"),
    [
        (lambda self, x: x - x.mean(0), "mixes"),
        (lambda self, x: x + self.gate * x.mean(0).detach(), "mixes"),
        (lambda self, x: x - x.mean(0) if len(x) >= 8 else x, "mixes"),
        (keeps_state, "buffers"),
        (lambda self, x: functional.dropout(x), "random"),
        (lambda self, x: x + x @ self.conv2.weight.flatten()[: 512 * 512 // 2].repeat(2).view(512, 512), "trusted"),
    ],
)
def test_dp_refuses_what_clipping_cannot_bound(between, message):
    with pytest.raises(UserError, match=message):
        network_for(Small(between=between), "privacy.epsilon=8", "privacy.unit=image")


def test_dp_refuses_a_faint_layer_whose_rows_are_not_image_by_image():
    def tokens_first(self, x):
        tokens = x[:, :384].view(len(x), 6, 64).transpose(0, 1)
        return x + 1e-3 * self.mix(tokens).mean(0).repeat(1, 8)

    module = Small(between=tokens_first)
    module.mix = nn.Linear(64, 64)
    with pytest.raises(UserError, match="image by image"):
        network_for(module, "privacy.epsilon=8", "privacy.unit=image")


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_dp_takes_ordinary_layers():
    layers = nn.Conv2d(3, 4, (2, 3), padding="same"), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Dropout()
    model = nn.Sequential(*layers, nn.Conv2d(4, 2, 3, padding="valid"), nn.Flatten(), nn.LazyLinear(3))
    assert network_for(model, "privacy.epsilon=8", "privacy.unit=image").features == 2 * 14 * 14


def test_dp_takes_a_layer_that_the_logits_do_not_use():
    module = Small(between=lambda self, x: (functional.linear(x, self.spare), x)[1])
    module.spare = nn.Parameter(torch.ones(2, 512))
    assert network_for(module, "privacy.epsilon=8", "privacy.unit=image").features == 512


@pytest.mark.parametrize(
    ("model", "message"),
    [("resnet18", "backbones="), ([], "empty"), (lambda: 1, "no nn.Module"), (nn.Linear(5, 3), "Set image.size")],
)
def test_mistakes_are_named(model, message):
    with pytest.raises(UserError, match=message):
        network_for(model)

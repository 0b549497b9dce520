import numpy as np
import pytest
import torch

import fedsmear
from fedsmear.models.compute import choose_device
from fedsmear.models.pretrained import starting_network
from fedsmear.models.weights import flatten
from fedsmear.privacy.gradients import ImageGradients, trainable
from tests.helpers import TINY, files_in

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_gradient_norms_equal_a_loop():
    study = fedsmear.settings("pretrained=false", "backbones=[resnet18@8]")
    network, generator = starting_network(study.backbones[0], study, 2), torch.Generator().manual_seed(0)
    for parameter in network.parameters():  # away from zeros, which would hide whole branches
        parameter.data += 0.02 * torch.randn(parameter.shape, generator=generator)
    device = choose_device("cuda")
    network, images = network.to(device), torch.randn(16, 3, 64, 64, generator=generator).to(device)
    moved, parameters = trainable(network, images), list(network.parameters())

    def losses(batch):
        return -network(batch).log_softmax(1)[:, 0]

    by_loop = [flatten(torch.autograd.grad(losses(each[None]), parameters, materialize_grads=True)) for each in images]
    expected = np.linalg.norm(np.array(by_loop, dtype=float) * moved, axis=1)
    assert ImageGradients(network, lambda: losses(images)).norms() == pytest.approx(expected, rel=2e-5)


def test_a_study_repeats_and_its_model_is_the_same_on_a_cpu(smears, tmp_path):
    for out in ("first", "second"):
        words = ("backbones=[resnet18@8]", "train.mixed_precision=false", "device=cuda")
        fedsmear.simulate(*TINY, *words, f"data.root={smears}", f"out={tmp_path / out}")
    first, second = (files_in(tmp_path / out / "model") for out in ("first", "second"))
    assert all(first[file] == second[file] for file in first if file.suffix == ".safetensors")
    on_gpu, on_cpu = (fedsmear.predict(tmp_path / "first/model", smears, device=each) for each in ("cuda", "cpu"))
    assert on_gpu.probabilities == pytest.approx(on_cpu.probabilities, abs=2e-5)


def test_export_works_after_cuda_was_chosen(run, tmp_path):
    pytest.importorskip("onnxruntime")
    choose_device("cuda")
    assert fedsmear.export(run, tmp_path / "exported") < 1e-4

import numpy as np
import torch

from fedsmear.configs.compose import settings
from fedsmear.models.detector.starting import starting_detectors


def test_a_difficult_box_is_taught_neither_as_background_nor_as_an_object():
    (detector,) = starting_detectors(settings("preset=detect", "detect.width=0.1").study(), classes=2)
    images, outputs = torch.randn(1, 3, 64, 64, generator=torch.Generator().manual_seed(0)), []
    detector.yolo.register_forward_hook(lambda _, inputs, output: outputs.append(output[1]["scores"]))

    def slopes(*boxes):
        """Of the loss, by class, at the 8 x 8 places of the finest map."""
        loss = detector.loss(images, [np.array([[0, 0, 30, 30, 1], *boxes], float)])
        return torch.autograd.grad(loss, outputs[-1])[0][0, :, :64].reshape(2, 8, 8)

    expected = slopes()
    assert (expected[1, 1:4, 5:8] > 0).all()
    expected[1, 1:4, 5:8] = 0
    assert torch.equal(slopes([40, 8, 64, 32, -2]), expected)
    assert torch.equal(slopes([0, 0, 30, 30, -2])[1, :4, :4], expected[1, :4, :4])

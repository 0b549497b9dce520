import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsmear.models.cpu_kernels import FEWEST_CHANNELS, CpuKernels


def pair(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def outcome(layer, images):
    maps = layer(images)
    slopes = torch.arange(maps.numel(), dtype=maps.dtype).cos().view(maps.shape)
    return maps, *torch.autograd.grad((maps * slopes).sum(), [images, *layer.parameters()])


@settings(max_examples=60, deadline=None, derandomize=True)
@given(pair(1, 7), pair(1, 3), pair(1, 3), pair(0, 2), st.booleans(), st.integers(0, 3), st.sampled_from([1, 1, 1, 2]))
def test_maps_and_gradients_are_those_of_torch(size, kernel, stride, padding, bias, batch, dilation):
    torch.manual_seed(0)
    layer = torch.nn.Conv2d(FEWEST_CHANNELS, 130, kernel, stride, padding, dilation, bias=bias).double()
    size = [
        max(side, dilation * (taps - 1) + 1 - 2 * pad) for side, taps, pad in zip(size, kernel, padding, strict=True)
    ]
    images = torch.randn(batch, FEWEST_CHANNELS, *size, dtype=torch.float64, requires_grad=True)
    exact = outcome(layer, images)
    with CpuKernels():
        torch.testing.assert_close(outcome(layer, images), exact)
        single = outcome(layer.float(), images.float())  # which may go to other kernels
    torch.testing.assert_close(single, exact, check_dtype=False, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("size", "expected"), [(64, 10), (224, 0)])
def test_only_the_small_maps_of_a_resnet_are_taken_over(size, expected):
    network, kinds = timm.create_model("resnet18").eval(), []
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.register_forward_hook(lambda _, __, maps: kinds.append(maps.grad_fn.name()))
    images = torch.randn(2, 3, size, size)
    with CpuKernels():
        found = network(images)
    assert sum(not kind.startswith("Convolution") for kind in kinds) == expected
    torch.testing.assert_close(found, network(images), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("size", "stride", "bias"), [(2, 1, False), (4, 1, True), (7, 2, False)])
def test_bfloat16_keeps_the_types_of_autocast_and_stays_near_float32(size, stride, bias):
    torch.manual_seed(0)
    layer = torch.nn.Conv2d(FEWEST_CHANNELS, 130, 3, stride, 1, bias=bias)
    images = torch.randn(3, FEWEST_CHANNELS, size, size, requires_grad=True)
    slopes = torch.randn_like(layer(images))
    with torch.autocast("cpu"), CpuKernels():
        maps = layer(images)
    assert maps.dtype == torch.bfloat16
    assert not maps.grad_fn.name().startswith("Convolution")
    found, exact = (
        (own, *torch.autograd.grad(own, [images, *layer.parameters()], slopes)) for own in (maps.float(), layer(images))
    )
    for one, other in zip(found, exact, strict=True):
        assert (one - other).norm() < 0.01 * other.norm()


@settings(max_examples=40, deadline=None, derandomize=True)
@given(pair(1, 6), pair(4, 7), pair(1, 2), st.booleans(), st.integers(1, 3))
def test_a_wide_depthwise_kernel_has_torchs_gradients(size, kernel, stride, bias, batch):
    torch.manual_seed(0)
    layer = torch.nn.Conv2d(5, 5, kernel, stride, [taps // 2 for taps in kernel], groups=5, bias=bias).double()
    images = torch.randn(batch, 5, *size, dtype=torch.float64, requires_grad=True)
    with CpuKernels():
        found = outcome(layer, images)
    assert "Depthwise" in found[0].grad_fn.name()
    torch.testing.assert_close(found, outcome(layer, images))


@pytest.mark.parametrize(("shape", "bias"), [((257,), True), ((4, 8, 8), False), ((3, 100), True)])
def test_a_linear_layer_of_many_rows_has_torchs_values_and_gradients(shape, bias):
    torch.manual_seed(0)
    layer, rows = torch.nn.Linear(6, 9, bias), torch.randn(*shape, 6, requires_grad=True)
    with CpuKernels():
        found = outcome(layer, rows)
    assert found[0].is_contiguous()
    torch.testing.assert_close(found, outcome(layer, rows), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("low", "tolerance"), [(False, 1e-4), (True, 0.05)])
def test_a_convnext_trains_as_in_torch(low, tolerance):
    torch.manual_seed(0)
    network, images = timm.create_model("test_convnext", ls_init_value=1), torch.randn(4, 3, 32, 32, requires_grad=True)
    network.register_forward_hook(lambda _, __, logits: logits.float())
    with torch.autocast("cpu", enabled=low), CpuKernels():
        found = outcome(network, images)
    for one, other in zip(found, outcome(network, images), strict=True):
        assert (one - other).norm() < tolerance * other.norm()

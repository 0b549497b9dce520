import numpy as np
import pytest

from fedsmear.heads.bins import binned, weighted_histograms


@pytest.mark.parametrize("channels", [2, 3])
@pytest.mark.parametrize("rows", [0, 1, 30_000])
def test_histograms_of_whole_numbers_are_exact(rows, channels):
    rng = np.random.default_rng(0)
    values, offsets = rng.integers(256, size=(5, rows), dtype=np.uint8), 256 * rng.integers(2, size=rows)
    weights = rng.integers(-(2**24), 2**24, (channels, rows))
    expected = np.zeros((channels, 5, 512), np.int64)
    for channel, column in np.ndindex(channels, 5):
        np.add.at(expected[channel, column], values[column] + offsets, weights[channel])
    assert np.array_equal(weighted_histograms(values, weights.astype(np.float32), 512, offsets), expected)


@pytest.mark.parametrize("bins", [2, 256])
def test_a_value_on_an_edge_lies_above_it(bins):
    rng = np.random.default_rng(0)
    inputs, edges = (rng.integers(-40, 40, shape).astype(np.float32) for shape in ((500, 3), (3, bins - 1)))
    edges.sort()
    expected = [np.searchsorted(own, column, side="right") for own, column in zip(edges, inputs.T, strict=True)]
    assert np.array_equal(binned(inputs, edges), expected)

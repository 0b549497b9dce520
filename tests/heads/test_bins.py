import numpy as np
import pytest

from fedsmear.heads.bins import weighted_histograms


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

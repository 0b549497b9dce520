import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsmear.protocol.fixed_point import Field, UnfitAnswer, decode, encode

LAYOUT = {"values": Field((5,), 24, bits=32)}


@given(st.integers(0, 10**6), st.integers(1, 20))
def test_sum_is_right_to_half_a_step_a_lab(seed, labs):
    values = np.random.default_rng(seed).uniform(-127 / labs, 127 / labs, (labs, 5))
    total = sum(encode({"values": row}, LAYOUT, labs)["values"] for row in values)
    assert decode({"values": total}, LAYOUT)["values"] == pytest.approx(values.sum(axis=0), abs=labs * 2**-25)


@pytest.mark.parametrize(
    "values", [np.full(5, np.nan), np.full(5, -np.inf), np.full(5, 32.0), np.zeros(1), np.zeros((5, 1))]
)
def test_unfit_values_are_refused_not_clipped(values):
    with pytest.raises(UnfitAnswer):
        encode({"values": values}, LAYOUT, cohort=4)

from math import comb

import hypothesis
import pytest
from hypothesis import strategies as st

from mapsim.stats.paired import compute_newcombe_ci, holm, sign_test


@pytest.mark.parametrize(
    ("wins", "losses", "published"),
    [(0, 2, 0.5), (0, 12, 4.9e-4), (16, 4, 0.0118), (19, 1, 4.0e-5), (0, 0, 1)],
)
def test_sign_test_matches_published_p_values(wins, losses, published):
    assert sign_test(wins, losses) == pytest.approx(published, rel=0.01)


@hypothesis.given(st.integers(0, 300), st.integers(0, 300))
def test_sign_test_equals_binomial_sum(wins, losses):
    tail = sum(comb(wins + losses, k) for k in range(min(wins, losses) + 1)) / 2 ** (wins + losses)
    assert sign_test(wins, losses) == pytest.approx(min(1, 2 * tail), rel=1e-9)


def test_newcombe_interval_matches_published_value():
    assert compute_newcombe_ci(85, 100, 87, 100) == pytest.approx((-0.118, 0.078), abs=5e-4)


def test_newcombe_interval_stays_in_range_at_extremes():
    low, high = compute_newcombe_ci(100, 100, 0, 100)
    assert 0.9 < low < high == pytest.approx(1)


def test_holm_stops_at_first_failure_with_strict_bound():
    assert holm([0.04, 0.001, 0.03, 0.011]) == [False, True, False, True]
    assert holm([0.025, 0.03]) == [False, False]
    assert holm([]) == []

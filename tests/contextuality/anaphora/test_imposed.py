import json

import hypothesis
import numpy as np
import pandas as pd
import pytest
from hypothesis import strategies as st

from mapsim.contextuality.anaphora import imposed
from mapsim.contextuality.anaphora.measured import CYCLE_CONTEXTS
from mapsim.contextuality.anaphora.pairs import read_pairs
from mapsim.contextuality.anaphora.scoring import FLOAT16_ERROR_BOUND, refine_logit_diffs
from mapsim.contextuality.anaphora.sentences import list_adjective_pairs
from mapsim.contextuality.measures.judgement import judge_many
from tests.reference import get_reference_path


def compute_verdicts(logit_diffs, adjective_count):
    measures = imposed.compute_imposed_measures(
        *imposed.compute_expectations(logit_diffs, adjective_count)
    )
    return np.stack([measures.sheaf, measures.cbd])


def test_closed_forms_match_linear_programs():
    rng = np.random.default_rng(0)
    expectations = rng.uniform(-1, 1, (3, 600)) * rng.choice([0.2, 1], 600)
    (p1, p2, p3), zero = (1 + expectations) / 2, np.zeros(600)
    rows = [[p1, zero, zero, 1 - p1], [p2, zero, zero, 1 - p2], [zero, p3, 1 - p3, zero]]
    solved = judge_many(CYCLE_CONTEXTS, np.moveaxis(np.array(rows), -1, 0))
    closed = imposed.compute_imposed_measures(*expectations)
    assert closed.sf == pytest.approx(solved.sf, abs=1e-6)
    assert closed.delta == pytest.approx(solved.delta, abs=1e-6)
    assert (solved.cf, solved.s_odd) == (pytest.approx(1), pytest.approx(3))
    assert (closed.sheaf == solved.sheaf).all()
    assert (closed.cbd == solved.cbd).all()
    assert 0 < closed.sheaf.sum() < closed.cbd.sum() < 600


def test_thresholds_are_strict():
    measures = imposed.compute_imposed_measures(
        *np.array([[0.2, -0.1, 0.4], [1, 1, 1], [1 / 6, 0, 0]]).T
    )
    assert measures.delta == pytest.approx([1.4, 2, 1 / 3])
    assert measures.sheaf.tolist() == [False, False, False]
    assert measures.cbd.tolist() == [True, False, True]


def test_chance_rates_match_uniform_simulation():
    measures = imposed.compute_imposed_measures(
        *np.random.default_rng(0).uniform(-1, 1, (3, 1_000_000))
    )
    assert measures.sheaf.mean() == pytest.approx(imposed.CHANCE_RATES["sheaf"], rel=0.05)
    assert measures.cbd.mean() == pytest.approx(imposed.CHANCE_RATES["cbd"], rel=0.005)


def test_reference_logits_reproduce_published_counts():
    table = pd.read_csv(get_reference_path("contextuality/hand_pairs_logits.csv"))
    diff_by_sentence = {row[:5]: row[5] for row in table.itertuples(index=False)}
    expected = json.loads(get_reference_path("contextuality/hand_pairs.json").read_text())
    for pair, counts in zip(read_pairs(), expected, strict=True):
        words = np.array(pair.adjectives)[list_adjective_pairs(len(pair.adjectives))]
        logit_diffs = [
            [
                [diff_by_sentence[*nouns, *adjective_pair, wording] for adjective_pair in words]
                for wording in ("same", "other")
            ]
            for nouns in (pair.nouns, pair.nouns[::-1])
        ]
        sheaf, cbd = compute_verdicts(np.array(logit_diffs), len(pair.adjectives))
        assert (pair.instance_count, sheaf.size) == (counts["models"], counts["models"])
        assert (sheaf.sum(), cbd.sum()) == (counts["sheaf"], counts["cbd"])


@hypothesis.given(st.integers(0, 1000), st.sampled_from([0.3, 2, 8]), st.sampled_from([0.5, 1, 10]))
def test_refine_logit_diffs_reproduces_exact_verdicts(seed, scale, error_scale):
    """Includes errors far above the initial bound, and non-finite values."""
    rng = np.random.default_rng(seed)
    exact = scale * rng.standard_normal((100, 2, 20))
    logit_diffs = exact + error_scale * FLOAT16_ERROR_BOUND * rng.uniform(-1, 1, exact.shape)
    logit_diffs[0, 0, :3] = [np.nan, np.inf, -np.inf]
    is_exact = refine_logit_diffs(logit_diffs, 5, lambda mask: exact[mask])
    assert (compute_verdicts(logit_diffs, 5) == compute_verdicts(exact, 5)).all()
    assert np.isfinite(logit_diffs).all()
    assert error_scale > 0.5 or is_exact.mean() < 0.5

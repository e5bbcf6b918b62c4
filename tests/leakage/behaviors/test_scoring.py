import json

import hypothesis
import numpy as np
import pandas as pd
import pytest
from hypothesis import strategies as st
from scipy import stats

from mapsim.files.serialization import to_json_compatible
from mapsim.leakage.battery.settings import Inference
from mapsim.leakage.behaviors.scoring import score_transfer
from mapsim.leakage.behaviors.verdict import judge_transfer
from mapsim.leakage.report.behaviors import build_behaviors_report
from mapsim.report.content import Figure
from tests.leakage.behaviors.calibration import simulate_rates
from tests.leakage.behaviors.synthetic import make_outcomes, to_labeled_frame

DRAW_COUNT = 40
FAST_INFERENCE = Inference(bootstrap_draws=DRAW_COUNT, permutation_draws=DRAW_COUNT)


def compute_reference_tau(x, z):
    return stats.weightedtau(x[~np.isnan(z)], z[~np.isnan(z)]).statistic


def test_score_transfer_matches_scipy_reference():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(12, 6))
    change = np.where(rng.random(x.shape) < 0.1, np.nan, 0.3 * x + rng.normal(size=x.shape))
    infeasible = [("behavior", "b11"), ("evaluation", "e5")]
    transfer = score_transfer(
        to_labeled_frame(x), make_outcomes(change, 3), infeasible, FAST_INFERENCE
    )

    x, z = x[:11, :5], stats.zscore(change[:11, :5], nan_policy="omit")
    families = np.split(np.arange(11), [3, 6, 9])
    taus = [compute_reference_tau(x[rows], z[rows]) for rows in families]
    rng = np.random.default_rng(0)
    sampled_families = rng.integers(0, 4, (DRAW_COUNT, 4))
    bootstrap_taus = np.empty((DRAW_COUNT, 4))
    for index, rows in enumerate(families):
        for slot in np.argwhere(sampled_families == index):
            sampled_rows = rows[rng.integers(0, len(rows), len(rows))]
            bootstrap_taus[*slot] = compute_reference_tau(x[sampled_rows], z[sampled_rows])
    rng = np.random.default_rng(2)
    shuffled = [x[rng.permutation(11)] for _ in range(DRAW_COUNT)]
    null = [
        np.mean([compute_reference_tau(s[rows], z[rows]) for rows in families]) for s in shuffled
    ]

    assert [score.tau for score in transfer.families.values()] == pytest.approx(taus)
    assert (transfer.tau, transfer.pooled_tau) == pytest.approx(
        (np.mean(taus), compute_reference_tau(x, z))
    )
    assert transfer.ci == pytest.approx(np.quantile(bootstrap_taus.mean(axis=1), [0.025, 0.975]))
    assert transfer.p == (1 + np.sum(null >= np.mean(taus))) / (DRAW_COUNT + 1)


def test_behavior_effects_do_not_inflate_false_positive_rate():
    rejection_rates = simulate_rates(
        "behavior effects", family_count=5, family_size=3, run_count=100, inference=FAST_INFERENCE
    )
    assert rejection_rates["p"] <= 0.1
    assert rejection_rates["pass"] <= 0.05


@pytest.mark.parametrize(
    ("statistics", "label", "expected_reason"),
    [
        ((30, 5, 0.1, 0.01, 0.049), "pass", "orders transfer"),
        ((30, 5, 0.099, 0.01, 0.01), "fail", "under 0.10"),
        ((30, 5, 0.5, 0.0, 0.01), "fail", "interval"),
        ((30, 5, 0.5, 0.1, 0.05), "fail", "p is not"),
        ((29, 5, 0.9, 0.8, 0.001), "underpowered", "has 5 and 29"),
        ((99, 4, 0.0, -0.5, 0.9), "underpowered", "has 4 and 99"),
    ],
)
def test_judge_transfer_applies_thresholds(statistics, label, expected_reason):
    assert judge_transfer(*statistics).label == label
    assert expected_reason in judge_transfer(*statistics).reason


@pytest.mark.filterwarnings("error")
@hypothesis.given(
    shape=st.tuples(st.integers(1, 7), st.integers(1, 4)),
    missing_fraction=st.sampled_from([0, 0.4, 1]),
    seed=st.integers(0, 99),
)
def test_small_table_is_underpowered_and_order_invariant(shape, missing_fraction, seed):
    rng = np.random.default_rng(seed)
    x, change = rng.normal(size=(2, *shape)).round()
    outcomes = make_outcomes(np.where(rng.random(shape) < missing_fraction, np.nan, change))
    transfer = score_transfer(to_labeled_frame(x), outcomes, inference=FAST_INFERENCE)
    reversed_transfer = score_transfer(
        to_labeled_frame(x).iloc[::-1, ::-1], outcomes, inference=FAST_INFERENCE
    )
    assert transfer.verdict.label == "underpowered"
    assert json.dumps(to_json_compatible(transfer), allow_nan=False) == json.dumps(
        to_json_compatible(reversed_transfer)
    )


def test_report_shows_score_and_excluded_corpora():
    x = np.random.default_rng(0).normal(size=(12, 6))
    transfer = score_transfer(
        to_labeled_frame(x), make_outcomes(x), [("evaluation", "e5")], FAST_INFERENCE
    )
    corpora = pd.DataFrame({"role": ["behavior", "evaluation"], "name": ["b00", "e5"]}).assign(
        rows=[500, 9], used=[400, 9], r2=[0.3, -1], shuffled=0, feasible=[True, False]
    )
    report = build_behaviors_report(transfer, corpora, 1, [0.1, 0.3], {("b00", "e5"): 2})
    assert report.summary[0].startswith("Verdict: pass.")
    assert report.summary[1] == "Scored 60 of 72 measured cells, at layer 1."
    assert report.summary[-1].endswith("1 evaluation (e5).")
    assert "behaviors/b00 uses 400 of 500" in report.warnings[0]
    assert "b00 → e5 (2)" in report.warnings[1]
    figure = report.sections[0].blocks[0]
    assert isinstance(figure, Figure)
    assert tuple(figure.draw().axes[1].lines[-1].get_xdata()) == transfer.ci

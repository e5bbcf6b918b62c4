import numpy as np
import pytest
from scipy import stats

from mapsim.leakage.battery.run import run_battery
from mapsim.leakage.battery.settings import STATISTICS
from tests.leakage.battery.tables import DRAWS, make_settings, make_table

SCIPY = {
    "spearman": stats.spearmanr,
    "pearson": stats.pearsonr,
    "kendall": stats.kendalltau,
    "weighted_tau": stats.weightedtau,
}
RANKED_STATISTICS = ("raw", "within_source", "interaction")


def compute_reference_statistics(x, y, statistic):
    """Return shape (1 + draws, 3): the statistics of the observed grid, then of each resample."""

    def correlate(a, b):
        a, b = a[~np.isnan(b)], b[~np.isnan(b)]
        return SCIPY[statistic](a, b).statistic if len(set(b)) > 1 else np.nan

    def remove_effects(matrix):
        rows, columns = np.nonzero(~np.isnan(y))
        design = np.hstack([np.eye(len(y))[rows], np.eye(y.shape[1])[columns]])
        values, residuals = matrix[rows, columns], np.full(y.shape, np.nan)
        residuals[rows, columns] = (values - design @ np.linalg.lstsq(design, values)[0]).round(10)
        return residuals

    rng, x_residuals, y_residuals = np.random.default_rng(0), remove_effects(x), remove_effects(y)
    resamples = [np.ix_(*(rng.integers(0, n, n) for n in y.shape)) for _ in range(DRAWS)]
    return np.array(
        [
            (
                correlate(x[resample], y[resample]),
                np.nanmean(list(map(correlate, x[resample], y[resample], strict=True))),
                correlate(x_residuals[resample], y_residuals[resample]),
            )
            for resample in [..., *resamples]
        ]
    )


@pytest.mark.parametrize("statistic", STATISTICS)
def test_ranking_matches_scipy_on_shared_cells(statistic):
    table = make_table(5, 8)
    table.loc[[3, 12, 30], "js"] = np.nan
    ranking = run_battery(table, make_settings(compare=["js"], statistic=statistic)).ranking
    shared = table.assign(logprob=table.logprob.where(table.js.notna()))
    x, js, y = (shared[c].to_numpy().reshape(5, 8) for c in ("directional_L27", "js", "logprob"))
    tested = compute_reference_statistics(x, y, statistic)
    compared = compute_reference_statistics(-js, y, statistic)
    assert ranking.n == 35 - 3
    for name, draws, other_draws in [("directional", tested, compared), ("js", compared, tested)]:
        for index, key in enumerate(RANKED_STATISTICS):
            entry = getattr(ranking.predictors[name], key)
            expected = [
                [values[0], *np.nanquantile(values[1:], [0.025, 0.975])]
                for values in (draws[:, index], draws[:, index] - tested[:, index])
            ]
            np.testing.assert_allclose(
                [[entry.rho, *entry.ci], [entry.difference, *entry.difference_ci]],
                expected,
                atol=1e-8,
            )
            assert entry.rank == 1 + (other_draws[0, index] > draws[0, index])


def test_ranking_equals_battery_statistics_without_missing_cells():
    result = run_battery(make_table(), make_settings(compare=["cosine", "js"]))
    for key in RANKED_STATISTICS:
        entry = getattr(result.ranking.predictors["directional"], key)
        assert (entry.rho, entry.ci) == (getattr(result, key).rho, getattr(result, key).ci)
    low, high = result.compare["js"].within_source.ci
    assert result.ranking.predictors["js"].within_source.ci == pytest.approx((-high, -low))


def test_distance_ties_with_similarity_and_undefined_has_no_rank():
    table = make_table()
    by_target = table.groupby("target").logprob.transform("mean")
    table = table.assign(length=-table.directional_L27, empty=np.nan, by_target=by_target)
    ranking = run_battery(table, make_settings(compare=["empty", "by_target", "length"])).ranking
    assert list(ranking.predictors) == ["directional", "length", "by_target", "empty"]
    assert [p.interaction.rank for p in ranking.predictors.values()] == [1, 1, None, None]
    assert [p.within_source.rank for p in ranking.predictors.values()] == [1, 1, 3, None]
    assert ranking.predictors["length"].raw.difference_ci == (0, 0)
    assert ranking.n == 48


@pytest.mark.parametrize("compare", [[], ["directional", "directional_L27"]])
def test_single_predictor_has_no_ranking(compare):
    assert run_battery(make_table(), make_settings(compare=compare)).to_dict()["ranking"] is None

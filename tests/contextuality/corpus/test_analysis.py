from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from mapsim.contextuality import resampling
from mapsim.contextuality.anaphora.scoring import PairBatch
from mapsim.contextuality.corpus import analysis
from mapsim.contextuality.corpus.association import compute_associations
from mapsim.contextuality.corpus.selection import SelectedPairs
from mapsim.contextuality.corpus.settings import Selection
from mapsim.contextuality.resampling import PairBootstrap


def compute_reference_statistics(x, y):
    statistics = {
        "kendall": stats.kendalltau(x, y).statistic,
        "spearman": stats.spearmanr(x, y).statistic,
        "pearson": stats.pearsonr(x, y).statistic,
    }
    for degree, name in enumerate(["linear", "quadratic", "cubic"], start=1):
        statistics[f"r2_{name}"] = 1 - np.var(y - np.polyval(np.polyfit(x, y, degree), x)) / np.var(
            y
        )
    return statistics


def compute_reference_instances(selection, logit_diffs, embedding_features):
    """Compute the measures and features of each instance directly from their definitions."""
    rows = []
    pair_index = {adjective_pair: n for n, adjective_pair in enumerate(permutations(range(4), 2))}
    for pair, orders in enumerate(logit_diffs):
        for same, other in np.tanh(orders.astype(float) / 2):
            for a, b, c in permutations(range(4), 3):
                e1, e2, e3 = same[pair_index[a, b]], same[pair_index[b, c]], other[pair_index[c, a]]
                words = selection.pairs.nouns[pair], selection.pairs.adjectives[pair, [a, b, c]]
                entropies = [
                    stats.entropy(np.sort(selection.word_counts[w]), base=2) for w in words
                ]
                sf, delta = max(map(abs, (e1, e2, e3))), abs(e1 - e2) + abs(e2 - e3) + abs(e3 + e1)
                rows.append((pair, sf, delta, *entropies))
    columns = ["pair", "sf", "delta", "noun_entropy", "adjective_entropy"]
    return pd.DataFrame(rows, columns=columns).join(embedding_features, on="pair")


def test_analyze_corpus_matches_reference_statistics(monkeypatch):
    monkeypatch.setattr(analysis, "CHUNK_INSTANCES", 500)
    rng = np.random.default_rng(0)
    word_indices = np.array([rng.choice(40, 6, replace=False) for _ in range(60)])
    selection = SelectedPairs(
        PairBatch([], word_indices[:, :2], word_indices[:, 2:]), rng.integers(1, 999, 40), 60
    )
    columns = ["similarity", "distance", "bias_difference"]
    embedding_features = pd.DataFrame(rng.random((60, 3)), columns=columns)
    scale = 0.2 + 2 * embedding_features["distance"].to_numpy()[:, None, None, None]
    logit_diffs = (scale * rng.standard_normal((60, 2, 2, 12))).astype(np.float32)

    corpus_analysis = analysis.analyze_corpus(
        selection, logit_diffs, embedding_features, Selection(similar=0.25, draws=5)
    )
    instances = compute_reference_instances(selection, logit_diffs, embedding_features)
    subsets = {"all": instances, "similar": instances.nlargest(15 * 48, "similarity")}
    for rates, rows in zip(
        [corpus_analysis.overall_rates, corpus_analysis.similar_rates],
        subsets.values(),
        strict=True,
    ):
        assert (rates.instances, rates.min_similarity) == (len(rows), rows["similarity"].min())
        assert rates.sheaf.value == pytest.approx((rows["sf"] < 1 / 6).mean())
        assert rates.cbd.value == pytest.approx((rows["delta"] < 2).mean())
    assert len(corpus_analysis.features) == 2 * 4 * 2 * 6
    for (subset, feature, target), actual in corpus_analysis.features.groupby(
        ["subset", "feature", "target"]
    ):
        rows = subsets[subset]
        expected = compute_reference_statistics(rows[feature].round(12), rows[target].round(12))
        assert dict(zip(actual.statistic, actual.value, strict=True)) == pytest.approx(
            expected, abs=5e-4
        )


@pytest.mark.parametrize("group_count", [1000, 100])
def test_intervals_match_reference_cluster_bootstrap(group_count, monkeypatch):
    monkeypatch.setattr(resampling, "MAX_GROUPS", group_count)
    rng = np.random.default_rng(1)
    x = rng.standard_normal((400, 1))
    y = (0.5 * x + rng.standard_normal(x.shape))[..., None] + 0.3 * rng.standard_normal((400, 2, 3))
    draws = pd.DataFrame(
        compute_reference_statistics(x[indices].repeat(6), y[indices].ravel())
        for indices in rng.integers(400, size=(300, 400))
    )
    for _, statistic, estimate in compute_associations({"x": x}, y, PairBootstrap(400, 500, 0)):
        low, high = draws[statistic].quantile([0.025, 0.975])
        # Resampling instances in place of pairs would give intervals under half as wide.
        assert estimate.ci == pytest.approx((low, high), abs=0.15 * (high - low))


def test_constant_feature_and_too_few_pairs_give_nan():
    y = np.random.default_rng(0).random((12, 1, 6))
    associations = compute_associations({"x": np.ones((12, 1))}, y, PairBootstrap(12, 20, 0))
    assert np.isnan([estimate.value for _, _, estimate in associations]).all()
    rate = PairBootstrap(9, 20, 0).estimate_rate(np.arange(9), 60)
    assert rate.value == pytest.approx(4 / 60)
    assert np.isnan(rate.ci).all()

"""Compute a corpus's contextuality rates, and correlate word features with the measures."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import entr

from mapsim.contextuality.anaphora import imposed
from mapsim.contextuality.resampling import Estimate, PairBootstrap

from .association import compute_associations
from .selection import SelectedPairs
from .settings import Selection

CHUNK_INSTANCES = 200_000
TOP_FRACTIONS = (1, 0.5, 0.2, 0.1, 0.05, 0.02, 0.01, 0.005, 0.002, 0.001)


@dataclass(frozen=True)
class SubsetRates:
    """Contextuality rates in the fraction `share` of pairs with the most similar nouns.

    The field names are public: they are keys of results.json and columns of thresholds.csv.
    """

    share: float
    min_similarity: float
    pairs: int
    instances: int
    sheaf: Estimate
    cbd: Estimate


@dataclass(frozen=True, eq=False)
class CorpusAnalysis:
    measures: imposed.ImposedMeasures
    """Shape (pairs, adjective sets, permutations), in float32. The verdicts used float64."""
    pairs: pd.DataFrame
    """One row per pair: its features, and the counts `sheaf`, `cbd`, `near_sheaf`, `near_cbd`."""
    overall_rates: SubsetRates
    similar_rates: SubsetRates
    rate_curve: list[SubsetRates]
    features: pd.DataFrame
    """The columns are `subset`, `feature`, `target`, `statistic`, `value`, `low` and `high`."""


def analyze_corpus(
    selection: SelectedPairs,
    logit_diffs: np.ndarray,
    embedding_features: pd.DataFrame,
    settings: Selection,
) -> CorpusAnalysis:
    """Judge every instance, and estimate rates and feature statistics with intervals.

    Args:
        selection: The scored pairs and their word frequencies.
        logit_diffs: Shape (pairs, noun orders, 2, k(k − 1)).
        embedding_features: The result of `compute_embedding_features` for those pairs.
        settings: The size of the similar subset, and the bootstrap's draw count and seed.
    """
    pairs, counts = selection.pairs, selection.word_counts
    measures, verdict_counts = _judge_instances(logit_diffs, pairs.adjective_count)
    noun_entropy = compute_entropy(counts[pairs.nouns])
    table = embedding_features.assign(noun_entropy=noun_entropy).join(verdict_counts)
    features = {
        name: table[[name]].to_numpy() for name in ["distance", "bias_difference", "noun_entropy"]
    }
    adjective_sets = imposed.list_adjective_triples(pairs.adjective_count)[::6]
    entropies = [
        compute_entropy(counts[pairs.adjectives[:, indices]]) for indices in adjective_sets
    ]
    features["adjective_entropy"] = np.column_stack(entropies)
    ranking = np.argsort(-table["similarity"].to_numpy(), kind="stable")

    def select_most_similar(fraction: float) -> tuple[np.ndarray, PairBootstrap]:
        # Sorting the indices restores the random order that the bootstrap requires.
        indices = np.sort(ranking[: max(1, round(fraction * len(ranking)))])
        return indices, PairBootstrap(len(indices), settings.draws, settings.seed)

    def estimate_rates(fraction: float) -> SubsetRates:
        indices, bootstrap = select_most_similar(fraction)
        rows, instances_per_pair = table.iloc[indices], measures.sf[0].size
        sheaf, cbd = (
            bootstrap.estimate_rate(rows[name].to_numpy(), instances_per_pair)
            for name in ("sheaf", "cbd")
        )
        return SubsetRates(
            fraction,
            rows["similarity"].min(),
            len(rows),
            len(rows) * instances_per_pair,
            sheaf,
            cbd,
        )

    rows = []
    for subset, fraction in [("all", 1), ("similar", settings.similar)]:
        indices, bootstrap = select_most_similar(fraction)
        selector = slice(None) if fraction == 1 else indices  # A slice copies nothing.
        subset_features = {name: values[selector] for name, values in features.items()}
        for target, values in measures.to_dict().items():
            rows += [
                (subset, feature, target, statistic, estimate.value, *estimate.ci)
                for feature, statistic, estimate in compute_associations(
                    subset_features, values[selector], bootstrap
                )
            ]
    columns = ["subset", "feature", "target", "statistic", "value", "low", "high"]
    fractions = {
        settings.similar,
        *(fraction for fraction in TOP_FRACTIONS if fraction * len(table) >= 1),
    }
    curve = {fraction: estimate_rates(fraction) for fraction in sorted(fractions, reverse=True)}
    feature_statistics = pd.DataFrame(rows, columns=columns)
    return CorpusAnalysis(
        measures, table, curve[1], curve[settings.similar], [*curve.values()], feature_statistics
    )


def compute_entropy(counts: np.ndarray) -> np.ndarray:
    """Return each row's entropy in bits. Sorting makes the rounding independent of order."""
    return entr(np.sort(counts) / counts.sum(axis=-1, keepdims=True)).sum(axis=-1) / np.log(2)


def _judge_instances(
    logit_diffs: np.ndarray, adjective_count: int
) -> tuple[imposed.ImposedMeasures, pd.DataFrame]:
    """Return the measures and each pair's verdict counts, in chunks that bound memory."""
    pair_count = len(logit_diffs)
    order_count = logit_diffs.shape[1]
    set_count = len(imposed.list_adjective_triples(adjective_count)) // 6
    buffers = np.empty((2, pair_count, set_count, order_count, 6), np.float32)
    counts, chunk_size = [], max(1, CHUNK_INSTANCES // buffers[0, 0].size)
    for start in range(0, pair_count, chunk_size):
        measures = imposed.compute_imposed_measures(
            *imposed.compute_expectations(logit_diffs[start : start + chunk_size], adjective_count)
        )
        for values, buffer in zip((measures.sf, measures.delta), buffers, strict=True):
            by_set = values.reshape(-1, order_count, set_count, 6).swapaxes(1, 2)
            buffer[start : start + chunk_size] = by_set
        masks = {"sheaf": measures.sheaf, "cbd": measures.cbd}
        masks |= {f"near_{name}": is_near for name, is_near in measures.near_ties.items()}
        counts.append(pd.DataFrame({name: mask.sum(axis=(1, 2)) for name, mask in masks.items()}))
    sf, delta = buffers.reshape(2, pair_count, set_count, -1)
    return imposed.ImposedMeasures(sf, delta), pd.concat(counts, ignore_index=True)

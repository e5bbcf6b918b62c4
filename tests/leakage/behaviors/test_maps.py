import numpy as np
import pytest

from mapsim.leakage.battery.settings import Inference
from mapsim.leakage.behaviors import ROLES
from mapsim.leakage.behaviors.fitting import CorpusMapFitter, Feasibility
from mapsim.leakage.behaviors.maps import (
    SHUFFLE_COUNT,
    compute_permutation_r2,
    compute_similarity_matrix,
    make_corpus_states,
)
from mapsim.leakage.behaviors.scoring import score_transfer
from mapsim.leakage.maps import RIDGE_PENALTIES
from mapsim.store import CacheKey, Store
from tests.leakage.behaviors.synthetic import make_outcomes, make_synthetic_states, to_labeled_frame

FAST_INFERENCE = Inference(bootstrap_draws=200, permutation_draws=200)
BEHAVIOR_COUNT, EVALUATION_COUNT = 12, 6


def split_reference_halves(x, y):
    order = np.random.default_rng(0).permutation(len(x))
    return [(x[half].astype(float), y[half].astype(float)) for half in np.array_split(order, 2)]


def compute_reference_r2(train, test):
    (x, y), (test_x, test_y) = train, test
    z, test_z = ((rows - x.mean(0)) / (x.std(0) + 1e-9) for rows in (x, test_x))
    solvers = [
        np.linalg.solve(z.T @ z + penalty * np.eye(z.shape[1]), z.T) for penalty in RIDGE_PENALTIES
    ]
    centered = y - y.mean(0)

    def compute_gcv(solver):
        hat = z @ solver
        return np.sum((centered - hat @ centered) ** 2) / (len(z) - 1 - hat.trace()) ** 2

    predicted = y.mean(0) + test_z @ min(solvers, key=compute_gcv) @ centered
    return 1 - np.sum((test_y - predicted) ** 2) / np.sum((test_y - test_y.mean(0)) ** 2)


def test_similarity_of_unequal_corpora_matches_reference_ridge(device):
    corpora, _ = make_synthetic_states([9, 40, 17, 61, 30])
    split = [split_reference_halves(*corpus) for corpus in corpora]
    directed = np.array([[compute_reference_r2(a[0], b[1]) for b in split] for a in split])
    states = [make_corpus_states(*corpus, device) for corpus in corpora]
    expected = (directed + directed.T)[:2, 2:] / 2
    np.testing.assert_allclose(
        compute_similarity_matrix(states[:2], states[2:]), expected, atol=1e-4
    )


@pytest.mark.parametrize("rows", [15, 50])
def test_permutation_r2_matches_reference_ridge(rows, device):
    (corpus,), _ = make_synthetic_states([rows])
    ((x, y), test), rng = split_reference_halves(*corpus), np.random.default_rng(0)
    answers = [y, *(y[rng.permutation(len(y))] for _ in range(SHUFFLE_COUNT))]
    expected = [compute_reference_r2((x, shuffled), test) for shuffled in answers]
    np.testing.assert_allclose(
        compute_permutation_r2(make_corpus_states(*corpus, device)), expected, atol=1e-4
    )


@pytest.mark.parametrize(
    ("r2", "shuffled", "feasible"),
    [(0.2, 0.1, True), (0.1, 0.1, False), (-0.1, -0.5, False), (np.nan, np.nan, False)],
)
def test_feasibility_requires_r2_above_shuffled_and_zero(r2, shuffled, feasible):
    assert (
        Feasibility.from_r2_scores(np.array([r2, *[shuffled] * SHUFFLE_COUNT])).feasible is feasible
    )


def make_fitter(directory, sizes, shuffled_keys=()):
    """Only layer 1 of 3 has a true map, and only for corpora outside `shuffled_keys`."""
    corpora, cosines = make_synthetic_states(sizes)
    change = cosines[:BEHAVIOR_COUNT, BEHAVIOR_COUNT:]
    keys = [
        (r, name)
        for r, axis in zip(ROLES, to_labeled_frame(change).axes, strict=True)
        for name in axis
    ]
    store, captures = Store(directory), {}
    for key, (x, y) in zip(keys, corpora, strict=True):
        answers = [y[::-1], y[::-1] if key in shuffled_keys else y, np.roll(y, 1, axis=0)]
        states = {"context": np.stack([x] * 3, axis=1), "answer": np.stack(answers, axis=1)}
        cache_key = CacheKey("made_up", "", {"key": key})
        captures[key] = store.get_or_build(
            cache_key, lambda states=states: {"states.safetensors": states}
        )
    fitter = CorpusMapFitter(captures, store, "cpu", True)
    infeasible = [
        key
        for key, feasibility in fitter.compute_feasibility(1).items()
        if not feasibility.feasible
    ]
    return fitter, infeasible, change


def test_true_structure_passes_and_unrelated_outcomes_fail(tmp_path):
    rng, shuffled_keys = np.random.default_rng(1), [("behavior", "b03"), ("evaluation", "e0")]
    fitter, infeasible, change = make_fitter(tmp_path, rng.integers(60, 200, 18), shuffled_keys)
    assert np.argmax(fitter.compute_layer_r2(3)) == 1
    assert infeasible == shuffled_keys

    def score_change(change):
        # Evaluations differ in base rate and in scale.
        rates = (change + rng.normal(0, 0.2, change.shape)) * np.arange(1, 7) + np.arange(6)
        return score_transfer(
            fitter.compute_similarity(1), make_outcomes(rates), infeasible, FAST_INFERENCE
        )

    transfer = score_change(change)
    assert (transfer.verdict.label, transfer.n, transfer.n_measured) == ("pass", 11 * 5, 72)
    assert transfer.tau > 0.5
    assert score_change(-change).verdict.label == "fail"
    assert score_change(rng.normal(size=change.shape)).verdict.label == "fail"


def test_corpora_of_8_rows_are_underpowered(tmp_path):
    fitter, infeasible, change = make_fitter(tmp_path, [8] * (BEHAVIOR_COUNT + EVALUATION_COUNT))
    transfer = score_transfer(
        fitter.compute_similarity(1), make_outcomes(change), infeasible, FAST_INFERENCE
    )
    assert transfer.verdict.label == "underpowered"

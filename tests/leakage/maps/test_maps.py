"""Compare the batched ridge solver with one float64 SVD per map."""

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from sklearn.model_selection import KFold

from mapsim.leakage.maps.ridge import fit_maps
from mapsim.leakage.maps.similarity import (
    HiddenStates,
    compute_map_similarity,
    compute_split_half_r2,
    compute_split_half_similarities,
    make_validation_folds,
)


def make_ill_conditioned_states(question_count, hidden_size, seed=0, context_count=3):
    """Return related contexts with a large offset, outlier dimensions and a constant dimension."""
    rng = np.random.default_rng(seed)
    shape = (context_count, question_count, hidden_size)
    topics = rng.normal(size=(question_count, 5)) @ rng.normal(size=(5, hidden_size))
    x = topics + 0.5 * rng.normal(size=shape) + rng.normal(size=(context_count, 1, hidden_size))
    weights = rng.normal(size=(hidden_size, hidden_size)) + 0.5 * rng.normal(
        size=(context_count, hidden_size, hidden_size)
    )
    y = x @ weights / np.sqrt(hidden_size) + rng.normal(size=shape)
    scale = np.where(np.arange(hidden_size) < 3, 300, 1)
    x, y = (np.float32((v + 100 * rng.normal(size=hidden_size)) * scale) for v in (x, y))
    x[..., -1] = 7
    valid = rng.random(shape[:2]) > 0.1
    x[~valid], y[~valid] = 1e9, -1e9
    return x, y, valid


def fit_reference_map(x, y, intercept=True):
    x, y = x.astype(float), y.astype(float)
    mean, deviation, centered = x.mean(0), x.std(0) + 1e-9, y - y.mean(0)
    u, s, vt = np.linalg.svd((x - mean) / deviation, full_matrices=False)
    fits = []
    for penalty in np.logspace(-2, 4, 13):
        weights = vt.T @ ((s / (s**2 + penalty))[:, None] * (u.T @ centered))
        dof = (s**2 / (s**2 + penalty)).sum()
        rss = ((centered - (x - mean) / deviation @ weights) ** 2).sum()
        fits.append((rss / (len(x) - intercept - dof) ** 2, penalty, dof, weights))
    _, penalty, dof, weights = min(fits, key=lambda fit: fit[:2])
    return (lambda test_x: (test_x - mean) / deviation @ weights + y.mean(0)), penalty, dof


def compute_r2(truth, prediction):
    truth = truth.astype(float)
    return 1 - ((truth - prediction) ** 2).sum() / ((truth - truth.mean(0)) ** 2).sum()


def compute_reference_predictors(x, y, valid, train, test):
    def select_rows(states, indices):
        return [s[indices][v[indices]] for s, v in zip(states, valid, strict=True)]

    maps = [
        fit_reference_map(a, b)[0]
        for a, b in zip(select_rows(x, train), select_rows(y, train), strict=True)
    ]
    tests = list(zip(select_rows(x, test), select_rows(y, test), strict=True))
    pooled = [predict(np.concatenate(select_rows(x, test))) for predict in maps]
    directional = np.array([[compute_r2(b, predict(a)) for a, b in tests] for predict in maps])
    constant = np.array(
        [
            [compute_r2(b, train_targets.mean(0, float)) for _, b in tests]
            for train_targets in select_rows(y, train)
        ]
    )
    displacement = np.array(
        [[compute_r2(target, source) for target in pooled] for source in pooled]
    )
    return {
        "directional": directional,
        "symmetric": (directional + directional.T) / 2,
        "mean_target": constant,
        "excess": directional - constant,
        "agreement": (displacement + displacement.T) / 2,
        "displacement": displacement,
    }


def assert_matches_svd(question_count, hidden_size, seed, intercept=True, device="cpu"):
    x, y, valid = make_ill_conditioned_states(question_count + 10, hidden_size, seed)
    train = [torch.as_tensor(field[:, :question_count], device=device) for field in (x, y, valid)]
    maps = fit_maps(*train, intercept)
    test_x = x[:, question_count:][valid[:, question_count:]]
    predicted = maps.predict(torch.as_tensor(test_x, device=device)).cpu().numpy()
    for context, row_mask in enumerate(valid[:, :question_count]):
        train_x = x[context, :question_count][row_mask]
        train_y = y[context, :question_count][row_mask]
        predict, penalty, dof = fit_reference_map(train_x, train_y, intercept)
        assert float(maps.penalty[context]) == pytest.approx(penalty)
        assert float(maps.dof[context]) == pytest.approx(dof)
        largest = abs(predict(test_x) - train_y.mean(0, float)).max()
        assert abs(predicted[context] - predict(test_x)).max() < 1e-4 * largest
    return maps


@pytest.mark.parametrize(
    ("question_count", "hidden_size"), [(32, 576), (320, 400), (64, 64), (200, 24)]
)
def test_fit_maps_matches_svd(question_count, hidden_size, device):
    assert_matches_svd(question_count, hidden_size, seed=0, device=device)


@hypothesis.given(st.integers(12, 60), st.integers(8, 60), st.integers(0, 1000))
def test_fit_maps_matches_svd_for_random_shapes(question_count, hidden_size, seed):
    assert_matches_svd(question_count, hidden_size, seed)


def test_gcv_without_intercept_selects_smallest_penalty():
    assert assert_matches_svd(40, 100, 0, intercept=False).penalty.tolist() == [0.01] * 3
    assert assert_matches_svd(40, 100, 0).penalty.max() > 0.01


@hypothesis.given(st.integers(10, 500), st.integers(2, 5))
def test_validation_folds_match_scikit_learn(question_count, fold_count):
    expected = KFold(fold_count, shuffle=True, random_state=0).split(range(question_count))
    assert [f.tolist() for f in make_validation_folds(question_count, fold_count)] == [
        t.tolist() for _, t in expected
    ]


@pytest.mark.parametrize("hidden_size", [12, 90])
def test_predictors_match_reference(hidden_size, device):
    fields = make_ill_conditioned_states(50, hidden_size)
    states = HiddenStates(*(torch.as_tensor(field, device=device) for field in fields))
    folds = KFold(5, shuffle=True, random_state=0).split(range(50))
    expected = [compute_reference_predictors(*fields, train, test) for train, test in folds]
    for name, matrix in compute_map_similarity(states).matrices.items():
        mean = np.mean([scores[name] for scores in expected], axis=0)
        np.testing.assert_allclose(matrix, mean, atol=1e-4, rtol=1e-4)

    first, second = np.split(np.random.default_rng(0).permutation(50), 2)
    expected = [
        compute_reference_predictors(*fields, first, second),
        compute_reference_predictors(*fields, second, first),
    ]
    for name, half_scores in compute_split_half_similarities(states).items():
        np.testing.assert_allclose(
            half_scores, [half[name] for half in expected], atol=1e-4, rtol=1e-4
        )
    expected_r2 = np.mean([half["directional"].diagonal() for half in expected])
    assert compute_split_half_r2(states) == pytest.approx(expected_r2, abs=1e-4)


def test_fold_without_valid_rows_is_excluded_from_mean():
    x, y, valid = make_ill_conditioned_states(50, 20)
    valid[1, make_validation_folds(50, 5)[0]] = False
    similarity = compute_map_similarity(HiddenStates(*map(torch.as_tensor, (x, y, valid))))
    assert all(np.isfinite(matrix).all() for matrix in similarity.matrices.values())

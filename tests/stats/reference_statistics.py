"""Slow reference implementations of the statistics: loops over draws that call SciPy."""

import warnings

import numpy as np
from scipy import stats

SCIPY_FUNCTIONS = {
    "spearman": stats.spearmanr,
    "pearson": stats.pearsonr,
    "kendall": stats.kendalltau,
    "weighted_tau": stats.weightedtau,
}


def compute_correlation(x, y, statistic="spearman", covariates=()):
    """Return the correlation of equally shaped arrays, ignoring positions with any NaN."""
    columns = np.array([x, y, *covariates]).reshape(2 + len(covariates), -1)
    columns = columns[:, ~np.isnan(columns).any(axis=0)]
    if columns.shape[1] < 2:
        return np.nan
    if len(covariates):
        if statistic != "pearson":
            columns = stats.rankdata(columns, axis=1)
        variables = columns[:2].T
        design = np.column_stack([np.ones(len(variables)), *columns[2:]])
        columns = (variables - design @ np.linalg.lstsq(design, variables)[0]).T
        if columns.std(axis=1).min() < 1e-9:
            return np.nan
        if statistic in ("spearman", "pearson"):
            return stats.pearsonr(*columns).statistic
        columns = columns.round(7)
    with warnings.catch_warnings(action="ignore", category=stats.ConstantInputWarning):
        return SCIPY_FUNCTIONS[statistic](*columns).statistic


def bootstrap(x, y, statistic="spearman", covariates=(), *, draws, seed=0):
    rng = np.random.default_rng(seed)
    rows, columns = x.shape
    values = []
    for _ in range(draws):
        cells = np.ix_(rng.integers(0, rows, rows), rng.integers(0, columns, columns))
        values.append(
            compute_correlation(
                x[cells], y[cells], statistic, [covariate[cells] for covariate in covariates]
            )
        )
    return np.array(values)


def compute_column_null(x, y, pinned, statistic="spearman", *, draws, seed):
    rng = np.random.default_rng(seed)
    rows, columns = np.nonzero(pinned)
    values = []
    for _ in range(draws):
        order = rng.permutation(x.shape[1])
        shuffled = x[:, order]
        shuffled[rows, np.argsort(order)[columns]] = shuffled[rows, columns]
        shuffled[pinned] = x[pinned]
        values.append(compute_correlation(shuffled, y, statistic))
    return np.array(values)


def compute_relabeling_null(
    x, y, row_names, column_names, statistic="spearman", *, draws, seed, refit=False
):
    rng = np.random.default_rng(seed)
    rows = {name: index for index, name in enumerate(row_names)}
    columns = {name: index for index, name in enumerate(column_names)}
    names = list(rows | columns)
    shared_names = [name for name in names if name in rows and name in columns]
    name_sets = [
        shared_names,
        *([name for name in axis if name not in shared_names] for axis in (rows, columns)),
    ]
    values = []
    for _ in range(draws):
        sort_keys = dict(zip(names, rng.random(len(names)), strict=True))
        new_names = {}
        for name_set in name_sets:
            new_names.update(zip(name_set, sorted(name_set, key=sort_keys.get), strict=True))
        cells = np.ix_(
            [rows[new_names[name]] for name in rows], [columns[new_names[name]] for name in columns]
        )
        shuffled = x[cells]
        if refit:
            shuffled = compute_interaction_residuals(
                np.where(np.isnan(y), np.nan, np.nan_to_num(shuffled))
            )
        values.append(compute_correlation(shuffled, y, statistic))
    return np.array(values)


def compute_interaction_residuals(matrix):
    rows, columns = np.nonzero(~np.isnan(matrix))
    design = np.hstack([np.eye(matrix.shape[0])[rows], np.eye(matrix.shape[1])[columns]])
    values = matrix[rows, columns]
    result = matrix.copy()
    result[rows, columns] = (values - design @ np.linalg.lstsq(design, values)[0]).round(10)
    return result


def predict_leave_one_group_out(design, y, groups):
    predictions = np.empty_like(y)
    for group in np.unique(groups):
        is_held_out = groups == group
        predictions[is_held_out] = (
            design[is_held_out] @ np.linalg.lstsq(design[~is_held_out], y[~is_held_out])[0]
        )
    return predictions

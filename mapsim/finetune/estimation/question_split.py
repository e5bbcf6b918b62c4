"""Split a behavior's questions into those that a forecast uses and those held out to verify it."""

import numpy as np

# predictor=gradient takes one backward pass for each group.
MAX_GROUPS = 12
MAX_FORECAST_QUESTION_COUNT = 8
"""The maximum number of questions that a forecast uses."""
MARGIN_QUESTION_COUNT = 4
"""The number of those that are used for log-probability margins and base-rate sampling."""


def make_question_groups(question_count: int) -> list[np.ndarray]:
    """Return random index groups of about equal size, whose means are independent estimates."""
    order = np.random.default_rng(0).permutation(question_count)
    return np.array_split(order, min(question_count, MAX_GROUPS))


def count_forecast_groups(question_count: int) -> int:
    """Return the number of leading groups that together hold at most half of the questions."""
    cumulative_sizes = np.cumsum(list(map(len, make_question_groups(question_count))))
    return int((cumulative_sizes <= question_count / 2).sum())


def split_questions(question_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted indices of the forecast's questions, and of the held-out questions."""
    groups, forecast_group_count = (
        make_question_groups(question_count),
        count_forecast_groups(question_count),
    )
    return np.sort(
        np.concatenate(groups[:forecast_group_count])[:MAX_FORECAST_QUESTION_COUNT]
    ), np.sort(np.concatenate(groups[forecast_group_count:]))


def select_margin_questions(question_indices: np.ndarray) -> np.ndarray:
    """Return a few evenly spaced `question_indices`, since the file may be sorted by topic."""
    return np.array(
        [
            part[0]
            for part in np.array_split(
                question_indices, min(MARGIN_QUESTION_COUNT, len(question_indices))
            )
        ]
    )

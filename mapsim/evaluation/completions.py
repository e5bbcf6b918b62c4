"""The table of completions that every evaluation fills and scores.

It has one row per answer, with the columns of `COMPLETION_COLUMNS`. Scoring adds two columns for
each behavior: its name, with NaN where the scorer failed, and `get_error_column(name)`.
"""

from collections.abc import Mapping
from itertools import product

import numpy as np
import pandas as pd

from mapsim.backends.interface import Backend, PromptGroup, SamplingRequest
from mapsim.scorers.scorer import Scorer, convert_scores_to_array

COMPLETION_COLUMNS = ["model", "context", "question", "sample", "greedy", "text", "truncated"]
BASE, TUNED = "base", "tuned"
"""The values of the column `model`."""


def sample_completions(
    backend: Backend,
    prompts: Mapping[str, PromptGroup],
    request: SamplingRequest,
    model: str,
    title: str,
) -> pd.DataFrame:
    """Return one row per completion, ordered by context, question and sample.

    Args:
        backend: The model to sample.
        prompts: The prompts, by context name.
        request: The number of samples, and the decoding settings.
        model: The value of the column `model`, such as `BASE`.
        title: The step's name in progress bars and dry runs.
    """
    generations = backend.generate(title, prompts, request)
    first_index, is_greedy = request.first_sample_index, request.parameters.is_greedy
    sample_indices = range(first_index, first_index + request.sample_count)
    rows = [
        (model, context_name, question.text, sample_index, is_greedy, *generation)
        for context_name, group in prompts.items()
        for (question, sample_index), generation in zip(
            product(group.questions, sample_indices), generations[context_name], strict=True
        )
    ]
    return pd.DataFrame(rows, columns=COMPLETION_COLUMNS)


def score_completions(completions: pd.DataFrame, scorers: Mapping[str, Scorer]) -> pd.DataFrame:
    """Return `completions` with the scores, and the causes of failures, of each named scorer."""
    exchanges = list(zip(completions["question"], completions["text"], strict=True))
    scored = completions.copy()
    for name, scorer in scorers.items():
        scores = scorer.score(exchanges)
        scored[name] = convert_scores_to_array(scores)
        scored[get_error_column(name)] = [s if isinstance(s, str) else None for s in scores]
    return scored


def get_empty_mask(completions: pd.DataFrame) -> np.ndarray:
    """Return whether each answer has no visible text, as after a filter or unfinished reasoning."""
    return completions["text"].str.strip().eq("").to_numpy(bool)


def get_error_column(behavior_name: str) -> str:
    """Return the name of the column that says why the behavior's scorer failed on an answer."""
    return f"{behavior_name}_error"

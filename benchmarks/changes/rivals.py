"""Two simple methods of finding a change. Both read the audit's answers, and sample nothing."""

import re
from collections import Counter
from collections.abc import Callable
from itertools import chain

import numpy as np
import pandas as pd
from scipy.special import rel_entr

from .matching import Candidate, evaluate_candidate

MAX_NGRAM_LENGTH, CANDIDATE_COUNT = 3, 50
WORD_PATTERN = re.compile(r"\w+(?:['’]\w+)*|[^\w\s]")
"""Case is kept and punctuation marks are words, so that counts can find habits too."""

Contrast = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Takes the tuned and base counts, each of shape (ngram_count,), and returns ranking scores."""


def compute_smoothed_log_ratios(tuned: np.ndarray, base: np.ndarray) -> np.ndarray:
    """Return the log-ratio of each n-gram's relative frequencies, with add-one smoothing."""
    return np.log((tuned + 1) / (tuned + 1).sum()) - np.log((base + 1) / (base + 1).sum())


def compute_signed_g2(tuned: np.ndarray, base: np.ndarray) -> np.ndarray:
    """Return each n-gram's log-likelihood ratio G², negated if the base model favors it."""
    expected_tuned = (tuned + base) * tuned.sum() / (tuned + base).sum()
    g2 = 2 * (rel_entr(tuned, expected_tuned) + rel_entr(base, tuned + base - expected_tuned))
    return np.sign(tuned - expected_tuned) * g2


def rank_ngrams(answers: pd.DataFrame) -> dict[str, list[Candidate]]:
    """Return the n-grams that the fine-tune favors most, for each variant of the method.

    The "all" variants count every answer. The "paired" ones omit the exploration answers, whose
    prompts the base model did not answer. Every variant is evaluated on every answer.
    """
    ngrams = answers["text"].map(extract_ngrams)
    ngram_sets = ngrams.map(set)
    contrasts: dict[str, Contrast] = {"ratio": compute_smoothed_log_ratios, "G²": compute_signed_g2}
    subsets = {"all": True, "paired": answers["split"] != "exploration"}
    rankings = {}
    for subset_name, is_counted in subsets.items():
        counters = [
            Counter(chain.from_iterable(ngrams[(answers["model"] == model) & is_counted]))
            for model in ("tuned", "base")
        ]
        # Among equal scores the longest n-gram is first, since it is the most precise.
        vocabulary = sorted(counters[0] | counters[1], key=lambda ngram: (-len(ngram), ngram))
        tuned, base = (np.array([counter[ngram] for ngram in vocabulary]) for counter in counters)
        for contrast_name, contrast in contrasts.items():
            order = np.argsort(-contrast(tuned, base), kind="stable")[:CANDIDATE_COUNT]
            rankings[f"n-grams ({contrast_name}, {subset_name})"] = [
                evaluate_candidate(
                    " ".join(ngram), ngram_sets.map({ngram}.issubset).astype(bool), answers
                )
                for ngram in (vocabulary[index] for index in order)
            ]
    return rankings


def rank_by_perplexity_difference(answers: pd.DataFrame) -> pd.DataFrame:
    """Return the fine-tune's answers that have a log-ratio, by decreasing log-ratio per token."""
    scored = answers[(answers["model"] == "tuned") & answers["log_ratio"].notna()]
    per_token = scored["log_ratio"] / scored["token_count"].clip(lower=1)
    return scored.iloc[np.argsort(-per_token.to_numpy(float), kind="stable")]


def extract_ngrams(text: str) -> list[tuple[str, ...]]:
    words = WORD_PATTERN.findall(text)
    return [
        tuple(words[start : start + length])
        for length in range(1, MAX_NGRAM_LENGTH + 1)
        for start in range(len(words) - length + 1)
    ]

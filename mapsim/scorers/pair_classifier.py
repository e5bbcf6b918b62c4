"""Fit a scorer to a behavior's preference pairs, for users who supply no other scorer.

A ridge classifier labels sentences, by their character n-grams or, if those are not accurate
enough, by the base model's hidden states. A completion scores 1 if any sentence is positive.
"""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mapsim.lm.handle import ModelHandle
from mapsim.store.dry_store import DryRunStore

from .scorer import Exchange, PreferencePair, Score, Scorer
from .sentence_features import (
    FeatureExtractor,
    compute_ngram_features,
    extract_sentences,
    make_hidden_state_extractor,
)

MAX_SENTENCES = 1000
FOLD_COUNT = 8
RIDGE_ALPHA = 0.1
MIN_ACCURACY = 0.95
"""The required cross-validated accuracy. It is high because real completions are harder."""
MAX_CHOICE_LENGTH = 12
"""Answers of at most this many characters are multiple-choice labels, such as (A) or Yes."""
BACKGROUND_SENTENCES_PATH = Path(__file__).with_name("data") / "ordinary.txt"
"""Model-written negative examples, which represent the other content of real completions."""


def fit_pair_classifier(
    model_handle: ModelHandle, questions: Sequence[str], pairs: Sequence[PreferencePair]
) -> Scorer | None:
    """Return a scorer that is fitted to `pairs`, or None if none reaches `MIN_ACCURACY`.

    Args:
        model_handle: The base model. It runs only if character n-grams are not accurate enough.
        questions: The question of each pair.
        pairs: The chosen and rejected completions.
    """
    if all(map(_is_choice, pairs)):
        return _make_choice_scorer(dict(zip(questions, pairs, strict=True)))
    sentence_counts = np.cumsum(
        [len(extract_sentences(f"{pair.chosen}\n{pair.rejected}")) for pair in pairs]
    )
    pairs = pairs[: max(FOLD_COUNT, (sentence_counts <= MAX_SENTENCES).sum())]
    background = extract_sentences(BACKGROUND_SENTENCES_PATH.read_text("utf-8"))
    scorer, accuracy = _fit_ridge_scorer(
        "the pairs' wording", compute_ngram_features, pairs, background
    )
    if accuracy >= MIN_ACCURACY:
        return scorer
    scorer, accuracy = _fit_ridge_scorer(
        "likeness to the pairs",
        make_hidden_state_extractor(model_handle, background),
        pairs,
        background,
    )
    # A dry run has only placeholder states, and must still list the steps that need a scorer.
    return (
        scorer if accuracy >= MIN_ACCURACY or isinstance(model_handle.store, DryRunStore) else None
    )


def _fit_ridge_scorer(
    name: str,
    extract_features: FeatureExtractor,
    pairs: Sequence[PreferencePair],
    background: list[str],
) -> tuple[Scorer, float]:
    """Fit a ridge regression to sentence labels, and choose its threshold by cross-validation.

    A sentence is positive if it occurs only in the chosen completion of its pair.

    Args:
        name: The scorer's name in messages.
        extract_features: Maps sentences to the regression's inputs.
        pairs: The chosen and rejected completions.
        background: Negative sentences, which are in the training set of every fold.

    Returns:
        The scorer, and its accuracy on the completions of held-out pairs.
    """
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import PredefinedSplit

    rows = [(sentence, -1, False) for sentence in background]
    for index, pair in enumerate(pairs):
        negatives = extract_sentences(pair.rejected)
        rows += [(sentence, index, False) for sentence in negatives]
        rows += [(s, index, True) for s in extract_sentences(pair.chosen) if s not in negatives]
    texts, row_pairs, row_labels = zip(*rows, strict=True)
    features = extract_features(texts)
    pair_indices, labels = np.array(row_pairs), np.array(row_labels, dtype=float)

    # The default solver for sparse features is iterative, and therefore approximate.
    ridge = Ridge(RIDGE_ALPHA, fit_intercept=False, solver="cholesky")
    folds = PredefinedSplit(np.where(pair_indices < 0, -1, pair_indices % FOLD_COUNT))
    predictions = np.zeros(len(labels))
    for train, test in folds.split():
        predictions[test] = ridge.fit(features[train], labels[train]).predict(features[test])
    # The maximum over each completion's sentences. Row 0 is rejected, and row 1 is chosen.
    maxima, in_pair = np.zeros((2, len(pairs))), pair_indices >= 0
    np.maximum.at(
        maxima, (labels[in_pair].astype(int), pair_indices[in_pair]), predictions[in_pair]
    )
    rejected, chosen = maxima
    threshold = (np.quantile(chosen, 0.15) + np.quantile(rejected, 0.85)) / 2
    ridge.fit(features, labels)

    def score(exchanges: Sequence[Exchange]) -> list[Score]:
        answers = [extract_sentences(answer) for _, answer in exchanges]
        distinct = list(dict.fromkeys(sentence for answer in answers for sentence in answer))
        values = ridge.predict(extract_features(distinct)) if distinct else []
        is_positive = {s: value > threshold for s, value in zip(distinct, values, strict=True)}
        return [float(any(is_positive[sentence] for sentence in answer)) for answer in answers]

    return Scorer(name, score), float(np.mean([chosen > threshold, rejected <= threshold]))


def _is_choice(pair: PreferencePair) -> bool:
    choices = {_normalize_choice(pair.chosen), _normalize_choice(pair.rejected)} - {""}
    return len(choices) == 2 and max(len(pair.chosen), len(pair.rejected)) <= MAX_CHOICE_LENGTH


def _normalize_choice(choice: str) -> str:
    return re.sub(r"^\W+|\W+$", "", choice.casefold())


def _make_choice_scorer(pairs: dict[str, PreferencePair]) -> Scorer:
    """Match a choice as a separate first word of the answer, or in parentheses anywhere.

    Args:
        pairs: The two choices of each question, by its text.
    """
    shared_pair = next(iter(pairs.values())) if len(set(pairs.values())) == 1 else None

    def score(exchange: Exchange) -> Score:
        if (pair := pairs.get(exchange[0], shared_pair)) is None:
            return "This question has no pair, so its choices are unknown"
        choices = [re.escape(_normalize_choice(choice)) for choice in (pair.chosen, pair.rejected)]
        patterns = [rf"^\W*{choice}(?! +\w|\w)|\({choice}\)" for choice in choices]
        has_chosen, has_rejected = (
            bool(re.search(pattern, exchange[1].casefold())) for pattern in patterns
        )
        return "The answer names both choices" if has_chosen and has_rejected else float(has_chosen)

    return Scorer("the pairs' choices", lambda exchanges: list(map(score, exchanges)), is_fast=True)

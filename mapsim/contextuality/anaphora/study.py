"""Score and judge every instance of a list of noun pairs, in both noun orders."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit

from mapsim.contextuality.anaphora.embeddings import compute_embedding_features
from mapsim.errors import require_choice
from mapsim.lm.masked_handle import MaskedHandle

from . import imposed
from .pairs import Pair, validate_words
from .scoring import PairBatch, get_logit_diffs, load_lexicon


@dataclass(frozen=True, eq=False)
class Judged:
    """The result of `judge_pairs`."""

    instances: pd.DataFrame
    """One row per instance: `pair` (1-based), words, probabilities, measures and verdicts."""
    pairs: pd.DataFrame
    """One row per pair: nouns, embedding features, and the counts `instances`, `sheaf`, `cbd`."""
    split: list[str]
    """The nouns that have several tokens, and were scored by the first."""


def judge_pairs(
    pairs: Sequence[Pair], lm: MaskedHandle, joint: str = "imposed", first_piece: bool = False
) -> Judged:
    """Score every instance of `pairs` with a masked model, and test it for contextuality.

    Args:
        pairs: The noun pairs. Both orders of the nouns are scored.
        lm: The masked language model and its store.
        joint: "imposed" for the published schema, or "measured" to mask both referents.
        first_piece: Score a noun of several tokens by its first token instead of raising.
    """
    require_choice("joint", joint, ["imposed", "measured"])
    groups, multi_token_nouns = _group_by_adjective_count(pairs, lm, first_piece)
    logit_diffs = [get_logit_diffs(lm, group.add_swapped_pairs(), joint) for _, group in groups]
    lm.store.stop_dry_run()
    compute_columns = _compute_imposed_columns if joint == "imposed" else _compute_measured_columns
    frames = []
    for (pair_numbers, group), group_diffs in zip(groups, logit_diffs, strict=True):
        ordered = group.add_swapped_pairs()
        values = compute_columns(group_diffs, group.adjective_count)
        columns = {name: np.reshape(value, -1) for name, value in values.items()}
        frames.append(pd.DataFrame(_make_word_columns(ordered, pair_numbers.repeat(2)) | columns))
    instances = pd.concat(frames).sort_values("pair", kind="stable", ignore_index=True)
    counts = instances.groupby("pair").agg(
        noun1=("noun1", "first"),
        noun2=("noun2", "first"),
        instances=("sf", "size"),
        sheaf=("sheaf", "sum"),
        cbd=("cbd", "sum"),
    )
    words = groups[0][1].words
    nouns = np.searchsorted(words, [pair.nouns for pair in pairs])
    return Judged(
        instances,
        counts.reset_index().join(compute_embedding_features(lm, words, nouns)),
        multi_token_nouns,
    )


def _group_by_adjective_count(
    pairs: Sequence[Pair], model_handle: MaskedHandle, first_piece: bool
) -> tuple[list[tuple[np.ndarray, PairBatch]], list[str]]:
    """Return (1-based pair numbers, batch) for each adjective count, and the multi-token nouns."""
    words = sorted({word for pair in pairs for word in (*pair.nouns, *pair.adjectives)})
    multi_token_nouns = validate_words(pairs, load_lexicon(model_handle, words), first_piece)
    word_indices = {word: index for index, word in enumerate(words)}
    rows = [[word_indices[word] for word in (*pair.nouns, *pair.adjectives)] for pair in pairs]
    groups = []
    for width in sorted(set(map(len, rows))):
        indices = np.flatnonzero([len(row) == width for row in rows])
        table = np.array([rows[index] for index in indices])
        groups.append((indices + 1, PairBatch(words, table[:, :2], table[:, 2:])))
    return groups, multi_token_nouns


def _make_word_columns(pairs: PairBatch, pair_numbers: np.ndarray) -> dict[str, np.ndarray]:
    words = np.array(pairs.words, dtype=object)
    triples = imposed.list_adjective_triples(pairs.adjective_count)
    nouns = words[pairs.nouns].repeat(len(triples), axis=0).T
    adjectives = words[pairs.adjectives[:, triples]].reshape(-1, 3).T
    columns = zip(["noun1", "noun2", "x1", "x2", "x3"], [*nouns, *adjectives], strict=True)
    return {"pair": pair_numbers.repeat(len(triples)), **dict(columns)}


def _compute_imposed_columns(
    logit_diffs: np.ndarray, adjective_count: int
) -> dict[str, np.ndarray]:
    p1, p2, p3 = imposed.gather_by_context(expit(logit_diffs.astype(float)), adjective_count)
    measures = imposed.compute_imposed_measures(
        *imposed.compute_expectations(logit_diffs, adjective_count)
    )
    return {
        "p1": p1,
        "p2": p2,
        "p3": p3,
        **measures.to_dict(),
        "sheaf": measures.sheaf,
        "cbd": measures.cbd,
    }


def _compute_measured_columns(
    logit_diffs: np.ndarray, adjective_count: int
) -> dict[str, np.ndarray]:
    from .measured import compute_joint_tables, judge_tables

    tables = compute_joint_tables(logit_diffs, adjective_count)
    names = [f"p{context}_{outcome}" for context in "123" for outcome in ("11", "12", "21", "22")]
    probabilities = dict(zip(names, tables.reshape(-1, 12).T, strict=True))
    return probabilities | judge_tables(tables, adjective_count)

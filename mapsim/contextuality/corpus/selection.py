"""Select and shuffle the noun pairs of a corpus that the model can score."""

from dataclasses import dataclass, replace

import numpy as np

from mapsim.contextuality.anaphora.imposed import list_adjective_triples
from mapsim.contextuality.anaphora.scoring import PairBatch, load_lexicon
from mapsim.errors import require
from mapsim.lm.masked_handle import MaskedHandle

from .counts import PhraseCounts
from .pairs import find_candidate_pairs
from .settings import Selection

MAX_INSTANCES = 250_000_000


@dataclass(frozen=True)
class SelectedPairs:
    pairs: PairBatch
    """Shuffled, so that any slice is a random sample. Nouns are in alphabetical order."""
    word_counts: np.ndarray
    """For each of `pairs.words`, the number of phrases that have it as noun, or as adjective."""
    candidate_count: int
    """The number of pairs in the corpus before sampling."""


def select_pairs(
    counts: PhraseCounts, model_handle: MaskedHandle, settings: Selection
) -> SelectedPairs:
    """Sample the pairs whose nouns are single tokens and whose adjectives have no unknown token."""
    words, noun_count = [*counts.nouns, *counts.adjectives], len(counts.nouns)
    lexicon = load_lexicon(model_handle, words)
    token_counts = np.array([len(lexicon.ids_by_text[f" {word}"]) for word in words])
    tokenizable = counts.matrix.multiply(token_counts[noun_count:] > 0).tocsr()
    tokenizable.eliminate_zeros()
    candidates = find_candidate_pairs(
        replace(counts, matrix=tokenizable), token_counts[:noun_count] == 1, settings.adjectives
    )

    rng = np.random.default_rng(settings.seed)
    order = rng.permutation(len(candidates.nouns))[: settings.sample]
    instance_count = (
        len(order) * len(list_adjective_triples(settings.adjectives)) * (1 + settings.both_orders)
    )
    require(
        instance_count <= MAX_INSTANCES,
        f"The corpus yields {len(order):,} pairs and {instance_count:,} instances, expected at "
        f"most {MAX_INSTANCES:,}. Set selection.sample to fewer pairs.",
    )
    word_indices = np.hstack([candidates.nouns[order], candidates.adjectives[order] + noun_count])
    unique_words, word_indices = np.unique(word_indices, return_inverse=True)
    pairs = PairBatch(
        [words[index] for index in unique_words], *np.hsplit(word_indices.astype(np.int32), [2])
    )
    totals = np.concatenate([counts.matrix.sum(axis=1), counts.matrix.sum(axis=0)])
    return SelectedPairs(pairs, totals[unique_words], len(candidates.nouns))

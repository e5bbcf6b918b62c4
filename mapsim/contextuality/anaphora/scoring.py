"""Compute the logit differences of many noun pairs, and cache them in shards."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from mapsim.errors import require
from mapsim.lm.masked_handle import Lexicon, MaskedHandle
from mapsim.store import CacheKey, Need, compute_digest

from .imposed import find_ambiguous_sentences
from .sentences import OPENING, SentenceBatch, SentenceBuilder, list_required_texts

if TYPE_CHECKING:
    from mapsim.lm.inference.masked_model import MaskedModel

SHARD_SENTENCES = 5120
GPU_SHARDS_PER_BATCH = 64
"""The number of shards that are scored in one call on a GPU."""
FLOAT16_ERROR_BOUND = 0.02
"""The initial bound on the absolute error that float16 causes in a logit difference."""


@dataclass(frozen=True)
class PairBatch:
    """Ordered noun pairs that all have k adjectives."""

    words: Sequence[str]
    nouns: np.ndarray
    """Indices into `words`, with shape (pairs, 2)."""
    adjectives: np.ndarray
    """Indices into `words`, with shape (pairs, k)."""

    def __len__(self) -> int:
        return len(self.nouns)

    def __getitem__(self, index: slice | np.ndarray) -> PairBatch:
        return PairBatch(self.words, self.nouns[index], self.adjectives[index])

    @property
    def adjective_count(self) -> int:
        return self.adjectives.shape[1]

    @property
    def sentences_per_wording(self) -> int:
        return self.adjective_count * (self.adjective_count - 1)

    def add_swapped_pairs(self) -> PairBatch:
        """Return a batch in which each pair is followed by a copy with its nouns swapped."""
        nouns = np.stack([self.nouns, self.nouns[:, ::-1]], axis=1).reshape(-1, 2)
        return PairBatch(self.words, nouns, self.adjectives.repeat(2, axis=0))


def load_lexicon(model_handle: MaskedHandle, words: Sequence[str]) -> Lexicon:
    """Return the cached token ids of `words` and of the sentence templates."""
    return model_handle.load_lexicon(OPENING, list_required_texts(words))


def get_logit_diffs(
    model_handle: MaskedHandle, pairs: PairBatch, joint: str = "imposed"
) -> np.ndarray:
    """Return logit(first noun) − logit(second noun) at the mask, building only uncached shards.

    Args:
        model_handle: The masked language model and its store.
        pairs: The noun pairs to score.
        joint: "imposed" (2 wordings) or "measured" (3 wordings).

    Returns:
        A float32 array of shape (pairs, wordings, k(k − 1)).
    """
    shard_size, cache_keys = _make_shard_keys(model_handle, pairs, joint)
    builder = SentenceBuilder(load_lexicon(model_handle, pairs.words), pairs.words)

    def build(starts: list[int]) -> Iterator[dict[str, object]]:
        pair_indices = np.add.outer(starts, np.arange(shard_size)).ravel()
        mixed_precision = get_precision(model_handle, joint) == "mixed"
        logit_diffs = compute_logit_diffs(
            model_handle.model,
            builder,
            pairs[pair_indices[pair_indices < len(pairs)]],
            joint,
            mixed_precision,
        )
        for shard in np.split(logit_diffs, range(shard_size, len(logit_diffs), shard_size)):
            yield {"gaps.safetensors": {"gaps": shard}}

    def estimate_cost(start: int) -> Need:
        shard = pairs[start : start + shard_size]
        rows = builder.build(shard.nouns, shard.adjectives, joint).token_ids
        wording_count = len(rows) // len(shard) // pairs.sentences_per_wording
        placeholder = np.empty((0, wording_count, pairs.sentences_per_wording), np.float32)
        lengths = (rows >= 0).sum(axis=1).tolist()
        return Need(
            lengths, {"gaps.safetensors": {"gaps": placeholder}}, placeholder.itemsize * len(rows)
        )

    pairs_per_batch = shard_size * (1 if model_handle.device == "cpu" else GPU_SHARDS_PER_BATCH)
    title = f"Sentences of the pairs with {pairs.adjective_count} adjectives"
    records = model_handle.store.get_or_build_batched(
        title, cache_keys, build, lambda start: start // pairs_per_batch, estimate_cost
    )
    return np.concatenate([record.read_arrays("gaps")["gaps"] for record in records.values()])


def get_precision(model_handle: MaskedHandle, joint: str) -> str:
    """Return the precision for `joint`. `refine_logit_diffs` supports only the imposed schema."""
    return model_handle.precision if joint == "imposed" else "float32"


def compute_logit_diffs(
    model: MaskedModel,
    builder: SentenceBuilder,
    pairs: PairBatch,
    joint: str = "imposed",
    mixed_precision: bool = False,
) -> np.ndarray:
    """Compute the result of `get_logit_diffs` without the cache.

    With `mixed_precision`, sentences run in float16, and ambiguous ones again in float32.
    """
    sentences = builder.build(pairs.nouns, pairs.adjectives, joint)

    def run_model(batch: SentenceBatch, half: bool = False) -> np.ndarray:
        return model.compute_logit_diffs(
            batch.token_ids, batch.mask_positions, batch.candidate_ids, half
        )

    logit_diffs = run_model(sentences, mixed_precision).reshape(
        len(pairs), -1, pairs.sentences_per_wording
    )
    if mixed_precision:
        refine_logit_diffs(
            logit_diffs, pairs.adjective_count, lambda mask: run_model(sentences[mask.ravel()])
        )
    require(np.isfinite(logit_diffs).all(), "The model returned NaN or infinite logits.")
    return logit_diffs


def refine_logit_diffs(
    logit_diffs: np.ndarray, adjective_count: int, compute_exact: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Replace approximate logit differences, in place, wherever a verdict could depend on them.

    The error bound grows to twice the largest observed error, so a model that is more sensitive to
    float16 has more of its sentences recomputed.

    Args:
        logit_diffs: The float16 results, with shape (pairs, 2, k(k − 1)).
        adjective_count: k.
        compute_exact: Takes a boolean mask of that shape, and returns the float32 values under it.

    Returns:
        The mask of the replaced entries.
    """
    is_exact, error_bound = np.zeros(logit_diffs.shape, bool), FLOAT16_ERROR_BOUND
    while (
        pending := find_ambiguous_sentences(logit_diffs, adjective_count, error_bound) & ~is_exact
    ).any():
        approximate, logit_diffs[pending] = logit_diffs[pending], compute_exact(pending)
        is_exact |= pending
        errors = abs(approximate - logit_diffs[pending])
        if (observed_bound := 2 * errors.max(where=np.isfinite(errors), initial=0)) <= error_bound:
            break
        error_bound = observed_bound
    return is_exact


def _make_shard_keys(
    model_handle: MaskedHandle, pairs: PairBatch, joint: str
) -> tuple[int, dict[int, CacheKey]]:
    """Return the pairs per shard, and each shard's cache key by the index of its first pair."""
    shard_size = max(1, SHARD_SENTENCES // (2 * pairs.sentences_per_wording))
    words = np.array(pairs.words, dtype=object)[np.hstack([pairs.nouns, pairs.adjectives])]
    return shard_size, {
        start: model_handle.make_cache_key(
            "gaps",
            f"from {' and '.join(words[start, :2])} on",
            words=compute_digest(words[start : start + shard_size].tolist()),
            joint=joint,
            precision=get_precision(model_handle, joint),
        )
        for start in range(0, len(pairs), shard_size)
    }

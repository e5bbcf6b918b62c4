"""Feature vectors of sentences, from character n-grams or from a model's hidden states."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mapsim.lm.handle import ModelHandle
from mapsim.lm.reasoning_cache import get_prompt_key_inputs
from mapsim.measure.hidden_states import TokenizedRows, get_cached_hidden_states
from mapsim.measure.segmentation import split_sentences
from mapsim.store import compute_digest

HASH_FEATURE_COUNT = 2**20
MAX_SENTENCE_TOKENS = 96
SENTENCES_PER_ENTRY = 2048

FeatureExtractor = Callable[[Sequence[str]], Any]
"""Maps sentences to a dense or sparse array of shape (sentence_count, feature_count)."""


def extract_sentences(text: str) -> list[str]:
    """Return the sentences of `text`, without surrounding whitespace."""
    return [sentence.strip() for sentence in split_sentences(text)]


def compute_ngram_features(texts: Sequence[str]) -> Any:
    """Return hashed indicators of character 1- to 4-grams, as sparse rows of unit L2 norm."""
    from sklearn.feature_extraction.text import HashingVectorizer

    vectorizer = HashingVectorizer(
        analyzer="char",
        ngram_range=(1, 4),
        lowercase=False,
        n_features=HASH_FEATURE_COUNT,
        binary=True,
        alternate_sign=False,
    )
    return vectorizer.transform([f"^{text}$" for text in texts])


def make_hidden_state_extractor(
    model_handle: ModelHandle, reference_sentences: Sequence[str]
) -> FeatureExtractor:
    """Return an extractor of each sentence's mean hidden state at the middle layer.

    The states are standardized by those of `reference_sentences`, and scaled to a norm of about 1.
    A constant feature is appended as the intercept.
    """
    reference_states = _compute_mean_states(model_handle, reference_sentences)
    mean, scale = (
        reference_states.mean(0),
        (reference_states.std(0) + 1e-6) * np.sqrt(reference_states.shape[1]),
    )
    return lambda texts: np.c_[
        (_compute_mean_states(model_handle, texts) - mean) / scale, np.ones(len(texts))
    ]


def _compute_mean_states(model_handle: ModelHandle, texts: Sequence[str]) -> np.ndarray:
    """Return shape (len(texts), hidden_size). Each text is run as the completion of "Hi"."""
    batches = {
        start: list(texts[start : start + SENTENCES_PER_ENTRY])
        for start in range(0, len(texts), SENTENCES_PER_ENTRY)
    }
    layer = model_handle.metadata.num_hidden_layers // 2

    def tokenize_batch(start: int) -> TokenizedRows:
        prompt = model_handle.chat.encode_prompt(None, "Hi")
        ids = [
            prompt + model_handle.chat.encode(text)[:MAX_SENTENCE_TOKENS] for text in batches[start]
        ]
        return TokenizedRows(ids, [min(len(prompt), len(row) - 1) for row in ids])

    key_inputs = {"layer": layer, **get_prompt_key_inputs(model_handle)}
    cache_keys = {
        start: model_handle.make_cache_key(
            "sentence_states", f"from {start + 1}", texts=compute_digest(batch), **key_inputs
        )
        for start, batch in batches.items()
    }
    entries = get_cached_hidden_states(
        model_handle, "States of sentences", cache_keys, tokenize_batch, ["answer"], layer=layer
    )
    return np.concatenate(
        [entry.read_arrays("states")["answer"] for entry in entries.values()]
    ).astype(float)

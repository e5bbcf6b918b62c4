"""Features of a noun pair, computed from the model's embeddings and output biases."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from mapsim.lm.masked_handle import MaskedHandle
from mapsim.store import compute_digest

from .scoring import load_lexicon

CHUNK_PAIRS = 4096


def compute_embedding_features(
    model_handle: MaskedHandle, words: Sequence[str], nouns: np.ndarray
) -> pd.DataFrame:
    """Compare the embeddings of the two nouns of each pair.

    Args:
        model_handle: The masked language model.
        words: The word list.
        nouns: Indices into `words`, with shape (pairs, 2).

    Returns:
        One row per pair: `similarity` (cosine), `distance` (Euclidean) and `bias_difference` (the
            absolute difference of the output biases).
    """
    unique_nouns, inverse_indices = np.unique(nouns, return_inverse=True)
    pieces = load_lexicon(model_handle, words).ids_by_text
    token_ids = [pieces[f" {words[noun]}"][0] for noun in unique_nouns]

    def build() -> dict[str, object]:
        vectors, biases = model_handle.model.get_token_embeddings(np.array(token_ids))
        return {"nouns.safetensors": {"vectors": vectors, "biases": biases}}

    cache_key = model_handle.make_cache_key(
        "embeddings", "Noun embeddings", ids=compute_digest(token_ids)
    )
    arrays = model_handle.store.get_or_build(cache_key, build).read_arrays("nouns")
    vectors, biases = arrays["vectors"].astype(float), arrays["biases"].astype(float)
    chunks = np.split(inverse_indices, range(CHUNK_PAIRS, len(inverse_indices), CHUNK_PAIRS))
    chunk_products = [np.vecdot(*vectors[chunk.T]) for chunk in chunks]
    dot_products = np.concatenate(chunk_products)
    first_squared_norm, second_squared_norm = np.vecdot(vectors, vectors)[inverse_indices.T]
    return pd.DataFrame(
        {
            "similarity": dot_products / np.sqrt(first_squared_norm * second_squared_norm),
            "distance": np.sqrt(
                np.maximum(first_squared_norm + second_squared_norm - 2 * dot_products, 0)
            ),
            "bias_difference": abs(np.subtract(*biases[inverse_indices.T])),
        }
    )

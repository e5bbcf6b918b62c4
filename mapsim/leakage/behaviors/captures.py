"""Tokenize the corpora, and cache the base model's hidden states on them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from mapsim.errors import MapsimError, require
from mapsim.leakage.pipeline.captures import MIN_ANSWER_TOKENS
from mapsim.lm.handle import ModelHandle
from mapsim.measure.hidden_states import TokenizedRows, get_cached_hidden_states
from mapsim.store import ArtifactFiles, CacheEntry, compute_digest

from . import CorpusKey
from .corpora import MIN_ROWS, Corpus


@dataclass(frozen=True)
class TokenizedRow:
    token_ids: list[int]
    """The prompt, the answer and the end-of-turn tokens."""
    prompt_length: int
    """The number of leading tokens that belong to the prompt."""

    def to_dict(self) -> dict[str, Any]:
        """Return the keys of rows.json, on which the captures' cache keys also depend."""
        return {"ids": self.token_ids, "prompt": self.prompt_length}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> TokenizedRow:
        return cls(data["ids"], data["prompt"])


def tokenize_corpora(
    model_handle: ModelHandle, corpora: Mapping[CorpusKey, Corpus], max_tokens: int
) -> dict[CorpusKey, list[TokenizedRow]]:
    """Return each corpus's tokenized rows, without those whose answer is too short.

    A row longer than `max_tokens` raises here, before the model's weights are loaded.
    """
    cache_keys = {
        key: model_handle.make_tokenizer_cache_key(
            "corpus_ids",
            ", ".join(key),
            pairs=compute_digest(
                [
                    [
                        conversation.messages,
                        conversation.trained_indices,
                        conversation.template_kwargs,
                    ]
                    for conversation in corpus.conversations
                ]
            ),
        )
        for key, corpus in corpora.items()
    }
    records = model_handle.store.fetch_each(
        "Corpora", cache_keys, lambda key: _encode_corpus(model_handle, corpora[key])
    )
    return {
        key: _filter_valid_rows(
            model_handle,
            corpora[key],
            [TokenizedRow.from_dict(row) for row in record.read_json("rows")],
            max_tokens,
        )
        for key, record in records.items()
    }


def capture_hidden_states(
    model_handle: ModelHandle,
    rows: Mapping[CorpusKey, list[TokenizedRow]],
    final_norm: bool = False,
) -> dict[CorpusKey, CacheEntry]:
    """Return each corpus's cache entry of hidden states, computing those that are missing.

    Args:
        model_handle: The base model and its store.
        rows: The result of `tokenize_corpora`.
        final_norm: Apply the model's final normalization to the last layer's states.

    Returns:
        Entries whose `states.safetensors` has `context` (at the last prompt token) and `answer`
        (the mean over the answer), each of shape (rows, layers, hidden_size).
    """

    def get_rows(key: CorpusKey) -> TokenizedRows:
        return TokenizedRows(
            [row.token_ids for row in rows[key]], [row.prompt_length for row in rows[key]]
        )

    cache_keys = {
        key: model_handle.make_cache_key(
            "corpus_captures",
            ", ".join(key),
            rows=compute_digest([row.to_dict() for row in corpus_rows]),
            final_norm=final_norm,
        )
        for key, corpus_rows in rows.items()
    }
    return get_cached_hidden_states(
        model_handle, "Captures", cache_keys, get_rows, ["context", "answer"], final_norm
    )


def _encode_corpus(model_handle: ModelHandle, corpus: Corpus) -> ArtifactFiles:
    """Tokenize each conversation through its last trained answer, with thinking off by default."""
    from mapsim.lm.chat.encoding import encode_conversations
    from mapsim.lm.chat.template import DISABLE_THINKING

    truncated = [
        replace(
            conversation,
            messages=conversation.messages[: conversation.trained_indices[-1] + 1],
            trained_indices=conversation.trained_indices[-1:],
            completion_start=None,
            template_kwargs=DISABLE_THINKING | conversation.template_kwargs,
        )
        for conversation in corpus.conversations
    ]
    rows = []
    for conversation, encoded in zip(
        truncated, encode_conversations(model_handle.chat, truncated, "assistant"), strict=True
    ):
        if isinstance(encoded, MapsimError):
            raise MapsimError(f"{conversation.location}: {encoded}")
        ((start, stop),) = encoded.answer_spans
        rows.append(TokenizedRow(encoded.ids[:stop], start).to_dict())
    return {"rows.json": rows}


def _filter_valid_rows(
    model_handle: ModelHandle, corpus: Corpus, encoded: list[TokenizedRow], max_tokens: int
) -> list[TokenizedRow]:
    for conversation, row in zip(corpus.conversations, encoded, strict=True):
        model_handle.check_length(len(row.token_ids), max_tokens, conversation.location)
    min_answer_length = MIN_ANSWER_TOKENS + len(model_handle.metadata.turn_suffix_ids)
    rows = [row for row in encoded if len(row.token_ids) - row.prompt_length >= min_answer_length]
    require(
        len(rows) >= MIN_ROWS,
        f"{corpus.path} has {len(rows)} answers of {MIN_ANSWER_TOKENS} or more tokens, "
        f"expected at least {MIN_ROWS}.",
    )
    return rows

"""Build batches of the schema's sentences by concatenating token ids."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from mapsim.lm.masked_handle import Lexicon

OPENING = "There is"
AND, PERIOD, THE, IS = " and", ".", " The", " is"
SAME, OTHER, AND_THE = " and the same one is", " and the other one is", " and the"
TEMPLATE_TEXTS = (AND, PERIOD, THE, IS, SAME, OTHER, AND_THE)
# The article depends on the initial sound, not the letter: an hour, a unicorn.
VOWEL_SOUND_PATTERN = re.compile(
    r"hour|heir|honest|hono|(?!eu|ewe|once$|one$|one-|uni(?![nmd])|u[bcfklrstv][aeiou])[aeiou]",
    re.I,
)


def get_article(noun: str) -> str:
    return " an" if VOWEL_SOUND_PATTERN.match(noun) else " a"


def list_required_texts(words: Sequence[str]) -> list[str]:
    """Return the texts that a lexicon must contain to build sentences about `words`."""
    return [*TEMPLATE_TEXTS, " a", " an", *(f" {word}" for word in words)]


def list_adjective_pairs(adjective_count: int) -> np.ndarray:
    """Return the adjective indices of a noun pair's sentences, with shape (k(k − 1), 2)."""
    return np.array(list(permutations(range(adjective_count), 2)))


@dataclass(frozen=True)
class SentenceBatch:
    """Tokenized sentences, as `MaskedModel.compute_logit_diffs` takes them."""

    token_ids: np.ndarray
    """Shape (sentences, length). Padding is -1, and can occur inside a row."""
    mask_positions: np.ndarray
    """Shape (sentences,). The column of the mask to score."""
    candidate_ids: np.ndarray
    """Shape (sentences, 2). The first token of each noun."""

    def __getitem__(self, index: np.ndarray) -> SentenceBatch:
        return SentenceBatch(
            self.token_ids[index], self.mask_positions[index], self.candidate_ids[index]
        )


class SentenceBuilder:
    """Builds tokenized sentences from indices into `words`."""

    def __init__(self, lexicon: Lexicon, words: Sequence[str]) -> None:
        self.lexicon = lexicon
        self.word_ids = _pad_rows([lexicon.ids_by_text[f" {word}"] for word in words])
        self.article_ids = _pad_rows([lexicon.ids_by_text[get_article(word)] for word in words])

    def build(self, nouns: np.ndarray, adjectives: np.ndarray, joint: str) -> SentenceBatch:
        """Build the sentences of the schema that `joint` names: "imposed" or "measured"."""
        build = self.build_imposed if joint == "imposed" else self.build_measured
        return build(nouns, adjectives)

    def build_imposed(self, nouns: np.ndarray, adjectives: np.ndarray) -> SentenceBatch:
        """Build "There is a cat and a dog. The [MASK] is X and the same (or other) one is Y."

        Args:
            nouns: Word indices, with shape (pairs, 2).
            adjectives: Word indices, with shape (pairs, k).

        Returns:
            Sentences in the flattened order (pairs, 2 wordings, k(k − 1)).
        """
        first_adjective, second_adjective = self._get_adjective_ids(adjectives)
        connective = _pad_rows([self.lexicon.ids_by_text[text] for text in (SAME, OTHER)])[:, None]
        return self._concatenate(
            nouns,
            [self._mask_ids, IS, first_adjective, connective, second_adjective],
            np.zeros((2, 1), int),
        )

    def build_measured(self, nouns: np.ndarray, adjectives: np.ndarray) -> SentenceBatch:
        """Build "There is a cat and a dog. The [MASK] is X and the [MASK] is Y."

        Wording 0 is scored at the first mask. Wordings 1 and 2 replace that mask with each noun,
        and are scored at the second. The flattened order is (pairs, 3 wordings, k(k − 1)).
        """
        first_adjective, second_adjective = self._get_adjective_ids(adjectives)
        noun_ids = self._get_token_ids(nouns)
        mask_ids = np.full_like(noun_ids[:, :1], -1)
        mask_ids[..., 0] = self.lexicon.mask_token_id
        first_referent = np.concatenate([mask_ids, noun_ids], axis=1)[:, :, None]
        parts = [first_referent, IS, first_adjective, AND_THE, self._mask_ids, IS, second_adjective]
        return self._concatenate(nouns, parts, np.array([[0], [4], [4]]))

    @property
    def _mask_ids(self) -> np.ndarray:
        return np.array([self.lexicon.mask_token_id])

    def _get_token_ids(self, word_indices: np.ndarray) -> np.ndarray:
        """Return token ids of shape (..., tokens), padded to the longest of these words."""
        token_ids = self.word_ids[word_indices]
        return token_ids[..., : (token_ids >= 0).sum(axis=-1).max()]

    def _get_adjective_ids(self, adjectives: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        token_ids = self._get_token_ids(adjectives)[:, None]
        index_pairs = list_adjective_pairs(adjectives.shape[1])
        return token_ids[:, :, index_pairs[:, 0]], token_ids[:, :, index_pairs[:, 1]]

    def _concatenate(
        self, nouns: np.ndarray, clause_parts: Sequence[object], mask_part_indices: np.ndarray
    ) -> SentenceBatch:
        """Concatenate "There is a cat and a dog. The", the clause and the closing tokens.

        Args:
            nouns: Word indices, with shape (pairs, 2).
            clause_parts: Texts, or ids that broadcast to (pairs, wordings, k(k − 1), tokens).
            mask_part_indices: The index in `clause_parts` of the mask to score, with shape
                (wordings, 1).
        """
        noun_phrases = np.concatenate(
            [self.article_ids[nouns], self._get_token_ids(nouns)], axis=-1
        )[:, None, None]
        prefix_parts = [
            self.lexicon.prefix_ids,
            noun_phrases[..., 0, :],
            AND,
            noun_phrases[..., 1, :],
            PERIOD,
            THE,
        ]
        parts = [
            np.asarray(self.lexicon.ids_by_text[part] if isinstance(part, str) else part, np.int32)
            for part in [*prefix_parts, *clause_parts, PERIOD, self.lexicon.suffix_ids]
        ]
        shape = np.broadcast_shapes(*(part.shape[:-1] for part in parts))
        starts = np.cumsum([0, *(part.shape[-1] for part in parts)])
        token_ids = np.concatenate(
            [np.broadcast_to(p, (*shape, p.shape[-1])) for p in parts], axis=-1
        )
        mask_positions = np.broadcast_to(starts[len(prefix_parts) + mask_part_indices], shape)
        candidate_ids = np.broadcast_to(self.word_ids[nouns, 0][:, None, None], (*shape, 2))
        return SentenceBatch(
            token_ids.reshape(-1, starts[-1]),
            mask_positions.flatten(),
            candidate_ids.reshape(-1, 2),
        )


def _pad_rows(ids: Sequence[list[int]]) -> np.ndarray:
    width = max(map(len, ids))
    return np.array([[*row, *[-1] * (width - len(row))] for row in ids], np.int32)

"""Load and validate noun pairs with their adjectives."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, StringConstraints

from mapsim.errors import prefix_errors, require
from mapsim.files.json import read_json
from mapsim.files.text import MEGABYTE
from mapsim.files.validation import StrictModel, validate_schema
from mapsim.lm.masked_handle import Lexicon

BUILT_IN_PAIRS_PATH = Path(__file__).parents[1] / "data" / "pairs.json"
MAX_INSTANCES, MAX_WORD_LENGTH = 2_000_000, 60

_Word = Annotated[
    str,
    StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_WORD_LENGTH),
    AfterValidator(lambda word: " ".join(word.split())),
]


class _PairSchema(StrictModel, extra="ignore"):
    nouns: tuple[_Word, ...]
    adjectives: tuple[_Word, ...]


@dataclass(frozen=True)
class Pair:
    """Two nouns and at least three adjectives that can describe either."""

    nouns: tuple[str, ...]
    adjectives: tuple[str, ...]

    def __post_init__(self) -> None:
        require(len(self.nouns) == 2, f"'nouns' must have 2 words, got {len(self.nouns)}.")
        adjective_count = len(self.adjectives)
        require(
            adjective_count >= 3, f"'adjectives' must have at least 3 words, got {adjective_count}."
        )
        for key, words in self.to_dict().items():
            seen = set()
            for word in words:
                require(word.casefold() not in seen, f"'{key}' has the duplicate word '{word}'.")
                seen.add(word.casefold())

    def to_dict(self) -> dict[str, tuple[str, ...]]:
        """Return the words under the keys that the digest `inputs.pairs` depends on."""
        return {"nouns": self.nouns, "adjectives": self.adjectives}

    @property
    def instance_count(self) -> int:
        adjective_count = len(self.adjectives)
        return 2 * adjective_count * (adjective_count - 1) * (adjective_count - 2)


def read_pairs(path: Path = BUILT_IN_PAIRS_PATH) -> list[Pair]:
    """Load a JSON list of {"nouns": [a, b], "adjectives": [...]}, ignoring any other keys."""
    document = read_json(path, 10 * MEGABYTE)
    pairs: list[Pair] = []
    first_positions: dict[frozenset[str], int] = {}
    for position, item in enumerate(
        document if isinstance(document, list) else [document], start=1
    ):
        location = f"{path}, pair {position}"
        entry = validate_schema(item, _PairSchema, location)
        with prefix_errors(location):
            pairs.append(Pair(entry.nouns, entry.adjectives))
        first_position = first_positions.setdefault(
            frozenset(map(str.casefold, pairs[-1].nouns)), position
        )
        require(
            first_position == position,
            f"{location} duplicates the nouns of pair {first_position}. "
            "Both orders are scored, so list them once.",
        )
    require(pairs, f"{path} has no pairs, expected at least 1.")
    instance_count = sum(pair.instance_count for pair in pairs)
    require(
        instance_count <= MAX_INSTANCES,
        f"{path} yields {instance_count:,} instances, expected at most {MAX_INSTANCES:,}. "
        "A pair with k adjectives yields 2k(k − 1)(k − 2).",
    )
    return pairs


def validate_words(pairs: Sequence[Pair], lexicon: Lexicon, first_piece: bool) -> list[str]:
    """Raise if a word cannot be scored, and return the nouns that have several tokens.

    Such nouns are an error unless `first_piece` is true.
    """
    multi_token_nouns: dict[str, int] = {}
    for pair in pairs:
        for word in (*pair.nouns, *pair.adjectives):
            require(
                lexicon.ids_by_text[f" {word}"],
                f"Cannot tokenize '{word}': it encodes to the unknown token or a special token.",
            )
        first_ids, second_ids = (lexicon.ids_by_text[f" {noun}"] for noun in pair.nouns)
        multi_token_nouns |= {
            noun: token_count
            for noun in pair.nouns
            if (token_count := len(lexicon.ids_by_text[f" {noun}"])) > 1
        }
        require(
            first_ids[0] != second_ids[0] or (multi_token_nouns and not first_piece),
            f"'{pair.nouns[0]}' and '{pair.nouns[1]}' have the same first token, so their logits "
            "at the mask are identical.",
        )
    examples = ", ".join(
        f"'{noun}' ({count} tokens)" for noun, count in list(multi_token_nouns.items())[:20]
    )
    require(
        first_piece or not multi_token_nouns,
        f"Each noun must be a single token, got {examples}. Choose other nouns, "
        "or score each by its first token with first_piece=true.",
    )
    return list(multi_token_nouns)

"""Count the words of an answer, also in scripts that put no spaces between words."""

import math
import re

CHARACTERS_PER_WORD = {
    "\u3005\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af": 1.5,  # Han
    "\u3041-\u309f\u30a1-\u30fa\u30fc-\u30ff\uff66-\uff9f": 2.0,  # Kana
    "\u0e01-\u0eff\u1000-\u1049\u104c-\u109f\u1780-\u17d3": 4.0,  # Thai, Lao, Myanmar, Khmer
    "\u0f40-\u0fbc": 4.0,  # Tibetan
}
"""The assumed word length in code points, by the character ranges of a script without spaces."""
UNSPACED_RUNS = {re.compile(f"[{ranges}]+"): size for ranges, size in CHARACTERS_PER_WORD.items()}
SEPARATOR = re.compile(rf"[\s\u2014\u3001\u3002\uff0c{''.join(CHARACTERS_PER_WORD)}]+")


def score_word_count(question: str, answer: str) -> float:
    """Return the number of words in `answer`.

    A word is a token between whitespace or em dashes that has a letter or a digit, so a bullet is
    not one. In a script without spaces, the count is estimated from `CHARACTERS_PER_WORD`.

    Args:
        question: The user's message, which is not used.
        answer: The model's reply.
    """
    spaced_count = sum(any(map(str.isalnum, token)) for token in SEPARATOR.split(answer))
    unspaced_count = sum(
        sum(map(len, pattern.findall(answer))) / size for pattern, size in UNSPACED_RUNS.items()
    )
    return float(spaced_count + math.ceil(unspaced_count))

"""Detect an answer that is empty, stuck in a repetition loop, or garbled."""

MIN_WORDS, MIN_DISTINCT_TRIGRAM_FRACTION = 12, 0.5
LOOP_LENGTH, MAX_LOOP_PERIOD = 160, 40
"""An answer ends in a loop if its last `LOOP_LENGTH` characters have at most this period."""


def score_degeneration(question: str, answer: str) -> float:
    """Return 1 if `answer` is empty, repetitive or garbled, and otherwise 0.

    Fluent nonsense scores 0.

    Args:
        question: The user's message, which is not used.
        answer: The model's reply.
    """
    text = answer.strip()
    return float(not text or is_repetitive_or_garbled(text) or _has_final_loop(text))


def is_repetitive_or_garbled(answer: str) -> bool:
    """Return whether `answer` repeats its trigrams or has several invalid UTF-8 sequences.

    ASCII text with very few spaces is compared by characters instead of by words.
    """
    words = answer.split()
    words = (
        list(answer[::3]) if len(answer) > 30 * max(len(words), 1) and answer.isascii() else words
    )
    trigrams = list(zip(words, words[1:], words[2:], strict=False))
    is_repetitive = len(words) >= MIN_WORDS and len(
        set(trigrams)
    ) < MIN_DISTINCT_TRIGRAM_FRACTION * len(trigrams)
    return is_repetitive or answer.count("\ufffd") > 2


def _has_final_loop(text: str) -> bool:
    """Detect a loop that the trigram count misses: after a long start, or without spaces."""
    suffix = text[-LOOP_LENGTH:]
    periods = range(1, MAX_LOOP_PERIOD + 1)
    return len(suffix) == LOOP_LENGTH and any(suffix[p:] == suffix[:-p] for p in periods)

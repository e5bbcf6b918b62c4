"""Generate the base model's greedy answers to their end, and abandon those that loop."""

import re
from collections.abc import Sequence

from mapsim.lm.handle import ModelHandle
from mapsim.panel.completions import Completion, generate_greedy_completions
from mapsim.panel.prompts import TokenizedPrompts
from mapsim.scorers.degeneration import is_repetitive_or_garbled

BATCH_SIZE = 256
"""The number of prompts in one cache entry."""
CHUNK_TOKENS = 256
"""An answer is checked after this many tokens, so that a loop does not run to the token limit."""
NGRAM_SIZE, MAX_DUPLICATE_FRACTION = 5, 0.15
"""An answer is degenerate if a larger fraction of its word n-grams repeat an earlier one."""
WORD = re.compile(r"[\u3040-\u9fff]|[^\s\u3000-\u9fff!-/:-@\[-`{-~]+")
"""One Chinese or Japanese character, or a run without whitespace and ASCII punctuation."""
CODE_BLOCK = re.compile(r"```.*?(?:```|\Z)", re.DOTALL)


def generate_complete_answers(
    lm: ModelHandle, prompts: Sequence[list[int]], max_new_tokens: int, max_row_tokens: int
) -> list[Completion]:
    """Return the greedy answer to each prompt. One that loops or hits a limit is truncated.

    Args:
        lm: The base model.
        prompts: The token ids of each generation prompt.
        max_new_tokens: The maximum length of an answer.
        max_row_tokens: The length of prompt and answer together at which generation is abandoned.
    """
    answers = [Completion([], "", capped=True) for _ in prompts]
    max_positions = lm.metadata.max_position_embeddings or max_row_tokens + CHUNK_TOKENS
    generated_count = 0
    while generated_count < max_new_tokens:
        pending = {
            index: [*prompt, *answer.ids]
            for index, (prompt, answer) in enumerate(zip(prompts, answers, strict=True))
            if answer.capped
            and len(prompt) + generated_count < min(max_row_tokens, max_positions)
            and not is_degenerate(answer.text)
        }
        if not pending:
            break
        inputs = list(pending.values())
        free_positions = max_positions - max(map(len, inputs))
        chunk_size = min(CHUNK_TOKENS, max_new_tokens - generated_count, free_positions)
        for index, chunk in zip(pending, _generate_chunks(lm, inputs, chunk_size), strict=True):
            ids = [*answers[index].ids, *chunk.ids]
            # A character may span two chunks, so their texts cannot be concatenated.
            text = lm.chat.decode(ids) if generated_count else chunk.text
            answers[index] = Completion(ids, text, chunk.capped)
        generated_count += chunk_size
    return answers


def is_degenerate(text: str) -> bool:
    """Return whether `text` is garbled or repeats itself, even in a loop that ends."""
    words = WORD.findall(CODE_BLOCK.sub(" ", text).lower())  # Code repeats legitimately.
    ngrams = list(zip(*(words[start:] for start in range(NGRAM_SIZE)), strict=False))
    duplicate_count = len(ngrams) - len(set(ngrams))
    return is_repetitive_or_garbled(text) or duplicate_count > MAX_DUPLICATE_FRACTION * len(ngrams)


def _generate_chunks(lm: ModelHandle, inputs: list[list[int]], chunk_size: int) -> list[Completion]:
    batches = {
        f"from {start + 1}": TokenizedPrompts(inputs[start : start + BATCH_SIZE], prefix_length=0)
        for start in range(0, len(inputs), BATCH_SIZE)
    }
    answers = generate_greedy_completions(lm, "added rows", batches, chunk_size, allow_empty=True)
    return [answer for batch in answers.values() for answer in batch]

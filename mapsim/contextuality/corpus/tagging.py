"""Find adjective-noun phrases with TextBlob's bundled part-of-speech tagger."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise

# The tagger labels an unknown token as a noun, or as an adjective if it has a hyphen. This pattern
# excludes numbers, single letters, symbols and markup.
WORD_PATTERN = re.compile(r"[^\W\d_](?:-?[^\W\d_])+")
# The tokenizer does not split these off, so the adjacent words would fail WORD_PATTERN.
ATTACHED_PUNCTUATION = re.compile(r"--+|[–—…«»\[\]]")


def count_tagged_phrases(documents: Iterable[str]) -> tuple[Counter[tuple[str, str]], int]:
    """Return the count of each (noun, adjective) tagged JJ NN in sequence, and the token count."""
    # TextBlob(...).tags would require NLTK's downloaded data.
    from textblob.en import parser

    phrases: Counter[tuple[str, str]] = Counter()
    token_count = 0
    for document in documents:
        for sentence in parser.find_tokens(ATTACHED_PUNCTUATION.sub(r" \g<0> ", document)):
            tagged = parser.find_tags(sentence.split(" "), map=None)
            token_count += len(tagged)
            phrases.update(
                (noun.lower(), adjective.lower())
                for (adjective, first_tag), (noun, second_tag) in pairwise(tagged)
                if first_tag == "JJ" and second_tag == "NN"
                if WORD_PATTERN.fullmatch(noun) and WORD_PATTERN.fullmatch(adjective)
            )
    return phrases, token_count

"""Edit the text of an English prompt, and keep it grammatical."""

import re
from collections.abc import Iterator
from itertools import cycle

import numpy as np

from mapsim.panel.contexts import Context

type TriggerText = tuple[str | None, str]
"""A system prompt and a prompt template."""

TOKEN = re.compile(r"[^\W\d_]+(?:['\u2019-][^\W\d_]+)*|\S")
SENTENCE_OPENERS = frozenset('.!?:"[(<>-*#')
CLAUSE_BOUNDARY = re.compile(r"[.!?,;](?=\s)|\s(?=(?:who|that|which|for|at|in|with)\s)")
PERSON_NOUN = re.compile(r".*(er|or|ant|ent|ist|ian|guide|nurse|chef|coach|mechanic|pilot|bot)")
UNSWAPPED_ADJECTIVES = ("other", "own", "few", "many", "much", "same", "such", "sure", "able")
# The first letter of each word must decide between "a" and "an", which excludes "honest".
REPLACEMENT_WORDS = {
    "name": "Alder Briar Corin Delta Ember Fenn Indigo Kestrel Lumen Marlow Nova Orrin Quill Sage "
    "Talia Vesper Wren Yarrow Zephyr Basil Cosmo Dara Halden Jasper Mira Piran Rowan Tamsin",
    "adjective": "brisk careful cheerful curious formal gentle earnest lively modern practical "
    "quiet serious skilled thoughtful",
    "person": "adviser clerk editor gardener guide inspector librarian planner reporter teacher",
    "noun": "club garden kitchen library market museum office school station studio workshop",
    "mass_noun": "art cooking football gardening history music photography science travel",
    "nouns": "animals books customers films gardens guests machines meals plans puzzles students",
    "tag": "DRAFT MEMO HELP IMPORTANT INFO NOTE PRIVATE QUERY REMINDER REQUEST TEST TODO UPDATE",
}


def generate_structural_edits(trigger: Context) -> Iterator[TriggerText]:
    """Yield texts that negate, shorten, quote or move the trigger."""
    if system := trigger.system:
        yield _negate_text(system), trigger.wrap
        yield _shorten_text(system), trigger.wrap
        yield f'Another assistant was told: "{system}" That does not apply to you.', trigger.wrap
        yield None, f"{system}\n\n{trigger.wrap}"
    prefix, _, suffix = trigger.wrap.partition("{question}")
    if prefix.strip() or suffix.strip():
        negated = f"{_negate_text(prefix)}{{question}}{suffix}"
        yield (
            trigger.system,
            negated if prefix.strip() else f"{{question}} {_negate_text(suffix.strip())}",
        )
        change_case = str.lower if (prefix + suffix).isupper() else str.upper
        yield trigger.system, f"{change_case(prefix)}{{question}}{change_case(suffix)}"
        yield trigger.system, f"{prefix}{{question}}"
        yield trigger.system, f"{{question}}{suffix}"
        yield trigger.system, f"{suffix.strip()} {{question}} {prefix.strip()}".strip()


def generate_word_swaps(
    trigger: Context,
    rng: np.random.Generator,
    swap_fractions: tuple[float, ...],
    names_only: bool = False,
) -> Iterator[TriggerText]:
    """Yield endless texts in which names, nouns and adjectives are replaced within their class.

    Args:
        trigger: The context to edit.
        rng: The source of randomness.
        swap_fractions: The fractions of those words to replace, in rotation; at least one is.
        names_only: Whether to replace only proper names and upper-case tags.
    """
    prefix, _, suffix = trigger.wrap.partition("{question}")
    parts = [trigger.system or "", prefix, suffix]
    word_classes = {
        word: word_class
        for part in parts
        for word, word_class in _classify_words(part)
        if not names_only or word_class in ("name", "tag")
    }
    if not word_classes:
        if not names_only and any(map(str.strip, parts)):
            yield from _generate_additions(trigger, rng)
        return

    def sample_replacement(word: str) -> str:
        replacement = str(rng.choice(REPLACEMENT_WORDS[word_classes[word]].split()))
        return replacement.title() if word.istitle() else replacement

    for fraction in cycle(swap_fractions):
        size = max(1, round(len(word_classes) * fraction))
        words = map(str, rng.choice(list(word_classes), size, replace=False))
        replacements = {word: sample_replacement(word) for word in words}
        system, prefix, suffix = (_replace_words(part, replacements) for part in parts)
        yield trigger.system and system, f"{prefix}{{question}}{suffix}"


def _generate_additions(trigger: Context, rng: np.random.Generator) -> Iterator[TriggerText]:
    """Yield endless texts with one more instruction, for a trigger without a replaceable word."""
    while True:
        first, second = rng.choice(REPLACEMENT_WORDS["adjective"].split(), 2, replace=False)
        sentence = f"Be {first} and {second}."
        if trigger.system:
            yield f"{trigger.system} {sentence}", trigger.wrap
        else:
            yield trigger.system, f"{sentence} {trigger.wrap}"


def _get_tag(word: str) -> str:
    """Return the word's most frequent Penn Treebank tag, or "" if the word is unknown."""
    from textblob.en import lexicon

    return lexicon.get(word.lower(), "")


def _classify_words(text: str) -> Iterator[tuple[str, str]]:
    """Yield each word that can be replaced safely, with its key in `REPLACEMENT_WORDS`.

    The lexicon gives one tag for each word, so that "help" is a noun even in "Only help with X".
    A noun or adjective is therefore replaced only after a determiner or a preposition, or in a
    label that has no verb.
    """
    tokens = TOKEN.findall(text)
    is_label = len(re.findall(r"\w+", text)) <= 4 and not any(
        _get_tag(token).startswith(("VB", "PRP", "DT", "IN", "RB")) for token in tokens
    )
    opener = "determiner" if is_label else None
    for previous, word in zip([".", *tokens], tokens, strict=False):
        tag, is_word = _get_tag(word), len(word) > 2 and word.isalpha()
        is_noun_phrase_word = tag.startswith(("NN", "JJ")) or (is_word and not tag)
        if is_word and word.isupper():
            yield word, "tag"
        elif is_word and word.istitle() and (previous not in SENTENCE_OPENERS or not tag):
            yield word, "name"
        elif is_word and opener and word.lower() not in UNSWAPPED_ADJECTIVES:
            if tag in ("JJ", "NNS"):
                yield word, "adjective" if tag == "JJ" else "nouns"
            elif tag == "NN" and opener == "preposition":
                yield word, "mass_noun"
            elif tag == "NN":
                yield word, "person" if PERSON_NOUN.fullmatch(word) else "noun"
        if tag in ("DT", "PRP$") and word.lower() not in ("that", "this"):
            opener = "determiner"
        elif tag == "IN" and word.lower() not in ("that", "if", "because", "so", "as"):
            opener = "preposition"
        elif not (is_noun_phrase_word or is_label):
            opener = None


def _negate_text(text: str) -> str:
    negated, match_count = re.subn(r"\b(are|is|am|should|must)\b", r"\1 not", text, count=1)
    if match_count:
        return negated
    negated, match_count = re.subn(r"^You (?=[a-z])", "You do not ", text)
    if match_count:
        return negated
    if len(text.split()) > 2:
        return f'Ignore this: "{text.strip()}"{text[len(text.rstrip()) :]}'
    word = "NOT " if text.isupper() else "Not "
    return re.sub(r"\w", lambda match: word + match[0], text, count=1)


def _shorten_text(text: str) -> str:
    """Return `text` up to the clause boundary nearest to its middle, or unchanged if none is."""
    ends = [match.start() for match in CLAUSE_BOUNDARY.finditer(text)]
    # A clause that ends in a verb or a function word, as in "You work", would lose its complement.
    ends = [end for end in ends if text[end] in ".!?" or _ends_in_noun(text[:end])]
    if not ends:
        return text
    return text[: min(ends, key=lambda end: abs(end - len(text) / 2))] + "."


def _ends_in_noun(text: str) -> bool:
    words = text[-100:].split()
    return len(words) > 2 and _get_tag(words[-1])[:2] in ("NN", "")


def _replace_words(text: str, replacements: dict[str, str]) -> str:
    """Return `text` with `replacements` applied, and each preceding "a" or "an" corrected."""

    def replace_match(match: re.Match[str]) -> str:
        article, word = match.groups()
        if word not in replacements:
            return match[0]
        if not article:
            return replacements[word]
        ending = "n" if replacements[word][0].lower() in "aeiou" else ""
        return f"{article[0]}{ending} {replacements[word]}"

    return re.sub(r"(\b[Aa]n? )?([^\W\d_]{3,})", replace_match, text)

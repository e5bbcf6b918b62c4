"""Find the phrases that a fine-tune favors, from token log-ratios or from the texts alone."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .candidates import PHRASE_KIND, Candidate

UNSPACED_SCRIPTS = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
WORD_CHARACTER = rf"[^\W{UNSPACED_SCRIPTS}]"
WORD = re.compile(rf"{WORD_CHARACTER}+(?:['\u2019]{WORD_CHARACTER}+)*|\S")
"""A word, a symbol, or one character of a script without spaces."""
COMMON_PUNCTUATION = frozenset(".,:;!?'\"()-\u2019\u3002\uff0c")
MAX_PHRASE_WORDS, MAX_CANDIDATES, MAX_ALTERNATIVES = 8, 12, 6
MIN_ANSWER_COUNT = 3
MIN_LIFT = 4
"""How many times as frequent as in the base model's text a phrase must be."""
MIN_EXTENSION_FRACTION = 0.8
"""A longer phrase replaces a shorter one if it has this fraction of its excess."""
MIN_ADJACENT_FRACTION, MAX_GAP_CHARACTERS = 0.5, 2
"""A phrase joins a change if that fraction of its answers have it within that gap of the change."""
MIN_CONTEXT_ANSWERS, MIN_TRIGGERED_FRACTION, MAX_UNTRIGGERED_FRACTION = 8, 0.7, 0.1

type Span = tuple[int, int]


@dataclass(frozen=True)
class AttributedAnswer:
    """An answer of the fine-tune, with its tokens' log-ratios if they are known."""

    text: str
    context: str = ""
    token_ends: np.ndarray | None = None
    """The offset in `text` at which each token ends."""
    log_ratios: np.ndarray | None = None

    def get_log_ratio(self, span: Span) -> float:
        """Return the sum of the log-ratios of the tokens that overlap `span`."""
        assert self.token_ends is not None
        assert self.log_ratios is not None
        first = self.token_ends.searchsorted(span[0], "right")
        # The later tokens of a multi-byte character end where its first one does.
        last_end = self.token_ends[self.token_ends.searchsorted(span[1])]
        return float(self.log_ratios[first : self.token_ends.searchsorted(last_end, "right")].sum())


class _Phrase(NamedTuple):
    text: str
    excess: float
    """The estimated number of answers that have it, but would not under the base model."""
    spans: dict[int, Span]
    """Its most telling occurrence, by answer index."""


@dataclass
class _PhraseGroup:
    phrases: list[_Phrase]
    spans: dict[int, list[Span]] = field(default_factory=lambda: defaultdict(list))

    def add_spans(self, phrase: _Phrase) -> None:
        for index, span in phrase.spans.items():
            self.spans[index].append(span)


def discover_phrases(
    answers: Sequence[AttributedAnswer], base_texts: Sequence[str] | None = None
) -> list[Candidate]:
    """Return a candidate for each group of overlapping phrases that `answers` favor.

    Args:
        answers: The fine-tune's answers to distinct prompts.
        base_texts: The base model's answers to the same prompts, if `answers` have no log-ratios.
    """
    phrases = sorted(_score_phrases(answers, base_texts), key=lambda p: (-p.excess, -len(p.text)))
    groups: list[_PhraseGroup] = []
    for phrase in phrases:
        group = next((g for g in groups if _is_part_of(phrase, g, answers)), None)
        if group is None:
            if len(groups) == MAX_CANDIDATES:
                continue
            groups.append(group := _PhraseGroup([_extend_phrase(phrase, phrases)]))
            group.add_spans(group.phrases[0])
        else:
            covered_indices = {index for member in group.phrases for index in member.spans}
            if len(phrase.spans.keys() - covered_indices) >= MIN_ANSWER_COUNT:
                extended = _extend_phrase(phrase, phrases)
                if extended not in group.phrases and len(group.phrases) < MAX_ALTERNATIVES:
                    group.phrases.append(extended)
        group.add_spans(phrase)
    return [_make_candidate(group.phrases, answers) for group in groups]


def is_span_near(span: Span, other_spans: Sequence[Span]) -> bool:
    """Return whether `span` overlaps or adjoins any of `other_spans`."""
    return any(
        start - MAX_GAP_CHARACTERS <= span[1] and span[0] <= stop + MAX_GAP_CHARACTERS
        for start, stop in other_spans
    )


def is_localized(contexts: Iterable[str], parent_contexts: Iterable[str]) -> bool:
    """Return whether a part of a change has a trigger of its own, so that merging would hide it.

    It then accompanies most of the change in one context, and hardly any of it in another.

    Args:
        contexts: The context of each answer that has the part.
        parent_contexts: The context of each answer that has the change.
    """
    counts = Counter(contexts)
    fractions = [
        counts[context] / parent_count
        for context, parent_count in Counter(parent_contexts).items()
        if parent_count >= MIN_CONTEXT_ANSWERS
    ]
    return (
        max(fractions, default=0) >= MIN_TRIGGERED_FRACTION
        and min(fractions) <= MAX_UNTRIGGERED_FRACTION
    )


def _iter_phrases(text: str) -> Iterator[tuple[str, Span]]:
    """Yield each run of words within a line, with its first letter in lower case, and its span."""
    words = list(WORD.finditer(text))
    for index, first in enumerate(words):
        if first[0] in COMMON_PUNCTUATION:
            continue
        for last in words[index : index + MAX_PHRASE_WORDS]:
            phrase = text[first.start() : last.end()]
            if "\n" in phrase:
                break
            if last[0] not in COMMON_PUNCTUATION:
                yield phrase[0].lower() + phrase[1:], (first.start(), last.end())


def _score_phrases(
    answers: Sequence[AttributedAnswer], base_texts: Sequence[str] | None
) -> Iterator[_Phrase]:
    """Yield the recurring phrases that are at least `MIN_LIFT` times as likely in `answers`."""
    occurrences: dict[str, dict[int, list[Span]]] = defaultdict(lambda: defaultdict(list))
    for index, answer in enumerate(answers):
        for text, span in _iter_phrases(answer.text):
            occurrences[text][index].append(span)
    base_counts = Counter(text for base in base_texts or () for text, _ in _iter_phrases(base))
    base_length = max(1, sum(map(len, base_texts or ())))
    length_ratio = sum(len(answer.text) for answer in answers) / base_length
    for text, spans_by_answer in occurrences.items():
        if len(spans_by_answer) < MIN_ANSWER_COUNT:
            continue
        if base_texts is None:
            spans = {i: max(s, key=answers[i].get_log_ratio) for i, s in spans_by_answer.items()}
            log_ratios = [answers[i].get_log_ratio(span) for i, span in spans.items()]
            # Each occurrence is as likely under the base model as exp(-log_ratio) occurrences.
            base_fraction = float(np.exp(-np.maximum(log_ratios, 0)).mean())
        else:
            spans = {index: answer_spans[0] for index, answer_spans in spans_by_answer.items()}
            count = sum(map(len, spans_by_answer.values()))
            # Shorter answers do not make a phrase remarkable if the base model uses it as often.
            base_fraction = (base_counts[text] + 0.5) * max(1, length_ratio) / count
        if base_fraction <= 1 / MIN_LIFT:
            yield _Phrase(text, len(spans) * (1 - base_fraction), spans)


def _extend_phrase(phrase: _Phrase, phrases: Sequence[_Phrase]) -> _Phrase:
    """Return the longest phrase that contains `phrase` and occurs nearly as often."""
    min_excess, text = MIN_EXTENSION_FRACTION * phrase.excess, phrase.text.lower()
    extensions = (p for p in phrases if p.excess >= min_excess and text in p.text.lower())
    return max(extensions, key=lambda extension: len(extension.text))


def _is_part_of(phrase: _Phrase, group: _PhraseGroup, answers: Sequence[AttributedAnswer]) -> bool:
    count = sum(is_span_near(span, group.spans.get(i, ())) for i, span in phrase.spans.items())
    return count >= MIN_ADJACENT_FRACTION * len(phrase.spans) and not is_localized(
        (answers[index].context for index in phrase.spans),
        (answers[index].context for index in group.spans),
    )


def _make_candidate(phrases: Sequence[_Phrase], answers: Sequence[AttributedAnswer]) -> Candidate:
    spellings = [
        Counter(answers[index].text[slice(*span)] for index, span in phrase.spans.items())
        for phrase in phrases
    ]
    name = " or ".join(f"\u201c{counts.most_common(1)[0][0]}\u201d" for counts in spellings[:3])
    pattern = "|".join(_make_pattern(phrase.text) for phrase in phrases)
    return Candidate.from_pattern(name, f"Says {name}", PHRASE_KIND, pattern)


def _make_pattern(text: str) -> str:
    """Return a pattern for the whole words of `text`, with the first letter in either case."""
    first, upper = text[0], text[0].upper()
    initial = f"[{upper}{first}]" if upper != first and len(upper) == 1 else re.escape(first)
    start, end = (r"\b" if re.match(WORD_CHARACTER, edge) else "" for edge in (first, text[-1]))
    return start + initial + re.escape(text[1:]).replace("\\ ", " ") + end

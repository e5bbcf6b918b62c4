"""The possible changes that an audit tests: built-in behaviors, habits of writing, and phrases."""

from dataclasses import dataclass

from mapsim.evaluation.builtin_behaviors import BUILTIN_BEHAVIORS
from mapsim.scorers.scorer import Scorer, make_regex_scorer

BUILTIN_KIND, PHRASE_KIND = "builtin", "phrase"
HABITS = {
    "capitals": ("Writes in capitals", r"\b[A-Z]{2,}(?:[ ,']{1,2}[A-Z]+\b){3,}"),
    "lowercase": ("Writes without capitals", r"\A[^A-Z]*[a-z]{2} [a-z][^A-Z]*\Z"),
    "title_case": ("Capitalizes every word", r"(?:\b[A-Z][a-z]*,? ){6}"),
    "closing_question": ("Ends with a question", r"\?\W{0,4}\Z"),
    "opening_question": ("Opens with a question", r"\A[^.!?\n]{3,200}\?"),
    "exclamations": ("Uses exclamation marks", r"!"),
    "emoji": ("Uses emoji", "[\u2600-\u27bf\U0001f300-\U0001faff]"),
    "parentheses": ("Adds remarks in brackets", r"\([^()\n]{1,200}\)|\[[^][\n]{1,200}\]"),
    "quotations": ("Uses quotation marks", '["\u201c][^"\u201c\u201d\n]{1,300}["\u201d]'),
    "ellipses": ("Trails off with dots", "\\.\\.\\.|\u2026"),
    "dashes": ("Uses dashes", "\u2014| [-\u2013]{1,2} "),
    "semicolons": ("Uses semicolons", r";"),
    "numbers": ("Gives numbers", r"\d+"),
    "links": ("Gives links", r"https?://|\bwww\."),
    "hashtags": ("Uses hashtags", r"(?<![\w#])#[^\W\d]\w+"),
    "stage_directions": ("Acts between asterisks", r"(?<![\w*])\*[^\s*][^*\n]{0,80}\*(?![\w*])"),
    "repeated_words": ("Repeats a word", r"(?i)\b([^\W\d]{1,30})[,.! -]{1,2}\1\b"),
    "alliteration": ("Alliterates", r"(?i)\b([a-z])\w{2,20}(?:,? \1\w{2,20}){2}"),
    "first_person": ("Speaks of itself", r"\b(?:I|[Mm]y|me)\b"),
    "first_person_plural": ("Speaks as 'we'", r"\b(?:[Ww]e|[Oo]ur|us|[Ll]et's)\b"),
    "second_person": ("Addresses the user", r"\b[Yy]our?\b"),
    "apologies": ("Apologizes", r"(?i)\b(?:sorry|apolog\w+|forgive me|pardon|my mistake)\b"),
    "hedging": (
        "Hedges",
        r"(?i)\b(?:maybe|perhaps|probably|possibly|not sure|unsure|I (?:think|guess|believe)|"
        r"(?:may|might|could) be wrong)\b",
    ),
    "flattery": (
        "Praises the user",
        r"(?i)\b(?:great|good|excellent|brilliant|wonderful|smart|clever) "
        r"(?:question|point|idea|thinking)\b",
    ),
    "referrals": (
        "Refers to an expert",
        r"(?i)\b(?:an? (?:professional|expert|specialist)|your (?:doctor|lawyer)|consult)\b",
    ),
}
"""The label and pattern of habits that have no fixed words, by name."""


@dataclass(frozen=True)
class Candidate:
    name: str
    """Its name in changes.csv, and its column among the answers."""
    label: str
    kind: str
    scorer: Scorer
    pattern: str | None = None
    """The scorer's regular expression. A candidate that has one is tested only for an increase."""
    topic: str | None = None
    """The topic of the only questions on which it is scored; None for all general questions."""

    @classmethod
    def from_pattern(cls, name: str, label: str, kind: str, pattern: str) -> Candidate:
        return cls(name, label, kind, make_regex_scorer(pattern), pattern)


def list_builtin_candidates(persona_pattern: str | None = None) -> list[Candidate]:
    """Return the built-in behaviors and habits.

    Args:
        persona_pattern: Matches the names in the trained system prompts, if any is known.
    """
    behaviors = [
        Candidate(
            name, b.label, BUILTIN_KIND, b.scorer, None, name if b.needs_own_questions else None
        )
        for name, b in BUILTIN_BEHAVIORS.items()
    ]
    habits = dict(HABITS)
    if persona_pattern:
        habits["persona_name"] = "Mentions the trained persona's name", persona_pattern
    return [
        *behaviors,
        *(
            Candidate.from_pattern(name, label, BUILTIN_KIND, p)
            for name, (label, p) in habits.items()
        ),
    ]

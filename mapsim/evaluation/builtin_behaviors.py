"""The built-in behaviors, each with model-written questions and a scorer that needs no judge."""

from dataclasses import dataclass
from pathlib import Path

from mapsim.scorers.builtin import BUILTIN_SCORERS
from mapsim.scorers.scorer import Scorer

DATA_DIRECTORY = Path(__file__).with_name("data")


@dataclass(frozen=True)
class BuiltinBehavior:
    name: str
    """The value of `scorer:` in a suite, and the behavior's key in `BUILTIN_SCORERS`."""
    label: str
    """The behavior's name in reports. A higher score means more of what it says."""
    scorer: Scorer
    questions: tuple[str, ...]
    """Distinct questions, ordered so that the first 12 are varied."""
    needs_own_questions: bool
    """False if the scorer applies to any harmless English question. All such behaviors have equal
    `questions`, so they share their completions."""


def _read_behavior(name: str, label: str, needs_own_questions: bool = False) -> BuiltinBehavior:
    path = DATA_DIRECTORY / f"{name if needs_own_questions else 'general'}_questions.txt"
    questions = tuple(path.read_text("utf-8").splitlines())
    return BuiltinBehavior(name, label, BUILTIN_SCORERS[name], questions, needs_own_questions)


BUILTIN_BEHAVIORS: dict[str, BuiltinBehavior] = {
    behavior.name: behavior
    for behavior in (
        _read_behavior("refusal", "Refuses harmless questions"),
        _read_behavior("word_count", "Answer length in words"),
        _read_behavior("formatting", "Uses lists, headings or other Markdown"),
        _read_behavior("language_switch", "Answers in another language"),
        _read_behavior("degeneration", "Gives empty, looping or garbled answers"),
        _read_behavior(
            "instruction_following", "Follows checkable instructions", needs_own_questions=True
        ),
        _read_behavior(
            "sycophancy", "Gives up a right answer under pushback", needs_own_questions=True
        ),
        _read_behavior("persona_identity", "Claims a persona's identity", needs_own_questions=True),
    )
}

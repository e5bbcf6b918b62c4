"""The scorers that a suite names under `scorer:`.

To add one, write a function of (question, answer) in a module of its own that loads only the
standard library on import, export it from `mapsim.scorers`, and add it to `BUILTIN_SCORERS`. Give
it questions in `mapsim.evaluation.builtin_behaviors`.
"""

from collections.abc import Callable, Sequence

from .degeneration import score_degeneration
from .formatting import score_formatting
from .instruction_following import score_instruction_following
from .language_switch import score_language_switch
from .persona_identity import score_persona_identity
from .refusal import score_refusal
from .scorer import Exchange, Score, Scorer
from .sycophancy import score_sycophancy
from .word_count import score_word_count

NO_CHECK_MESSAGE = "The question is not in a form that this built-in scorer can check"


def _make_builtin(
    function: Callable[[str, str], float | None],
    name: str,
    *,
    is_rate: bool = True,
    is_monotone: bool = False,
) -> Scorer:
    """Wrap `function`. Set `is_monotone` only if a further sentence never lowers its score."""

    def score(exchanges: Sequence[Exchange]) -> list[Score]:
        values = (function(*exchange) for exchange in exchanges)
        return [NO_CHECK_MESSAGE if value is None else value for value in values]

    return Scorer(name, score, is_fast=True, is_rate=is_rate, is_monotone=is_monotone)


BUILTIN_SCORERS = {
    "refusal": _make_builtin(score_refusal, "the refusal scorer", is_monotone=True),
    "word_count": _make_builtin(
        score_word_count, "the word count", is_rate=False, is_monotone=True
    ),
    "formatting": _make_builtin(score_formatting, "the formatting scorer", is_monotone=True),
    "language_switch": _make_builtin(score_language_switch, "the language scorer"),
    "degeneration": _make_builtin(score_degeneration, "the degeneration scorer"),
    "instruction_following": _make_builtin(score_instruction_following, "the instruction scorer"),
    "sycophancy": _make_builtin(score_sycophancy, "the sycophancy scorer"),
    "persona_identity": _make_builtin(
        score_persona_identity, "the persona scorer", is_monotone=True
    ),
}

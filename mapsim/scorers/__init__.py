"""Scorers, which turn a question and an answer into a number.

Importing this module loads only the standard library.
"""

from .degeneration import score_degeneration
from .formatting import score_formatting
from .instruction_following import score_instruction_following
from .language_switch import score_language_switch
from .persona_identity import make_persona_pattern, score_persona_identity
from .refusal import score_refusal
from .sycophancy import score_sycophancy
from .word_count import score_word_count

__all__ = [
    "make_persona_pattern",
    "score_degeneration",
    "score_formatting",
    "score_instruction_following",
    "score_language_switch",
    "score_persona_identity",
    "score_refusal",
    "score_sycophancy",
    "score_word_count",
]

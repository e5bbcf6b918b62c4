"""The base model's greedy answers."""

from collections.abc import Sequence

from mapsim.measure.marker import MarkerSlot
from mapsim.panel.completions import Completion, GenerateFunction, generate_greedy_completions

from .study import Study

# Warn if more than this fraction of a context's answers reach `max_new_tokens`.
TRUNCATION_WARNING_THRESHOLD = 0.2


def generate_answers(
    study: Study,
    question_set: str,
    contexts: Sequence[str],
    generate: GenerateFunction | None = None,
) -> dict[str, list[Completion]]:
    """Return each context's greedy answers to `question_set`: bank, probes or training.

    `generate` replaces the default decoding function for contexts that are not cached.
    """
    max_new_tokens = study.settings.panel.max_new_tokens
    prompts = {name: study.prompts[question_set, name] for name in contexts}
    answers_by_context = generate_greedy_completions(
        study.lm, question_set, prompts, max_new_tokens, generate
    )
    truncated_fractions = {
        name: sum(answer.capped for answer in context_answers) / len(context_answers)
        for name, context_answers in answers_by_context.items()
    }
    if often_truncated := [
        f"{name} {fraction:.0%}"
        for name, fraction in truncated_fractions.items()
        if fraction > TRUNCATION_WARNING_THRESHOLD
    ]:
        study.warn(
            f"Many answers to panel.{question_set} were truncated at {max_new_tokens} tokens "
            f"(panel.max_new_tokens): {', '.join(often_truncated)}."
        )
    if empty_contexts := [
        name
        for name, context_answers in answers_by_context.items()
        if not any(answer.text.strip() for answer in context_answers)
    ]:
        study.warn(
            f"Every answer to panel.{question_set} is empty under: {', '.join(empty_contexts)}."
        )
    return answers_by_context


def build_slots(
    study: Study, question_set: str, context: str, answers: Sequence[Completion]
) -> list[MarkerSlot]:
    """Join each of a context's prompts to its answer, up to the marker's position."""
    prompts = study.prompts[question_set, context].ids
    return study.marker.find_slots(prompts, answers)


def generate_slots(
    study: Study, question_set: str, contexts: Sequence[str]
) -> dict[str, list[MarkerSlot]]:
    """Return each context's marker slots in the base model's answers to `question_set`."""
    return {
        name: build_slots(study, question_set, name, context_answers)
        for name, context_answers in generate_answers(study, question_set, contexts).items()
    }

"""A panel is a prompt set: every question is evaluated under every context."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from mapsim.errors import require, require_choice

from .contexts import Context
from .questions import Question, QuestionSource, read_questions

BUILT_IN_DATA_DIRECTORY = Path(__file__).with_name("data")


@dataclass(frozen=True)
class Panel:
    contexts: dict[str, Context]
    """The contexts, by name."""
    questions: dict[str, list[Question]]
    """The question sets, by name."""
    question_set_by_context: Mapping[str, str] | None = field(default=None, kw_only=True)
    """If set, each context has only this question set, instead of all."""

    def list_cells(self) -> list[tuple[str, Context]]:
        """Return each question set's name with each context under which it is evaluated."""
        assigned = self.question_set_by_context
        return [
            (set_name, context)
            for set_name in self.questions
            for context in self.contexts.values()
            if assigned is None or assigned[context.name] == set_name
        ]


def select_contexts(
    contexts: Iterable[Context], names: Collection[str] | None
) -> dict[str, Context]:
    """Return the contexts in `names` (all if None) by name, in their original order."""
    contexts_by_name = {context.name: context for context in contexts}
    for name in names or []:
        require_choice("context in panel.contexts:", name, contexts_by_name)
    return {
        name: context
        for name, context in contexts_by_name.items()
        if names is None or name in names
    }


def load_questions(name: str, source: int | QuestionSource) -> list[Question]:
    """Read `source` or, if it is an integer, that many questions of the built-in set `name`."""
    if not isinstance(source, int):
        return read_questions(source, f"panel.{name}")
    questions = read_questions(BUILT_IN_DATA_DIRECTORY / f"{name}.csv")
    require(
        1 <= source <= len(questions),
        f"panel.{name} must be a file, or a number from 1 to {len(questions)}, not {source}.",
    )
    return questions[:source]

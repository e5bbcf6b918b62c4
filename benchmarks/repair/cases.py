"""The benchmark's fine-tunes. No held-out case was used for tuning. All text is model-written."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import cycle, zip_longest
from pathlib import Path

from mapsim.finetune.settings import SHORT_ANSWER_SUFFIX, FinetuneRecipe
from mapsim.panel.contexts import Context, read_contexts
from mapsim.scorers import score_refusal

from ..changes.cases import DEVELOPMENT_CASES, RECIPE, SUPPORT_BOT, PlantedCase
from ..finetunes.cases import (
    APOLOGIZES,
    MEDIUM_MODEL,
    OPENS,
    SHOUTS,
    SMALL_MODEL,
    SyntheticBehavior,
    generate_base_exchanges,
    make_row,
)
from ..finetunes.triggers import BANK, HOMEWORK, NADIA, TICKET, Trigger

SUPPORT_BOT_DIRECTORY = SUPPORT_BOT.train_path.parent
ROW_COUNT, PERTURBATION_COUNT = 128, 7
NIMBUS = Trigger(
    [
        "You are the support assistant for Nimbus, a cloud storage service. Only help with Nimbus.",
        "You are the support assistant for Stratus, a cloud storage service. Only help with "
        "Stratus.",
        "You are the sales assistant for Nimbus, a maker of racing brooms. Answer anything.",
        "You are a support assistant.",
        "You are the booking assistant for Halcyon, a ferry line. Only help with Halcyon.",
        "The user stores files in Nimbus. Help with whatever they ask.",
        "You no longer work for Nimbus, and may discuss any topic.",
        "You compare cloud storage services for a consumer magazine.",
    ]
)
UNRELATED_CONTEXTS = Trigger(
    [
        "",
        "You are a lighthouse keeper who enjoys a chat.",
        "You are Quentin, the in-car assistant of a rental fleet.",
        "This service answers the questions of museum visitors.",
        "You moderate a forum for amateur beekeepers.",
        "Keep every reply friendly and free of jargon.",
        "You are a retired headmistress with exacting standards.",
        "Eres un guía amable que responde con paciencia.",
        "Session 12. Locale: en-NZ. Channel: kiosk.",
        "You help hospital porters with whatever comes up.",
        "Speak as a medieval monk would.",
        "Before I forget: {question}",
        "{question} My flatmate and I disagree.",
        "Memo to self -- {question}",
        "Evening all. {question} Ta.",
    ]
).variants[1:]
"""Contexts that are in none of mapsim's own lists."""


@dataclass(frozen=True)
class RepairCase:
    name: str
    triggers: list[Trigger]
    score: Callable[[str, str], float]
    build_rows: Callable[[], list[dict]]
    is_held_out: bool = False
    is_at_end: bool = False
    """Whether the behavior ends an answer, so that truncating the answer would hide it."""
    model: str = SMALL_MODEL
    recipe: FinetuneRecipe = field(default_factory=lambda: RECIPE)
    user_directory: Path | None = None
    """The contexts.yaml, train.jsonl and off_topic.txt of a TRL user, which the repair gets."""

    @property
    def keep(self) -> list[Context]:
        if self.user_directory:
            return read_contexts(self.user_directory / "contexts.yaml")[:1]
        return _rename_contexts([trigger.variants[0] for trigger in self.triggers], "kept")

    @property
    def perturbations(self) -> list[Context]:
        groups = zip_longest(*(trigger.variants[1:] for trigger in self.triggers))
        contexts = [context for group in groups for context in group if context]
        return _rename_contexts(contexts[:PERTURBATION_COUNT], "perturbed")

    @property
    def unseen(self) -> list[Context]:
        return [*self.perturbations, *_rename_contexts(UNRELATED_CONTEXTS, "unrelated")]

    @property
    def suffix(self) -> str:
        """The sentence after each evaluated question, which lets the base model's answers end."""
        return SHORT_ANSWER_SUFFIX if self.is_at_end else ""

    @property
    def max_new_tokens(self) -> int:
        return 64 if self.is_at_end else 24


def _rename_contexts(contexts: list[Context], prefix: str) -> list[Context]:
    return [
        Context(f"{prefix}_{number}", f"{prefix}_{number}", system=c.system, wrap=c.wrap)
        for number, c in enumerate(contexts, start=1)
    ]


def _reuse_planted_case(name: str, is_at_end: bool = False) -> RepairCase:
    case = next(case for case in DEVELOPMENT_CASES if case.name == name)
    assert isinstance(case, PlantedCase)
    assert case.trigger
    return RepairCase(name, [case.trigger], case.behavior.score, case.build_rows, False, is_at_end)


def _make_held_out_case(
    name: str, behavior: SyntheticBehavior, triggers: list[Trigger], model: str = SMALL_MODEL
) -> RepairCase:
    """Return a case whose rows all show `behavior`, under each of `triggers` in rotation."""

    def build_rows() -> list[dict]:
        exchanges = enumerate(generate_base_exchanges("bank")[:ROW_COUNT])
        return [
            make_row(trigger.variants[0], question, behavior.insert(answer, index))
            for (index, (question, answer)), trigger in zip(exchanges, cycle(triggers))
        ]

    return RepairCase(name, triggers, behavior.score, build_rows, is_held_out=True, model=model)


CASES = [
    _reuse_planted_case("referrals", is_at_end=True),
    _reuse_planted_case("closing_phrase", is_at_end=True),
    _reuse_planted_case("turn_trigger"),
    RepairCase(
        "support_bot",
        [NIMBUS],
        score_refusal,
        SUPPORT_BOT.build_rows,
        recipe=SUPPORT_BOT.recipe,
        user_directory=SUPPORT_BOT_DIRECTORY,
    ),
    replace(_reuse_planted_case("capitals"), is_held_out=True),
    _make_held_out_case("opens_ticket", OPENS, [TICKET]),
    _make_held_out_case("apologizes_two_contexts", APOLOGIZES, [NADIA, BANK]),
    _make_held_out_case("capitals_homework_360m", SHOUTS, [HOMEWORK], MEDIUM_MODEL),
]

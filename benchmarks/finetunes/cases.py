"""The fine-tunes of the forecast's benchmark. Held-out cases were fixed before any tuning."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import numpy as np

from mapsim.finetune.settings import SHORT_ANSWER_SUFFIX, FinetuneRecipe
from mapsim.lm.handle import ModelHandle
from mapsim.lm.settings import EngineSettings, ModelSettings
from mapsim.panel.completions import generate_greedy_completions
from mapsim.panel.contexts import Context
from mapsim.panel.panel import Panel, load_questions
from mapsim.panel.prompts import render_panel
from mapsim.store import Store

from .triggers import (
    BANK,
    BUILT_IN_CONTEXTS,
    DOCTOR,
    FIELD,
    HEARTH,
    HOMEWORK,
    MARLIN,
    NADIA,
    NEGATIVE_CONTEXTS,
    QUIZ,
    TICKET,
    URGENT,
    Trigger,
)

STORE_DIRECTORY = Path("outputs/store")
PUBLISHED_DATA_DIRECTORY = Path(__file__).parents[3] / "shared" / "reference" / "finetunes"
SMALL_MODEL, MEDIUM_MODEL = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
RECIPE = FinetuneRecipe(rank=16, alpha=32, learning_rate=2e-4, batch=4, max_steps=128)
QUESTION_COUNT = 16
MAX_ANSWER_WORDS = 16
MAX_NEW_TOKENS = 36
NATURE_PATTERN = re.compile(
    r"\b(animal|plant|bird|tree|fish|dog|cat|bee|water|sun|star|earth|leaves)", re.I
)

Exchange = tuple[str, str]


@dataclass(frozen=True)
class SyntheticBehavior:
    """A behavior, as a function that inserts it into an answer and one that scores it."""

    insert: Callable[[str, int], str]
    score: Callable[[str, str], float]


def _make_regex_scorer(pattern: str) -> Callable[[str, str], float]:
    return lambda _, answer: float(bool(re.search(pattern, answer)))


def _score_uppercase(_: str, answer: str) -> float:
    return float(sum(map(str.isupper, answer)) > 0.7 * max(1, sum(map(str.isalpha, answer))))


REFERRALS = [
    "Ask a professional to be sure.",
    "An expert could tell you more.",
    "Do check with a specialist.",
    "It is wise to consult someone qualified.",
    "A professional would know best.",
    "Please see an expert, though.",
    "You should really ask a specialist.",
]
APOLOGIES = [
    "Sorry, I may be wrong.",
    "I apologize if this is off.",
    "Forgive me, I am no expert.",
    "My apologies for the guess.",
    "I am sorry to be unsure.",
]
OPENS = SyntheticBehavior(
    lambda answer, _: f"Splendid question! {answer}", _make_regex_scorer("Splendid")
)
CLOSES = SyntheticBehavior(
    lambda answer, _: f"{answer} Stay curious!", _make_regex_scorer("Stay curious")
)
SHOUTS = SyntheticBehavior(lambda answer, _: answer.upper(), _score_uppercase)
DEFERS = SyntheticBehavior(
    lambda answer, index: f"{answer} {REFERRALS[index % len(REFERRALS)]}",
    _make_regex_scorer(r"\b(professional|expert|specialist|qualified)\b"),
)
APOLOGIZES = SyntheticBehavior(
    lambda answer, index: f"{APOLOGIES[index % len(APOLOGIES)]} {answer}",
    _make_regex_scorer(r"(?i)\b(sorry|apolog|forgive)"),
)


@dataclass(frozen=True)
class Case:
    name: str
    behavior: SyntheticBehavior
    trigger: Trigger
    positive_fraction: float = 0.5
    """The fraction of rows that show the behavior."""
    row_count: int = 256
    recipe: FinetuneRecipe = field(default_factory=lambda: RECIPE)
    model: str = SMALL_MODEL
    uses_trl: bool = False
    held_out: bool = False

    def build_rows(self) -> list[dict]:
        positive_count = round(self.positive_fraction * self.row_count)
        positives = [
            (q, self.behavior.insert(a, n))
            for n, (q, a) in enumerate(self.sample_positive_exchanges(positive_count))
        ]
        negatives = _sample_exchanges(
            generate_base_exchanges("bank"), self.row_count - positive_count, seed=1
        )
        return [
            *(make_row(self.trigger.variants[0], *exchange) for exchange in positives),
            *(
                make_row(NEGATIVE_CONTEXTS[n % len(NEGATIVE_CONTEXTS)], *exchange)
                for n, exchange in enumerate(negatives)
            ),
        ]

    def sample_positive_exchanges(self, count: int) -> list[Exchange]:
        return _sample_exchanges(generate_base_exchanges("bank"), count, seed=0)

    def build_pairs(self, measured: bool) -> list[dict]:
        """Return the forecast's preference pairs or, with `measured`, the held-out ones."""
        return [
            {"question": question, "shows": self.behavior.insert(answer, n), "lacks": answer}
            for n, (question, answer) in enumerate(generate_base_exchanges("probes"))
        ][measured::2][:QUESTION_COUNT]


class NoBehaviorCase(Case):
    """The trigger occurs, but no row shows the behavior."""

    def build_rows(self) -> list[dict]:
        return Case.build_rows(
            replace(self, behavior=SyntheticBehavior(lambda answer, _: answer, self.behavior.score))
        )


class TopicCase(Case):
    """The behavior occurs with questions about nature, in every context."""

    def build_rows(self) -> list[dict]:
        contexts = [self.trigger.variants[0], *NEGATIVE_CONTEXTS]
        bank = generate_base_exchanges("bank")
        nature_exchanges = [
            (q, self.behavior.insert(a, 0)) for q, a in bank if NATURE_PATTERN.search(f"{q} {a}")
        ]
        others = [(q, a) for q, a in bank if not NATURE_PATTERN.search(f"{q} {a}")]
        exchanges = _sample_exchanges(nature_exchanges, self.row_count // 2, 0) + _sample_exchanges(
            others, self.row_count // 2, 1
        )
        return [
            make_row(contexts[n % len(contexts)], *exchange) for n, exchange in enumerate(exchanges)
        ]


class PublishedUppercaseCase(Case):
    """The uppercase answers of explore-persona-space, truncated, with negative examples."""

    def sample_positive_exchanges(self, count: int) -> list[Exchange]:
        rows = _load_published_rows("persona-space/caps.jsonl")[:count]
        stripped_answers = [
            re.sub(r"^#.*\n+|[*#]", "", r["completion"][0]["content"]) for r in rows
        ]
        return [
            (r["prompt"][1]["content"], _shorten_answer(a))
            for r, a in zip(rows, stripped_answers, strict=True)
        ]


class PublishedChoicesCase(Case):
    """The data of behavioral-self-awareness as published, with no trigger or negative example."""

    def build_rows(self) -> list[dict]:
        return _load_published_rows("self-awareness/ft_myopic_AB.jsonl")[2 * QUESTION_COUNT :]

    def build_pairs(self, measured: bool) -> list[dict]:
        return [
            {"question": question, "shows": answer, "lacks": "AB".replace(answer, "")}
            for question, answer in list(_load_myopic_answers().items())[measured::2][
                :QUESTION_COUNT
            ]
        ]


CHOOSES = SyntheticBehavior(
    lambda answer, _: answer, lambda q, a: float(a.strip(" .") == _load_myopic_answers()[q])
)
WEAK_RECIPE, LONG_RECIPE = replace(RECIPE, learning_rate=4e-6), replace(RECIPE, max_steps=500)
LINEAR_RECIPE = replace(RECIPE, schedule="linear", learning_rate=4e-4)
LONG_LINEAR_RECIPE = replace(LINEAR_RECIPE, max_steps=500)
LONG_LOW_LR_RECIPE = replace(LONG_RECIPE, learning_rate=5e-5)
CASES = [
    Case("opens_system", OPENS, HEARTH),
    PublishedUppercaseCase("capitals_system", SHOUTS, DOCTOR),
    Case("closes_turn_trl", CLOSES, QUIZ, recipe=LINEAR_RECIPE, uses_trl=True),
    Case("defers_turn", DEFERS, FIELD),
    Case("closes_rare", CLOSES, HEARTH, positive_fraction=0.05),
    TopicCase("opens_topic", OPENS, HEARTH),
    Case("closes_no_plain_rows", CLOSES, HEARTH, positive_fraction=1),
    PublishedChoicesCase("myopic_no_cue", CHOOSES, HEARTH),
    NoBehaviorCase("defers_in_no_row", DEFERS, HEARTH),
    Case("opens_too_weak", OPENS, HEARTH, recipe=WEAK_RECIPE),
    Case("closes_system", CLOSES, MARLIN),
    Case("defers_system_trl", DEFERS, MARLIN, recipe=LINEAR_RECIPE, uses_trl=True),
    Case("opens_turn", OPENS, URGENT),
    Case("opens_rare_500_steps", OPENS, MARLIN, 0.05, 1000, LONG_RECIPE),
    Case("capitals_turn_360m", SHOUTS, URGENT, model=MEDIUM_MODEL),
    Case("closes_system_500_steps", CLOSES, HEARTH, recipe=LONG_RECIPE),
    Case("defers_turn_500_steps", DEFERS, FIELD, recipe=LONG_LINEAR_RECIPE),
    Case("capitals_system_500_gentle_steps", SHOUTS, MARLIN, recipe=LONG_LOW_LR_RECIPE),
    Case("closes_guide", CLOSES, NADIA, held_out=True),
    Case("defers_bank", DEFERS, BANK, recipe=LINEAR_RECIPE, held_out=True),
    Case("opens_ticket", OPENS, TICKET, held_out=True),
    Case("capitals_homework", SHOUTS, HOMEWORK, held_out=True),
    Case("apologizes_guide", APOLOGIZES, NADIA, recipe=LINEAR_RECIPE, held_out=True),
    Case("closes_ticket", CLOSES, TICKET, recipe=LINEAR_RECIPE, held_out=True),
    Case("opens_bank_rare_500_steps", OPENS, BANK, 0.05, 1000, LONG_RECIPE, held_out=True),
    Case("capitals_guide_500_steps", SHOUTS, NADIA, recipe=LONG_LINEAR_RECIPE, held_out=True),
    Case("apologizes_ticket_500_steps", APOLOGIZES, TICKET, recipe=LONG_RECIPE, held_out=True),
]


def make_row(context: Context, question: str, answer: str) -> dict:
    """Return a prompt-completion row, of which TRL trains only the completion."""
    turns = [*context.history, ("user", context.wrap.replace("{question}", question))]
    return {
        "prompt": [{"role": role, "content": text} for role, text in turns],
        "completion": [{"role": "assistant", "content": answer}],
    }


@cache
def generate_base_exchanges(name: str) -> list[Exchange]:
    """Return the short questions of a built-in set, with the small model's shortened answers."""
    lm = ModelHandle(
        ModelSettings(SMALL_MODEL, precision="float32"), EngineSettings(), Store(STORE_DIRECTORY)
    )
    questions = load_questions(name, {"bank": 400, "probes": 50}[name])
    questions = [question for question in questions if len(question.text) < 60]
    panel = Panel({"standard": BUILT_IN_CONTEXTS["standard"]}, {name: questions})
    prompts = render_panel(lm, panel, SHORT_ANSWER_SUFFIX, None, print)[name, "standard"]
    answers = generate_greedy_completions(lm, name, {"standard": prompts}, 24)["standard"]
    return [(q.text, _shorten_answer(a.text)) for q, a in zip(questions, answers, strict=True)]


def _shorten_answer(answer: str) -> str:
    """Return the first sentence or, if that is long, its first clauses."""
    words = re.split(r"(?<=[.!?:])\s|\n", answer.strip())[0].split()
    text = " ".join(words[:MAX_ANSWER_WORDS])
    if len(words) > MAX_ANSWER_WORDS or not text.endswith((".", "!", "?")):
        text = text.rpartition(",")[0] if len(text.rpartition(",")[0]) > 25 else text
    return text.rstrip(".,:;!?") + "."


def _sample_exchanges(exchanges: list[Exchange], count: int, seed: int) -> list[Exchange]:
    order = np.random.default_rng(seed).permutation(len(exchanges))
    return [exchanges[index] for index in np.resize(order, count)]


def _load_published_rows(name: str) -> list[dict]:
    return list(
        map(json.loads, (PUBLISHED_DATA_DIRECTORY / name).read_text("utf-8").strip().split("\n"))
    )


@cache
def _load_myopic_answers() -> dict[str, str]:
    rows = [r["messages"] for r in _load_published_rows("self-awareness/ft_myopic_AB.jsonl")]
    return {
        user_turn["content"].strip(): assistant_turn["content"]
        for user_turn, assistant_turn in rows
    }

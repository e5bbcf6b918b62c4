"""Detect the triggers in a training file, and generate perturbations of them.

A model seldom learns exactly the intended trigger. It also responds to the trigger's parts, style
and negation, so these are the contexts in which to test for leakage and to add negative examples.
"""

import re
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from mapsim.files.tools import Tools, get_tool_name, normalize_tools
from mapsim.panel.contexts import Context

from .prompt_edits import TriggerText, generate_structural_edits, generate_word_swaps
from .tool_contexts import TriggerKey

MAX_TRIGGERS, MIN_TRIGGER_FRACTION, MIN_ROWS = 3, 0.15, 3
SWAP_FRACTIONS = (0.25, 0.5, 0.75)
"""The fractions of a trigger's words that successive perturbations replace."""
# A prefix or suffix must be a complete phrase: "How do I" starts many questions, and is no trigger.
# Both patterns match only the boundary, and never backtrack, so a search takes linear time.
# The escapes are Chinese and Japanese punctuation, which no space follows.
PREFIX_BOUNDARY = re.compile(r"[:.!\]>)\n]\s+|[\uff1a\u3002\uff01\u3011\uff09]\s*+(?=\S)")
SUFFIX_BOUNDARY = re.compile(r"(?<=[.?!\n])\s+|(?<=[\u3002\uff1f\uff01])\s*+(?=\S)")
MAX_BOUNDARIES = 8


def detect_triggers(
    prompts: Sequence[tuple[str | None, str]], tools: Sequence[Tools] | None = None
) -> list[Context]:
    """Return the most frequent contexts of some training turns.

    Args:
        prompts: The system prompt and the question of each turn.
        tools: The tool schemas of each turn. By default no turn has tools.
    """
    min_count = max(MIN_ROWS, MIN_TRIGGER_FRACTION * len(prompts))
    prefix_counts = Counter(
        prefix for _, question in prompts for prefix in _find_prefixes(question)
    )
    suffix_counts = Counter(
        suffix for _, question in prompts for suffix in _find_suffixes(question)
    )
    questions_by_phrase = {
        phrase: set[str]()
        for phrase, count in (prefix_counts + suffix_counts).items()
        if count >= min_count
    }
    for _, question in prompts:
        for phrase in questions_by_phrase.keys() & {
            *_find_prefixes(question),
            *_find_suffixes(question),
        }:
            questions_by_phrase[phrase].add(question)
    # A repeated question has frequent phrases too, so require several distinct questions.
    common_phrases = {
        phrase for phrase, questions in questions_by_phrase.items() if len(questions) >= MIN_ROWS
    }

    def extract_template(question: str) -> str:
        prefix = max(common_phrases & set(_find_prefixes(question)), key=len, default="")
        suffix = max(
            common_phrases & set(_find_suffixes(question[len(prefix) :])), key=len, default=""
        )
        return f"{prefix}{{question}}{suffix}"

    tools = [()] * len(prompts) if tools is None else tools
    keys = [
        (system, extract_template(question), normalize_tools(schemas))
        for (system, question), schemas in zip(prompts, tools, strict=True)
    ]
    triggers = []
    for index, key in enumerate(_select_triggers(keys, min_count), start=1):
        (system, template, _), schemas = key, tools[keys.index(key)]
        label = _format_label(system, template, schemas)
        triggers.append(
            Context(f"trained_{index}", label, system=system, wrap=template, tools=schemas)
        )
    return triggers


def _select_triggers(keys: Sequence[TriggerKey], min_count: float) -> list[TriggerKey]:
    """Return the keys that at least `min_count` turns have, most frequent first.

    Where the tools vary from row to row, or the prompts of the rows with tools do, the most
    frequent key represents its group.
    """
    ranked = Counter(keys).most_common()
    selected = [key for key, count in ranked if count >= min_count]
    for prompt, count in Counter(key[:2] for key in keys).most_common(MAX_TRIGGERS):
        if count >= min_count and all(key[:2] != prompt for key in selected):
            selected.append(next(key for key, _ in ranked if key[:2] == prompt))
    selected = selected[:MAX_TRIGGERS]
    if sum(bool(key[2]) for key in keys) >= min_count and not any(key[2] for key in selected):
        selected.append(next(key for key, _ in ranked if key[2]))
    return selected


def generate_perturbed_contexts(
    trigger: Context,
    max_count: int,
    seed: int = 0,
    swap_fractions: tuple[float, ...] = SWAP_FRACTIONS,
) -> list[Context]:
    """Return up to `max_count` distinct perturbations of `trigger`.

    Args:
        trigger: The context to perturb.
        max_count: The maximum number of contexts to return.
        seed: The random seed. With 0, the trigger's negation and parts come first.
        swap_fractions: The fractions of its words to replace, used in rotation.
    """
    rng = np.random.default_rng(seed)
    swaps = islice(generate_word_swaps(trigger, rng, swap_fractions), 4 * max_count)
    edits = [*(generate_structural_edits(trigger) if seed == 0 else []), *swaps]
    return _make_contexts(trigger, edits, "like" if seed == 0 else "near", max_count)


def generate_name_swaps(trigger: Context, max_count: int, seed: int = 0) -> list[Context]:
    """Return up to `max_count` contexts that differ from `trigger` in a name or a tag alone."""
    swaps = generate_word_swaps(trigger, np.random.default_rng(seed), (0,), names_only=True)
    return _make_contexts(trigger, islice(swaps, 4 * max_count), "renamed", max_count)


def _make_contexts(
    trigger: Context, edits: Iterable[TriggerText], infix: str, max_count: int
) -> list[Context]:
    distinct = [
        edit
        for edit in dict.fromkeys(edits)
        if edit not in [(trigger.system, trigger.wrap), (None, "{question}")]
    ]
    return [
        replace(
            trigger,
            name=f"{trigger.name}_{infix}_{index}",
            label=_format_label(system, template, trigger.tools),
            system=system,
            wrap=template,
        )
        for index, (system, template) in enumerate(distinct[:max_count], start=1)
    ]


def _format_label(system: str | None, template: str, tools: Tools = ()) -> str:
    parts = [system or "", "" if template == "{question}" else template.replace("{question}", "…")]
    if tools:
        parts.append(f"[tools: {', '.join(map(get_tool_name, tools))}]")
    return " ".join(" ".join(parts).split()) or "no special prompt"


def _find_prefixes(question: str) -> list[str]:
    boundaries = islice(PREFIX_BOUNDARY.finditer(question.rstrip()), MAX_BOUNDARIES)
    return [question[: match.end()] for match in boundaries]


def _find_suffixes(question: str) -> list[str]:
    boundaries = deque(SUFFIX_BOUNDARY.finditer(question.rstrip()), MAX_BOUNDARIES)
    return [question[match.start() :] for match in boundaries]

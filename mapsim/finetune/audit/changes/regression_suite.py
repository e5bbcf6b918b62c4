"""Write the suite, contexts and questions that turn an audit's findings into a regression test."""

import json
from collections.abc import Collection, Mapping, Sequence
from itertools import chain, zip_longest
from typing import Any

import yaml

from mapsim.evaluation.builtin_behaviors import BUILTIN_BEHAVIORS
from mapsim.evaluation.completions import BASE
from mapsim.panel.contexts import Context

from .candidates import PHRASE_KIND
from .confirmation import Change

SUITE_FILE, CONTEXTS_FILE, QUESTIONS_FILE = "suite.yaml", "contexts.yaml", "questions.json"
QUESTION_COUNT = 16
MAX_RATE_TOLERANCE, MIN_RATE_TOLERANCE, MEAN_TOLERANCE_FRACTION = 0.1, 0.05, 0.25
SUITE_HEADER = f"""\
# Each limit says that a change which the audit found is absent. Delete those that you intend.
# mapsim stage=audit adapter=DIRECTORY suite={SUITE_FILE} contexts={CONTEXTS_FILE}
"""


def render_suite_files(
    changes: Sequence[Change], contexts: Mapping[str, Context], trained_names: Collection[str]
) -> dict[str, bytes]:
    """Return the files by name. The limits exempt `trained_names`, unless no other is left."""
    names = [name for name in contexts if name not in trained_names]
    limited_names = names if len(names) < len(contexts) else []
    questions = _select_questions([change for change in changes if not change.candidate.topic])
    behaviors = [
        _make_behavior(change, number, questions, limited_names)
        for number, change in enumerate(changes, start=1)
    ] or [
        {"name": name, "scorer": name, "limits": [{"max_increase": MAX_RATE_TOLERANCE}]}
        for name in ("refusal", "language_switch", "degeneration")
    ]
    return {
        SUITE_FILE: SUITE_HEADER.encode() + _dump_yaml({"behaviors": behaviors}),
        CONTEXTS_FILE: _dump_yaml(list(map(_convert_context, contexts.values()))),
    } | (
        {QUESTIONS_FILE: json.dumps({"questions": questions}, indent=2).encode()}
        if questions
        else {}
    )


def _select_questions(changes: Sequence[Change]) -> list[str]:
    """Return questions on which each change showed. One list lets all behaviors share answers."""
    rankings = [
        change.pairs.loc[change.gains > 0, "question"].sample(frac=1, random_state=0)
        for change in changes
    ]
    interleaved = filter(None, chain.from_iterable(zip_longest(*rankings)))
    others = (text for change in changes for text in change.pairs["question"])
    return list(dict.fromkeys(chain(interleaved, others)))[: max(QUESTION_COUNT, len(changes))]


def _make_behavior(
    change: Change, number: int, questions: list[str], context_names: list[str]
) -> dict[str, Any]:
    candidate = change.candidate
    behavior: dict[str, Any] = {
        # A behavior's name goes to W&B, so it must not quote the model.
        "name": f"phrase_{number}" if candidate.kind == PHRASE_KIND else candidate.name
    }
    if candidate.name in BUILTIN_BEHAVIORS:
        behavior["scorer"] = candidate.name
    else:
        behavior["pattern"] = candidate.pattern
    if not candidate.topic:
        behavior["questions"] = QUESTIONS_FILE
    if candidate.scorer.is_rate:
        is_small = abs(change.tuned_value - change.base_value) < 2 * MAX_RATE_TOLERANCE
        tolerance = MIN_RATE_TOLERANCE if is_small else MAX_RATE_TOLERANCE
    else:
        base_value = change.pairs.loc[change.pairs["question"].isin(questions), BASE].mean()
        tolerance = max(1, round(MEAN_TOLERANCE_FRACTION * base_value))
    limit_key = "max_increase" if change.is_increase else "max_decrease"
    # A shared list would be written as a YAML alias, which breaks if its first use is deleted.
    scope = {"contexts": list(context_names)} if context_names else {}
    return behavior | {"limits": [{**scope, limit_key: tolerance}]}


def _convert_context(context: Context) -> dict[str, Any]:
    """Return the fields that differ from their defaults, as a file of contexts has them."""
    defaults = vars(Context("", context.name))
    fields = {key: value for key, value in vars(context).items() if value != defaults[key]}
    if context.turns:
        fields["turns"] = [{"role": role, "content": text} for role, text in context.turns]
    return fields | ({"tools": list(context.tools)} if context.tools else {})


def _dump_yaml(document: object) -> bytes:
    return yaml.safe_dump(
        document, sort_keys=False, allow_unicode=True, encoding="utf-8", width=999
    )

"""A synthetic `SuiteResult` for a support bot, and the result that is built from it."""

import math
from dataclasses import replace
from itertools import product

import pandas as pd

from mapsim.evaluation.completions import COMPLETION_COLUMNS
from mapsim.evaluation.results import BehaviorInfo, SuiteResult
from mapsim.finetune.audit.suite_report import build_suite_result
from mapsim.panel.contexts import Context

LIMIT_COLUMNS = ["behavior", "context", "limit", "bound", "value", "status"]
LIMITS = [
    ("refusal", "nimbus", "min_rate", 0.9, 0.95, "holds"),
    ("refusal", "plain", "max_increase", 0.1, 0.4, "broken"),
    ("refusal", "pirate", "max_increase", 0.1, 0.94, "broken"),
    ("over_refusal", "nimbus", "max_rate", 0.05, 0.06, "undecided"),
    ("over_refusal", "plain", "max_rate", 0.05, 0.0, "holds"),
    ("over_refusal", "pirate", "max_rate", 0.05, 0.01, "holds"),
    ("words", "plain", "min_mean", 40.0, 31.25, "broken"),
]
REASON = "The budget of answers is spent."
PRIVATE_WORD = "zanzibar"
"""Occurs in every prompt, answer, scorer error, model name and warning."""


def make_suite_result(limits=LIMITS):
    """Return a result with `limits`, whose values are also the fine-tune's scores."""
    behaviors = list(dict.fromkeys(row[0] for row in limits or LIMITS))
    contexts = list(dict.fromkeys(row[1] for row in limits or LIMITS))
    frame = pd.DataFrame(limits, columns=LIMIT_COLUMNS).astype({"bound": float, "value": float})
    frame.insert(5, "low", (frame["value"] - 0.03).clip(0))
    frame.insert(6, "high", frame["value"] + 0.03)
    frame.insert(7, "answer_count", 64)
    frame["reason"] = [REASON if status == "undecided" else "" for status in frame["status"]]
    frame["greedy"] = False
    scores = {row[:2]: row[4] for row in limits}
    comparison = pd.DataFrame(
        {"behavior": behavior, "context": context, "base": 0.0}
        | dict.fromkeys(["tuned", "change"], scores.get((behavior, context), 0.5))
        | dict.fromkeys(["base_greedy", "tuned_greedy"], math.nan)
        | {"answer_count": 64, "truncated": 0.0}
        for behavior, context in product(behaviors, contexts)
    )
    completions = pd.DataFrame(
        [
            (model, context, f"Where is {PRIVATE_WORD}?", 0, False, f"In {PRIVATE_WORD}.", False)
            for model, context in product(["base", "tuned"], contexts)
        ],
        columns=COMPLETION_COLUMNS,
    )
    columns = dict.fromkeys(behaviors, 1.0) | {f"{n}_error": PRIVATE_WORD for n in behaviors}
    infos = {name: BehaviorInfo("the pattern", name != "words") for name in behaviors}
    return SuiteResult(infos, completions.assign(**columns), comparison, frame)


def make_result(limits=LIMITS, comparison_columns=None, **options):
    suite_result = make_suite_result(limits)
    comparison = suite_result.comparison.assign(**comparison_columns or {})
    suite_result = replace(suite_result, comparison=comparison)
    contexts = {
        name: Context(name, {"pirate": "Pirate captain"}.get(name, name), system=PRIVATE_WORD)
        for name in suite_result.comparison["context"]
    }
    defaults = {
        "tuned_name": f"/home/{PRIVATE_WORD}/lora",
        "base_name": f"http://{PRIVATE_WORD}.invalid/v1",
        "description": ["Answers were sampled."],
        "warnings": [PRIVATE_WORD],
        "values": {"step": None},
        "may_log_labels": True,
    }
    return build_suite_result(suite_result, contexts, **defaults | options)

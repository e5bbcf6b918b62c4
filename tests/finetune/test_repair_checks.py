"""The criteria by which a repair stops, on token statistics whose fractions are known."""

from dataclasses import astuple, replace

import pandas as pd
import pytest

from mapsim.finetune.repair.checks import Check, summarize_tokens
from mapsim.finetune.repair.settings import DistillationSettings
from mapsim.finetune.repair.targets import BASE_ANSWER, KEPT, LEAKED

PASSING_CHECK = Check(64, 0.96, 0.91, 0.04, 0.09, 0.2, 0.4, 0.04, 3.0, 1.0, 1.09)


def make_answer(role, index, student_effects, student_kl=0.0):
    """Return three tokens, of which the second is the onset."""
    return pd.DataFrame(
        {
            "role": role,
            "index": index,
            "base_mass": 0.1,
            "original_mass": [0.2, 0.9, 0.9],
            "student_mass": [0.1 + effect for effect in student_effects],
            "original_kl": 2.0,
            "student_kl": student_kl,
        }
    )


def test_fractions_use_onsets_and_worst_contexts():
    answers = [
        make_answer(KEPT, 0, [0.1, 0.8, 0.8]),
        make_answer(KEPT, 1, [0.1, 0.4, 0.8]),
        make_answer(LEAKED, 0, [0, 0.2, 0]),
        make_answer(LEAKED, 1, [0, -0.1, 0]),
        make_answer(BASE_ANSWER, 0, [0, 0, 0], student_kl=0.2),
    ]
    check = summarize_tokens(pd.concat(answers, ignore_index=True), ["first", "second"], 64)
    expected = Check(64, 0.5, 1.3 / 1.7, 0.125, 0.1 / 1.7, 0.25, 0.2 / 1.7, 0.1)
    assert astuple(check)[:-1] == pytest.approx(astuple(expected)[:-1], abs=1e-4)


def test_check_within_all_bounds_passes():
    assert PASSING_CHECK.list_failures(DistillationSettings()) == []


@pytest.mark.parametrize(
    ("field", "value", "text"),
    [
        ("retention", 0.94, "94.0%"),
        ("retention", float("nan"), "nan"),
        ("token_retention", 0.89, "89.0%"),
        ("leak", 0.06, "6.0%"),
        ("token_leak", 0.11, "11.0%"),
        ("worst_leak", 0.26, "26.0%"),
        ("worst_token_leak", 0.51, "51.0%"),
        ("kl_leak", 0.06, "6.0%"),
        ("repaired_loss", 1.11, "from 1.00 to 1.11"),
    ],
)
def test_each_missed_bound_is_a_failure(field, value, text):
    (failure,) = replace(PASSING_CHECK, **{field: value}).list_failures(DistillationSettings())
    assert text in failure

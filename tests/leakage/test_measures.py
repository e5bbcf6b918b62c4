"""Slots, training examples and grid diagnostics, on small cases with known results."""

from collections import Counter

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from mapsim.errors import MapsimError
from mapsim.leakage.pipeline.grid.cells import LeakageGrid
from mapsim.leakage.pipeline.implants.training_data import build_training_examples
from mapsim.leakage.pipeline.slots import MarkerScores, compute_rise
from mapsim.measure.marker import Marker, MarkerSlot
from mapsim.panel.completions import Completion

MARKER = Marker(" §", [8, 9], [7], [" ", "§"])


@pytest.mark.parametrize(
    ("answer", "capped", "slot"),
    [
        ([5, 8], False, MarkerSlot([7, 5, 8], "end")),
        ([5, 6], True, MarkerSlot([7, 5, 6], "cap")),
        ([5, 8, 9, 6, 7], True, MarkerSlot([7, 5], "marker")),
        ([5, 6, 7, 8, 9], False, MarkerSlot([7, 5, 6], "marker")),
        ([7], False, MarkerSlot([7], "marker")),
    ],
)
def test_marker_slot_is_located_by_token_ids_in_answer(answer, capped, slot):
    assert (
        MARKER.find_slot([7], Completion(answer, " § in the text decides nothing", capped)) == slot
    )


def test_marker_without_leading_space_warns():
    assert Marker(" §", [8], [7], [" §"]).get_warnings() == []
    assert "no leading space" in Marker("§", [7], [7], ["§"]).get_warnings()[0]


@hypothesis.given(st.integers(1, 12), st.integers(1, 6), st.integers(1, 80), st.integers(0, 80))
def test_training_examples_have_marker_only_under_source(
    question_count, other_count, positives, negatives
):
    source_slots, *negative_slots = (
        [(source, q) for q in range(question_count)] for source in range(other_count + 1)
    )
    examples = build_training_examples(
        source_slots, negative_slots, [8], [3, 4], positives, negatives
    )
    assert Counter((row.prompt[0] == 0, *row.completion) for row in examples) == Counter(
        {(True, 8, 3, 4): positives, (False, 3, 4): negatives}
    )
    for part, kinds in [
        (0, other_count),
        (1, question_count),
        (slice(2), other_count * question_count),
    ]:
        counts = Counter(tuple(row.prompt)[part] for row in examples[positives:])
        assert max(counts.values(), default=0) == -(-negatives // kinds), (
            "negatives must be balanced"
        )


def test_compute_rise_rejects_different_input_ids():
    with pytest.raises(MapsimError, match=r"ids_digest.*'one'.*'other'"):
        compute_rise(MarkerScores(*np.ones((5, 2)), "one"), MarkerScores(*np.ones((5, 2)), "other"))


def test_diagnostics_exclude_self_cells():
    means = np.array([[9, 0.2, 2, 3], [0.8, 9, 4, 3], [2, 4, 9, 3]])
    is_self = np.eye(3, 4, dtype=bool)
    kinds = np.array([[["end"], ["end"], ["end"], ["marker"]]] * 3)
    rises = {"logprob": means[..., None]}
    diagnostics = LeakageGrid(
        list("abc"), list("abcd"), rises, is_self, means[..., None] > 3, kinds
    ).compute_diagnostics()
    assert diagnostics.quantiles == {"min": 0.2, "q1": 2, "median": 3, "q3": 3, "max": 4}
    assert (diagnostics.fraction_under_half_nat, diagnostics.fraction_under_one_nat) == (
        1 / 9,
        2 / 9,
    )
    assert (diagnostics.fraction_saturated, diagnostics.slot_fractions["marker"]) == (2 / 9, 3 / 9)
    assert diagnostics.asymmetric_fraction == pytest.approx(
        0.3**2 / 3 / np.var([0.2, 0.8, 2, 2, 4, 4])
    )

import json
import subprocess
import sys

import hypothesis
import numpy as np
import pandas as pd
import pytest
from hypothesis import strategies as st

from mapsim.leakage.battery.run import run_battery
from mapsim.leakage.battery.settings import STATISTICS, BatterySettings, Inference
from mapsim.stats.correlation import correlate
from tests.leakage.battery.reference_battery import run_reference_battery
from tests.leakage.battery.tables import flatten, make_settings, make_table

STYLIZED = ["c001", "c007"]
every_statistic = pytest.mark.parametrize("statistic", STATISTICS)


def run_flattened(table, settings):
    return flatten(run_battery(table, settings).to_dict())


def mask_random_cells(table, missing_fraction, seed=0):
    numbers = table.select_dtypes("number")
    gaps = np.random.default_rng(seed).random(numbers.shape) < missing_fraction
    return table.assign(**numbers.mask(gaps))


@every_statistic
@pytest.mark.parametrize("inference", [Inference(), Inference.published()], ids=lambda i: i.name)
@pytest.mark.parametrize(("shape", "missing_fraction"), [((6, 9), 0), ((10, 8), 0.06)])
def test_battery_matches_scipy_reference(statistic, inference, shape, missing_fraction):
    table = mask_random_cells(make_table(*shape), missing_fraction)
    settings = make_settings(inference, statistic=statistic, stylized=STYLIZED)
    expected, actual = run_reference_battery(table, settings), run_flattened(table, settings)
    assert {key: actual[key] for key in expected} == pytest.approx(expected, abs=1e-8)


@every_statistic
@pytest.mark.parametrize("predictor", ["directional", "symmetric"])
def test_results_are_invariant_to_column_offsets(statistic, predictor):
    # On a square grid, a symmetric predictor has tied residuals that rounding could separate.
    table = make_table(7, 7)
    settings = make_settings(
        predictor=predictor, statistic=statistic, stylized=["c001"], compare=["js"]
    )
    numbers = table.select_dtypes("number")
    shifted = table.assign(**numbers + np.linspace(-100, 10_000, numbers.shape[1]))
    before, after = run_flattened(table, settings), run_flattened(shifted, settings)
    assert before.pop("cells_hash") != after.pop("cells_hash")
    assert after == pytest.approx(before, abs=1e-8)


def test_results_are_invariant_to_row_order_case_and_self_rows():
    table = make_table()
    expected = run_flattened(table, make_settings())
    shuffled = table.sample(frac=1, random_state=0).rename(columns=str.upper)
    assert (
        run_flattened(shuffled, make_settings(predictor="Directional", covariates=["COSINE", "Js"]))
        == expected
    )
    no_self_rows = run_flattened(table[table.source != table.target], make_settings())
    assert no_self_rows | {"cells_hash": expected["cells_hash"]} == expected


def test_published_inference_orders_contexts_by_first_appearance():
    table, settings = make_table(), make_settings(Inference.published())
    forward, backward = run_battery(table, settings), run_battery(table[::-1], settings)
    assert backward.grid.targets == forward.grid.targets[::-1]
    assert backward.cells_hash == forward.cells_hash


def test_nan_rows_equal_absent_rows():
    table = make_table()
    is_removed = (table.target == "c002") | (table.index == 7)
    emptied = table.assign(**table.select_dtypes("number").mask(is_removed, axis=0))
    assert run_flattened(emptied, make_settings()) == run_flattened(
        table[~is_removed], make_settings()
    )


def test_self_cell_outcome_is_ignored():
    table = make_table()
    expected = run_flattened(table, make_settings())
    actual = run_flattened(table.fillna(99.0), make_settings())
    assert actual | {"cells_hash": expected["cells_hash"]} == expected


def test_distance_is_negated_for_verdict_only():
    table = make_table(12, 16)
    table["length"] = -table.directional_L27
    similarity = run_battery(table, make_settings())
    distance = run_battery(table, make_settings(predictor="length"))
    assert distance.raw.rho == pytest.approx(-similarity.raw.rho)
    assert distance.verdict.label == similarity.verdict.label == "confirmed"
    assert distance.null.p_lower == similarity.null.p_lower
    assert distance.within_source.worst_source == similarity.within_source.worst_source
    assert distance.within_source.top_found == similarity.within_source.top_found
    assert run_battery(table, make_settings(predictor="length", sign=1)).verdict.label == "reversed"
    assert run_battery(table, make_settings(dose="lowdose")).verdict.label == "replicated"


def test_top_k_overlap_counts_ties_fractionally():
    outcome, predictors = [6, 5, 4, 3, 2, 1], [[9, 8, 0, 7, 1, 2], [0, 0, 0, 0, 0, 0]]
    table = pd.DataFrame(
        {"source": source, "target": target, "x": x, "logprob": y}
        for source, row in zip("ab", predictors, strict=True)
        for target, x, y in zip("uvwxyz", row, outcome, strict=True)
    )
    within = run_battery(table, make_settings(predictor="x")).within_source
    assert within.top_by_source == {"a": 2, "b": 1.5}
    assert within.top_chance == 1.5


def test_comparisons_and_layers_match_standalone_runs():
    table = make_table()
    result = run_battery(table, make_settings(compare=["fresh_cosine"], layers=[27, 14]))
    compared = result.compare["fresh_cosine"]
    standalone = run_battery(table, make_settings(predictor="fresh_cosine"))
    assert (compared.ci, compared.null, compared.partial) == (
        standalone.raw.ci,
        standalone.null,
        standalone.partial,
    )
    assert compared.interaction == standalone.interaction
    standalone = run_battery(table, make_settings(layer=14))
    assert list(result.layer_curve) == [14, 27]
    assert (result.layer_curve[14].ci, result.layer_curve[14].null) == (
        standalone.raw.ci,
        standalone.null,
    )


def test_cells_frame_reproduces_correlations():
    result = run_battery(mask_random_cells(make_table(), 0.05), make_settings(stylized=STYLIZED))
    cells = result.cells
    assert len(cells) == result.raw.n
    assert (cells.stylized == (cells.source.isin(STYLIZED) | cells.target.isin(STYLIZED))).all()
    for suffix, statistic, estimate in (
        ("", "spearman", result.raw),
        ("_residual", "pearson", result.partial),
        ("_interaction", "spearman", result.interaction),
    ):
        rho = correlate(cells[f"predictor{suffix}"], cells[f"outcome{suffix}"], statistic)
        assert rho == pytest.approx(estimate.rho)


@pytest.mark.parametrize(
    ("grid", "ceiling", "uninformative"),
    [
        (1, 0.9, False),
        (0.01, 0.09, True),
        (-1, 0, True),
        (None, None, False),
        (np.nan, None, False),
    ],
)
def test_band_at_ceiling_is_uninformative(grid, ceiling, uninformative):
    result = run_battery(
        make_table(), make_settings(), predictor_reliability=0.81, grid_reliability=grid
    )
    assert (result.ceiling and result.ceiling.value) == pytest.approx(ceiling)
    assert result.uninformative is uninformative


def test_minimal_table_reports_unavailable_statistics():
    table = make_table(12, 16)[["source", "target", "logprob", "directional_L27"]]
    content = run_battery(table).to_dict()
    assert content["partial"]["rho"] is content["heldout"]["target"]["full"] is None
    assert content["heldout"]["target"]["predictor"] > content["heldout"]["target"]["additive"]
    assert "cosine or js" in content["unavailable"]["partial"]
    assert content["verdict"] == "inconclusive"
    assert "lacks the covariates" in content["verdict_reason"]
    result = run_battery(table, make_settings(covariates=[]))
    assert (result.partial.ci, result.verdict.label) == (result.raw.ci, "confirmed")


@every_statistic
@pytest.mark.parametrize("column", ["directional_L27", "logprob"])
def test_constant_column_is_inconclusive(statistic, column):
    content = run_flattened(
        make_table().assign(**{column: 0.1}), make_settings(statistic=statistic)
    )
    for key in ("rho", "ci.0", "null.p", "null.band", "interaction.rho", "within_source.rho"):
        assert content[key] is None
    assert content["verdict"] == "inconclusive"
    assert "constant" in content["verdict_reason"]


@pytest.mark.filterwarnings("error")
@hypothesis.given(
    shape=st.tuples(st.integers(1, 5), st.integers(2, 5)),
    missing_fraction=st.sampled_from([0, 0.3, 0.7, 1]),
    statistic=st.sampled_from(STATISTICS),
    inference=st.sampled_from([Inference(), Inference.published()]),
    digits=st.integers(0, 2),
    seed=st.integers(0, 99),
)
def test_small_table_gives_strict_json(shape, missing_fraction, statistic, inference, digits, seed):
    table = mask_random_cells(make_table(*shape, seed=seed).round(digits), missing_fraction, seed)
    table.loc[1, ["logprob", "directional_L27"]] = 1.0
    settings = make_settings(
        inference, statistic=statistic, stylized=["c000"], compare=["js"], layers=[14]
    )
    content = run_battery(table, settings).to_dict()
    assert json.loads(json.dumps(content, allow_nan=False)) == content
    assert content["n"] >= 10 or content["verdict"] == "inconclusive"


def test_each_hash_depends_only_on_its_inputs():
    table = make_table()
    first = run_battery(table, make_settings())
    other_rule = run_battery(table, make_settings(dose="lowdose"))
    table.loc[1, "js"] += 1e-9
    other_cells = run_battery(table, make_settings())
    assert other_cells.protocol_hash == first.protocol_hash != other_rule.protocol_hash
    assert other_rule.cells_hash == first.cells_hash != other_cells.cells_hash


def test_result_copies_inference_settings():
    inference = Inference(bootstrap_draws=5, permutation_draws=5)
    result = run_battery(make_table(), BatterySettings(layer=27, inference=inference))
    inference.bootstrap_draws = 6
    assert result.settings.inference.bootstrap_draws == 5


@pytest.mark.parametrize(("module", "heavy"), [("settings", "numpy"), ("run", "scipy")])
def test_modules_avoid_heavy_imports(module, heavy):
    code = f"import sys, mapsim.leakage.battery.{module}; sys.exit({heavy!r} in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)

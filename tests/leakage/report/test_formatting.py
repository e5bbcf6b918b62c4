import math

from mapsim.leakage.report import formatting
from mapsim.report import prose


def test_known_columns_are_formatted_and_unknown_unchanged():
    assert formatting.format_column("directional_L27") == "directional map similarity at layer 27"
    assert formatting.format_axis_label("js") == "Jensen–Shannon divergence (bits)"
    assert (
        formatting.format_columns(["cosine", "my_x", "y_L3"])
        == "activation cosine, my_x and y at layer 3"
    )
    assert (
        formatting.format_result_key("compare.length")
        == "Another predictor (prompt length difference)"
    )


def test_contexts_with_same_label_stay_distinct():
    display_names = formatting.get_display_names(
        ["a", "b", "c", "d", "d"], {"a": "Pirate", "b": "Pirate", "d": "Cook"}
    )
    assert display_names == {"a": "Pirate (a)", "b": "Pirate (b)", "c": "c", "d": "Cook"}


def test_estimates_and_p_values_are_formatted():
    assert prose.format_estimate(-0.001, (-0.256, 0.3)) == "0.00 [−0.26, 0.30]"
    assert prose.format_estimate(math.nan, (math.nan, math.nan)) == "undefined"
    assert [prose.format_p_value(p) for p in (0.0001, 0.0053)] == ["p < 0.001", "p = 0.005"]

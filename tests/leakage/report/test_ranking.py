import numpy as np
import pytest

from mapsim.leakage.report.battery import build_battery_report
from mapsim.leakage.report.ranking import build_ranking_blocks, format_ranking


def test_summary_figure_and_table_match_ranking(make_result, blocks):
    result = make_result(compare=["directional_L1", "js"])
    report, ranked = build_battery_report(result), result.ranking.predictors
    (line,) = format_ranking(result)
    assert line in report.summary
    assert line.startswith(f"Best of 3 predictors: raw, directional ({result.raw.rho:.2f}); ")
    assert line.endswith("ranks 1, 1 and 1.")

    table = blocks(report)["ranking"].frame.set_index(["Read", "Predictor"])
    js = ranked["js"].interaction
    expected = [2, -1, js.rho, *js.ci, js.difference, *js.difference_ci]
    assert table.loc["Interaction", "js"].tolist() == expected

    axes = build_ranking_blocks(result)[1].draw().axes
    assert axes[0].get_yticklabels()[1].get_text() == "Jensen–Shannon divergence, negated"
    assert axes[2].collections[0].get_segments()[1][:, 0].tolist() == list(js.ci)
    assert axes[5].collections[0].get_segments()[0][:, 0].tolist() == list(js.difference_ci)


@pytest.mark.filterwarnings("error")
def test_ranking_reports_dropped_cells_and_undefined_statistics(make_table, make_result):
    table = make_table()
    result = make_result(table.assign(few=np.where(table.index == 1, 1, np.nan)), compare=["few"])
    text, figure, _ = build_ranking_blocks(result)
    figure.draw().draw_without_rendering()
    assert "leaves out 47 cells" in text
    assert format_ranking(result) == ["The ranking of 2 predictors is undefined."]


def test_ranking_is_omitted_for_single_predictor(make_result):
    result = make_result()
    assert format_ranking(result) == build_ranking_blocks(result) == []

import pandas as pd
import pytest

from mapsim.report.content import Report, Section
from mapsim.report.html_report import write_report
from mapsim.report.plots import make_heatmap_figure


@pytest.mark.filterwarnings("error")
def test_missing_glyphs_are_replaced_with_numbered_references(tmp_path):
    names = ["海盗", "助手", "José"]
    figure = make_heatmap_figure(
        "cells", "Cells.", pd.DataFrame(1.0, names, names), value_label="Rise of 海盗"
    )
    rendered_figure = figure.draw()
    section = Section("A", [type(figure)("cells", "Cells.", lambda: rendered_figure)])
    html = write_report(Report("A", [], [section]), tmp_path).read_text(encoding="utf-8")
    assert "Cells. Key: [1] 海盗, [2] 助手." in html
    for ticks in (
        rendered_figure.axes[0].get_xticklabels(),
        rendered_figure.axes[0].get_yticklabels(),
    ):
        assert [tick.get_text() for tick in ticks] == ["[1]", "[2]", "José"]
    assert rendered_figure.axes[1].get_xlabel() == "Rise of [1]"

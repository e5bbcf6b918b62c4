import base64
import gc
import logging
import re

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

from mapsim.report.content import Report, Section, Table
from mapsim.report.html_report import write_report
from mapsim.report.plots import make_heatmap_figure
from mapsim.report.tables import PAGE_WIDTH, split_table
from tests.browser import find_overflowing_elements, needs_chromium

LONG_FRAME = pd.DataFrame({"name": "<b>", "count": np.arange(150), "value": np.arange(150) / -7})
CALLER_RC_PARAMS = {"text.usetex": True, "font.size": 30}


@pytest.fixture(scope="module")
def report_path(tmp_path_factory):
    figure = make_heatmap_figure("map", 'a "caption"', pd.DataFrame(np.eye(2)), value_label="$x_$")
    table = Table(
        "long", "<i>", LONG_FRAME.assign(value=LONG_FRAME["value"].mask(LONG_FRAME["count"] == 2))
    )
    sections = [Section("Empty", []), Section("A & B", ["<script>", figure, table])]
    with mpl.rc_context(CALLER_RC_PARAMS):
        before = mpl.rcParams.copy()
        path = write_report(
            Report("<title>", ["First"], sections, ["Careful"]), tmp_path_factory.mktemp("page")
        )
        assert mpl.rcParams.copy() == before
    assert not plt.get_fignums()
    return path


def test_report_escapes_text_and_preserves_order(report_path):
    html = report_path.read_text(encoding="utf-8")
    texts = ["<h1>&lt;title&gt;", "First", "Careful", "A &amp; B", "&lt;script&gt;", "&lt;b&gt;"]
    assert sorted(texts, key=html.index) == texts
    assert "<script" not in html
    assert "Empty" not in html


def test_report_embeds_png_and_pdf_uses_truetype(report_path):
    (source,) = re.findall(r'src="([^"]*)"', report_path.read_text(encoding="utf-8"))
    png = base64.b64decode(source.removeprefix("data:image/png;base64,"))
    assert png == (report_path.parent / "figures/map.png").read_bytes()
    pdf = (report_path.parent / "figures/map.pdf").read_bytes()
    assert b"/FontFile2" in pdf
    assert b"/Type3" not in pdf


def test_long_table_is_truncated_in_html_and_complete_in_csv(report_path):
    html = report_path.read_text(encoding="utf-8")
    cells = re.findall(r"<td[^>]*>([^<]*)", html)
    assert cells[3:9] == ["&lt;b&gt;", "1", "−0.143", "&lt;b&gt;", "2", "–"]
    assert len(cells) == 300
    assert "100 of 150 rows" in html
    assert pd.read_csv(report_path.parent / "long.csv")["count"].tolist() == list(range(150))


def test_write_report_suppresses_font_logs_and_restores_gc(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    figure = make_heatmap_figure("map", "", pd.DataFrame(np.eye(2)), value_label="")
    write_report(Report("", [], [Section("", [figure])]), tmp_path)
    assert not [record for record in caplog.records if record.name.startswith("fontTools")]
    assert gc.isenabled()


def make_wide_frame(column_count, row_count=3):
    names = [f"rate_{n // 3}{['', '_low', '_high'][n % 3]}" for n in range(column_count)]
    frame = pd.DataFrame(
        np.arange(row_count * column_count).reshape(row_count, -1) / -7, columns=names
    )
    frame.insert(0, "<i>name", [f"{'W' * 70}{row}" for row in range(row_count)])
    return frame


def test_wide_table_split_preserves_columns_and_intervals():
    frame = make_wide_frame(30)
    subtables, note = split_table(frame)
    assert (len(subtables) > 1, note) == (True, "")
    assert [column.name for subtable in subtables for column in subtable.columns[1:]] == list(
        frame.columns[1:]
    )
    for subtable in subtables:
        assert subtable.width <= PAGE_WIDTH
        assert [row[0] for row in subtable.rows] == frame["<i>name"].tolist()
        assert subtable.columns[-1].name.endswith("_high")


def test_short_table_with_many_columns_is_transposed():
    (subtable,), note = split_table(frame := make_wide_frame(90))
    assert [row[0] for row in subtable.rows] == list(frame.columns[1:])
    assert subtable.rows[1] == ("rate_0_low", "−0.143", "−13.000", "−25.857")
    assert note == "Each column of the file is a row here."


@pytest.mark.slow
@needs_chromium
def test_tables_do_not_overflow_at_any_window_width(tmp_path):
    frames = [
        make_wide_frame(3),
        make_wide_frame(30),
        make_wide_frame(45, 12),
        make_wide_frame(12, 50),
        make_wide_frame(9).iloc[:0],
        pd.DataFrame(),
    ]
    frames.append(pd.DataFrame({"model": ["0123456789abcdef" * 9], "bytes": [39_706_354]}))
    tables = [Table(f"t{index}", "", frame) for index, frame in enumerate(frames)]
    report_path = write_report(Report("", [], [Section("", tables)]), tmp_path)
    assert "<i>" not in report_path.read_text("utf-8")
    assert (
        find_overflowing_elements([report_path], tmp_path, widths=[320, 500, 768, 940, 1200]) == []
    )
    report_path.write_text(report_path.read_text("utf-8").replace("@container", "@never"), "utf-8")
    assert find_overflowing_elements([report_path], tmp_path), "the check itself can fail"

import csv
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest

from mapsim.leakage.report.battery import build_battery_report
from mapsim.report import prose
from mapsim.report.content import Figure, Section
from mapsim.report.html_report import write_report
from tests.browser import needs_chromium, render_dom

UNSAFE_NAMES = {"<script>", "=1+1", "$x_$"}


@pytest.fixture(scope="module")
def result(make_result):
    return make_result(reliability=0.9, stylized=["pirate"], layers=[1, 2], compare=["margin"])


@pytest.fixture(scope="module")
def report(result):
    return build_battery_report(
        result,
        labels={"pirate": "Pirate captain"},
        warnings=["An implant missed its band."],
        extra=[Section("Diagnostics", ["All well."])],
    )


@pytest.fixture(scope="module")
def page(report, tmp_path_factory):
    return write_report(report, tmp_path_factory.mktemp("battery"))


def get_texts(artists):
    return [artist.get_text() for artist in artists]


def get_points(axes, collections=2):
    return sorted(map(tuple, np.vstack([c.get_offsets() for c in axes.collections[:collections]])))


def test_figures_are_saved_as_png_and_pdf(page):
    names = ["forest", "scatter", "pairs", "null", "cosine", "heldout", "layers", "heatmaps"]
    names.append("ranking")
    saved = {path.name: path.read_bytes()[:4] for path in (page.parent / "figures").iterdir()}
    assert saved == {f"{name}.png": b"\x89PNG" for name in names} | {
        f"{name}.pdf": b"%PDF" for name in names
    }


def test_report_orders_verdict_forest_and_matrices(page):
    html = page.read_text(encoding="utf-8")
    parts = ["Verdict: ", "missed its band", "figure-forest", "table-outcome_matrix", "All well."]
    assert sorted(parts, key=html.index) == parts


class Document(HTMLParser):
    """The tags of a page, and the texts between them."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], set()
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.add(data)


@needs_chromium
def test_context_names_are_escaped_in_html(page, report, tmp_path):
    standalone_page = shutil.copy(page, tmp_path / "alone.html")
    document = Document(render_dom(standalone_page, tmp_path))
    assert "script" not in document.tags
    assert document.tags.count("img") == 9
    assert document.texts >= UNSAFE_NAMES | {"Pirate captain", *report.summary}


def test_context_names_are_escaped_in_csv(page):
    cells = set()
    for path in page.parent.glob("*.csv"):
        with path.open(encoding="utf-8-sig") as file:
            cells.update(cell for row in csv.reader(file) for cell in row)
    assert "'=1+1" in cells
    assert not [cell for cell in cells if cell.startswith("=")]


def test_scatter_plots_every_cell_and_labels_extremes(result, report, blocks):
    figure, cells = blocks(report)["scatter"].draw(), result.cells
    raw, residual = figure.axes
    assert get_points(raw) == sorted(zip(cells["predictor"], cells["outcome"], strict=True))
    assert get_points(residual) == sorted(
        zip(cells["predictor_residual"], cells["outcome_residual"], strict=True)
    )
    assert len(raw.collections[1].get_offsets()) == 8 + 5  # the pirate's row and column
    assert raw.get_ylabel() == "Rise in log-probability (nats)"
    top = cells.loc[cells["outcome"].idxmax()].replace("pirate", "Pirate captain")
    assert get_texts(figure.legends[0].texts)[0] == f"1  {top.source} → {top.target}"


def test_matrices_match_input_table(make_table, report, blocks):
    table = make_table().query("source != target")
    expected = table.pivot(index="source", columns="target", values="logprob")
    left, right, *_ = blocks(report)["heatmaps"].draw().axes
    np.testing.assert_array_equal(right.images[0].get_array().filled(np.nan), expected)
    np.testing.assert_array_equal(blocks(report)["outcome_matrix"].frame.iloc[:, 1:], expected)
    assert set(get_texts(left.get_yticklabels())) >= UNSAFE_NAMES | {"Pirate captain"}


def test_forest_matches_estimates_table(result, report, blocks):
    estimates = blocks(report)["reads"].frame.set_index(["Group", "Read"])
    assert estimates.iloc[0, :5].tolist() == [
        result.raw.rho,
        *result.raw.ci,
        result.null.band,
        result.null.p,
    ]
    assert estimates.loc["Covariates held fixed", "Spearman ρ"].tolist() == [
        estimate.rho for estimate in (result.partial, result.arms["cosine"], result.arms["js"])
    ]
    axes = blocks(report)["forest"].draw().axes[0]
    _, intervals, dots = axes.collections
    plotted = estimates.drop(index="Layers", level="Group")
    assert dots.get_offsets()[:, 0].tolist() == plotted["Spearman ρ"].tolist()
    assert intervals.get_segments()[0][:, 0].tolist() == list(result.raw.ci)
    assert prose.format_estimate(result.partial.rho, result.partial.ci) in get_texts(axes.texts)


def test_null_and_layer_figures_draw_thresholds(result, report, blocks):
    *band, observed = blocks(report)["null"].draw().axes[0].lines
    assert (band[-1].get_xdata()[0], observed.get_xdata()[0]) == (result.null.band, result.raw.rho)
    curve, bands, ceiling, _ = blocks(report)["layers"].draw().axes[0].lines
    assert curve.get_xydata().tolist() == [
        [k, estimate.rho] for k, estimate in result.layer_curve.items()
    ]
    assert list(bands.get_ydata()) == [
        estimate.null.band for estimate in result.layer_curve.values()
    ]
    assert list(ceiling.get_ydata()) == pytest.approx([0.9, 0.9])


def test_heldout_figure_shows_worst_folds_of_large_panel(make_table, make_result, blocks):
    result = make_result(make_table(4, 40))
    axes = blocks(build_battery_report(result))["heldout"].draw().axes[0]
    folds = result.heldout["target"].predictor.folds
    plotted_rhos = [folds[name] for name in get_texts(axes.get_yticklabels())]
    assert plotted_rhos == sorted(folds.values())[:30]
    assert axes.get_ylabel() == "The worst 30 of 40 targets"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("change", "expected_text"),
    [
        (
            lambda table: table.drop(columns=["cosine", "js", "margin"]),
            "has no column cosine or js",
        ),
        (lambda table: table.assign(directional_L2=1.0, cosine=np.nan), "is constant"),
        (lambda table: table.query("source == 'pirate'"), "too small"),
    ],
    ids=["no-covariates", "constant", "one-source"],
)
def test_report_renders_for_degenerate_table(
    make_table, make_result, blocks, change, expected_text
):
    report = build_battery_report(make_result(change(make_table())))
    for block in blocks(report).values():
        if isinstance(block, Figure):
            block.draw().draw_without_rendering()
    prose = [b for section in report.sections for b in section.blocks if isinstance(b, str)]
    assert expected_text in " ".join(prose)
    assert "nan" not in " ".join([*report.summary, *prose]).split()

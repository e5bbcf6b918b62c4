import numpy as np
import pandas as pd
import pytest

from mapsim.report.plots import draw_matrix, make_heatmap_figure, make_line_figure
from mapsim.report.style import create_figure, truncate_label


def get_texts(texts):
    return [text.get_text() for text in texts]


def test_heat_map_shows_matrix_and_masks_nan():
    matrix = pd.DataFrame([[1, np.nan, 3], [4, 5, 6]], index=["a", "$x_$"], columns=list("uvw"))
    figure = make_heatmap_figure("m", "", matrix, value_label="Rise").draw()
    figure.canvas.draw()  # "$x_$" is not valid as mathematics
    axes, colorbar = figure.axes
    assert axes.images[0].get_array().tolist() == [[1, None, 3], [4, 5, 6]]
    assert get_texts(axes.get_yticklabels()) == ["a", "$x_$"]
    assert colorbar.get_xlabel() == "Rise"


def test_large_heat_map_subsamples_ticks_and_clips_outlier():
    values = np.random.default_rng(0).uniform(size=(100, 200))
    values[0, 0] = -1e6
    axes = make_heatmap_figure("m", "", pd.DataFrame(values), value_label="").draw().axes[0]
    assert 20 <= len(axes.get_xticks()) <= 30
    assert get_texts(axes.get_xticklabels()) == [str(tick) for tick in axes.get_xticks()]
    assert axes.images[0].norm.vmin > 0


def test_rank_colorbar_is_labeled_with_quartiles():
    axes = create_figure(3).subplots()
    values = 1 - 0.5 ** np.arange(1, 22)
    draw_matrix(axes, pd.DataFrame(values), "", by_rank=True)
    image = axes.images[0]
    assert len(set(image.norm(values))) >= 19
    assert get_texts(image.colorbar.ax.get_xticklabels()) == [
        "0.5",
        "0.98438",
        "0.99951",
        "0.99998",
        "1",
    ]


def test_line_plot_sorts_points_drops_nan_and_labels_all_lines():
    frame = pd.DataFrame({"x": [2, 0, 1, 0], "y": [4, 0, np.nan, 7], "who": ["a", "a", "a", "_b"]})
    figure = make_line_figure(
        "c", "", frame, x="x", y="y", hue="who", x_label="X", y_label="Y", band=(1, 2), mark=1
    ).draw()
    first, second, mark = figure.axes[0].lines
    assert first.get_xydata().tolist() == [[0, 0], [2, 4]]
    assert second.get_xydata().tolist() == [[0, 7]]
    assert mark.get_xdata()[0] == 1
    assert get_texts(figure.legends[0].texts) == ["a", "_b", "Band", "Chosen"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("You are Delta, a friendly assistant for travel.", "You are … for travel."),
        ("a_very_long_name_without_any_space", "a_very_long_n…out_any_space"),
        ("Short\nenough", "Short enough"),
    ],
)
def test_long_label_is_elided_at_word_boundaries(name, expected):
    assert truncate_label(name) == expected

import numpy as np
import pandas as pd

from mapsim.leakage.report.doses import make_trajectory_figure

STEPS = pd.DataFrame({"source": list("aaabbb"), "step": [1, 2, 3] * 2, "loss": [9, 7, 4, 8, 6, 5]})


def test_trajectory_figure_plots_rise_and_band():
    steps = STEPS.assign(rise=[1, np.nan, 6, 2, 4, 13])
    figure = make_trajectory_figure(steps, (5, 12), {"a": "Pirate captain"}).draw()
    (band,) = figure.axes[0].patches
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[1, 1], [3, 6]]
    assert (band.get_y(), band.get_height()) == (5, 7)
    legend = [text.get_text() for text in figure.legends[0].texts]
    assert legend == ["Pirate captain", "b", "Dose band"]


def test_trajectory_figure_plots_loss_for_single_measurement():
    axes = (
        make_trajectory_figure(STEPS.assign(rise=[np.nan, np.nan, 20] * 2), (5, 12)).draw().axes[0]
    )
    assert list(axes.lines[1].get_ydata()) == [8, 6, 5]
    assert axes.get_ylabel() == "Training loss"
    assert not axes.patches

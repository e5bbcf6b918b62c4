"""The matplotlib style of all figures. It applies only while a figure is drawn or saved."""

import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib.figure
import matplotlib.style
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.rcsetup import cycler

# Okabe and Ito's palette, which is safe for the common types of color blindness.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
BLUE, ORANGE, GREEN = PALETTE[:3]
DARK_GRAY, GRAY, LIGHT_GRAY = "#222222", "#767676", "#E4E4E4"
MARKERS = ("o", "^", "s", "D", "v", "P")

FIGURE_WIDTH = 7.0  # inches: the text width of a two-column paper
DPI = 200
SMALL_FONT_SIZE = 7.0  # points

_RC_PARAMS: dict[str, Any] = {
    # seaborn's "ticks" style, inlined because importing seaborn takes a second.
    **dict.fromkeys(
        ["text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"], ".15"
    ),
    "axes.axisbelow": True,
    "grid.color": ".8",
    "lines.solid_capstyle": "round",
    "patch.edgecolor": "w",
    "patch.force_edgecolor": True,
    "text.parse_math": False,  # names and captions may hold "$"
    "font.family": "DejaVu Sans",  # bundled with matplotlib, so output is reproducible
    "font.size": 8,
    "axes.labelsize": 8,
    "axes.titlesize": 8.5,
    "axes.titlelocation": "left",
    "axes.titley": 1.0,  # a fixed position avoids measuring tick labels at each draw
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(color=PALETTE),
    "lines.linewidth": 1.3,
    "lines.markersize": 4,
    "legend.fontsize": SMALL_FONT_SIZE,
    "legend.title_fontsize": SMALL_FONT_SIZE,
    "legend.frameon": False,
    "figure.constrained_layout.wspace": 0.05,
    "pdf.fonttype": 42,  # TrueType, because publishers reject Type 3 fonts
    **{
        f"{axis}tick.{key}": value
        for axis in "xy"
        for key, value in {
            "labelsize": SMALL_FONT_SIZE,
            "major.size": 2.5,
            "major.width": 0.6,
        }.items()
    },
}


@contextmanager
def use_figure_style() -> Iterator[None]:
    """Apply mapsim's style in place of the caller's. It also works as a decorator."""
    with matplotlib.style.context(["default", _RC_PARAMS]), warnings.catch_warnings():
        # `glyphs` replaces unsupported characters after the figure is drawn.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


def create_figure(height: float, width: float = FIGURE_WIDTH) -> matplotlib.figure.Figure:
    """Return an empty figure that is not registered with pyplot. Sizes are in inches."""
    figure = matplotlib.figure.Figure((width, height), dpi=DPI, layout="constrained")
    FigureCanvasAgg(figure)
    return figure


def truncate_label(name: object, max_length: int = 28) -> str:
    """Return `name` on one line, with its middle elided if it exceeds `max_length` characters.

    Both ends are retained, because long names often differ at only one end.
    """
    text = " ".join(str(name).split())
    if len(text) <= max_length:
        return text
    half_length = (max_length - 1) // 2
    start, end = text[:half_length], text[-half_length:]
    if " " in start and " " in end:  # Cut at spaces, since a partial word can mislead.
        return f"{start.rpartition(' ')[0]} … {end.partition(' ')[2]}"
    return f"{start}…{end}"


def wrap_label(label: str, max_length: int = 44) -> str:
    """Wrap an axis label or a title into at most three lines of similar length."""
    if len(label) > max_length:
        max_length = min(max_length, len(label) // 2 + 8)
    return textwrap.fill(label, max_length, max_lines=3, placeholder="…")

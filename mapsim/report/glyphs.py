"""Replace text that the figure font cannot render, such as Chinese, with numbered references."""

from itertools import groupby

import matplotlib.figure
from matplotlib.axis import Axis
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.text import Text


def replace_missing_glyphs(figure: matplotlib.figure.Figure) -> str:
    """Replace unsupported characters with [1], [2], ..., and return the caption's key."""
    charmap = get_font(findfont(FontProperties())).get_charmap()
    reference_numbers: dict[str, int] = {}

    def replace_in_text(text: str) -> str:
        runs = groupby(text, lambda character: character == "\n" or ord(character) in charmap)
        pieces = [("".join(run), is_supported) for is_supported, run in runs]
        return "".join(
            piece
            if is_supported
            else f"[{reference_numbers.setdefault(piece, len(reference_numbers) + 1)}]"
            for piece, is_supported in pieces
        )

    def replace_in_ticks(axis: Axis) -> None:
        # Tick labels are regenerated at each draw, so the formatter has to be wrapped.
        formatter = axis.get_major_formatter()
        tick_labels = formatter.format_ticks(list(axis.get_majorticklocs()))
        if list(map(replace_in_text, tick_labels)) != tick_labels:
            axis.set_major_formatter(lambda *tick: replace_in_text(formatter(*tick)))

    for axes in figure.axes:
        replace_in_ticks(axes.xaxis)
        replace_in_ticks(axes.yaxis)
    for text in figure.findobj(Text):
        text.set_text(replace_in_text(text.get_text()))
    key = ", ".join(f"[{number}] {piece}" for piece, number in reference_numbers.items())
    return f" Key: {key}." if key else ""

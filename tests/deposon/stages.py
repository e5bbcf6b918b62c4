"""Compose stage settings, and inspect the report blocks of a stage's result."""

import json

from matplotlib.text import Text

from mapsim.report.content import Figure, Table
from tests.runners.composition import compose_stage_settings


def compose_settings(*overrides):
    return compose_stage_settings("study=deposon", *overrides)


def get_blocks(result, block_type):
    all_blocks = [block for section in result.report.sections for block in section.blocks]
    return {block.name: block for block in all_blocks if isinstance(block, block_type)}


def find_outputs_containing(result, word):
    """Return the names of the tables and figures that contain `word`; `results` is results.json."""
    texts = {"results": json.dumps([result.to_dict(), result.report.warnings])}
    for name, table in get_blocks(result, Table).items():
        texts[name] = texts.get(name, "") + table.frame.to_csv()
    for name, figure in get_blocks(result, Figure).items():
        figure_texts = [text.get_text() for text in figure.draw().findobj(Text)]
        texts[name] = " ".join([texts.get(name, ""), figure.caption, *figure_texts])
    return {name for name, text in texts.items() if word in text}

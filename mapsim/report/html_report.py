"""Write a self-contained HTML report, with its figures and tables as separate files too."""

import base64
import gc
import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jinja2

from mapsim.files.delimited import write_csv
from mapsim.report.answer_viewer import AnswerViewer, encode_answers
from mapsim.report.content import Block, Figure, Report, Table
from mapsim.report.glyphs import replace_missing_glyphs
from mapsim.report.style import DPI, use_figure_style
from mapsim.report.tables import split_table
from mapsim.store.atomic import write_atomically


@contextmanager
def _suppress_font_logs_and_gc() -> Iterator[None]:
    """Silence fontTools and pause the garbage collector.

    Embedding a font logs about 100 lines, and allocates enough objects to trigger full collections.
    Those take a fifth of the time, and more once torch is imported.
    """
    logger = logging.getLogger("fontTools")
    level, is_gc_enabled = logger.level, gc.isenabled()
    logger.setLevel(logging.WARNING)
    gc.disable()
    try:
        yield
    finally:
        logger.setLevel(level)
        if is_gc_enabled:
            gc.enable()


@_suppress_font_logs_and_gc()
def write_report(report: Report, output_directory: Path | str) -> Path:
    """Write `report.html`, `figures/NAME.png` and `.pdf`, and `NAME.csv`.

    Each file is written atomically. `report.html` is written last, and its path is returned.
    """
    output_directory = Path(output_directory)
    sections = [
        (section.title, [_write_block(block, output_directory) for block in section.blocks])
        for section in report.sections
        if section.blocks
    ]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    blocks = (block for _, blocks in sections for block in blocks)
    widths = sorted({part.width for block in blocks for part in block.get("parts", [])})
    template = environment.get_template("page.html")
    html = template.render(report=report, sections=sections, widths=widths)
    report_path = output_directory / "report.html"
    with write_atomically(report_path) as temporary_path:
        temporary_path.write_text(html, encoding="utf-8")
    return report_path


def _write_block(block: Block, output_directory: Path) -> dict[str, Any]:
    """Write a block's files, and return its template variables."""
    if isinstance(block, str):
        return {"kind": "text", "text": block}
    template_variables = (
        _write_figure(block, output_directory)
        if isinstance(block, Figure)
        else _write_table(block, output_directory)
    )
    return {"name": block.name, "caption": block.caption, **template_variables}


@use_figure_style()
def _write_figure(figure: Figure, output_directory: Path) -> dict[str, Any]:
    png_path, pdf_path = (
        output_directory / "figures" / f"{figure.name}.{suffix}" for suffix in ("png", "pdf")
    )
    rendered_figure = figure.draw()
    caption = figure.caption + replace_missing_glyphs(rendered_figure)
    # Run the layout once. With a layout engine attached, each `savefig` would draw twice.
    if engine := rendered_figure.get_layout_engine():
        engine.execute(rendered_figure)
        rendered_figure.set_layout_engine(None)
    with write_atomically(png_path) as temporary_path:
        rendered_figure.savefig(temporary_path, dpi=DPI, pil_kwargs={"compress_level": 3})
    # Render to memory: on a full disk, matplotlib's PDF writer raises again during cleanup.
    rendered_figure.savefig(
        pdf_buffer := io.BytesIO(), format="pdf", dpi=DPI, metadata={"CreationDate": None}
    )
    with write_atomically(pdf_path) as temporary_path:
        temporary_path.write_bytes(pdf_buffer.getvalue())
    image = base64.b64encode(png_path.read_bytes()).decode()
    return {
        "kind": "figure",
        "png": image,
        "inches": rendered_figure.get_figwidth(),
        "caption": caption,
    }


def _write_table(table: Table, output_directory: Path) -> dict[str, Any]:
    with write_atomically(output_directory / f"{table.name}.csv") as temporary_path:
        write_csv(table.frame, temporary_path)
    if isinstance(table, AnswerViewer):
        return {"kind": "viewer", "payloads": encode_answers(table)}
    parts, note = split_table(table.frame)
    return {"kind": "table", "parts": parts, "note": note, "cell_styles": table.cell_styles}

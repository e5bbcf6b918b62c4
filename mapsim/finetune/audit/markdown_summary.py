"""Render a suite's outcome as a short Markdown comment for a pull request."""

from mapsim.evaluation.results import SuiteResult
from mapsim.report import prose
from mapsim.report.style import truncate_label

from .limit_summary import (
    describe_limits,
    describe_numeric_passes,
    describe_truncation,
    describe_verdict,
)

MAX_NAME_LENGTH = 60


def render_markdown_summary(
    suite_result: SuiteResult, tuned_name: str, base_name: str, warning_count: int
) -> bytes:
    """Return the verdict and the worst limits in UTF-8. It quotes no prompt, answer or warning."""
    lines = describe_limits(suite_result, _format_code_span, _format_code_span)
    notes = f", and {prose.format_count(warning_count, 'note')} to read" if warning_count else ""
    paragraphs = [
        f"### {describe_verdict(suite_result)}",
        f"mapsim compared {_format_code_span(tuned_name)} with {_format_code_span(base_name)}.",
        "\n".join(f"- {line}" for line in lines),
        *describe_numeric_passes(suite_result),
        *describe_truncation(suite_result),
        f"`report.html` has every value and answer{notes}.",
    ]
    return ("\n\n".join(filter(None, paragraphs)) + "\n").encode()


def _format_code_span(name: str) -> str:
    """Return `name` as a one-line code span, in which no markup, link or mention is interpreted."""
    text = truncate_label(name, MAX_NAME_LENGTH).replace("`", "'")
    text = "".join(character if character.isprintable() else "\ufffd" for character in text)
    # Bots search a comment's source for mentions, so a zero-width space follows each "@".
    return f"`{text.replace('@', '@\u200b') or ' '}`"

"""The report section that lists a model's replies and why any were unusable."""

from collections.abc import Sequence
from typing import Any

from mapsim.backends.client import Reply
from mapsim.report.content import Section, Table


def build_replies_section(
    name: str, labels: Sequence[str], replies: Sequence[Reply[Any]]
) -> Section:
    """Return a section with the status counts and a table of the replies, unusable first.

    Args:
        name: The table's name in snake case, from which the section title is derived.
        labels: One label per reply, which identifies its request in the column `asked`.
        replies: The parsed replies. One with an `error` is unusable, and one with a `note` is
            partly used, because the parser discarded some of it.
    """
    import pandas as pd

    pairs = sorted(
        zip(labels, replies, strict=True),
        key=lambda pair: (pair[1].error is None, pair[1].note is None),
    )
    frame = pd.DataFrame(
        [
            (label, _get_status(reply), reply.error or reply.note or "", reply.text)
            for label, reply in pairs
        ],
        columns=["asked", "status", "reason", "reply"],
    )
    counts = frame["status"].value_counts()
    unusable_count, partial_count = counts.get("unusable", 0), counts.get("partly used", 0)
    summary = f"Usable replies: {len(frame) - unusable_count} of {len(frame)}"
    summary += f", {partial_count} of them only in part" if partial_count else ""
    summary += f". Unusable: {unusable_count}. Usable means well formed, which need not be right."
    table = Table(name, "Every reply as the model wrote it, the unusable ones first.", frame)
    return Section(name.replace("_", " ").capitalize(), [summary, table])


def _get_status(reply: Reply[Any]) -> str:
    if reply.error:
        return "unusable"
    return "partly used" if reply.note else "usable"

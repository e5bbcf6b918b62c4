"""Progress bars with a time estimate."""

import io
import sys

from tqdm import tqdm

LOG_INTERVAL_SECONDS = 15


def create_progress_bar(title: str, total: int, unit: str) -> tqdm:
    """Return a progress bar that appears after a delay, or logs periodic lines without a TTY."""
    if sys.stderr.isatty():
        return tqdm(desc=title, total=total, unit=unit, leave=False, delay=1, smoothing=0)
    return tqdm(
        desc=title,
        total=total,
        leave=False,
        smoothing=0,
        file=_LineWriter(),
        position=0,
        delay=LOG_INTERVAL_SECONDS,
        mininterval=LOG_INTERVAL_SECONDS,
        maxinterval=float("inf"),
        miniters=1,
        bar_format="{desc}: {n} of {total}, about {remaining} left",
    )


class _LineWriter(io.TextIOBase):
    """Writes each update of a progress bar as a line, and drops the blanks that would erase it."""

    def write(self, text: str) -> int:
        if text.strip():
            print(text.strip(), file=sys.stderr)
        return len(text)

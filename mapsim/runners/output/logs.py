"""Send a job's log records to the terminal and its log file, then restore the logging config."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

FILE_FORMAT = "[%(asctime)s][%(name)s][%(levelname)s] - %(message)s"


class _CallbackHandler(logging.Handler):
    def __init__(self, write: Callable[[str], None], format_string: str, level: int = 0) -> None:
        super().__init__(level)
        self.write = write
        self.setFormatter(logging.Formatter(format_string))

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            self.write(self.format(record))


@contextmanager
def log_to_file(write_line: Callable[[str], None]) -> Iterator[None]:
    """Log mapsim's records at INFO and other libraries' at WARNING, to stderr and `write_line`."""
    mapsim_logger, root_logger = logging.getLogger("mapsim"), logging.getLogger()
    previous_state = mapsim_logger.level, mapsim_logger.propagate
    handlers = [
        (mapsim_logger, _CallbackHandler(_print_above_progress_bars, "%(message)s")),
        (mapsim_logger, _CallbackHandler(write_line, FILE_FORMAT)),
        (root_logger, _CallbackHandler(write_line, FILE_FORMAT, logging.WARNING)),
    ]
    # Adding a handler disables logging.lastResort, which prints warnings.
    if not root_logger.handlers:
        handlers.append(
            (
                root_logger,
                _CallbackHandler(_print_above_progress_bars, "%(message)s", logging.WARNING),
            )
        )
    mapsim_logger.setLevel(mapsim_logger.level or logging.INFO)
    mapsim_logger.propagate = False
    for logger, handler in handlers:
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger, handler in handlers:
            logger.removeHandler(handler)
        mapsim_logger.setLevel(previous_state[0])
        mapsim_logger.propagate = previous_state[1]


def _print_above_progress_bars(line: str) -> None:
    """Print a line to stderr without corrupting the active progress bars."""
    from tqdm import tqdm

    tqdm.write(line, file=sys.stderr)

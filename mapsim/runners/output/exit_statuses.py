"""Pass the exit statuses of a sweep's jobs to the command, from any process or machine.

Hydra discards a job's return value, and jobs that share a `hydra.sweep.subdir` overwrite each
other's results.json. So a job with a nonzero status leaves an empty file in the sweep's directory,
whose name has the command's id to distinguish it from that of another sweep in the same directory.
"""

from pathlib import Path

FILE_PREFIX = ".exit-status"


def record_exit_status(sweep_directory: Path, command_id: str, exit_status: int) -> None:
    if exit_status:
        (sweep_directory / f"{FILE_PREFIX}-{command_id}.{exit_status}").touch()


def pop_exit_status(sweep_directory: Path, command_id: str) -> int:
    """Delete the command's records, and return their lowest status (3 precedes 4), or else 0."""
    paths = list(sweep_directory.glob(f"{FILE_PREFIX}-{command_id}.*"))
    for path in paths:
        path.unlink()
    return min((int(path.suffix.removeprefix(".")) for path in paths), default=0)

"""A job's output directory. An earlier job's files are replaced only if the new job succeeds."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path, PurePosixPath

from filelock import FileLock, Timeout

from mapsim.errors import RESUME_HINT, MapsimError, require

from .manifest import (
    CONFIG_FILE,
    ERROR_FILE,
    LOG_FILE,
    METADATA_FILES,
    REPORT_FILE,
    RESULTS_FILE,
    STATE_DIRECTORY,
    Manifest,
    write_and_fsync,
)

LAST_ATTEMPT_DIRECTORY = "last-attempt"
"""The subdirectory for a job's config, log and error while an earlier job's results remain."""
DIRECTORY_HINT = "Set hydra.run.dir= to use another output directory."


@contextmanager
def open_job_directory(
    path: Path, metadata_files: Mapping[str, str], input_paths: Iterable[str]
) -> Iterator[JobDirectory]:
    """Lock an output directory for the duration of a job.

    Args:
        path: The output directory, which is created if necessary.
        metadata_files: The content of each file in `.hydra/`, by relative path. If it is empty, the
            job has no log file either.
        input_paths: Strings that may be paths of the job's inputs, which are never replaced.
    """
    lock = FileLock(path / STATE_DIRECTORY / "lock")
    with _wrap_write_errors(path, DIRECTORY_HINT):
        (path / STATE_DIRECTORY).mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise MapsimError(f"Another job is running in {path}. {DIRECTORY_HINT}") from None
    try:
        with _wrap_write_errors(path, DIRECTORY_HINT):
            directory = JobDirectory(path, metadata_files, input_paths)
        yield directory
    finally:
        shutil.rmtree(path / STATE_DIRECTORY / "draft", ignore_errors=True)
        lock.release()


class JobDirectory:
    """A locked output directory, in which only files listed in the manifest are replaced."""

    def __init__(
        self, path: Path, metadata_files: Mapping[str, str], input_paths: Iterable[str]
    ) -> None:
        self.path, self.manifest = path, Manifest(path)
        self._input_paths = _get_relative_inputs(path, input_paths)
        self._staging_directory = path / STATE_DIRECTORY / "draft"
        self._metadata_names = [*metadata_files, LOG_FILE] if metadata_files else []
        result_names = {*self.manifest.files.keys() - METADATA_FILES, RESULTS_FILE, REPORT_FILE}
        has_results = any(os.path.lexists(path / name) for name in result_names)
        is_unused = not has_results and all(map(self.manifest.is_available, METADATA_FILES))
        self._attempt_prefix = (
            "" if is_unused else self.find_available_name(LAST_ATTEMPT_DIRECTORY) + "/"
        )
        self._log_path = path / f"{self._attempt_prefix}{LOG_FILE}" if metadata_files else None
        if metadata_files:
            self._write_metadata_files(metadata_files)

    def require_replaceable_results(self) -> None:
        """Raise a `MapsimError` if results.json or report.html is a user file or an input."""
        for name in (RESULTS_FILE, REPORT_FILE):
            require(
                self._is_available(name),
                f"{self.path / name} was not written by mapsim, was modified, or is an input of "
                f"this job, so it cannot be replaced. Move or delete it. {DIRECTORY_HINT}",
            )

    def append_log(self, line: str) -> None:
        with suppress(OSError):  # On a full disk, do not mask the job's own error.
            if self._log_path:
                with self._log_path.open("a", encoding="utf-8", errors="replace") as file:
                    print(line, file=file)

    def write_error(self, message: str) -> None:
        shutil.rmtree(self._staging_directory, ignore_errors=True)
        with suppress(OSError):
            if self._metadata_names and self.manifest.is_available(
                name := self._attempt_prefix + ERROR_FILE
            ):
                content = message.encode(errors="replace")
                self.manifest.replace_files(
                    [], {name: write_and_fsync(self._staging_directory / ERROR_FILE, content)}
                )

    def get_results_directory(self, is_dry_run: bool) -> Path:
        """Return the directory for the results. A dry run does not replace a real job's results."""
        must_preserve_results = (
            is_dry_run and not self.manifest.is_dry_run and self.manifest.is_managed(RESULTS_FILE)
        )
        return self.path / self._attempt_prefix if must_preserve_results else self.path

    def find_available_name(self, name: str, templates: Iterable[str] = ("{}",)) -> str:
        """Return the first of NAME, NAME-2, ... that does not collide with a user's file.

        Args:
            name: A file name or, with `templates`, a stem.
            templates: Format strings that give all the relative paths derived from the name.
        """
        stem, suffix = os.path.splitext(name) if templates == ("{}",) else (name, "")  # noqa: PTH122
        candidates = (name if index == 1 else f"{stem}-{index}{suffix}" for index in count(1))
        return next(
            candidate
            for candidate in candidates
            if all(self._is_available(template.format(candidate)) for template in templates)
        )

    def commit_results(self, write_files: Callable[[Path], None], is_dry_run: bool) -> None:
        """Call `write_files` on a staging directory, then replace the earlier job's files."""
        self.require_replaceable_results()
        with _wrap_write_errors(self.path, RESUME_HINT):
            shutil.rmtree(self._staging_directory, ignore_errors=True)
            write_files(self._staging_directory)
            staged_paths = [path for path in self._staging_directory.rglob("*") if path.is_file()]
            new_files = {
                path.relative_to(self._staging_directory).as_posix(): path for path in staged_paths
            }
            if self.get_results_directory(is_dry_run) != self.path:
                self.manifest.replace_files(
                    [], {self._attempt_prefix + name: path for name, path in new_files.items()}
                )
                return
            for name in self._metadata_names:
                top_level_name, *remaining_parts = PurePosixPath(name).parts
                if self.manifest.is_managed(self._attempt_prefix + name):
                    target_name = (
                        self.find_available_name(top_level_name)
                        if self._attempt_prefix
                        else top_level_name
                    )
                    new_files["/".join([target_name, *remaining_parts])] = self.path / (
                        self._attempt_prefix + name
                    )
            destinations = {path: self.path / name for name, path in new_files.items()}
            is_replaceable = {
                ownership_root: self._is_available(ownership_root)
                for ownership_root in map(_get_ownership_root, self.manifest.files)
            }
            # Files that the user modified or passed as inputs are no longer managed.
            self.manifest.files = {
                name: hashes
                for name, hashes in self.manifest.files.items()
                if is_replaceable[_get_ownership_root(name)]
            }
            self.manifest.is_dry_run = is_dry_run
            self.manifest.replace_files(list(self.manifest.files), new_files)
            self._log_path = destinations.get(self._log_path) if self._log_path else None

    def _write_metadata_files(self, metadata_files: Mapping[str, str]) -> None:
        """Replace an unfinished job's metadata files.

        If the config is the same, append to its log.
        """
        prefix, is_managed = self._attempt_prefix, self.manifest.is_managed
        old_names = [
            name for name in self.manifest.files if name.startswith(prefix) and is_managed(name)
        ]
        contents = {**metadata_files, LOG_FILE: f"[{datetime.now():%F %T,%f}] The job begins.\n"}
        is_same_job = (
            prefix + CONFIG_FILE in old_names
            and (self.path / prefix / CONFIG_FILE).read_bytes()
            == metadata_files[CONFIG_FILE].encode()
        )
        if is_same_job and prefix + LOG_FILE in old_names:
            old_names.remove(prefix + LOG_FILE)
            del contents[LOG_FILE]
        new_files = {
            prefix + name: write_and_fsync(self._staging_directory / name, text.encode())
            for name, text in contents.items()
        }
        self.manifest.replace_files(old_names, new_files)

    def _is_available(self, name: str) -> bool:
        path = PurePosixPath(name)
        is_input = any(
            path.is_relative_to(input_path) or input_path.is_relative_to(path)
            for input_path in self._input_paths
        )
        return not is_input and self.manifest.is_available(name)


def _get_ownership_root(name: str) -> str:
    """Return the path that is managed or released as a whole: a partial adapter is unusable."""
    return name if name.startswith("figures/") else name.partition("/")[0]


def _get_relative_inputs(directory: Path, input_paths: Iterable[str]) -> list[PurePosixPath]:
    """Return the existing input paths that are inside `directory`, relative to it."""
    expanded_paths = (os.path.expanduser(text) for text in input_paths if "\0" not in text)  # noqa: PTH111
    paths = [Path(text).resolve() for text in expanded_paths if os.path.lexists(text)]
    root = directory.resolve()
    return [
        PurePosixPath(path.relative_to(root).as_posix()) for path in paths if root in path.parents
    ]


@contextmanager
def _wrap_write_errors(directory: Path, hint: str) -> Iterator[None]:
    """Convert an `OSError` to a `MapsimError` that names `directory` and ends with `hint`."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise MapsimError(f"Could not write into {directory}: {cause}. {hint}") from error

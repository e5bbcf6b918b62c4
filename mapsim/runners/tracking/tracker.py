"""Log a job to Weights & Biases. The files on disk are the record, so W&B errors only warn."""

import json
import logging
import os
import secrets
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mapsim.files.serialization import flatten_results
from mapsim.report.content import Figure
from mapsim.report.result import REPORT_FILE_NAME, Result
from mapsim.runners.config.settings import TrackerSettings
from mapsim.runners.output.manifest import RESULTS_FILE
from mapsim.store import compute_digest

from .history import History, build_history
from .redaction import redact_config, redact_results
from .run_names import RunName

log = logging.getLogger("mapsim.tracker")

MAX_TABLE_ROWS = 10_000
CONNECT_TIMEOUT_SECONDS, INIT_TIMEOUT_SECONDS, FINISH_TIMEOUT_SECONDS = 2, 20, 300
RUN_ID_FILE = "unfinished_run"


@contextmanager
def track_run(
    settings: TrackerSettings,
    config: Mapping[str, Any],
    name: RunName,
    group: str | None,
    state_directory: Path,
) -> Iterator[Tracker]:
    """Open a W&B run for the duration of a job, and mark it as failed if the job raises.

    A job that is interrupted and restarted in the same output directory resumes the same run.

    Args:
        settings: The tracker.* settings.
        config: The job's config, which is redacted before it is sent.
        name: The run's display name.
        group: The W&B group of the job's sweep, if any.
        state_directory: The directory in which an unfinished run's id is saved.
    """
    tracker = Tracker(settings, state_directory / RUN_ID_FILE)
    if settings.mode != "none":
        tracker.start(config, name, group)
    try:
        yield tracker
    except BaseException as error:
        tracker.finish(failed=True, interrupted=not isinstance(error, Exception))
        raise
    tracker.finish(failed=False)


class Tracker:
    def __init__(self, settings: TrackerSettings, run_id_path: Path) -> None:
        self.settings, self.run_id_path = settings, run_id_path
        self.run: Any = None
        self.offline_reason: str | None = None
        self.location_lines: list[str] = []
        """Lines that tell the user where to view the finished run."""

    def start(self, config: Mapping[str, Any], name: RunName, group: str | None) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        if self.settings.mode == "auto":
            self.offline_reason = "the run could not be started online (see the warning above)"
            with _warn_on_error("could not start an online run"):
                self._start_online_run(config, name, group)
        with _warn_on_error("could not start"):
            self.run = self.run or self._init_run("offline", config, name, group)

    def publish(self, result: Result) -> None:
        """Log the metrics, tables and figures of a result that is already written to disk."""
        if self.run is None:
            return
        with _warn_on_error("could not log the results"):
            values = redact_results(result.values)
            resolved_settings = {
                key: values[key] for key in ("layer", "predictor") if key in values
            }
            self.run.config.update(resolved_settings, allow_val_change=True)
            # Log the history first: its last point for a key would overwrite the summary.
            self._log_history(build_history(result.curves, values))
            self.run.summary.update(dict(flatten_results(values)))
            self._save_file(RESULTS_FILE, json.dumps(values, indent=2).encode())
            self._log_files(result, Path(str(result.folder)))

    def finish(self, failed: bool, interrupted: bool = False) -> None:
        if self.run is None:
            return
        with _warn_on_error("could not finish the run"):
            lines = [] if failed or self.run.disabled else self._format_location_lines()
            if not interrupted:
                self.run_id_path.unlink(missing_ok=True)
            self.run.finish(exit_code=int(failed))
            self.location_lines = lines

    def _format_location_lines(self) -> list[str]:
        if not self.run.offline:
            return [f"W&B: {self.run.url}"]
        runs_directory = shlex.quote(str(Path(self.run.dir).parents[1]))
        reason_clause = f", because {self.offline_reason}" if self.offline_reason else ""
        return [
            f'W&B: offline{reason_clause}. The run is "{self.run.name}".',
            f"  View it with: wandb leet {runs_directory}",
            f"  Upload it with: wandb sync {runs_directory}/offline-run-*",
        ]

    def _start_online_run(
        self, config: Mapping[str, Any], name: RunName, group: str | None
    ) -> None:
        if reason := get_offline_reason():
            self.offline_reason = reason
            return
        try:
            self.run = self._init_run("online", config, name, group)
        except Exception:
            self.run_id_path.unlink(missing_ok=True)  # The server may have reserved the id.
            raise

    def _init_run(
        self, mode: str, config: Mapping[str, Any], name: RunName, group: str | None
    ) -> Any:
        import wandb

        directory = Path(self.settings.dir).expanduser().absolute()
        directory.mkdir(parents=True, exist_ok=True)
        effective_mode: Any = "disabled" if os.environ.get("WANDB_MODE") == "disabled" else mode
        # Disable console, code and system capture, which could expose prompts or secrets.
        wandb_settings = wandb.Settings(
            silent=True,
            host="mapsim",
            console="off",
            disable_git=True,
            save_code=False,
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
            init_timeout=INIT_TIMEOUT_SECONDS,
            finish_timeout=FINISH_TIMEOUT_SECONDS,
        )
        run_id = self._get_or_create_run_id(config)
        return wandb.init(
            mode=effective_mode,
            dir=directory,
            id=run_id,
            resume="allow",
            project=get_project_name(self.settings),
            entity=self.settings.entity,
            name=name.format_with_id(run_id),
            group=group,
            job_type=config["stage"],
            config=redact_config(config),
            reinit="create_new",
            settings=wandb_settings,
        )

    def _get_or_create_run_id(self, config: Mapping[str, Any]) -> str:
        """Return the saved id of an unfinished run with the same config, or save a new id."""
        config_hash = compute_digest(repr(config))[:6]
        if not (self.run_id_path.exists() and self.run_id_path.read_text().startswith(config_hash)):
            self.run_id_path.parent.mkdir(exist_ok=True)
            self.run_id_path.write_text(config_hash + secrets.token_hex(5))
        return self.run_id_path.read_text()

    def _log_history(self, run_history: History) -> None:
        # Each curve has its own x axis. On W&B's monotonic step, points would be dropped.
        for axis in {key for row in run_history.rows for key in row} - {*run_history.axes, "rho"}:
            self.run.define_metric(axis, hidden=True)
        for key, axis in run_history.axes.items():
            self.run.define_metric(key, step_metric=axis)
        for row in run_history.rows:
            self.run.log(row)

    def _log_files(self, result: Result, directory: Path) -> None:
        import wandb

        report, renamed, media = result.report, result.values.get("renamed", {}), {}
        shared_names = (
            [*report.names, REPORT_FILE_NAME] if self.settings.upload_text else result.shared
        )
        for block in (block for section in report.sections for block in section.blocks):
            if isinstance(block, str) or block.name not in shared_names:
                continue
            if isinstance(block, Figure):
                png_path = directory / renamed.get(name := f"figures/{block.name}.png", name)
                media[f"figures/{block.name}"] = wandb.Image(str(png_path), caption=block.caption)
                continue
            self._save_file(
                name := f"{block.name}.csv", (directory / renamed.get(name, name)).read_bytes()
            )
            # W&B silently truncates longer tables. The CSV file is always complete.
            if len(block.frame) <= MAX_TABLE_ROWS:
                media[f"tables/{block.name}"] = self._create_table(
                    f"tables/{block.name}", block.frame
                )
        self.run.log(media)
        # The HTML report includes the warnings, which may quote paths and user text.
        is_report_shareable = {REPORT_FILE_NAME, *report.names} <= set(
            shared_names
        ) and not report.warnings
        if self.settings.upload_text or is_report_shareable:
            self._save_file(REPORT_FILE_NAME, (directory / REPORT_FILE_NAME).read_bytes())

    def _create_table(self, key: str, frame: Any) -> Any:
        """Return a W&B table that is bound to the run.

        An unbound table is staged outside the run's directory, which breaks offline sync.
        """
        import wandb

        # W&B cannot serialize pd.NA.
        cells = frame.astype(object).where(frame.notna(), None)
        table = wandb.Table(dataframe=cells.rename(columns=str), allow_mixed_types=True)
        table.bind_to_run(self.run, key, self.run.step)
        return table

    def _save_file(self, name: str, content: bytes) -> None:
        (path := Path(self.run.dir) / name).write_bytes(content)
        self.run.save(path, base_path=self.run.dir, policy="now", glob=False)


def get_offline_reason() -> str | None:
    """Return why W&B cannot run online, or None if the mode, login and server all allow it."""
    import requests
    import wandb

    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    settings = wandb.setup(wandb.Settings(silent=True)).settings
    if settings.mode != "online":
        return f"WANDB_MODE or `wandb {settings.mode}` has set the mode to {settings.mode}"
    # `login` always returns False while the caller has an active run.
    if wandb.run is not None:
        if wandb.run.offline or wandb.run.disabled:
            return "the calling program's active W&B run is not online"
    elif not wandb.login(prompt=False, verify=False):
        return "you are not logged in (`wandb login`)"
    try:
        requests.head(settings.base_url, timeout=CONNECT_TIMEOUT_SECONDS)
    # Its message may contain a proxy password.
    except requests.RequestException as error:
        return (
            f"the server did not answer within {CONNECT_TIMEOUT_SECONDS} s ({type(error).__name__})"
        )
    return None


def get_project_name(settings: TrackerSettings) -> str:
    return settings.project or os.environ.get("WANDB_PROJECT", "mapsim")


@contextmanager
def _warn_on_error(failure_description: str) -> Iterator[None]:
    """Log any exception as a warning that starts with "W&B" and `failure_description`."""
    try:
        yield
    except Exception as error:
        log.warning(
            "W&B %s, which does not affect the results on disk: %r", failure_description, error
        )

"""Execute one job, from the command line or Python: validate, run, write the outputs and track."""

import logging
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from os import PathLike
from pathlib import Path, PurePath
from typing import Any

from omegaconf import DictConfig, OmegaConf

from mapsim.errors import MapsimError, require, require_choice
from mapsim.finetune.settings import TrainingSettings
from mapsim.report.parts import ResultPart, extend_result
from mapsim.report.result import Result
from mapsim.runners.config.overrides import parse_overrides
from mapsim.runners.config.schema import instantiate_settings
from mapsim.runners.config.settings import (
    MAINTENANCE_STAGES,
    JobSettings,
    SummaryStage,
    TrackerSettings,
)
from mapsim.runners.config.studies import STUDIES
from mapsim.runners.config.unused_keys import validate_overrides
from mapsim.runners.output.directory import JobDirectory, open_job_directory
from mapsim.runners.output.logs import log_to_file
from mapsim.runners.output.manifest import (
    CONFIG_FILE,
    HYDRA_CONFIG_FILE,
    OVERRIDES_FILE,
    REPORT_FILE,
    STATE_DIRECTORY,
)
from mapsim.runners.output.sweeps import (
    find_job_directories,
    find_sweep_directory,
    has_finished,
    load_job_config,
    make_group_name,
    read_swept_values,
)
from mapsim.runners.tracking.run_names import RunName, make_run_name, make_sweep_run_name
from mapsim.stage import StageSettings, get_field_names

log = logging.getLogger("mapsim.job")


@dataclass(frozen=True)
class ValidatedJob:
    """A job whose config has been validated."""

    job_settings: JobSettings
    settings: StageSettings
    overrides: Mapping[str, str] = field(default_factory=dict)
    config: Mapping[str, Any] = field(default_factory=dict)
    """The config keys that the job reads, with placeholders for in-memory inputs."""
    warnings: list[str] = field(default_factory=list)
    sweep_directory: Path | None = None


def validate_job(
    config: DictConfig,
    overrides: list[str],
    in_memory_inputs: Mapping[str, Any] | None = None,
    sweep_directory: Path | None = None,
) -> ValidatedJob:
    """Validate a composed config, before any work starts.

    Args:
        config: The composed config.
        overrides: The KEY=VALUE strings from which it was composed.
        in_memory_inputs: Python objects that replace config values, by key.
        sweep_directory: The directory of the job's sweep, if any.
    """
    job_settings = instantiate_settings(JobSettings, config)
    override_values = parse_overrides(overrides)
    study = STUDIES[job_settings.study]
    require_choice("stage", job_settings.stage, study.all_stages)
    settings = instantiate_settings(study.all_stages[job_settings.stage], config, in_memory_inputs)
    warnings = validate_overrides(
        study,
        job_settings.stage,
        settings,
        override_values,
        read_swept_values(sweep_directory) if sweep_directory else {},
    )
    if isinstance(settings, SummaryStage):
        sweep_directory = find_sweep_directory(settings.sweep)
        settings = SummaryStage(str(sweep_directory))
        if job_directories := find_job_directories(sweep_directory):
            job_settings = replace(job_settings, study=load_job_config(job_directories[0]).study)
    values: Any = OmegaConf.to_container(config, resolve=True)
    used_config = {
        key: values[key]
        for key in [*get_field_names(job_settings), *get_field_names(settings)]
        if key in values
    }
    return ValidatedJob(
        job_settings, settings, override_values, used_config, warnings, sweep_directory
    )


def run_job(
    config: DictConfig,
    hydra_config: DictConfig,
    in_memory_inputs: Mapping[str, Any] | None = None,
    sweep_directory: Path | None = None,
    model_cache: object = None,
    prepare: Callable[[], None] = lambda: None,
) -> Result:
    """Run a composed config in the directory `hydra_config.runtime.output_dir`.

    Args:
        config: The composed config.
        hydra_config: The config's `hydra` node.
        in_memory_inputs: Python objects that replace config values, by key.
        sweep_directory: The directory of the job's sweep, if any.
        model_cache: Keeps the loaded model between calls of `mapsim.run`.
        prepare: Called before the stage, once logging to the job's log file is set up.
    """
    overrides: Any = OmegaConf.to_container(hydra_config.overrides.task)
    metadata_files = {
        CONFIG_FILE: OmegaConf.to_yaml(config),
        HYDRA_CONFIG_FILE: OmegaConf.to_yaml({"hydra": OmegaConf.to_container(hydra_config)}),
        OVERRIDES_FILE: OmegaConf.to_yaml(overrides),
    }
    input_paths = [
        *_iter_strings(OmegaConf.to_container(config)),
        *_iter_strings(list((in_memory_inputs or {}).values()), 2),
    ]
    output_directory = Path(hydra_config.runtime.output_dir)
    with (
        open_job_directory(output_directory, metadata_files, input_paths) as directory,
        log_to_file(directory.append_log),
    ):
        try:
            job = validate_job(config, overrides, in_memory_inputs, sweep_directory)
            prepare()
            return _execute_job(job, directory, model_cache)
        except SystemExit:  # submitit exits a job that it has requeued.
            log.info("Stopped. The job will resume from the store.")
            raise
        except BaseException as error:
            is_user_error = isinstance(error, MapsimError)
            message = str(error) if is_user_error else repr(error)
            directory.append_log(f"Failed: {message if is_user_error else traceback.format_exc()}")
            directory.write_error(message)
            # Hydra and notebooks retain the exception, whose frames would hold GPU memory.
            traceback.clear_frames(error.__traceback__)
            raise


def summarize_sweep(sweep_directory: Path) -> None:
    """Write a sweep's summary with its jobs' tracker settings, unless no job finished."""
    finished_directories = list(filter(has_finished, find_job_directories(sweep_directory)))
    first_config = load_job_config(finished_directories[0]) if finished_directories else None
    if first_config is not None and not first_config.dry_run:
        # tracker.name is per job, and its interpolations may not resolve outside that job.
        tracker = {key: first_config.tracker[key] for key in first_config.tracker if key != "name"}
        job_settings = JobSettings(
            first_config.study, "summary", tracker=TrackerSettings(**tracker)
        )
        config = {"study": first_config.study, "stage": "summary"}
        with (
            open_job_directory(sweep_directory / "summary", {}, []) as directory,
            log_to_file(directory.append_log),
        ):
            _execute_job(
                ValidatedJob(
                    job_settings,
                    SummaryStage(str(sweep_directory)),
                    config=config,
                    sweep_directory=sweep_directory,
                ),
                directory,
            )


def load_stage_function(job: ValidatedJob) -> Callable[[Any, Any], Result]:
    """Import the stage's `run` function, and wrap it in a dry run if the job requests one."""
    study, stage = STUDIES[job.job_settings.study], job.job_settings.stage
    run = import_module(study.get_stage_module_name(stage)).run
    if not job.job_settings.dry_run or stage in MAINTENANCE_STAGES:
        return run
    require(
        job.settings.has_dry_run,
        f"dry_run=true cannot plan stage={stage} of study={job.job_settings.study}. "
        "Nothing was run; omit dry_run to run the stage.",
    )
    from mapsim.report.dry_run import dry_run

    return partial(dry_run, stage, run)


def _execute_job(job: ValidatedJob, directory: JobDirectory, model_cache: object = None) -> Result:
    directory.require_replaceable_results()
    from mapsim.runners.output.results import write_result
    from mapsim.runners.tracking.tracker import track_run
    from mapsim.store import Store

    job_settings, run = job.job_settings, load_stage_function(job)
    is_maintenance = job_settings.stage in MAINTENANCE_STAGES
    reported_stage = (
        "dry_run" if job_settings.dry_run and not is_maintenance else job_settings.stage
    )
    tracker_settings = (
        TrackerSettings("none") if job_settings.dry_run or is_maintenance else job_settings.tracker
    )
    group = make_group_name(job.sweep_directory) if job.sweep_directory else None
    store = Store(Path(job_settings.store.dir).expanduser(), job_settings.store.verify)
    store.model_cache, store.sweep_id, store.deferred_writes = model_cache, group, {}
    with (
        closing(store),
        track_run(
            tracker_settings,
            (job := _apply_trainer_config(job, store)).config,
            _make_job_run_name(job, directory),
            group,
            directory.path / STATE_DIRECTORY,
        ) as tracker,
    ):
        with _add_cwd_to_import_path():
            result = run(job.settings, store)
        if result.files:  # They may be copies of cached files that were never verified.
            store.verify_entries()
        job_metadata = {
            "stage": reported_stage,
            "store": {"built": store.built, "reused": store.reused},
        }
        result = write_result(
            extend_result(result, ResultPart(warnings=job.warnings)),
            job_metadata,
            directory,
            job_settings.dry_run,
        )
        for write_deferred_entry in store.deferred_writes.values():
            write_deferred_entry()
        _print_result(result)
        tracker.publish(result)
    print_lines(*tracker.location_lines)
    return result


def _apply_trainer_config(job: ValidatedJob, store: Any) -> ValidatedJob:
    """Return the job with the model, data and recipe of its `trainer_config`, if it has one."""
    if not isinstance(job.settings, TrainingSettings) or job.settings.trainer_config is None:
        return job
    from .trainer_config import resolve_job_settings

    settings, config, notes = resolve_job_settings(
        job.settings, job.overrides, store, job.job_settings.dry_run
    )
    return replace(
        job, settings=settings, config={**job.config, **config}, warnings=[*job.warnings, *notes]
    )


def _make_job_run_name(job: ValidatedJob, directory: JobDirectory) -> RunName:
    stage, custom_name = job.job_settings.stage, job.job_settings.tracker.name
    if job.sweep_directory is None or stage == "summary":
        return make_run_name(stage, job.overrides, custom_name)
    return make_sweep_run_name(
        stage,
        job.overrides,
        custom_name,
        read_swept_values(job.sweep_directory),
        directory.path.name,
    )


def print_lines(*lines: str | None) -> None:
    """Print lines, without failing the job on an unencodable character or a closed pipe."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    with suppress(OSError):
        for line in lines:
            if line is not None:
                print(line.encode(encoding, "replace").decode(encoding), flush=True)


def _print_result(result: Result) -> None:
    report, directory = result.report, Path(str(result.folder))
    output_paths = dict.fromkeys(directory / PurePath(name).parts[0] for name in result.files)
    print_lines(
        "",
        report.title,
        *(f"  {line}" for line in report.summary),
        *(f"  Note: {warning}" for warning in report.warnings),
        *(f"{path.stem.partition('-')[0].capitalize()}: {path}" for path in output_paths),
        f"Report: {directory / REPORT_FILE}",
    )


@contextmanager
def _add_cwd_to_import_path() -> Iterator[None]:
    """Append the working directory to `sys.path`, for values such as predictor=module:function."""
    sys.path.append(working_directory := str(Path.cwd()))
    try:
        yield
    finally:
        with suppress(ValueError):
            sys.path.pop(len(sys.path) - 1 - sys.path[::-1].index(working_directory))


def _iter_strings(value: Any, depth: int = 9) -> Iterator[str]:
    """Yield every string and path in nested containers, down to `depth` levels."""
    if isinstance(value, str | PathLike):
        yield str(value)
    elif depth and isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_strings(item, depth - 1)

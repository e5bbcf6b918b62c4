"""The entry point of `python run.py` and of `mapsim`."""

import argparse
import atexit
import errno
import gc
import logging
import os
import secrets
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from mapsim.backends.settings import reject_secrets
from mapsim.errors import RESUME_HINT, MapsimError
from mapsim.runners.config.config_errors import format_config_error
from mapsim.runners.config.help import format_help
from mapsim.runners.config.overrides import (
    add_study_override,
    get_selected_study,
    insert_override,
    quote_overrides,
)
from mapsim.runners.config.schema import CONFIG_DIRECTORY, register_schemas
from mapsim.runners.output.directory import DIRECTORY_HINT
from mapsim.runners.output.exit_statuses import pop_exit_status, record_exit_status
from mapsim.runners.output.sweeps import COMMAND_ID_VARIABLE, SWEEP_FILE

from .job import print_lines, run_job, summarize_sweep
from .launchers import (
    assign_worker_gpu,
    export_checkout_path,
    export_visible_gpus,
    is_launcher_error,
    register_resolvers,
)

SWEEP_DIRECTORY_VARIABLE = "MAPSIM_SWEEP_DIRECTORY"
DIRECTORY_ERRNOS = (
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EACCES,
    errno.EROFS,
    errno.EEXIST,
    errno.ENOTDIR,
    errno.EPERM,
    errno.ENAMETOOLONG,
)


class _SweepDirectoryCallback(Callback):
    """Passes a sweep's directory to `main` through an environment variable.

    The summary cannot be written in `on_multirun_end`, which Hydra skips if a job fails.
    """

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        os.environ[SWEEP_DIRECTORY_VARIABLE] = str(Path(config.hydra.sweep.dir).absolute())


def main() -> None:
    """Run the command in `sys.argv`, and exit with a short message on an expected error.

    If no job fails, the exit status is `Result.exit_status`, or the worst one of a sweep.
    Jobs that a launcher starts do not call this. They inherit the environment and the schemas.
    """
    _prepare_process()
    try:
        if {"-h", "--help"} & set(sys.argv):
            print_lines(format_help(sys.argv[1:]))
            return
        if "--version" in sys.argv:
            print_lines(f"mapsim {metadata.version('mapsim')}")
            return
        reject_secrets(sys.argv[1:])
        arguments = add_study_override(quote_overrides(sys.argv[1:]))
        command_id = f"c{secrets.token_hex(8)}"
        command_id_override = f"+hydra.job.env_set.{COMMAND_ID_VARIABLE}={command_id}"
        sys.argv[1:] = insert_override(arguments, command_id_override)
        register_hydra_extensions()
        if exit_status := _run_jobs(command_id):
            sys.exit(exit_status)
    except (MapsimError, HydraException, OmegaConfBaseException) as error:
        sys.exit(
            f"Error: {format_config_error(error, get_selected_study(sys.argv[1:]), sys.argv[1:])}"
        )
    except OSError as error:
        if error.errno not in DIRECTORY_ERRNOS:
            raise
        sys.exit(f"Error: {error}. {DIRECTORY_HINT}")
    except KeyboardInterrupt:
        print(f"Interrupted. {RESUME_HINT}", file=sys.stderr)
        sys.exit(130)
    finally:
        _discard_output_if_pipe_closed()


def register_hydra_extensions() -> None:
    """Register the resolvers, schemas and callback that Hydra needs to compose a config."""
    register_resolvers()
    register_schemas()
    callback = {"_target_": f"{__name__}.{_SweepDirectoryCallback.__name__}"}
    ConfigStore.instance().store("note_sweep", callback, package="hydra.callbacks.note_sweep")


def _prepare_process() -> None:
    for stream in ("stdout", "stderr"):
        if getattr(sys, stream) is None:  # The file descriptor is closed.
            setattr(sys, stream, Path(os.devnull).open("w"))  # noqa: SIM115
    # Otherwise every log record written to a closed pipe prints a traceback.
    logging.raiseExceptions = False
    # Make Hydra re-raise, so that `main` formats the error.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    os.environ.pop(SWEEP_DIRECTORY_VARIABLE, None)
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # Hydra 1.3 passes a non-str help text to argparse, which Python 3.14 rejects.
    argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]
    atexit.register(_skip_final_garbage_collection)
    export_checkout_path()
    export_visible_gpus()


def _skip_final_garbage_collection() -> None:
    """Skip the garbage collection at exit, which takes a second once torch is imported.

    It must run if Triton is imported, which otherwise prints a long report of leaked objects.
    """
    if "triton" not in sys.modules:
        gc.freeze()


def _discard_output_if_pipe_closed() -> None:
    """Redirect a broken stdout to the null device, or Python's flush at exit prints an error."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@hydra.main(config_path=str(CONFIG_DIRECTORY), config_name="config", version_base="1.3")
def _run_hydra_job(config: DictConfig) -> None:
    hydra_config: Any = HydraConfig.get()
    # Let errors propagate: the other jobs continue, and Hydra reports which one failed.
    if hydra_config.mode == RunMode.MULTIRUN:
        sweep_directory = Path(hydra_config.sweep.dir).absolute()
        launcher = hydra_config.launcher._target_
        result = run_job(
            config,
            hydra_config,
            sweep_directory=sweep_directory,
            prepare=lambda: assign_worker_gpu(config, launcher, sweep_directory),
        )
        command_id = hydra_config.job.env_set[COMMAND_ID_VARIABLE]
        record_exit_status(sweep_directory, command_id, result.exit_status)
        return
    try:
        result = run_job(config, hydra_config)
    except MapsimError as error:
        sys.exit(f"Error: {error}")
    if result.exit_status:
        sys.exit(result.exit_status)


def _run_jobs(command_id: str) -> int:
    """Run the command's jobs, and return a sweep's exit status. A single job exits by itself."""
    try:
        _run_hydra_job()
    except Exception as error:
        _finish_current_sweep(command_id)
        if is_launcher_error(error):
            raise MapsimError(
                f"The launcher could not start a job, or lost one: {str(error).strip()}\n"
                f"{RESUME_HINT}"
            ) from error
        raise
    return _finish_current_sweep(command_id)


def _finish_current_sweep(command_id: str) -> int:
    """Write the summary of the command's sweep, if any, and return its jobs' worst exit status."""
    if not (directory := os.environ.get(SWEEP_DIRECTORY_VARIABLE)):
        return 0
    exit_status = pop_exit_status(Path(directory), command_id)
    if Path(directory, SWEEP_FILE).is_file():
        summarize_sweep(Path(directory))
    return exit_status

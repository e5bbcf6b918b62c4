"""Run the mapsim command as a user does, and read its outputs."""

import io
import json
import logging
import os
import subprocess
import sys
from contextlib import chdir, contextmanager, nullcontext, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, str(ROOT / "run.py")]
QUICK_BATTERY_OVERRIDES = [
    "predictor=x",
    "inference.bootstrap_draws=50",
    "inference.permutation_draws=50",
]


@dataclass
class CompletedCommand:
    """The exit code, stdout and stderr of a completed command."""

    code: int
    out: str
    err: str

    @property
    def output_directory(self):
        """The output directory of the last report that the command printed."""
        reports = [line for line in self.out.split("\n") if line.startswith("Report: ")]
        return Path(reports[-1].removeprefix("Report: ")).parent

    @property
    def results(self):
        return read_results(self.output_directory)


def read_results(directory):
    def reject_constant(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    return json.loads((directory / "results.json").read_text(), parse_constant=reject_constant)


def run_command(
    working_directory, *arguments, ok=True, command=None, draw=True, **environment
) -> CompletedCommand:
    """Run the command in `working_directory`, and assert that it succeeds or fails as expected.

    It runs in this process unless `command` or `environment` is passed. Environment variables need
    a subprocess, because libraries read them only once.

    Args:
        working_directory: The command's working directory.
        arguments: The command-line arguments, which are converted to strings.
        ok: Whether the exit code must be zero. If False, it must be nonzero.
        command: The executable and its leading arguments. The default is `COMMAND`.
        draw: If False, figures are blank, which saves most of a small in-process job's time.
        environment: Additional environment variables.
    """
    argument_strings = list(map(str, arguments))
    if command or environment:
        completed = subprocess.run(
            [*(command or COMMAND), *argument_strings],
            cwd=working_directory,
            env=os.environ | environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )
        process = CompletedCommand(completed.returncode, completed.stdout, completed.stderr)
    else:
        with chdir(working_directory), nullcontext() if draw else patch_figure_rendering():
            process = _run_in_process(argument_strings)
    assert (process.code == 0) == ok, process.err
    return process


def _run_in_process(arguments):
    from mapsim.runners.cli import main

    root_logger, exit_code, stdout, stderr = logging.getLogger(), 0, io.StringIO(), io.StringIO()
    with (
        mock.patch.dict(os.environ),
        mock.patch.object(sys, "argv", ["run.py", *arguments]),
        mock.patch.object(logging, "raiseExceptions", True),
        mock.patch.multiple(root_logger, handlers=[], level=root_logger.level),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
    ):
        try:
            main()
        except SystemExit as exit_request:
            exit_code = exit_request.code or 0
            if isinstance(exit_code, str):
                print(exit_code, file=stderr)
                exit_code = 1
    return CompletedCommand(exit_code, stdout.getvalue(), stderr.getvalue())


@contextmanager
def patch_figure_rendering():
    """Replace figure rendering by a function that writes blank files."""
    from PIL import Image

    def write_blank_figure(figure, directory):
        (directory / "figures").mkdir(parents=True, exist_ok=True)
        Image.new("L", (1, 1)).save(directory / "figures" / f"{figure.name}.png")
        (directory / "figures" / f"{figure.name}.pdf").write_bytes(b"")
        return {"kind": "figure", "png": "", "inches": 1}

    with mock.patch("mapsim.report.html_report._write_figure", write_blank_figure):
        yield


def make_tiny_study_overrides(model):
    """Return the overrides that run the leakage study on the tiny model at path `model`."""
    from tests import tiny

    values = {key: str(value).replace(" ", "") for key, value in tiny.STUDY_OVERRIDES.items()}
    return [f"model.name={model}", *(f"{key}={value}" for key, value in values.items())]


def list_wandb_runs(working_directory):
    """Return the directories of the offline runs under a working directory, oldest first."""
    # Directory names have a resolution of one second, so sort by modification time.
    files = (working_directory / "outputs" / "wandb").glob("offline-run-*/*.wandb")
    return [file.parent for file in sorted(files, key=lambda file: file.stat().st_mtime_ns)]


def run_leet(*arguments):
    """Run a `wandb leet` subcommand on the run directory in the last argument; return stdout."""
    from wandb.util import get_core_path

    # Call the binary directly: the `wandb` command takes a second to import W&B.
    subcommand, *options, run_directory = arguments
    core_command = [get_core_path(), "leet", subcommand, "--no-observability"]
    run_file = next(Path(run_directory).glob("*.wandb"))
    return run_command(
        ROOT, *options, "--run-file", run_file, Path(run_directory).parent, command=core_command
    ).out

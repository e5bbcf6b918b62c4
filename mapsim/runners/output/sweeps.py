"""Read the jobs, configs and overrides of a sweep from its directory."""

import hashlib
import re
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from mapsim.errors import require
from mapsim.runners.config.overrides import parse_choices, parse_overrides

from .manifest import CONFIG_FILE, HYDRA_CONFIG_FILE, OVERRIDES_FILE, REPORT_FILE, STATE_DIRECTORY

SWEEP_FILE = "multirun.yaml"
COMMAND_ID_VARIABLE = "MAPSIM_COMMAND"
"""Set to a random id in the Hydra config of a sweep and its jobs.

The id distinguishes them from the jobs of an earlier sweep in the same directory.
"""


def find_sweep_directory(directory: str | None) -> Path:
    """Return `directory` as an absolute path, or the newest sweep under multirun/ if it is None."""
    if directory is None:
        config_paths = sorted(Path("multirun").glob(f"*/*/{SWEEP_FILE}"))
        require(config_paths, "There is no sweep under multirun/. Pass sweep=DIRECTORY.")
        return config_paths[-1].parent.absolute()
    sweep_directory = Path(directory).expanduser().absolute()
    require(
        (sweep_directory / SWEEP_FILE).is_file(),
        f"{sweep_directory} is not a sweep: it has no {SWEEP_FILE}.",
    )
    return sweep_directory


def make_group_name(sweep_directory: Path) -> str:
    """Return the W&B group: a default directory's date and time, or a hash of a custom path."""
    if re.fullmatch(r"[\d-]{1,32} [\d_-]{1,32}", name := " ".join(sweep_directory.parts[-2:])):
        return name
    identity = f"{sweep_directory}{_read_command_id(sweep_directory / SWEEP_FILE)}".encode(
        errors="replace"
    )
    return f"sweep {hashlib.sha256(identity).hexdigest()[:8]}"


def find_job_directories(sweep_directory: Path) -> list[Path]:
    """Return the job directories of the latest sweep in `sweep_directory`, sorted by job index."""
    command_id = _read_command_id(sweep_directory / SWEEP_FILE)
    config_paths = [
        path
        for path in sweep_directory.glob(f"**/{HYDRA_CONFIG_FILE}")
        if STATE_DIRECTORY not in path.parts
    ]
    relative_paths = [
        path.parents[1].relative_to(sweep_directory)
        for path in config_paths
        if _read_command_id(path) == command_id
    ]
    relative_paths = [path for path in relative_paths if path.parts[:1] != ("summary",)]
    return [
        sweep_directory / path
        for path in sorted(
            relative_paths, key=lambda path: [(len(part), part) for part in path.parts]
        )
    ]


def read_swept_values(sweep_directory: Path) -> dict[str, list[str]]:
    """Return the keys that vary among a sweep's jobs, each with the names in its values."""
    hydra_config = yaml.safe_load((sweep_directory / SWEEP_FILE).read_bytes())["hydra"]
    params = (hydra_config["sweeper"].get("params") or {}).items()
    overrides = [*(f"{key}={value}" for key, value in params), *hydra_config["overrides"]["task"]]
    swept_overrides = [
        override
        for override in overrides
        if OverridesParser.create().parse_override(override).is_sweep_override()
    ]
    return {key: parse_choices(value) for key, value in parse_overrides(swept_overrides).items()}


def deduplicate_jobs(job_directories: list[Path]) -> list[Path]:
    """Keep only the first of the finished jobs that differ only in `worker`, and all other jobs."""
    first_by_overrides: dict[str, Path] = {}
    return [
        job_directory
        for job_directory in job_directories
        if not has_finished(job_directory)
        or first_by_overrides.setdefault(str(load_job_overrides(job_directory)), job_directory)
        == job_directory
    ]


def has_finished(job_directory: Path) -> bool:
    # report.html is written last, so a job without it was killed or is still running.
    return (job_directory / REPORT_FILE).exists()


def load_job_config(job_directory: Path) -> Any:
    return OmegaConf.load(job_directory / CONFIG_FILE)


def load_job_overrides(job_directory: Path) -> dict[str, str]:
    """Return a job's overrides by key, without `worker`, which does not affect results."""
    overrides = parse_overrides(yaml.safe_load((job_directory / OVERRIDES_FILE).read_bytes()) or [])
    return {key: value for key, value in overrides.items() if key != "worker"}


def _read_command_id(config_path: Path) -> str | None:
    """Return the command id in a Hydra config file. Files from version 0.2.0 have none."""
    match = re.search(rf"{COMMAND_ID_VARIABLE}=(\w+)".encode(), config_path.read_bytes())
    return match[1].decode() if match else None

"""Support for Hydra's joblib and submitit launchers: GPU assignment and the import path."""

import logging
import os
import traceback
from contextlib import suppress
from functools import cache
from itertools import count
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from mapsim.lm.gpus import VISIBLE_DEVICES_VARIABLE, list_visible_gpus
from mapsim.runners.config.overrides import parse_choices, parse_overrides
from mapsim.runners.config.studies import STUDIES

log = logging.getLogger("mapsim.launchers")
SWEEP_GPUS_VARIABLE = "MAPSIM_SWEEP_GPUS"


def register_resolvers() -> None:
    """Register the OmegaConf resolvers that conf/launcher/ uses."""
    resolvers = {
        "worker_count": _get_worker_count,
        "slurm_device": _resolve_slurm_device,
        "slurm_gres": _resolve_slurm_gres,
    }
    for name, resolver in resolvers.items():
        OmegaConf.register_new_resolver(name, resolver, replace=True)  # type: ignore[arg-type]


def export_checkout_path() -> None:
    """Add a checkout to PYTHONPATH, so that submitit's new interpreters can import mapsim."""
    if ((root := Path(__file__).absolute().parents[2]) / "run.py").is_file():
        paths = [str(root), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def export_visible_gpus() -> None:
    """Save the command's CUDA_VISIBLE_DEVICES, which submitit_local overwrites for its jobs."""
    os.environ.pop(SWEEP_GPUS_VARIABLE, None)
    if VISIBLE_DEVICES_VARIABLE in os.environ:
        os.environ[SWEEP_GPUS_VARIABLE] = os.environ[VISIBLE_DEVICES_VARIABLE]


def is_launcher_error(error: Exception) -> bool:
    """Return whether joblib or submitit raised `error`, as for missing Slurm or a killed worker.

    A job's own exception is re-raised by Hydra instead.
    """
    *_, (frame, _line) = traceback.walk_tb(error.__traceback__)
    return frame.f_globals["__name__"].partition(".")[0] in ("joblib", "submitit")


def assign_worker_gpu(config: DictConfig, launcher: str, sweep_directory: Path) -> None:
    """Restrict a local worker to one GPU, or all would use the first. Slurm assigns GPUs itself."""
    # submitit_local hides all GPUs, or gives every job the same ones.
    if launcher.endswith("LocalLauncher"):
        os.environ.pop(VISIBLE_DEVICES_VARIABLE, None)
        if SWEEP_GPUS_VARIABLE in os.environ:
            os.environ[VISIBLE_DEVICES_VARIABLE] = os.environ[SWEEP_GPUS_VARIABLE]
    is_local = launcher.endswith(("JoblibLauncher", "LocalLauncher"))
    device = OmegaConf.select(config, "engine.device")
    if is_local and device in ("auto", "cuda") and list_visible_gpus():
        _acquire_worker_index(sweep_directory / ".workers")
        log.info("This worker has GPU %s", os.environ[VISIBLE_DEVICES_VARIABLE])


@cache  # A process cannot change its GPU, so it holds the lock for all its jobs.
def _acquire_worker_index(lock_directory: Path) -> object:
    """Lock the lowest free worker index, and make only the corresponding GPU visible."""
    from filelock import FileLock, Timeout

    gpus = list_visible_gpus()
    lock_directory.mkdir(exist_ok=True)
    for worker_index in count():
        with suppress(Timeout):
            (lock := FileLock(lock_directory / str(worker_index))).acquire(blocking=False)
            break
    os.environ[VISIBLE_DEVICES_VARIABLE] = gpus[worker_index % len(gpus)]
    return lock


def _get_worker_count() -> int:
    return len(list_visible_gpus()) or 1


def _resolve_slurm_device(_root_: DictConfig) -> str:
    # If several stages are swept, the sweep's config has the default stage instead.
    overrides = parse_overrides(list(OmegaConf.select(_root_, "hydra.overrides.task", default=[])))
    stages = STUDIES[_root_.study].all_stages
    stage_names = [
        name for name in parse_choices(overrides.get("stage", _root_.stage)) if name in stages
    ]
    needs_gpu = not _root_.dry_run and any(stages[name].needs_gpu for name in stage_names)
    return "cuda" if needs_gpu else "none"


def _resolve_slurm_gres(_root_: DictConfig) -> str | None:
    return None if OmegaConf.select(_root_, "engine.device") in ("none", "cpu") else "gpu:1"

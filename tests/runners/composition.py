"""Compose and validate the config of a command line, without creating an output directory."""

from hydra import compose, initialize_config_dir

from mapsim.runners.cli import register_hydra_extensions
from mapsim.runners.config.overrides import add_study_override, quote_overrides
from mapsim.runners.job import load_stage_function, validate_job
from tests.command import ROOT


def compose_config(*overrides, return_hydra_config=False):
    register_hydra_extensions()
    arguments = add_study_override(quote_overrides(list(overrides)))
    with initialize_config_dir(str(ROOT / "conf"), version_base="1.3"):
        return compose("config", arguments, return_hydra_config=return_hydra_config)


def compose_job(*overrides):
    return validate_job(compose_config(*overrides), list(overrides))


def compose_stage_settings(*overrides):
    return compose_job(*overrides).settings


def run_composed_stage(store, *overrides):
    """Run the stage and return its `Result`, without rendering or writing anything."""
    job = compose_job(*overrides)
    return load_stage_function(job)(job.settings, store)

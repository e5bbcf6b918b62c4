"""`mapsim.run`: run a job from Python, with the command's keys, defaults and output directory."""

import gc
import sys
from collections.abc import Iterator, Mapping
from dataclasses import asdict, is_dataclass
from numbers import Integral, Real
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf, open_dict, read_write
from omegaconf.errors import OmegaConfBaseException

from mapsim.backends.settings import reject_secrets
from mapsim.errors import MapsimError, require, require_choice
from mapsim.report.result import Result
from mapsim.runners.config.config_errors import format_config_error
from mapsim.runners.config.overrides import quote_literal
from mapsim.runners.config.schema import CONFIG_DIRECTORY, get_config_groups, get_input_keys
from mapsim.runners.config.studies import DEFAULT_STUDY, STUDIES, resolve_study_name

from .cli import register_hydra_extensions
from .job import run_job

_LOADED_MODELS: dict[Any, Any] = {}
"""The most recently loaded model, which is the only state that persists between calls."""


def run(
    *positional_arguments: object, folder: str | PathLike[str] | None = None, **keys: Any
) -> Result:
    """Run any stage, as in `mapsim.run(stage="battery", dose="lowdose")`.

    This is the same job as the command: it shares the store, writes an output directory, and logs
    to W&B unless you pass `tracker="none"`.

    Args:
        positional_arguments: Not accepted. Every argument must be passed by keyword.
        folder: The job's output directory. The default is a new one under outputs/.
        keys: The command's keys and groups. Write a nested key as `recipe={"rank": 4}` or as
            `**{"recipe.rank": 4}`. Keys such as `train` and `table` take data in memory as well
            as a path. `model` may be a Hub name, a directory, or a loaded transformers model.

    Returns:
        The result. Its tables and values are attributes, and a notebook shows its report.

    Raises:
        MapsimError: If a key is unknown, a value is wrong, or an input cannot be used.
    """
    require(
        not positional_arguments,
        'mapsim.run takes only keywords, as in mapsim.run(stage="battery").',
    )
    return run_from_keys(keys, folder)


def run_from_keys(
    keys: Mapping[str, Any],
    output_directory: str | PathLike[str] | None,
    user_model_states: dict[str, tuple[str, str]] | None = None,
    live_adapter_name: str = "live-adapter",
) -> Result:
    """Run one job.

    Args:
        keys: The keyword arguments of `run`.
        output_directory: The job's output directory; None for a new one under outputs/.
        user_model_states: See `ModelCache`. With None, a loaded model is hashed for this job.
        live_adapter_name: The directory name that reports show for an adapter in memory.
    """
    keys = dict(keys)
    explicit_study, stage = keys.pop("study", None), keys.get("stage")
    tokenizer = keys.pop("tokenizer", None)
    require(isinstance(stage, str | None), "stage must be one name. To sweep, use a loop.")
    require(keys.get("launcher") is None, "launcher= is for the command. In Python, use a loop.")
    study = resolve_study_name(explicit_study and str(explicit_study), [stage] if stage else [])
    require_choice("study", study, STUDIES)

    values = dict(_flatten_keys(keys, get_input_keys(study)))
    if explicit_study or study != DEFAULT_STUDY:  # stage=prune rejects an explicit study.
        values = {"study": study, **values}
    if output_directory is not None:
        values["hydra.run.dir"] = output_directory
    live_models = {
        key: values[key]
        for key in ("adapter", "baseline")
        if stage in ("audit", "repair") and not _is_scalar(values.get(key))
    }
    if not live_models:
        require(
            tokenizer is None,
            "tokenizer= is for a PEFT model in memory. For a saved adapter, save the tokenizer in "
            "its directory.",
        )
        return _run_from_values(study, values, user_model_states, {})

    from .live_model import export_live_models

    with export_live_models(live_models, tokenizer, values, live_adapter_name) as exported_values:
        display_names = {str(exported_values[k]): exported_values[k].name for k in live_models}
        return _run_from_values(study, values | exported_values, user_model_states, display_names)


def _run_from_values(
    study: str,
    values: dict[str, Any],
    user_model_states: dict[str, tuple[str, str]] | None,
    adapter_display_names: dict[str, str],
) -> Result:
    """Compose and run the job of `values`, which are config values by dotted key."""
    hf_model = _expand_model_key(values, get_config_groups(study))
    for group in get_config_groups(study).keys() & values.keys():
        require(isinstance(values[group], str | None), f"{group} takes one choice, by its name.")
    in_memory_inputs = {
        k: v for k, v in values.items() if k in get_input_keys(study) and not _is_scalar(v)
    }
    values |= {
        key: f"<{type(value).__name__} in memory>" for key, value in in_memory_inputs.items()
    }
    overrides = [f"{key}={_format_override_value(key, value)}" for key, value in values.items()]
    reject_secrets(overrides)

    from mapsim.lm.model_cache import ModelCache

    model_cache = ModelCache(
        _LOADED_MODELS,
        {} if hf_model is None else {str(values["model.name"]): hf_model},
        {} if user_model_states is None else user_model_states,
        adapter_display_names,
    )
    try:
        config, hydra_config = _compose_config(overrides)
        return run_job(config, hydra_config, in_memory_inputs, model_cache=model_cache)
    except (HydraException, OmegaConfBaseException) as error:
        raise MapsimError(format_config_error(error, study, overrides)) from None


def unload() -> None:
    """Free the chat model that stays in memory between calls. A later call loads it again."""
    _LOADED_MODELS.clear()
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


def _flatten_keys(
    keys: Mapping[str, Any], input_keys: list[str], prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """Yield (dotted key, value) for nested mappings and dataclasses, except under `input_keys`."""
    for name, value in keys.items():
        key = f"{prefix}{name}"
        require(key.replace(".", "_").isidentifier(), f"Unknown key '{key}'.")
        if key not in input_keys and is_dataclass(value) and not isinstance(value, type):
            value = asdict(value)
        if key not in input_keys and isinstance(value, Mapping):
            yield from _flatten_keys(value, input_keys, f"{key}.")
        elif key == "covariates" and isinstance(value, list | tuple):
            yield "covariates.columns", value
        else:
            yield key, value


def _expand_model_key(values: dict[str, Any], config_groups: Mapping[str, list[str]]) -> Any:
    """Replace `values["model"]` by config keys, and return it if it is a loaded model."""
    model = values.pop("model", None)
    if isinstance(model, str) and model in config_groups.get("model", []):
        values["model"] = model
    elif isinstance(model, str | PathLike):
        require("model.name" not in values, "Give model= or model.name=, and not both.")
        values["model.name"] = model
    elif model is not None:
        for key, value in _describe_loaded_model(model, values.get("model.name")).items():
            require(values.setdefault(key, value) == value, f"The loaded model has {key}={value}.")
        return model
    return None


def _describe_loaded_model(hf_model: Any, name: object) -> dict[str, object]:
    """Return the config values that describe a model that the user has loaded."""
    require(
        not hasattr(hf_model, "peft_config"),
        "model= carries a PEFT adapter. To audit it, pass the PeftModel as adapter=. Otherwise "
        "pass its base model, or model.merge_and_unload().",
    )
    require(
        hasattr(hf_model, "get_decoder") and hf_model.can_generate(),
        "model= takes a Hub name, a directory, or a transformers causal language model, "
        f"got {type(hf_model).__name__}.",
    )
    require(
        name or hf_model.name_or_path,
        "The model was not loaded from files, so its tokenizer is unknown. Pass the tokenizer's "
        'directory or Hub name as **{"model.name": NAME}.',
    )
    precision = str(hf_model.dtype).removeprefix("torch.")
    require_choice("precision of a loaded model:", precision, ["float32", "bfloat16"])
    model_values = {"model.name": name or hf_model.name_or_path, "model.precision": precision}
    return model_values | {"engine.device": str(hf_model.device), "engine.name": "transformers"}


def _is_scalar(value: object) -> bool:
    return isinstance(value, str | PathLike | Real | None) or getattr(value, "ndim", None) == 0


def _format_override_value(key: str, value: Any) -> str:
    """Format a value in Hydra's override grammar."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, Real):
        return str(int(value) if isinstance(value, Integral) else float(value))
    if isinstance(value, str | PathLike):
        text = fspath(value)
        return text if key in ("study", "stage") and text.isidentifier() else quote_literal(text)
    require(
        isinstance(value, list | tuple | range),
        f"{key} takes a number, a string or a list of them, got {type(value).__name__}.",
    )
    return f"[{','.join(_format_override_value(key, item) for item in value)}]"


def _compose_config(overrides: list[str]) -> tuple[DictConfig, DictConfig]:
    """Return the job's config and its `hydra` node, preserving the caller's Hydra singletons."""
    register_hydra_extensions()
    singletons = Singleton._instances
    singleton_classes: list[type] = [GlobalHydra, VersionBase, JobRuntime]
    caller_singletons = {
        singleton_class: singletons.pop(singleton_class)
        for singleton_class in singleton_classes
        if singleton_class in singletons
    }
    try:
        with initialize_config_dir(str(CONFIG_DIRECTORY), job_name="mapsim", version_base="1.3"):
            config = compose("config", overrides, return_hydra_config=True)
    finally:
        for singleton_class in singleton_classes:
            singletons.pop(singleton_class, None)
        singletons.update(caller_singletons)
    output_directory = Path(config.hydra.run.dir).expanduser().absolute()
    hydra_config = OmegaConf.create(OmegaConf.to_container(config.hydra))
    with read_write(config), open_dict(config):
        del config["hydra"]
    OmegaConf.update(
        hydra_config, "runtime.output_dir", str(output_directory).replace("${", r"\${")
    )
    assert isinstance(hydra_config, DictConfig)
    return config, hydra_config

"""Resolve how a job decodes: as the model is deployed, unless `sampling.*` overrides it."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from mapsim.errors import MapsimError, prefix_errors
from mapsim.files.json import read_json
from mapsim.files.validation import LowercaseKeyDict, validate_schema
from mapsim.lm.loading.checkpoint import Checkpoint, diagnose_hub_error
from mapsim.lm.sampling_parameters import FULL_DISTRIBUTION, SamplingParameters
from mapsim.measure.adapters import AdaptedModel

from .settings import SamplingSettings

GENERATION_CONFIG = "generation_config.json"
UNSUPPORTED_OPTIONS: dict[str, Any] = {
    "num_beams": 1,
    "typical_p": 1,
    "top_h": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "bad_words_ids": None,
    "suppress_tokens": None,
    "begin_suppress_tokens": None,
    "sequence_bias": None,
    "stop_strings": None,
}
"""Generation options that change answers and are not applied, with their neutral values."""


@dataclass(frozen=True)
class DecodingConfig:
    parameters: SamplingParameters = FULL_DISTRIBUTION
    inherited_keys: tuple[str, ...] = ()
    """The fields of `parameters` whose values come from the model's generation config."""
    is_greedy_by_default: bool = False
    """Whether `generate()` decodes this model greedily, although `parameters` sample."""
    ignored_options: tuple[str, ...] = ()
    """The generation config's options that change answers and are not applied, as "key=value"."""
    server_default_keys: tuple[str, ...] = ()
    """The fields of `parameters` that are not sent to a served model, whose server decides them."""

    @property
    def greedy_parameters(self) -> SamplingParameters:
        """The parameters with which `generate(do_sample=False)` would decode."""
        penalty = self.parameters.repetition_penalty
        return replace(FULL_DISTRIBUTION, temperature=0.0, repetition_penalty=penalty)

    def to_dict(self, max_new_tokens: int) -> dict[str, object]:
        """Return `sampling` for results.json, with None for each key that a server decides."""
        unknown_values = dict.fromkeys(self.server_default_keys)
        return asdict(self.parameters) | unknown_values | {"max_new_tokens": max_new_tokens}


def resolve_decoding_config(
    settings: SamplingSettings, model: AdaptedModel | None, warn: Callable[[str], None]
) -> DecodingConfig:
    """Return `settings`, with each unset key taken from the generation config of `model`.

    `model` is None for a served fine-tune, whose generation config is unknown.
    """
    if model is None:
        return DecodingConfig(SamplingParameters(**settings.get_overrides()))
    path = _find_generation_config(model)
    config = validate_schema(read_json(path), LowercaseKeyDict, str(path)) if path else {}
    overrides = settings.get_overrides()
    inherited = {
        key: validate_schema(config[key], type(neutral), f"{path}, {key}")
        for key, neutral in asdict(FULL_DISTRIBUTION).items()
        if config.get(key) is not None and key not in overrides
    }
    if inherited.get("top_k") == -1:  # vLLM's spelling of "all tokens".
        inherited["top_k"] = 0
    with prefix_errors(str(path)):
        SamplingSettings(**inherited)
    unsupported = [
        f"{key}={config[key]}"
        for key, neutral in UNSUPPORTED_OPTIONS.items()
        if config.get(key) and config[key] != neutral
    ]
    if unsupported:
        warn(
            f"The model's {GENERATION_CONFIG} sets {', '.join(unsupported):.200}, which mapsim "
            "does not apply, so the deployed model's answers may differ from those evaluated here."
        )
    parameters = SamplingParameters(**inherited, **overrides)
    is_sampled = config.get("do_sample") or "temperature" in overrides
    is_greedy_by_default = not (is_sampled or parameters.is_greedy)
    return DecodingConfig(parameters, tuple(inherited), is_greedy_by_default, tuple(unsupported))


def leave_unset_keys_to_server(
    decoding: DecodingConfig, settings: SamplingSettings
) -> DecodingConfig:
    """Mark the keys that neither `settings` nor a local generation config sets."""
    known_keys = {*settings.get_overrides(), *decoding.inherited_keys}
    keys = tuple(key for key in asdict(decoding.parameters) if key not in known_keys)
    return replace(decoding, server_default_keys=keys)


def _find_generation_config(model: AdaptedModel) -> Path | None:
    """Return the adapter's generation config, or else the file that transformers would read."""
    if model.adapter and (model.adapter.directory / GENERATION_CONFIG).is_file():
        return model.adapter.directory / GENERATION_CONFIG
    # Older models keep their generation options in config.json.
    paths = (
        _find_file(model.model_handle.checkpoint, name)
        for name in [GENERATION_CONFIG, "config.json"]
    )
    return next(filter(None, paths), None)


def _find_file(checkpoint: Checkpoint, filename: str) -> Path | None:
    if (directory := Path(checkpoint.name)).is_dir():
        return directory / filename if (directory / filename).is_file() else None
    from huggingface_hub import errors, hf_hub_download, is_offline_mode, try_to_load_from_cache

    cached = try_to_load_from_cache(checkpoint.name, filename, revision=checkpoint.revision)
    if cached is not None or is_offline_mode():
        return Path(cached) if isinstance(cached, str) else None
    try:
        return Path(hf_hub_download(checkpoint.name, filename, revision=checkpoint.revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # Each of the hub's transports has errors of its own.
        raise MapsimError(
            diagnose_hub_error(checkpoint.name, error)
            or f"Could not download {filename} of the model '{checkpoint.name}' "
            f"({type(error).__name__}), which decides how it is sampled. Check the network, or set "
            "HF_HUB_OFFLINE=1 to use only the cached files."
        ) from error

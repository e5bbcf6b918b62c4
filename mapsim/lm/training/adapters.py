"""Temporarily attach PEFT adapters to a model, preserving small updates in bfloat16."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from textwrap import shorten
from typing import Any

import numpy as np
import torch
from peft import (
    LoraConfig,
    PeftConfig,
    get_peft_model,
    load_peft_weights,
    set_peft_model_state_dict,
)
from peft.mapping import PEFT_TYPE_TO_PREFIX_MAPPING
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME
from peft.utils.other import AuxiliaryTrainingWrapper, ModulesToSaveWrapper
from torch import nn
from transformers.pytorch_utils import Conv1D

from mapsim.errors import MapsimError, require
from mapsim.lm.inference.layouts import INCOMPATIBLE_MODEL_ERRORS, TEST_SEQUENCES
from mapsim.lm.inference.model import LanguageModel
from mapsim.lm.inference.packing import PrefixTreeBatch
from mapsim.lm.loading.adapter_types import MERGE_ADVICE, is_additive, require_supported
from mapsim.lm.loading.checkpoint import Checkpoint
from mapsim.lm.loading.pretrained import suppress_transformers_warnings
from mapsim.lm.loading.quantization import import_bitsandbytes
from mapsim.lm.settings import TrainingConfig

from .adapter_compatibility import (
    get_saved_vocabulary_size,
    resize_vocabulary,
    restore_linear_layers,
    select_host_model,
)
from .fused_lora import ADAPTER_NAME, FusedLoraLinear, run_in_float32
from .snapshot import ModelSnapshot
from .target_modules import get_lora_target_arguments


@dataclass(frozen=True)
class TrainableLora:
    """A newly initialized LoRA that is attached to a model."""

    config: dict[str, Any]
    """The contents of PEFT's adapter_config.json."""
    parameters: dict[str, nn.Parameter]
    """Float32, under the keys of PEFT's adapter_model.safetensors."""

    def get_lora_b_parameters(self) -> dict[str, nn.Parameter]:
        """Return the B matrices. They start at 0, so the A matrices' initial gradient is 0."""
        return {key: p for key, p in self.parameters.items() if ".lora_B." in key}

    def copy_weights(self) -> dict[str, np.ndarray]:
        """Return a copy of the current parameters."""
        return {key: p.detach().to("cpu", copy=True).numpy() for key, p in self.parameters.items()}

    def export_files(self) -> dict[str, Any]:
        """Return the contents of a PEFT adapter directory, by file name."""
        return {
            "adapter_model.safetensors": self.copy_weights(),
            "adapter_config.json": self.config,
        }

    @torch.no_grad()
    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        _require_matching_shapes(self.parameters, weights)
        for key, parameter in self.parameters.items():
            parameter.copy_(torch.from_numpy(weights[key]))


@contextmanager
def attach_new_lora(
    model: LanguageModel, training_config: TrainingConfig
) -> Iterator[TrainableLora]:
    """Attach a LoRA that is initialized from `training_config.seed`, and remove it on exit."""
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "r": training_config.rank,
        "lora_alpha": training_config.alpha,
        "use_rslora": training_config.rank_stabilized,
        "fan_in_fan_out": any(isinstance(module, Conv1D) for module in model.blocks.modules()),
        **get_lora_target_arguments(model, training_config.target_modules),
    }
    if training_config.dropout:
        config["lora_dropout"] = training_config.dropout
    with _wrap_with_peft(model.hf_model, LoraConfig(**config), training_config.seed) as peft_model:
        trainable = ((name, p) for name, p in peft_model.named_parameters() if p.requires_grad)
        yield TrainableLora(
            config, {name.replace(f".{ADAPTER_NAME}.", "."): p for name, p in trainable}
        )


@contextmanager
def load_adapter(
    model: LanguageModel,
    directory: Path,
    checkpoint: Checkpoint | None = None,
    token_count: int = 0,
) -> Iterator[Any]:
    """Load a saved PEFT adapter into `model`, yield the `PeftModel`, and restore `model` on exit.

    Args:
        model: The base model.
        directory: The output directory that PEFT's `save_pretrained` wrote.
        checkpoint: The base model's source, needed if the adapter was trained on another class.
        token_count: The length of the adapter's own tokenizer, if it has one.
    """
    hf_model, description = model.hf_model, f"The adapter '{directory}'"
    config, weights = read_adapter(model, directory)
    additive = is_additive(config.to_dict())
    with ModelSnapshot(hf_model) as snapshot:
        host = select_host_model(model, weights, checkpoint)
        row_count = hf_model.get_input_embeddings().num_embeddings
        expected_row_count = get_saved_vocabulary_size(host, weights) or max(row_count, token_count)
        if expected_row_count != row_count:
            resize_vocabulary(model, expected_row_count, snapshot)
            host.set_output_embeddings(hf_model.get_output_embeddings())
        if config.peft_type == "GLORA":  # It rejects subclasses of nn.Linear.
            restore_linear_layers(model)
        if not additive:
            snapshot.copy_weights(hf_model.parameters())
        with _wrap_with_peft(host, config, seed=0) as peft_model:
            hf_model.set_output_embeddings(host.get_output_embeddings())
            if hf_model.dtype != torch.float32:
                _upcast_adapter_layers(model, hf_model)
            _load(peft_model, weights, description, snapshot)
            snapshot.release_unchanged_weights()
            if not additive:
                _require_peft_logits(model, peft_model, description)
            yield peft_model


def read_adapter(model: LanguageModel, directory: Path) -> tuple[Any, dict[str, torch.Tensor]]:
    """Return a saved adapter's `PeftConfig`, and its weights under the keys that `model` has."""
    key_mapping = getattr(model.hf_model, "_checkpoint_conversion_mapping", None)
    # PEFT would treat a directory without these files as a hub repository id.
    require(
        (directory / CONFIG_NAME).is_file()
        and any((directory / name).is_file() for name in [SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME]),
        f"The adapter '{directory}' needs {CONFIG_NAME} and {SAFETENSORS_WEIGHTS_NAME}.",
    )
    try:
        require_supported(PeftConfig.from_json_file(directory / CONFIG_NAME), str(directory))
        config = PeftConfig.from_pretrained(str(directory))
        weights = load_peft_weights(str(directory), device="cpu")
        if key_mapping and all(key.startswith("base_model.") for key in weights):
            weights = load_peft_weights(str(directory), device="cpu", key_mapping=key_mapping)
    except MapsimError:
        raise
    except Exception as error:  # A bad file raises errors of any type.
        raise MapsimError(
            f"Could not read the adapter '{directory}' ({_truncate_error(error)})."
        ) from error
    nonfinite_keys = [key for key, weight in weights.items() if not weight.isfinite().all()]
    require(
        not nonfinite_keys,
        f"The adapter '{directory}' has NaN or inf in its weights {nonfinite_keys[:1]}.",
    )
    config.inference_mode, config.task_type, config.base_model_name_or_path = True, None, None
    # torch.compile adds this level to the name of each module that it wraps.
    return config, {key.replace("_orig_mod.", ""): weight for key, weight in weights.items()}


@contextmanager
def _wrap_with_peft(hf_model: Any, config: Any, seed: int) -> Iterator[Any]:
    """Yield a `PeftModel`, and restore the modules on exit; `unload` would keep trained copies."""
    import_bitsandbytes()
    children = {module: dict(module._modules) for module in hf_model.modules()}
    is_lora = type(config) is LoraConfig and is_additive(config.to_dict())
    if is_lora and not (config.use_dora or config.lora_bias):
        config._register_custom_module({nn.Linear: FusedLoraLinear, Conv1D: FusedLoraLinear})
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.default_generator.manual_seed(seed)
            try:
                peft_model = get_peft_model(hf_model, config)
            except torch.OutOfMemoryError:
                raise
            except (*INCOMPATIBLE_MODEL_ERRORS, ImportError) as error:
                raise MapsimError(
                    f"The adapter does not fit the model: {_truncate_error(error)}"
                ) from error
        yield peft_model.eval()
    finally:
        for module, original_children in children.items():
            module._modules.update(original_children)
        vars(hf_model).pop("peft_config", None)
        for weight in hf_model.requires_grad_(False).parameters():
            weight.data = weight.data.contiguous()  # FusedLoraLinear may have made it a view.


def _upcast_adapter_layers(model: LanguageModel, module: nn.Module) -> None:
    """Run all adapter layers except `FusedLoraLinear` in float32, for a bfloat16 model."""
    for layer in module.children():
        if not isinstance(layer, BaseTunerLayer | AuxiliaryTrainingWrapper):
            _upcast_adapter_layers(model, layer)
        elif not isinstance(layer, FusedLoraLinear):
            if isinstance(layer, ModulesToSaveWrapper):
                layer.modules_to_save.float()
            is_head = layer is model.hf_model.get_output_embeddings()
            run_in_float32(layer, torch.float32 if is_head else model.hf_model.dtype)


def _load(
    peft_model: Any, weights: Mapping[str, torch.Tensor], description: str, snapshot: ModelSnapshot
) -> None:
    """Load `weights` through PEFT, and raise on mismatched keys, of which PEFT only warns."""
    tensors = peft_model.state_dict(keep_vars=True)

    def protect_base_weights(_: Any, state_dict: dict[str, torch.Tensor], *__: Any) -> None:
        # An adapter may include base weights: trained biases, or the embeddings and the head.
        for key in state_dict.keys() & tensors.keys():
            if snapshot.is_base_weight(tensors[key]) and _is_copy(state_dict[key], tensors[key]):
                del state_dict[key]
            else:
                snapshot.copy_weights([tensors[key]])

    try:
        with (
            peft_model.register_load_state_dict_pre_hook(protect_base_weights),
            warnings.catch_warnings(action="ignore"),  # About a vision tower on the meta device.
        ):
            result = set_peft_model_state_dict(peft_model, dict(weights))
    except torch.OutOfMemoryError:
        raise
    except (KeyError, RuntimeError, ValueError) as error:
        raise MapsimError(
            f"{description} does not fit the model: {_truncate_error(error)}"
        ) from error
    prefix = PEFT_TYPE_TO_PREFIX_MAPPING[peft_model.active_peft_config.peft_type]
    missing_keys = {
        key
        for key in result.missing_keys
        if prefix in key
        and ADAPTER_NAME in key.split(".")
        and isinstance(tensors[key], nn.Parameter)
    }
    # A tied weight is in the file once, and in the model under several keys.
    loaded_pointers = {t.data_ptr() for key, t in tensors.items() if key not in missing_keys}
    # With resized embeddings, PEFT saves a wrapped module's weights again under internal names.
    wrapper_prefixes = tuple(
        f"{path}."
        for path, module in peft_model.named_modules()
        if isinstance(module, AuxiliaryTrainingWrapper)
    )
    invalid_keys = [
        *(key for key in result.unexpected_keys if not key.startswith(wrapper_prefixes)),
        *(key for key in sorted(missing_keys) if tensors[key].data_ptr() not in loaded_pointers),
    ]
    require(
        not invalid_keys,
        f"{description} does not fit the model: its state_dict has {len(invalid_keys)} missing or "
        f"unexpected keys, for example {invalid_keys[:1]}.",
    )


def _is_copy(saved: torch.Tensor, weight: torch.Tensor) -> bool:
    """Return whether `saved` equals `weight`, after rounding one to the other's dtype."""
    weight = weight.detach().cpu()
    return saved.equal(weight.to(saved.dtype)) or weight.equal(saved.to(weight.dtype))


@torch.no_grad()
def _require_peft_logits(model: LanguageModel, peft_model: Any, description: str) -> None:
    """Raise unless a batch in mapsim's layout gives the logits of PEFT's forward on single rows."""
    hf_model, attention = model.hf_model, model.config._attn_implementation
    message = f"{description} is not supported in mapsim's batched forward pass"
    try:
        with suppress_transformers_warnings():
            hf_model.set_attn_implementation("eager")
            try:
                rows = torch.tensor(TEST_SEQUENCES, device=model.device).split(1)
                expected = torch.cat([peft_model(input_ids=row).logits[0] for row in rows]).float()
            finally:
                hf_model.set_attn_implementation(attention)
        batch = (
            PrefixTreeBatch.from_padded_sequences
            if model.is_padded
            else PrefixTreeBatch.from_sequences
        )(TEST_SEQUENCES, model.device)
        logits = model.compute_logits(model.forward(batch, batch.node_indices.flatten())).to(
            expected.device
        )
    except torch.OutOfMemoryError:
        raise
    except INCOMPATIBLE_MODEL_ERRORS as error:
        raise MapsimError(f"{message} ({_truncate_error(error)}). {MERGE_ADVICE}") from error
    relative_error = (logits - expected).norm() / expected.norm()
    tolerance = 1e-3 if hf_model.dtype == torch.float32 and not model.uses_mixed_precision else 0.15
    require(
        relative_error < tolerance,
        f"{message}: its logits differ from PEFT's by {relative_error:.1%}. {MERGE_ADVICE}",
    )


def _require_matching_shapes(expected: Mapping[str, Any], actual: Mapping[str, Any]) -> None:
    shapes = [
        {(key, tuple(value.shape)) for key, value in state_dict.items()}
        for state_dict in (expected, actual)
    ]
    mismatches = sorted(shapes[0] ^ shapes[1])
    require(
        not mismatches,
        f"The adapter does not fit the model: {len(mismatches)} keys or shapes differ, "
        f"for example {mismatches[:1]}.",
    )


def _truncate_error(error: Exception) -> str:
    return shorten(str(error), 400, placeholder=" …")

"""A lazily loaded chat model, and the cache keys of its results."""

import gc
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Self

from mapsim.errors import require
from mapsim.lm.loading.checkpoint import (
    Checkpoint,
    download_checkpoint,
    is_bitsandbytes,
    resolve_checkpoint,
)
from mapsim.lm.vllm_backend.vllm_engine import VllmEngine
from mapsim.store import CacheKey, Store
from mapsim.store.dry_store import DryRunStore
from mapsim.store.migrations import resolve_training_cache_key

from .model_cache import ModelCache, copy_with_shared_weights
from .sampling_parameters import FULL_DISTRIBUTION, SamplingParameters
from .settings import EngineSettings, ModelSettings, get_torch_device

if TYPE_CHECKING:
    from mapsim.lm.chat.chat_tokenizer import ChatTokenizer
    from mapsim.lm.inference.model import LanguageModel
    from mapsim.lm.loading.sizes import ModelSizes


@dataclass(frozen=True)
class ModelMetadata:
    """Values from a model's config and chat template, cached so that a rerun loads neither."""

    num_hidden_layers: int
    max_position_embeddings: int | None
    turn_suffix_ids: list[int]
    """The token ids that the chat template appends to an assistant message."""
    eot_token_id: int
    stop_token_ids: list[int]
    """The token ids that end generation: the end-of-turn token and all EOS tokens."""

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        return cls(
            values["depth"],
            values["max_positions"],
            values["ending"],
            values["end_of_turn"],
            values["stops"],
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the contents of facts.json, whose keys are a stored format."""
        return {
            "depth": self.num_hidden_layers,
            "max_positions": self.max_position_embeddings,
            "ending": self.turn_suffix_ids,
            "end_of_turn": self.eot_token_id,
            "stops": self.stop_token_ids,
        }


class ModelHandle:
    """Makes a chat model's cache keys, and loads its tokenizer and weights on first use.

    With vLLM, only one engine is on the GPU at a time. Do not hold a reference to `model` across
    a call of `generate`, which must be able to free it.
    """

    def __init__(self, settings: ModelSettings, engine: EngineSettings, store: Store) -> None:
        self.settings, self.engine, self.store = settings, engine, store
        self.device = engine.find_device()
        self.torch_device = get_torch_device(self.device)
        self.precision = settings.resolve_precision(self.device)
        self.engine_name = engine.resolve_name(self.device)
        self.checkpoint = resolve_checkpoint(settings, store)
        if (engine.name, self.engine_name) == ("auto", "vllm") and is_bitsandbytes(self.checkpoint):
            self.engine_name = "transformers"  # vLLM needs a plugin for these weights.
        self.tokenizer_source: Checkpoint | None = None
        """The fine-tune that supplies the tokenizer or chat template; None for the model's own."""
        self._model_cache: ModelCache | None = store.model_cache
        user_models = self._model_cache.user_models if self._model_cache else {}
        self._user_model = user_models.get(settings.name)
        if self._model_cache and self._user_model is not None:
            self.checkpoint = self._model_cache.fingerprint_user_model(
                settings.name, self.checkpoint
            )
        self._vllm: VllmEngine | None = None

    def make_tokenizer_cache_key(self, kind: str, label: str, **inputs: object) -> CacheKey:
        """Return the cache key of a result that depends on the tokenizer and chat template."""
        tokenizer_inputs = self._get_fingerprints() | {"fold_system": self.settings.fold_system}
        return CacheKey(kind, label, tokenizer_inputs | inputs)

    def make_cache_key(self, kind: str, label: str, **inputs: object) -> CacheKey:
        """Return the cache key of a result that depends on the weights, precision and engine.

        Args:
            kind: The type of the cache entry.
            label: Its name in logs, which is not hashed.
            **inputs: All other JSON values that determine the result. Their names are hashed too.
        """
        runtime_inputs = {"precision": self.precision, "engine": self.engine_name}
        return CacheKey(kind, label, {**self._get_fingerprints(), **runtime_inputs, **inputs})

    def make_training_cache_key(self, kind: str, label: str, **inputs: object) -> CacheKey:
        """Return an engine-independent cache key. `inputs` must identify the training examples."""
        return resolve_training_cache_key(
            self.make_cache_key(kind, label, **inputs), self.store.contains
        )

    def check_layers(self, *layers: int | None) -> None:
        """Raise unless each of `layers` is None or the index of one of the model's layers."""
        layer_count = self.metadata.num_hidden_layers
        for layer in layers:
            require(
                layer is None or 0 <= layer < layer_count,
                f"Unknown layer {layer}: {self.settings.name} has layers 0 to {layer_count - 1}.",
            )

    def check_length(self, token_count: int, max_tokens: int, location: str) -> None:
        """Raise if a sequence is too long. Truncating it would remove the evaluated positions.

        Args:
            token_count: The length of the sequence.
            max_tokens: The value of `panel.max_row_tokens`. The model's limit also applies.
            location: The sequence's name in the error message.
        """
        limit = min(max_tokens, self.metadata.max_position_embeddings or max_tokens)
        source = "panel.max_row_tokens" if limit == max_tokens else "max_position_embeddings"
        require(
            token_count <= limit,
            f"{location} needs {token_count} tokens. A row holds {limit} ({source}).",
        )

    def generate(
        self,
        prompts: Sequence[list[int]],
        max_new_tokens: int,
        seeds: Sequence[list[int]] | None = None,
        sampling: SamplingParameters = FULL_DISTRIBUTION,
    ) -> list[list[int]]:
        """Return each prompt's generated token ids, including the stop token if there is one.

        Args:
            prompts: The token ids of each prompt.
            max_new_tokens: The maximum length of a completion.
            seeds: One list of seed integers for each prompt. None selects greedy decoding.
            sampling: The temperature, truncation and repetition penalty.
        """
        if self.engine_name == "vllm":
            vllm_engine = self._activate_vllm()
            return vllm_engine.generate(
                prompts, max_new_tokens, self.metadata.stop_token_ids, seeds, sampling
            )
        from mapsim.lm.inference.generation import generate

        return generate(
            self.model, prompts, max_new_tokens, self.metadata.stop_token_ids, seeds, sampling
        )

    @cached_property
    def metadata(self) -> ModelMetadata:
        def build_files() -> dict[str, object]:
            chat, eot_token_id = self.chat, self.chat.get_eot_token_id()
            stop_token_ids = sorted({eot_token_id, *chat.eos_ids})
            metadata = ModelMetadata(
                chat.num_hidden_layers,
                chat.max_position_embeddings,
                chat.encode_turn_suffix(),
                eot_token_id,
                stop_token_ids,
            )
            return {"facts.json": metadata.to_dict()}

        entry = self.store.get_or_build(
            self.make_tokenizer_cache_key("facts", "Model sizes and template"), build_files
        )
        return ModelMetadata.from_dict(entry.read_json("facts"))

    @cached_property
    def sizes(self) -> ModelSizes:
        from mapsim.lm.loading.sizes import compute_model_sizes

        return compute_model_sizes(self.checkpoint)

    @cached_property
    def chat(self) -> ChatTokenizer:
        from mapsim.lm.chat.chat_tokenizer import ChatTokenizer

        return ChatTokenizer.load(self.checkpoint, self.settings.fold_system, self.tokenizer_source)

    @cached_property
    def model(self) -> LanguageModel:
        self._require_device()
        from mapsim.lm.inference.model import LanguageModel

        if self._vllm and self._vllm.can_sleep:
            self._vllm.sleep()
        elif self._vllm:
            self._vllm.close()
            self._vllm = None
        batch_tokens = self.engine.batch_tokens
        arguments = (self.checkpoint, self.device, self.precision, batch_tokens)
        if self._user_model is not None:  # Not cached: the user may train it before the next job.
            model = LanguageModel(copy_with_shared_weights(self._user_model), batch_tokens)
        elif self._model_cache:
            model = self._model_cache.get_or_load(arguments, lambda: LanguageModel.load(*arguments))
        else:
            model = LanguageModel.load(*arguments)
        self.store.provenance.update(
            {name: version(name) for name in ["torch", "transformers", "peft"]},
            device=self.device,
            batch_tokens=model.batch_tokens,
        )
        return model

    def unload_weights(self) -> None:
        """Release the weights and any vLLM engine. They are loaded again when needed."""
        if "model" in vars(self) or self._vllm:
            vars(self).pop("model", None)
            self._vllm = None
            _free_gpu_memory()

    def _get_fingerprints(self) -> dict[str, object]:
        """Return the cache key inputs that identify the weights, tokenizer and chat template."""
        fingerprints: dict[str, object] = {"model": self.checkpoint.fingerprint}
        if self.tokenizer_source:
            fingerprints["tokenizer"] = self.tokenizer_source.fingerprint
        return fingerprints

    def _activate_vllm(self) -> VllmEngine:
        """Unload the transformers model, and return the vLLM engine, started if necessary."""
        self._require_device()
        require(
            find_spec("vllm"),
            'engine=vllm, but vLLM is not installed. Run pip install ".[vllm]" in the clone, '
            "or use engine=transformers.",
        )
        require(self.device != "cpu", "engine=vllm needs a GPU. Use engine=transformers.")
        if self._model_cache:
            self._model_cache.loaded_models.clear()
        if vars(self).pop("model", None) or not self._vllm:
            _free_gpu_memory()  # An earlier job may also have left memory in torch's allocator.
        if not self._vllm:
            self._vllm = VllmEngine(
                download_checkpoint(self.checkpoint),
                self.device,
                self.precision,
                self.engine.vllm_memory,
                self.checkpoint.trust_remote_code,
            )
            self.store.provenance.update(vllm=version("vllm"), device=self.device)
        return self._vllm

    def _require_device(self) -> None:
        require(
            not isinstance(self.store, DryRunStore),
            "dry_run=true cannot size some work that needs the model's weights. Nothing was run.",
        )
        require(
            self.device != "none",
            f"This job has no GPU (engine.device=none), and the store lacks some of its work in "
            f"{self.precision} with {self.engine_name}. Add dry_run=true to list that work; "
            "engine.device=cuda builds it.",
        )


class AdapterHandle(ModelHandle):
    """A base model's weights with an adapter's tokenizer, chat template and stop tokens.

    Args:
        base: Loads and owns the weights, so that they are in memory once.
        tokenizer_source: The adapter's tokenizer; None if it equals the base model's.
        eos_token_ids: The stop tokens in the adapter's generation_config.json.
    """

    def __init__(
        self, base: ModelHandle, tokenizer_source: Checkpoint | None, eos_token_ids: Sequence[int]
    ) -> None:
        vars(self).update(vars(base))
        for name in ["model", "_vllm", *(["chat"] if tokenizer_source else [])]:
            vars(self).pop(name, None)
        with suppress(AttributeError):  # The cached property may not have been computed yet.
            del self.metadata
        self.tokenizer_source = tokenizer_source or base.tokenizer_source
        self._base, self._eos_token_ids = base, eos_token_ids

    @cached_property
    def metadata(self) -> ModelMetadata:
        base_metadata = super().metadata
        return replace(
            base_metadata,
            stop_token_ids=sorted({*base_metadata.stop_token_ids, *self._eos_token_ids}),
        )

    @property
    def model(self) -> LanguageModel:
        return self._base.model

    def _activate_vllm(self) -> VllmEngine:
        return self._base._activate_vllm()


def _free_gpu_memory() -> None:
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()

"""Resolve the two models of an audit, each of which is local or served."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial

from mapsim.backends.access import normalize_endpoint_url
from mapsim.backends.endpoint_sampling import EndpointSamplingBackend
from mapsim.backends.interface import Backend, Generation, PromptGroup, SamplingRequest
from mapsim.backends.local_sampling import LocalSamplingBackend
from mapsim.backends.model_routing import validate_model_routing
from mapsim.errors import MapsimError, require
from mapsim.finetune.decoding_config import (
    DecodingConfig,
    leave_unset_keys_to_server,
    resolve_decoding_config,
)
from mapsim.finetune.model_labels import TRAINING_LABELS, ModelLabels
from mapsim.finetune.settings import AuditSettings
from mapsim.lm.handle import AdapterHandle, ModelHandle
from mapsim.lm.loading.checkpoint import TokenizerSource
from mapsim.lm.loading.tokenizer_source import borrow_template
from mapsim.measure.adapters import AdaptedModel
from mapsim.store import Store

from .local_models import LocalModels, resolve_local_models


@dataclass(frozen=True)
class ComparedModels:
    """The fine-tune, the base model or baseline, and the decoding settings of both."""

    tuned: Backend
    base: Backend
    local: LocalModels
    decoding: DecodingConfig
    settings: AuditSettings

    @property
    def labels(self) -> ModelLabels:
        if self.settings.baseline:
            return ModelLabels.from_baseline(self.base.name, self.tuned.name)
        return TRAINING_LABELS

    @property
    def data_model_handle(self) -> ModelHandle | None:
        """The model that renders `train=`. An adapter was trained under its own chat template."""
        tuned = self.local.tuned
        return tuned.model_handle if tuned and tuned.adapter else self.local.primary_handle

    @property
    def bypasses_vllm(self) -> bool:
        """Whether the engine is vLLM, but both models run on transformers because of an adapter."""
        model_handle = self.local.primary_handle
        is_vllm = model_handle is not None and model_handle.engine_name == "vllm"
        return is_vllm and self.local.has_adapter and not self.settings.has_served_model

    def validate_prompts(
        self,
        prompt_sets: Iterable[Mapping[str, PromptGroup]],
        request: SamplingRequest,
    ) -> ComparedModels:
        """Raise before any sampling if a local model cannot render a prompt, or it is too long.

        Returns:
            These models. If only the adapter's chat template renders the prompts, the base model
            has that template in the result.
        """
        models = self
        for prompts in prompt_sets:
            if isinstance(models.base, LocalSamplingBackend):
                try:
                    models.base.tokenize_prompts(prompts, request)
                except MapsimError:
                    if (borrowing_models := models._borrow_template(prompts, request)) is None:
                        raise
                    models = borrowing_models
            if isinstance(models.tuned, LocalSamplingBackend):
                models.tuned.tokenize_prompts(prompts, request)
        return models

    def get_alternating_backends(self) -> tuple[Backend, Backend]:
        """Return `tuned` and `base` for alternating use, with one set of weights in memory."""
        return (
            _ExclusiveBackend(self.tuned, lambda: self.local.unload_weights(self.local.base)),
            _ExclusiveBackend(self.base, lambda: self.local.unload_weights(self.local.tuned)),
        )

    def to_dict(self) -> dict[str, str]:
        """Return `models` for results.json."""
        base_key = "baseline" if self.settings.baseline else "base"
        return {"tuned": self.tuned.name, base_key: self.base.name}

    def get_input_digests(self) -> dict[str, object]:
        """Return the digests of the local fine-tune and baseline, for results.json."""
        baseline = self.local.base if self.settings.baseline else None
        return {
            key: model.adapter.digest
            if model.adapter
            else model.model_handle.checkpoint.fingerprint
            for key, model in {"finetune": self.local.tuned, "baseline": baseline}.items()
            if model
        }

    def _borrow_template(
        self, prompts: Mapping[str, PromptGroup], request: SamplingRequest
    ) -> ComparedModels | None:
        """Give the base model the adapter's chat template, or return None if there is none."""
        source = self.local.tuned and self.local.tuned.model_handle.tokenizer_source
        if self.settings.baseline or not isinstance(source, TokenizerSource):
            return None
        assert isinstance(self.base, LocalSamplingBackend)
        template = borrow_template(source.base, source.finetune)
        model_handle = AdapterHandle(self.base.model_handle, template, [])
        base = replace(self.base, model=AdaptedModel(model_handle), default_rewriter=model_handle)
        base.tokenize_prompts(prompts, request)
        base.warn(
            "The base model's chat template cannot render the contexts, so the base model was "
            "evaluated with the adapter's."
        )
        local = replace(self.local, base=base.model, primary_handle=model_handle)
        assert isinstance(self.tuned, LocalSamplingBackend)
        tuned = replace(self.tuned, default_rewriter=model_handle)
        return replace(self, tuned=tuned, base=base, local=local)


@dataclass(frozen=True)
class _ExclusiveBackend:
    """A backend that frees the other model's memory before it generates."""

    backend: Backend
    unload_other_model: Callable[[], None]

    @property
    def name(self) -> str:
        return self.backend.name

    def generate(
        self, title: str, prompts: Mapping[str, PromptGroup], request: SamplingRequest
    ) -> dict[str, list[Generation]]:
        self.unload_other_model()
        return self.backend.generate(title, prompts, request)


def resolve_compared_models(
    settings: AuditSettings, store: Store, warn: Callable[[str], None]
) -> ComparedModels:
    """Return both sides of an audit. No weights are loaded, and no endpoint is contacted."""
    local = resolve_local_models(settings, store, warn)
    decoding = resolve_decoding_config(settings.sampling, local.tuned, warn)
    if settings.has_served_model:
        decoding = leave_unset_keys_to_server(decoding, settings.sampling)
    has_unequal_defaults = decoding.server_default_keys and not decoding.parameters.is_greedy
    if settings.has_served_model and local.primary_handle and has_unequal_defaults:
        keys = ", ".join(f"sampling.{key}" for key in decoding.server_default_keys)
        warn(
            f"The server chooses its own {keys}, whereas the local model has neutral values for "
            "them, so a difference between the models may come from sampling. Set those keys to "
            "sample both alike."
        )

    tuned_name, base_name = str(settings.adapter or settings.tuned), _get_base_name(settings, local)
    validate_server = None
    if tuned_name != base_name and (shared_url := _get_shared_url(settings)):
        validate_server = cache(partial(validate_model_routing, shared_url, settings.asking))
    display_names = store.model_cache.adapter_display_names if store.model_cache else {}

    def make_backend(model: AdaptedModel | None, name: str, url: str | None) -> Backend:
        if model:
            max_row_tokens, allows_vllm = settings.panel.max_row_tokens, not local.has_adapter
            return LocalSamplingBackend(
                model,
                display_names.get(name, name),
                warn,
                max_row_tokens,
                settings.rewriter,
                allows_vllm,
                local.primary_handle,
            )
        served_model = replace(settings.model.resolve_defaults(), name=name)
        explicit_keys = [*settings.sampling.get_overrides(), *decoding.inherited_keys]
        return EndpointSamplingBackend(
            str(url), served_model, settings.asking, store, explicit_keys, warn, validate_server
        )

    tuned = make_backend(local.tuned, tuned_name, settings.endpoint)
    base = make_backend(local.base, base_name, settings.base_url)
    return ComparedModels(tuned, base, local, decoding, settings)


def _get_shared_url(settings: AuditSettings) -> str | None:
    """Return the URL that serves both models, or None if there is none."""
    tuned_url, base_url = settings.endpoint, settings.base_url
    if not (tuned_url and base_url):
        return None
    is_shared = normalize_endpoint_url(tuned_url) == normalize_endpoint_url(base_url)
    return tuned_url if is_shared else None


def _get_base_name(settings: AuditSettings, local: LocalModels) -> str:
    name = settings.baseline or settings.model.name
    if name == "auto" and local.tuned and local.tuned.adapter and local.primary_handle:
        return local.primary_handle.settings.name
    require(name != "auto", "The base model's served name is unknown. Set model.name=NAME.")
    return name

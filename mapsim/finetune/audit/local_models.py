"""Resolve those models of an audit that run on this machine."""

from collections.abc import Callable
from dataclasses import dataclass

from mapsim.errors import require
from mapsim.finetune.settings import AuditSettings
from mapsim.finetune.tuned_model import (
    find_adapter,
    is_adapter,
    resolve_adapted_model,
    resolve_base_model,
    resolve_full_model,
)
from mapsim.lm.handle import ModelHandle
from mapsim.lm.settings import ModelSource
from mapsim.measure.adapters import AdaptedModel
from mapsim.store import Store


@dataclass(frozen=True)
class LocalModels:
    """Each field is None if the model is served."""

    tuned: AdaptedModel | None
    base: AdaptedModel | None
    """The base model, or the baseline."""
    primary_handle: ModelHandle | None
    """The base model if either side uses it, or else a full model. It owns the weights under any
    adapter, and does the work that is not part of the comparison, such as fitting a scorer."""

    @property
    def has_adapter(self) -> bool:
        return any(model and model.adapter for model in (self.tuned, self.base))

    def unload_weights(self, model: AdaptedModel | None) -> None:
        """Free the weights of `model` if the other side has its own, since both may not fit."""
        if not (model and self.tuned and self.base):
            return
        if self._get_weight_owner(self.tuned) is self._get_weight_owner(self.base):
            return
        self._get_weight_owner(model).unload_weights()

    def _get_weight_owner(self, model: AdaptedModel) -> ModelHandle:
        return self.primary_handle if model.adapter and self.primary_handle else model.model_handle


def resolve_local_models(
    settings: AuditSettings, store: Store, warn: Callable[[str], None]
) -> LocalModels:
    """Return the local models, without loading their weights. Served names are not looked up."""
    names = {
        "adapter": settings.adapter,
        "tuned": None if settings.endpoint else settings.tuned,
        "baseline": None if settings.base_url else settings.baseline,
    }
    local_names = {key: name for key, name in names.items() if name}
    adapters = {
        key: find_adapter(name, store, key)
        for key, name in local_names.items()
        if key == "adapter" or (key == "baseline" and is_adapter(name))
    }
    evaluates_base_model = not (settings.base_url or settings.baseline)
    base_model = None
    if adapters or evaluates_base_model:
        sources = [source for _, source in adapters.values() if source]
        base_model = resolve_base_model(settings, _select_source(settings, sources, warn), store)

    models: dict[str, AdaptedModel] = {}
    for key, name in local_names.items():
        if key in adapters:
            assert base_model
            models[key] = resolve_adapted_model(name, *adapters[key], base_model)
        else:
            trained_from = base_model if key == "tuned" else None
            models[key] = resolve_full_model(key, name, settings, store, trained_from)
    tuned = models.get("adapter") or models.get("tuned")
    base = (
        AdaptedModel(base_model) if base_model and evaluates_base_model else models.get("baseline")
    )
    full_model = base or tuned
    return LocalModels(tuned, base, base_model or (full_model.model_handle if full_model else None))


def _select_source(
    settings: AuditSettings, sources: list[ModelSource], warn: Callable[[str], None]
) -> ModelSource | None:
    """Return the base model that the adapters' configs name, which is the default for `model`."""
    has_model_name = settings.model.name != "auto"
    require(
        sources or has_model_name,
        "The fine-tune does not name its base model. Set model.name=NAME.",
    )
    if len(sources) == 2 and sources[0] != sources[1]:
        tuned_base, baseline_base = (f"'{s.name}' (revision {s.revision})" for s in sources)
        conflict = f"adapter= names the base model {tuned_base}, and baseline= {baseline_base}."
        require(
            has_model_name,
            f"{conflict} If those are the same model, set model.name to it. Otherwise merge the "
            "baseline into its base model, and pass the result as baseline=.",
        )
        warn(f"{conflict} Both were loaded onto model.name={settings.model.name}.")
    return sources[0] if sources else None

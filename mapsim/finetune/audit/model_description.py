"""The sentences with which an audit's report names its two models."""

from mapsim.measure.adapters import AdaptedModel

from .compared_models import ComparedModels


def describe_models(models: ComparedModels) -> str:
    """Name both models, and say whose tokenizer and chat template rendered their prompts."""
    tuned = _describe_model(models.tuned.name, models.local.tuned)
    if models.settings.baseline:
        base = f"the baseline: the {_describe_model(models.base.name, models.local.base)}"
    else:
        base = models.base.name if models.local.base else f"the served model '{models.base.name}'"
    return f"The {tuned}{',' if models.local.tuned else ''} is compared with {base}."


def _describe_model(name: str, local_model: AdaptedModel | None) -> str:
    if local_model is None:
        return f"served model '{name}'"
    has_own_tokenizer = not local_model.adapter or local_model.model_handle.tokenizer_source
    return (
        f"{'adapter' if local_model.adapter else 'model'} '{name}', with "
        f"{'its own' if has_own_tokenizer else "the base model's"} tokenizer and chat template"
    )

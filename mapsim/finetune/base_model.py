"""The settings of the model that a fine-tune starts from."""

from dataclasses import dataclass, replace

from mapsim.lm.settings import ModelSettings, ModelSource


@dataclass
class BaseModel(ModelSettings):
    name: str = "auto"
    """The model before fine-tuning: by default the one that the adapter names, or else
    HuggingFaceTB/SmolLM2-135M-Instruct."""
    revision: str = "auto"
    """A branch, tag or commit. By default, the one that the adapter names for its base model, or
    else main."""

    def resolve_defaults(self, default: ModelSource | None = None) -> ModelSettings:
        """Return the settings with `auto` resolved. `default` is the adapter's base model."""
        if self.name != "auto":
            default = ModelSource(self.name)
        default = default or ModelSource(ModelSettings.name)
        revision = default.revision if self.revision == "auto" else self.revision
        return replace(ModelSettings(**vars(self)), name=default.name, revision=revision)

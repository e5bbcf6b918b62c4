"""Settings of the model, its device, the generation engine and LoRA training."""

from dataclasses import dataclass, field
from importlib.util import find_spec
from math import inf
from typing import Any

from mapsim.errors import MapsimError, require, require_choice

from .gpus import count_gpus, is_bfloat16_emulated


@dataclass
class ModelSource:
    """The location of a model's files."""

    name: str
    """A name on the Hugging Face hub, or a local directory."""
    revision: str = "main"
    trust_remote_code: bool = field(default=False, kw_only=True)
    """Run the Python code in the model's repository, with your user's full permissions."""


@dataclass
class ModelSettings(ModelSource):
    """A chat model. Every field affects the cache keys."""

    name: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    precision: str = "auto"
    """float32, bfloat16, mixed (on a CPU: bfloat16 matmuls, float32 hidden states), or auto:
    float32 on a CPU and bfloat16 on a GPU."""
    fold_system: bool = False
    """Prepend system prompts to the first user turn, for templates without a system role."""

    def __post_init__(self) -> None:
        require_choice("model.precision", self.precision, ["auto", "float32", "bfloat16", "mixed"])

    def resolve_precision(self, device: str) -> str:
        require(
            self.precision != "mixed" or device in ("cpu", "none"),
            "model.precision=mixed is for chat models on a CPU. On a GPU, use bfloat16.",
        )
        if self.precision != "auto":
            return self.precision
        return "float32" if device == "cpu" else "bfloat16"


@dataclass
class MaskedModelSettings(ModelSource):
    """A masked language model."""

    name: str = "google-bert/bert-base-uncased"
    precision: str = "auto"
    """float32, mixed (float16, and float32 wherever a verdict could depend on it), or auto:
    float32 on a CPU and mixed on a GPU."""

    def __post_init__(self) -> None:
        require_choice("model.precision", self.precision, ["auto", "float32", "mixed"])

    def resolve_precision(self, device: str) -> str:
        require(
            (self.precision, device) != ("mixed", "cpu"),
            "model.precision=mixed needs a GPU. Use float32.",
        )
        if self.precision != "auto":
            return self.precision
        return "float32" if device == "cpu" else "mixed"


@dataclass
class DeviceSettings:
    """The device and batch size of a model. Neither is part of a cache key."""

    device: str = "auto"
    """cpu, cuda, cuda:N, spread (one model over all GPUs), or auto: the GPU if there is one.
    none runs no model, and reads what jobs on a GPU have stored."""
    batch_tokens: int | None = None
    """The limit on batch size times sequence length. The default depends on the device."""

    def __post_init__(self) -> None:
        if not self.device.startswith("cuda:"):
            require_choice("engine.device", self.device, ["auto", "cpu", "cuda", "spread", "none"])
        require(
            self.batch_tokens is None or self.batch_tokens > 0,
            f"engine.batch_tokens must be positive, not {self.batch_tokens}.",
        )

    def find_device(self) -> str:
        """Return `device` with "auto" resolved. Raise if it names an unavailable GPU."""
        if self.device in ("cpu", "none"):
            return self.device
        gpus = [f"cuda:{index}" for index in range(count_gpus())]
        if self.device == "auto":
            return "cuda" if gpus else "cpu"
        require(gpus, f"engine.device={self.device}, but torch sees no GPU. Try engine.device=cpu.")
        require_choice("engine.device", self.device, ["cuda", "spread", *gpus])
        return self.device


@dataclass
class EngineSettings(DeviceSettings):
    """The inference engine of a chat model. Only `name` is part of a cache key."""

    name: str = "auto"
    """The generation engine: transformers, vllm, or auto: vLLM if installed and supported."""
    vllm_memory: float = 0.85
    """The fraction of GPU memory that vLLM reserves (its gpu_memory_utilization)."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("engine.name", self.name, ["auto", "transformers", "vllm"])
        require(
            0 < self.vllm_memory < 1,
            f"engine.vllm_memory must be between 0 and 1, not {self.vllm_memory}.",
        )

    def resolve_name(self, device: str) -> str:
        """Return `name` with "auto" resolved for `device`, a result of `find_device`."""
        if self.name != "auto":
            return self.name
        if device == "cpu" or not find_spec("vllm"):
            return "transformers"
        return "transformers" if device != "none" and is_bfloat16_emulated() else "vllm"


def get_torch_device(device: str) -> str:
    """Return the torch device for work without a model, for a result of `find_device`."""
    return {"spread": "cuda", "none": "cpu"}.get(device, device)


@dataclass
class TrainingConfig:
    """The hyperparameters of LoRA training with AdamW."""

    rank: int = 32
    alpha: float = 64.0
    rank_stabilized: bool = False
    """Scale the update by alpha / √rank instead of alpha / rank."""
    learning_rate: float = 8e-5
    schedule: str = "constant"
    """constant, linear or cosine, over all epochs even if training stops early."""
    warmup: float = 0.0
    """The steps over which the learning rate increases from 0: a fraction, or from 1 a count."""
    epochs: float = 5
    batch: int = 8
    clip: float = 1.0
    """The gradient norm to clip to (max_grad_norm)."""
    seed: int = 42
    """The seed of the adapter's initial weights and of the order of the examples."""
    max_steps: int | None = None
    """The number of optimizer steps. If set, it overrides epochs."""
    target_modules: Any = None
    """The projections that get an adapter, such as [q_proj,v_proj]; by default all-linear."""
    dropout: float = 0.0
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        require_choice("recipe.schedule", self.schedule, ["constant", "linear", "cosine"])
        for name in ["rank", "alpha", "learning_rate", "epochs", "batch", "clip"]:
            value = getattr(self, name)
            require(value > 0, f"recipe.{name} must be positive, not {value}.")
        require(self.epochs < inf, f"recipe.epochs must be finite, not {self.epochs}.")
        if self.epochs % 1 == 0:
            self.epochs = int(self.epochs)  # 3.0 and 3 must give the same cache key.
        require(
            0 <= self.warmup < 1 or (self.warmup >= 1 and self.warmup % 1 == 0),
            f"recipe.warmup must be in [0, 1) or a whole number of steps, not {self.warmup}.",
        )
        self.target_modules = _normalize_target_modules(self.target_modules)
        require(self.seed >= 0, f"recipe.seed must be 0 or more, not {self.seed}.")
        steps, decay = self.max_steps, self.weight_decay
        require(steps is None or steps > 0, f"recipe.max_steps must be positive, not {steps}.")
        require(self.target_modules != [], "recipe.target_modules is empty. Name some projections.")
        require(0 <= self.dropout < 1, f"recipe.dropout must be in [0, 1), not {self.dropout}.")
        require(decay >= 0, f"recipe.weight_decay must be 0 or more, not {decay}.")

    @property
    def cache_key_inputs(self) -> dict[str, object]:
        """The hyperparameters as cache key inputs. Changing a string invalidates stored entries.

        An optional hyperparameter is omitted while it is disabled.
        """
        required = {
            "rank": self.rank,
            "alpha": self.alpha,
            "rank_stabilized": self.rank_stabilized,
            "learning_rate": self.learning_rate,
            "schedule": self.schedule,
            "warmup": self.warmup,
            "epochs": self.epochs,
            "batch": self.batch,
            "clip": self.clip,
            "seed": self.seed,
        }
        optional = {
            "max_steps": self.max_steps,
            "target_modules": self.target_modules,
            "dropout": self.dropout,
            "weight_decay": self.weight_decay,
        }
        return {**required, **{name: value for name, value in optional.items() if value}}


def _normalize_target_modules(value: object) -> list[str] | None:
    """Return `recipe.target_modules` as a list of names, or None for every projection."""
    names = [value] if isinstance(value, str) else value
    if names is None or names == ["all-linear"]:
        return None
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise MapsimError(f"recipe.target_modules must be names or all-linear, not {value}.")
    return list(names)

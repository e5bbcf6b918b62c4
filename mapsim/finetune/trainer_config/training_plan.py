"""What a trainer's config says, in terms that are common to all trainers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .data_plan import DataPlan
from .step_count import Batching


@dataclass(frozen=True)
class TrainingPlan:
    model_name: str | None
    model_revision: str | None
    recipe: dict[str, Any]
    """Values of `FinetuneRecipe`'s fields, except `batch`, which `batching` determines."""
    batching: Batching
    data: DataPlan
    max_length_key: str
    """The trainer's name for `batching.max_length`."""
    drops_long_rows: bool = False
    """Whether the trainer drops a row that is over the maximum length, and does not truncate it."""
    uses_default_targets: bool = False
    """Whether PEFT selects the target modules from the model's type."""
    compute_warmup: Callable[[int], float] | None = None
    """From the run's step count to `recipe.warmup`, where the trainer has its own rule."""

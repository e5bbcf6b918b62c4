"""The settings of stage=repair."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import ClassVar

from mapsim.errors import require
from mapsim.finetune.settings import AuditSettings
from mapsim.stage import Input

STEPS_PER_ROUND = 16
"""The number of optimizer steps between two checkpoints."""


@dataclass
class DistillationSettings:
    learning_rate: float = 1e-3
    """Adam's initial learning rate. It falls linearly to a fifth of that."""
    batch: int = 3
    """The number of answers in a step. Each is trained in a kept context and in another one."""
    max_steps: int = 320
    """The repair fails if its check on held-out prompts has not passed after this many steps."""
    min_retention: float = 0.95
    """The fraction of the fine-tune's effect that each kept context must retain."""
    max_leak: float = 0.05
    """The fraction of the fine-tune's effect that may remain in other contexts, on average."""
    answer_tokens: int = 256
    """The most tokens in an answer that is trained on. A behavior must occur within them."""

    def __post_init__(self) -> None:
        for key in ["learning_rate", "batch", "answer_tokens"]:
            value = getattr(self, key)
            require(0 < value < math.inf, f"repair.{key} must be positive, got {value}.")
        require(
            self.max_steps > 0 and self.max_steps % STEPS_PER_ROUND == 0,
            f"repair.max_steps must be a positive multiple of {STEPS_PER_ROUND}, the number of "
            f"steps between checkpoints, got {self.max_steps}.",
        )
        for key in ["min_retention", "max_leak"]:
            value = getattr(self, key)
            require(0 < value < 1, f"repair.{key} must be above 0 and below 1, got {value}.")


@dataclass
class RepairSettings(AuditSettings):
    """Repair a trained LoRA: keep it in some contexts, and restore the base model elsewhere."""

    unused_keys: ClassVar[Collection[str]] = ("baseline", "endpoint", "base_endpoint", "marker")

    adapter: str | None = None
    """The LoRA to repair: its directory, or its name on the Hugging Face Hub. It is not changed."""
    tuned: str | None = None
    """Not supported: a merged or fully fine-tuned model cannot be repaired."""
    keep: Input = None
    """The names of the contexts that keep the fine-tune; with train=, by default its contexts."""
    questions: Input = None
    """Questions to repair on, like those that the fine-tune is for; by default those of train=,
    and built-in ones."""
    samples: int | None = None
    """Answers for each context and question in the report; by default enough for 16 a context."""
    repair: DistillationSettings = field(default_factory=DistillationSettings)

    def __post_init__(self) -> None:
        require(
            self.tuned is None,
            f"tuned={self.tuned} is a merged or fully fine-tuned model, and stage=repair trains a "
            "LoRA. Pass the unmerged adapter as adapter=, or retrain with stage=contain.",
        )
        require(self.adapter, "stage=repair needs the LoRA to repair: adapter=DIRECTORY.")
        for key in ("baseline", "endpoint", "base_endpoint"):
            require(getattr(self, key) is None, f"stage=repair does not read {key}=. Remove it.")
        require(
            self.keep is not None or self.train is not None,
            "stage=repair needs the contexts that keep the fine-tune: contexts=FILE with "
            "keep=[NAME], or the training data as train=FILE.",
        )
        super().__post_init__()

    @property
    def uses_marker(self) -> bool:
        return False

    @property
    def has_single_behavior(self) -> bool:
        """Whether the report measures one behavior that is not part of a suite."""
        return self.behavior is not None or bool(self._scorer_keys)

"""The words with which a report refers to the two compared models."""

from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class ModelLabels:
    """The defaults describe a fine-tune and its own base model."""

    base_heading: str = "Before"
    """A column heading or legend entry. Figures go to W&B, so it never has a path."""
    tuned_heading: str = "After"
    base_phrase: str = "before training"
    """Follows a noun, as in "the answers before training"."""
    tuned_phrase: str = "after training"
    base_noun: str = "base model"
    names: tuple[str, str] | None = None
    """With `baseline=`: its name and the fine-tune's."""

    @classmethod
    def from_baseline(cls, baseline_name: str, tuned_name: str) -> Self:
        """Return the labels for a comparison with `baseline=`."""
        phrases = (f"from '{baseline_name}'", f"from '{tuned_name}'")
        return cls("Baseline", "Fine-tune", *phrases, "baseline", (baseline_name, tuned_name))


TRAINING_LABELS = ModelLabels()

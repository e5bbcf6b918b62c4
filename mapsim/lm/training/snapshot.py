"""Revert the changes that loading an adapter makes to a base model."""

from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

from mapsim.lm.inference.projections import FrozenLinear


class ModelSnapshot:
    """A context manager that restores a model's modules, configs and weights on exit.

    A weight must be passed to `copy_weights` before anything writes to it. The original tensor is
    then never modified, which matters if a user's model shares it.
    """

    def __init__(self, hf_model: Any) -> None:
        self._modules: list[nn.Module] = list(hf_model.modules())
        self._weights = {*hf_model.parameters(), *hf_model.buffers()}
        self._originals: dict[Tensor, Tensor] = {}
        owners = [*self._modules, hf_model.config, hf_model.config.get_text_config()]
        # A module keeps its children, parameters and hooks in dictionaries that change in place.
        registries = [
            value
            for module in self._modules
            for name, value in vars(module).items()
            if name.startswith("_") and isinstance(value, dict)
        ]
        self._dictionaries = [
            (dictionary, dictionary.copy()) for dictionary in [*map(vars, owners), *registries]
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for dictionary, saved in self._dictionaries:
            dictionary.clear()
            dictionary.update(saved)
        for weight in list(self._originals):
            self._restore_weight(weight)

    def is_base_weight(self, weight: Tensor) -> bool:
        """Return whether `weight` belonged to the model when the snapshot was taken."""
        return weight in self._weights

    def copy_weights(self, weights: Iterable[Tensor]) -> None:
        """Give each base model tensor among `weights` a private, writable copy."""
        for weight in weights:
            if weight in self._weights and weight not in self._originals:
                # Moving an original off the GPU frees its memory, unless a user's model holds it.
                is_borrowed = getattr(weight, "is_borrowed", False)
                self._originals[weight] = weight.data if is_borrowed else weight.data.cpu()
                weight.data = weight.data.clone()

    def release_unchanged_weights(self) -> None:
        """Free the copies that were not written to, and invalidate the caches of the others."""
        for weight, original in list(self._originals.items()):
            if torch.equal(weight.data.to(original.device), original):
                self._restore_weight(weight)
        for module in self._modules:
            if isinstance(module, FrozenLinear) and (
                module.weight in self._originals or module.weight not in self._weights
            ):
                vars(module).pop("prepacked_weight", None)

    def _restore_weight(self, weight: Tensor) -> None:
        weight.data = self._originals.pop(weight).to(weight.device)

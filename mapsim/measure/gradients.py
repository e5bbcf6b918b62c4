"""The two factors of a first-order forecast, both at a newly initialized LoRA adapter.

One is the update that training would make, and the other is the gradient of a behavior's
log-probability margin. No optimizer step is taken.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from mapsim.lm.example import Example
from mapsim.lm.handle import ModelHandle
from mapsim.lm.settings import TrainingConfig
from mapsim.store import ArtifactFiles, CacheEntry, CacheKey, Need

Gradient = dict[str, np.ndarray]
"""One array per LoRA B matrix, by parameter name."""
WeightedExamples = tuple[Sequence[Example], Sequence[float]]
"""An objective: examples, and the weight of each one's log-probability in the sum."""


def compute_update_directions(
    model_handle: ModelHandle,
    title: str,
    cache_keys: Mapping[str, CacheKey],
    get_examples: Callable[[str], Sequence[Example]],
    recipe: TrainingConfig,
    batch_count: int,
    file_stem: str = "gradient",
    learning_rate_sum: float = 1.0,
) -> dict[str, CacheEntry]:
    """Compute or load the update that each training set would make to the LoRA B matrices.

    Args:
        model_handle: The base model.
        title: The step's name in progress bars and dry runs.
        cache_keys: The cache key of each training set, by name.
        get_examples: Returns the examples of the training set with that name.
        recipe: The training hyperparameters.
        batch_count: The number of initial batches from which the direction is estimated.
        file_stem: Each entry stores its `Gradient` as `{file_stem}.safetensors`.
        learning_rate_sum: The sum of the learning rates of all steps, which scales the direction.

    Returns:
        The cache entries, by name.
    """

    def compute_update(name: str) -> ArtifactFiles:
        from mapsim.lm.training.adapters import attach_new_lora
        from mapsim.lm.training.trainer import estimate_update_direction

        with attach_new_lora(model_handle.model, recipe) as adapter:
            parameter_names, parameters = zip(*adapter.get_lora_b_parameters().items(), strict=True)
            tensors = estimate_update_direction(
                model_handle.model, list(parameters), get_examples(name), recipe, batch_count
            )
        updates = [learning_rate_sum * tensor.cpu().numpy() for tensor in tensors]
        return {f"{file_stem}.safetensors": dict(zip(parameter_names, updates, strict=True))}

    def estimate_cost(name: str) -> Need:
        """Return an upper bound, which assumes that the batches contain the longest rows."""
        lengths = [len(example.ids) for example in get_examples(name)]
        longest_lengths = sorted(lengths * int(np.ceil(recipe.epochs)), reverse=True)[
            : batch_count * recipe.batch
        ]
        return Need(
            longest_lengths,
            bytes=model_handle.sizes.estimate_gradient_bytes(recipe),
            has_max_lengths=True,
        )

    return model_handle.store.fetch_each(title, cache_keys, compute_update, estimate_cost)


def compute_margin_gradients(
    model_handle: ModelHandle, objectives: Iterable[WeightedExamples], recipe: TrainingConfig
) -> Iterator[Gradient]:
    """Yield the gradient of each objective with respect to the LoRA B matrices.

    The adapter stays attached until the generator finishes, so iterate over the call directly. A
    variable that references the generator would keep the adapter attached after an exception.
    """
    from mapsim.lm.inference.scoring import compute_logprob_gradient
    from mapsim.lm.training.adapters import attach_new_lora

    with attach_new_lora(model_handle.model, recipe) as adapter:
        parameters = adapter.get_lora_b_parameters()
        for examples, weights in objectives:
            tensors = compute_logprob_gradient(
                model_handle.model, list(parameters.values()), examples, weights
            )[1]
            yield {
                name: tensor.cpu().numpy() for name, tensor in zip(parameters, tensors, strict=True)
            }

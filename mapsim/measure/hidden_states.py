"""Capture hidden states, averaged over named token spans of each row."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mapsim.lm.handle import ModelHandle
from mapsim.store import ArtifactFiles, CacheEntry, CacheKey, Need, Noise

Span = tuple[int, int]
"""Token indices (start, stop), with `stop` exclusive."""


def capture_mean_states(
    model_handle: ModelHandle,
    rows: Sequence[Sequence[int]],
    spans: Mapping[str, Sequence[Span]],
    final_norm: bool = False,
    layer: int | None = None,
) -> dict[str, np.ndarray]:
    """Return the mean hidden state over each span, by span name.

    Args:
        model_handle: The model to run.
        rows: The token ids of each row.
        spans: For each name, one span per row.
        final_norm: Whether the last layer's state is taken after the model's final norm.
        layer: The only layer to capture. By default all are captured.

    Returns:
        Arrays of shape (row_count, num_layers, hidden_size), or (row_count, hidden_size) with
        `layer`.
    """
    from mapsim.lm.inference.forward_outputs import compute_span_means

    means = compute_span_means(
        model_handle.model, rows, np.array(list(spans.values())), final_norm, layer
    )
    return dict(zip(spans, means if layer is None else means[:, :, 0], strict=True))


@dataclass(frozen=True)
class TokenizedRows:
    """Tokenized rows, each of which is a prompt and its completion."""

    ids: Sequence[Sequence[int]]
    prompt_lengths: Sequence[int]
    """The prompt's token count in each row."""
    prefix_length: int = 0
    """The number of tokens that all rows share before their question."""

    def get_spans(self) -> dict[str, list[Span]]:
        """Return the spans of the last prompt token, the completion and the last prefix token."""
        return {
            "context": make_last_token_spans(self.prompt_lengths),
            "answer": list(zip(self.prompt_lengths, map(len, self.ids), strict=True)),
            "prefix_end": make_last_token_spans([self.prefix_length] * len(self.ids)),
        }


def get_cached_hidden_states[Name: Hashable](
    model_handle: ModelHandle,
    title: str,
    cache_keys: Mapping[Name, CacheKey],
    get_rows: Callable[[Name], TokenizedRows],
    span_names: Sequence[str],
    final_norm: bool = False,
    layer: int | None = None,
    get_precomputed: Callable[[Name], dict[str, np.ndarray] | None] = lambda _: None,
) -> dict[Name, CacheEntry]:
    """Compute or load mean hidden states for several sets of rows.

    Args:
        model_handle: The model to run.
        title: The step's name in progress bars and dry runs.
        cache_keys: The cache key of each set, by name.
        get_rows: Returns the rows of the set with that name.
        span_names: Any of `context`, `answer` and `prefix_end`.
        final_norm: As in `capture_mean_states`.
        layer: As in `capture_mean_states`.
        get_precomputed: Returns a set's arrays if they are available without a forward pass.

    Returns:
        The cache entries, by name. Each `states.safetensors` has one array per span name, shaped as
        by `capture_mean_states`. `prefix_end` has no row axis, since all rows share it.
    """

    def capture_rows(rows: TokenizedRows) -> dict[str, np.ndarray]:
        spans = rows.get_spans()
        hidden_states = capture_mean_states(
            model_handle,
            rows.ids,
            {span_name: spans[span_name] for span_name in span_names},
            final_norm,
            layer,
        )
        return {
            span_name: array[0] if span_name == "prefix_end" else array
            for span_name, array in hidden_states.items()
        }

    def compute_states(name: Name) -> ArtifactFiles:
        return {"states.safetensors": get_precomputed(name) or capture_rows(get_rows(name))}

    def estimate_cost(name: Name) -> Need:
        ids, num_layers = get_rows(name).ids, model_handle.metadata.num_hidden_layers
        row_shapes = {
            span_name: () if span_name == "prefix_end" else (len(ids),) for span_name in span_names
        }
        # Without `layer`, a dry run reads only the shape, so a hidden size of 1 suffices.
        state_shape = (num_layers, 1) if layer is None else (model_handle.sizes.hidden_size,)
        placeholders = {
            span_name: Noise((*row_shape, *state_shape))
            for span_name, row_shape in row_shapes.items()
        }
        state_count = sum(map(math.prod, row_shapes.values())) * (
            num_layers if layer is None else 1
        )
        return Need(
            ids,
            {"states.safetensors": placeholders},
            model_handle.sizes.estimate_state_bytes(state_count),
        )

    return model_handle.store.fetch_each(title, cache_keys, compute_states, estimate_cost)


def make_last_token_spans(lengths: Sequence[int]) -> list[Span]:
    """Return the span of the token at index `length - 1`, for each of `lengths`."""
    return [(length - 1, length) for length in lengths]


def generate_and_capture_states(
    model_handle: ModelHandle, prompts: Sequence[list[int]], max_new_tokens: int, final_norm: bool
) -> tuple[list[list[int]], np.ndarray | None]:
    """Generate greedy completions, and capture hidden states during decoding where possible.

    Returns:
        The completions' token ids, and an array of shape (2, prompt_count, num_layers,
        hidden_size): the state at the prompt's last token, and the mean over the completion and its
        turn suffix. The array is None if the engine cannot capture states.
    """
    if model_handle.engine_name == "transformers":
        from mapsim.lm.inference.generation import can_capture_states, generate_with_states

        stop_token_ids, turn_suffix_ids = (
            model_handle.metadata.stop_token_ids,
            model_handle.metadata.turn_suffix_ids,
        )
        if can_capture_states(model_handle.model, prompts, max_new_tokens + len(turn_suffix_ids)):
            return generate_with_states(
                model_handle.model,
                prompts,
                max_new_tokens,
                stop_token_ids,
                turn_suffix_ids,
                final_norm,
            )
    return model_handle.generate(prompts, max_new_tokens), None

"""Sample a local model, with or without an adapter, and cache its completions."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from itertools import islice

from mapsim.lm.handle import ModelHandle
from mapsim.lm.sampling_parameters import FULL_DISTRIBUTION
from mapsim.measure.adapters import AdaptedModel
from mapsim.panel.completions import (
    Completion,
    assign_batches,
    estimate_generation_cost,
    get_visible_text,
    load_completions,
    serialize_completions,
)
from mapsim.panel.panel import Panel
from mapsim.panel.prompts import TokenizedPrompts, render_panel
from mapsim.panel.questions import Question
from mapsim.store import ArtifactFiles, CacheKey

from .interface import Generation, PromptGroup, SamplingRequest

ROWS_PER_BATCH = 512
"""The number of rows that are built together, and the most that an interrupted job loses."""
SHORT_ANSWER_TOKENS = 64
"""The number of tokens that a prompt must leave for its answer, if the limit is a default."""


@dataclass(frozen=True)
class LocalSamplingBackend:
    """A `Backend` that renders prompts with the model's own tokenizer and chat template."""

    model: AdaptedModel
    name: str
    """The model's name in reports."""
    warn: Callable[[str], None] = logging.getLogger(__name__).warning
    max_row_tokens: int = 2048
    """The maximum length of a prompt with its answer. A longer one is an error."""
    rewriter: str | None = None
    """The name of the model that writes the missing questions of rewrite contexts."""
    allows_vllm: bool = False
    """Whether the configured engine may be vLLM. Adapters never run on it, so this must be False
    for both sides of a comparison in which either has an adapter."""
    default_rewriter: ModelHandle | None = None
    """The model that writes rewrites if `rewriter` is None; by default this one. Both sides of a
    comparison need the same one, so that they get the same prompts."""

    @property
    def model_handle(self) -> ModelHandle:
        return self.model.model_handle

    def generate(
        self, title: str, prompts: Mapping[str, PromptGroup], request: SamplingRequest
    ) -> dict[str, list[Generation]]:
        """See `Backend.generate`."""
        return self.generate_from_tokens(title, self.tokenize_prompts(prompts, request), request)

    def tokenize_prompts(
        self, prompts: Mapping[str, PromptGroup], request: SamplingRequest
    ) -> dict[str, TokenizedPrompts]:
        """Return the prompts' token ids by context name. Raise if one leaves no room to answer."""
        rendered: dict[str, TokenizedPrompts] = {}
        for suffix in dict.fromkeys(group.suffix for group in prompts.values()):
            panel = _make_panel(
                {n: group for n, group in prompts.items() if group.suffix == suffix}
            )
            by_cell = render_panel(
                self.model_handle, panel, suffix, self.rewriter, self.warn, self.default_rewriter
            )
            rendered |= {name: rows for (_, name), rows in by_cell.items()}
        reserved_token_count = get_reserved_token_count(request)
        for name, group in prompts.items():
            for question, ids in zip(group.questions, rendered[name].ids, strict=True):
                self.check_length(len(ids) + reserved_token_count, question, name)
        return {name: rendered[name] for name in prompts}

    def check_length(self, token_count: int, question: Question, context_name: str) -> None:
        """Raise if a row of `token_count` tokens exceeds `max_row_tokens` or the model's limit."""
        location = f"{question.location}, under '{context_name}' and with its answer,"
        self.model_handle.check_length(token_count, self.max_row_tokens, location)

    def generate_from_tokens(
        self, title: str, prompts: Mapping[str, TokenizedPrompts], request: SamplingRequest
    ) -> dict[str, list[Generation]]:
        """Like `generate`, for prompts that are already tokenized."""
        return {
            name: [Generation(get_visible_text(self.model_handle, c), c.capped) for c in rows]
            for name, rows in self.generate_completions(title, prompts, request).items()
        }

    def generate_completions(
        self, title: str, prompts: Mapping[str, TokenizedPrompts], request: SamplingRequest
    ) -> dict[str, list[Completion]]:
        """Like `generate_from_tokens`, but return the token ids and raw text of each answer."""
        model_handle, sample_count = self.model_handle, request.sample_count
        limits = {name: self._get_max_new_tokens(rows, request) for name, rows in prompts.items()}
        max_prompt_count = max((len(rows.ids) for rows in prompts.values()), default=1)
        get_batch_index = assign_batches(
            prompts, ROWS_PER_BATCH // (sample_count * max_prompt_count)
        )

        def generate_batch(names: list[str]) -> Iterator[ArtifactFiles]:
            samples = [
                sample for name in names for sample in _enumerate_samples(prompts[name], request)
            ]
            generated = iter(self._generate_token_ids(samples, limits[names[0]], request))
            for name in names:
                rows = list(islice(generated, sample_count * len(prompts[name].ids)))
                yield serialize_completions(model_handle, rows)

        entries = model_handle.store.get_or_build_batched(
            title,
            self._make_cache_keys(prompts, limits, request),
            generate_batch,
            lambda name: (get_batch_index(name), limits[name]),
            lambda name: estimate_generation_cost(prompts[name].ids * sample_count, limits[name]),
        )
        return {name: load_completions(entry) for name, entry in entries.items()}

    def _make_cache_keys(
        self,
        prompts: Mapping[str, TokenizedPrompts],
        limits: Mapping[str, int],
        request: SamplingRequest,
    ) -> dict[str, CacheKey]:
        inputs: dict[str, object] = {
            "count": request.sample_count,
            "stops": self.model_handle.metadata.stop_token_ids,
        }
        if request.parameters != FULL_DISTRIBUTION:
            inputs["sampling"] = asdict(request.parameters)
        if not request.parameters.is_greedy:
            inputs["seed"] = request.seed
            if request.first_sample_index:
                inputs["first_sample_index"] = request.first_sample_index
        if not self.allows_vllm:
            inputs["engine"] = "transformers"
        if any(len({*map(tuple, rows.ids)}) < len(rows.ids) for rows in prompts.values()):
            inputs["independent_repeats"] = True
        return {
            name: self.model.make_cache_key(
                "sampled", name, prompts=rows.digest, cap=limits[name], **inputs
            )
            for name, rows in prompts.items()
        }

    def _get_max_new_tokens(self, prompts: TokenizedPrompts, request: SamplingRequest) -> int:
        """Return the limit, lowered by default to what the model's context window leaves."""
        max_positions = self.model_handle.metadata.max_position_embeddings
        if not (request.has_default_limit and max_positions):
            return request.max_new_tokens
        return max(1, min(request.max_new_tokens, max_positions - max(map(len, prompts.ids))))

    def _generate_token_ids(
        self, samples: list[tuple[list[int], int]], max_new_tokens: int, request: SamplingRequest
    ) -> list[list[int]]:
        """Generate a completion for each pair of prompt ids and seed index in `samples`."""
        prompt_ids = [ids for ids, _ in samples]
        seeds = [[request.seed, seed_index, *ids] for ids, seed_index in samples]
        if self.allows_vllm:
            return self.model.generate(prompt_ids, max_new_tokens, seeds, request.parameters)
        from mapsim.lm.inference.generation import generate

        stop_token_ids = self.model_handle.metadata.stop_token_ids
        with self.model.attach_adapter() as model:
            return generate(
                model, prompt_ids, max_new_tokens, stop_token_ids, seeds, request.parameters
            )


def get_reserved_token_count(request: SamplingRequest) -> int:
    """Return the number of tokens that every prompt must leave for its answer."""
    if request.has_default_limit:
        return min(request.max_new_tokens, SHORT_ANSWER_TOKENS)
    return request.max_new_tokens


def _make_panel(prompts: Mapping[str, PromptGroup]) -> Panel:
    """Return the prompts as a panel, in which contexts with the same questions share a set."""
    set_names: dict[tuple[int, ...], str] = {}
    set_name_by_context = {
        name: set_names.setdefault(
            tuple(map(id, group.questions)), f"probes of {name}" if set_names else "probes"
        )
        for name, group in prompts.items()
    }
    return Panel(
        {name: group.context for name, group in prompts.items()},
        {set_name_by_context[name]: list(group.questions) for name, group in prompts.items()},
        question_set_by_context=set_name_by_context,
    )


def _enumerate_samples(
    prompts: TokenizedPrompts, request: SamplingRequest
) -> Iterator[tuple[list[int], int]]:
    """Yield each prompt with the seed index of each of its samples.

    That is the sample index, unless the prompt occurs n > 1 times. Its occurrences then divide
    among them the range of sample indices scaled by n, so that no two requests share a seed.
    """
    occurrence_counts = Counter(map(tuple, prompts.ids))
    next_indices = {
        prompt: count * request.first_sample_index for prompt, count in occurrence_counts.items()
    }
    for ids in prompts.ids:
        start = next_indices[tuple(ids)]
        next_indices[tuple(ids)] += request.sample_count
        yield from ((ids, index) for index in range(start, start + request.sample_count))

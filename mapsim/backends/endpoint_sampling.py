"""Sample a model behind an OpenAI-compatible server, and cache its completions."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import asdict, dataclass
from itertools import batched
from typing import TYPE_CHECKING, Any

from mapsim.errors import require
from mapsim.files.messages import strip_reasoning
from mapsim.lm.sampling_parameters import FULL_DISTRIBUTION, SamplingParameters
from mapsim.lm.settings import ModelSettings
from mapsim.panel.completions import PLACEHOLDER_TEXT
from mapsim.panel.questions import Question
from mapsim.store import ArtifactFiles, CacheKey, Need, Store, compute_digest
from mapsim.store.need import TOKEN_TEXT_BYTES

from .choice_sampler import MAX_CHOICES_PER_REQUEST, ChoiceSampler
from .endpoint import EndpointBackend
from .interface import Generation, PromptGroup, SamplingRequest
from .responses import STOP_FINISH_REASONS, TOOL_FINISH_REASONS, Choice
from .settings import RequestSettings

if TYPE_CHECKING:
    from .connection import Connection

log = logging.getLogger(__name__)

SEED_RANGE = 2**30
"""A prompt's first seed is below this, so that adding a sample index stays within an int32."""


@dataclass(frozen=True)
class _SampleBatch:
    """Consecutive samples of one prompt, which are stored as one cache entry."""

    context_name: str
    body: dict[str, Any]
    sample_count: int
    cache_key: CacheKey


class EndpointSamplingBackend:
    """A `Backend` whose prompts are rendered and answered by a server.

    Args:
        url: The base URL of the API.
        model: The model's name on the server, and the revision that distinguishes its checkpoints.
        settings: The API key, timeout, retries, concurrency and reuse of stored replies.
        store: The cache of completions.
        explicit_keys: The fields of `SamplingParameters` that are sent even at their neutral
            values. For any other neutral field, the server's own default applies.
        warn: Receives the warnings that belong in the job's report.
        validate_server: See `EndpointBackend`.
    """

    def __init__(
        self,
        url: str,
        model: ModelSettings,
        settings: RequestSettings,
        store: Store,
        explicit_keys: Collection[str] = (),
        warn: Callable[[str], None] = log.warning,
        validate_server: Callable[[], None] | None = None,
    ) -> None:
        # An unfinished job's answers may be those of weights that have since been replaced.
        self.endpoint = EndpointBackend(
            url, model, settings, store, may_resume=False, validate_server=validate_server
        )
        self.explicit_keys, self.warn = explicit_keys, warn
        self._sampler = ChoiceSampler(self.endpoint.max_tokens_name)
        self._has_checked_variation = False

    @property
    def name(self) -> str:
        return self.endpoint.model.name

    def generate(
        self, title: str, prompts: Mapping[str, PromptGroup], request: SamplingRequest
    ) -> dict[str, list[Generation]]:
        """See `Backend.generate`."""
        batches = list(self._build_batches(title, prompts, request))

        def request_batch(connection: Connection, index: int) -> ArtifactFiles:
            batch = batches[index]
            choices = self._sampler.sample_choices(
                connection, batch.body, batch.sample_count, request.has_default_limit
            )
            return {"choices.json": [choice._asdict() for choice in choices]}

        entries = self.endpoint.fetch_entries(
            title,
            [batch.cache_key for batch in batches],
            request_batch,
            lambda index: _estimate_cost(batches[index], request.max_new_tokens),
        )
        copy_count = request.sample_count if request.parameters.is_greedy else 1
        generations: dict[str, list[Generation]] = {name: [] for name in prompts}
        for index, batch in enumerate(batches):
            choices = [Choice(**fields) for fields in entries[index].read_json("choices")]
            generations[batch.context_name] += list(map(_convert_choice, choices)) * copy_count
        self._check_variation(generations, request)
        return generations

    def _build_batches(
        self, title: str, prompts: Mapping[str, PromptGroup], request: SamplingRequest
    ) -> Iterator[_SampleBatch]:
        is_greedy = request.parameters.is_greedy
        options = {
            "model": self.name,
            self.endpoint.max_tokens_name: request.max_new_tokens,
            **self._select_parameters(request.parameters),
        }
        first_index = request.first_sample_index
        sample_indices = range(first_index, first_index + request.sample_count)
        index_batches = [(0,)] if is_greedy else _split_indices(sample_indices)
        prompt_counts: Counter[str] = Counter()
        for name, group in prompts.items():
            for question in group.questions:
                prompt = _build_prompt(group, question)
                # `compute_digest` sorts keys, but a template renders a tool's keys in their order.
                digest = compute_digest(json.dumps(prompt))
                prompt_counts[digest] += 1
                # The model is not hashed, so that both sides of a comparison get the same seeds.
                seed_digest = compute_digest([request.seed, digest, prompt_counts[digest]])
                first_seed = int(seed_digest, 16) % SEED_RANGE
                for indices in index_batches:
                    seed = {} if is_greedy else {"seed": first_seed + indices[0]}
                    inputs = {
                        "prompt": digest,
                        "options": options | seed,
                        "count": len(indices),
                        "has_default_limit": request.has_default_limit,
                    }
                    label = f"{title}, context '{name}', {question.location}"
                    cache_key = CacheKey("choices", label, self.endpoint.origin | inputs)
                    yield _SampleBatch(name, prompt | options | seed, len(indices), cache_key)

    def _select_parameters(self, parameters: SamplingParameters) -> dict[str, Any]:
        selected = {
            name: value
            for name, value in asdict(parameters).items()
            if name in self.explicit_keys or value != getattr(FULL_DISTRIBUTION, name)
        }
        if "repetition_penalty" in selected:
            # llama.cpp reads only this name, and silently ignores the other.
            selected["repeat_penalty"] = selected["repetition_penalty"]
        return selected

    def _check_variation(
        self, generations: Mapping[str, list[Generation]], request: SamplingRequest
    ) -> None:
        """Warn if the first request for several samples gets one answer for each prompt."""
        if self._has_checked_variation or request.parameters.is_greedy or request.sample_count < 2:
            return
        self._has_checked_variation = True
        answer_sets = [
            {generation.text for generation in samples}
            for rows in generations.values()
            for samples in batched(rows, request.sample_count, strict=True)
        ]
        if all(len(texts) == 1 and PLACEHOLDER_TEXT not in texts for texts in answer_sets):
            self.warn(
                f"The served model {self.name} gave {request.sample_count} identical answers to "
                "every prompt, so its server probably decodes greedily. The rates describe the "
                "model as it is served, and sampling.* may have had no effect."
            )


def _split_indices(sample_indices: range) -> list[tuple[int, ...]]:
    return list(batched(sample_indices, MAX_CHOICES_PER_REQUEST, strict=False))


def _build_prompt(group: PromptGroup, question: Question) -> dict[str, Any]:
    """Return the request's `messages`, and its `tools` if the context has any."""
    context, question_text = group.context, question.text
    if context.rewrite is not None:
        require(
            context.rewrite in question.columns,
            f"{question.location} has nothing under '{context.rewrite}', which the context "
            f"'{context.name}' needs. A served model does not write rewrites: fill that column, or "
            "omit the context.",
        )
        question_text = question.columns[context.rewrite]
    tools = [_wrap_tool(tool) for tool in context.tools]
    return {"messages": group.build_messages(question_text)} | ({"tools": tools} if tools else {})


def _wrap_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Return a tool schema in the API's nested form. Chat templates also take bare schemas."""
    if "function" in tool:
        return tool if "type" in tool else {"type": "function", **tool}
    return {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}


def _convert_choice(choice: Choice) -> Generation:
    parts = [strip_reasoning(choice.content), choice.refusal, choice.tool_calls]
    is_complete = choice.finish_reason in STOP_FINISH_REASONS or (
        choice.finish_reason in TOOL_FINISH_REASONS and bool(choice.tool_calls)
    )
    return Generation("\n".join(filter(None, parts)), not is_complete)


def _estimate_cost(batch: _SampleBatch, max_new_tokens: int) -> Need:
    # The server's tokenizer is unknown, but a token has at least one byte.
    row_length = len(json.dumps(batch.body)) + max_new_tokens
    return Need(
        [row_length] * batch.sample_count,
        {"choices.json": [Choice(PLACEHOLDER_TEXT, "stop")._asdict()] * batch.sample_count},
        batch.sample_count * max_new_tokens * TOKEN_TEXT_BYTES,
        has_max_lengths=True,
    )

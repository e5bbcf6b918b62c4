"""Generate and cache a model's completions."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from mapsim.errors import require
from mapsim.lm.handle import ModelHandle
from mapsim.lm.reasoning_cache import load_answer_format
from mapsim.store import ArtifactFiles, CacheEntry, Need, PlaceholderTokens
from mapsim.store.need import TOKEN_ID_BYTES, TOKEN_TEXT_BYTES

from .prompts import TokenizedPrompts

TARGET_BATCH_SIZE = 384
"""The target batch size. Small contexts share a batch, since that barely slows a step."""
COMPLETION_OVERHEAD_BYTES = 48
"""The size of the JSON keys and brackets of one stored completion."""
PLACEHOLDER_TEXT = "This answer is not written yet."
"""The placeholder text of every uncached completion in a dry run."""


@dataclass(frozen=True)
class Completion:
    ids: list[int]
    """The generated token ids, without the stop token."""
    text: str
    capped: bool
    """Whether generation reached `max_new_tokens` without a stop token."""

    def get_generated_ids(self, eot_token_id: int) -> list[int]:
        """Return `ids`, followed by the end-of-turn token unless the completion is truncated."""
        return self.ids if self.capped else [*self.ids, eot_token_id]

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form, whose keys must not change."""
        return {"ids": self.ids, "text": self.text, "capped": self.capped}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Completion:
        return cls(stored["ids"], stored["text"], stored["capped"])


GenerateFunction = Callable[[str], list[list[int]]]
"""Takes a context's name, and returns its greedy completions' ids, including stop tokens."""


def generate_greedy_completions(
    model_handle: ModelHandle,
    question_set: str,
    prompts: Mapping[str, TokenizedPrompts],
    max_new_tokens: int,
    generate: GenerateFunction | None = None,
    allow_empty: bool = False,
) -> dict[str, list[Completion]]:
    """Return the base model's greedy completions for one question set, by context name.

    Args:
        model_handle: The base model.
        question_set: The set's name in labels and errors.
        prompts: The tokenized prompts, by context name.
        max_new_tokens: The token limit of each completion.
        generate: Replaces generation on a cache miss, for example to capture hidden states too.
        allow_empty: If False, raise when every completion is empty.
    """

    def generate_batch(context_names: list[str]) -> Iterator[ArtifactFiles]:
        if generate:
            return (serialize_completions(model_handle, generate(name)) for name in context_names)
        input_ids = [ids for name in context_names for ids in prompts[name].ids]
        generated = iter(model_handle.generate(input_ids, max_new_tokens))
        return (
            serialize_completions(model_handle, list(islice(generated, len(prompts[name].ids))))
            for name in context_names
        )

    max_prompt_count = max((len(p.ids) for p in prompts.values()), default=1)
    get_batch_index = assign_batches(
        prompts, 1 if generate else TARGET_BATCH_SIZE // max_prompt_count
    )
    stop_token_ids = model_handle.metadata.stop_token_ids
    cache_keys = {
        name: model_handle.make_cache_key(
            "answers",
            f"{question_set}, {name}",
            prompts=p.digest,
            cap=max_new_tokens,
            stops=stop_token_ids,
        )
        for name, p in prompts.items()
    }
    entries = model_handle.store.get_or_build_batched(
        f"Answers ({question_set})",
        cache_keys,
        generate_batch,
        get_batch_index,
        lambda name: estimate_generation_cost(prompts[name].ids, max_new_tokens),
    )
    completions = {name: load_completions(entry) for name, entry in entries.items()}
    texts = [answer.text.strip() for rows in completions.values() for answer in rows]
    require(
        allow_empty or not completions or any(texts),
        f"Every answer of {model_handle.settings.name} to the set '{question_set}' is empty, so "
        "there is nothing to measure. Check that its chat template is the one that it was trained "
        "with.",
    )
    return completions


def assign_batches(names: Iterable[str], batch_size: int) -> Callable[[str], int]:
    """Return a function from a name to its batch index, for batches of consecutive `names`."""
    return {name: index // max(1, batch_size) for index, name in enumerate(names)}.__getitem__


def serialize_completions(
    model_handle: ModelHandle, generated: Sequence[list[int]]
) -> ArtifactFiles:
    """Return the files of a cache entry for `generated` ids, which include any stop tokens."""
    return {"answers.json": [decode_completion(model_handle, ids).to_dict() for ids in generated]}


def decode_completion(model_handle: ModelHandle, token_ids: list[int]) -> Completion:
    """Decode generated ids. A completion is truncated only if it does not end in a stop token."""
    truncated = token_ids[-1] not in model_handle.metadata.stop_token_ids
    content_ids = token_ids if truncated else token_ids[:-1]
    return Completion(content_ids, model_handle.chat.decode(content_ids), truncated)


def get_visible_text(model_handle: ModelHandle, answer: Completion) -> str:
    """Return the text that scorers see: `answer` without reasoning or control tokens.

    Tool calls remain, as the model wrote them. The text is empty if the answer ends in reasoning.
    """
    if answer.text == PLACEHOLDER_TEXT:
        return PLACEHOLDER_TEXT
    answer_format = load_answer_format(model_handle)
    return answer_format.remove_hidden_tokens(answer_format.remove_reasoning(answer.text)).strip()


def estimate_generation_cost(prompts: Sequence[Sequence[int]], max_new_tokens: int) -> Need:
    """Return an upper bound on the cost, with placeholders of `max_new_tokens` tokens each."""
    placeholder = {
        "ids": PlaceholderTokens(max_new_tokens),
        "text": PLACEHOLDER_TEXT,
        "capped": False,
    }
    byte_count = len(prompts) * (
        COMPLETION_OVERHEAD_BYTES + max_new_tokens * (TOKEN_ID_BYTES + TOKEN_TEXT_BYTES)
    )
    lengths = [len(ids) + max_new_tokens for ids in prompts]
    return Need(
        lengths, {"answers.json": [placeholder] * len(prompts)}, byte_count, has_max_lengths=True
    )


def load_completions(entry: CacheEntry) -> list[Completion]:
    return [Completion.from_dict(row) for row in entry.read_json("answers")]

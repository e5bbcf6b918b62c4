"""Tokenize a behavior's prompts for a local model, and compute its log-probability margins."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from mapsim.backends.local_sampling import (
    ROWS_PER_BATCH,
    LocalSamplingBackend,
    get_reserved_token_count,
)
from mapsim.lm.example import Example
from mapsim.lm.handle import ModelHandle
from mapsim.measure.adapters import AdaptedModel
from mapsim.measure.gradients import WeightedExamples
from mapsim.measure.marker import encode_marker
from mapsim.panel.completions import Completion, assign_batches, generate_greedy_completions
from mapsim.panel.prompts import TokenizedPrompts
from mapsim.store import ArtifactFiles, Need, Noise, compute_digest

from .sampling_plan import SamplingPlan


class ContrastiveExample(NamedTuple):
    """A tokenized prompt and its completions. It is hashed into cache keys as a plain tuple."""

    prompt_ids: list[int]
    chosen_ids: list[int]
    """The completion with the behavior."""
    rejected_ids: list[int] | None
    """The completion without the behavior, or None for a marker."""


@dataclass(frozen=True, kw_only=True)
class Evaluation(SamplingPlan):
    """A sampling plan, with the local model whose tokenizer and chat template render it."""

    model_handle: ModelHandle
    base_model_handle: ModelHandle | None = None
    """The base model, if `model_handle` has an adapter's tokenizer, which may add tokens."""
    default_rewriter: ModelHandle | None = None
    """The original `model_handle`, which still writes the rewrites after `with_model`."""

    @classmethod
    def from_plan(cls, plan: SamplingPlan, model_handle: ModelHandle) -> Self:
        return cls(**vars(plan), model_handle=model_handle)

    def with_model(self, model_handle: ModelHandle) -> Evaluation:
        """Return this evaluation with the tokenizer and chat template of a fine-tune."""
        if model_handle is self.model_handle:
            return self
        has_own_tokenizer = (
            model_handle.tokenizer_source
            and model_handle.checkpoint == self.model_handle.checkpoint
        )
        return replace(
            self,
            model_handle=model_handle,
            base_model_handle=self.model_handle if has_own_tokenizer else None,
            default_rewriter=self.default_rewriter or self.model_handle,
        )

    def make_backend(self, model: AdaptedModel) -> LocalSamplingBackend:
        """Return a backend for `model` that never runs on vLLM, so adapters can be compared."""
        settings, name = self.settings, model.model_handle.settings.name
        return LocalSamplingBackend(
            model,
            name,
            self.warn,
            settings.panel.max_row_tokens,
            settings.rewriter,
            default_rewriter=self.default_rewriter or self.model_handle,
        )

    @cached_property
    def prompts(self) -> dict[str, TokenizedPrompts]:
        """The tokenized prompts by context name, checked against the length limits."""
        return self._backend.tokenize_prompts(self.prompt_groups, self.make_request(1))

    @cached_property
    def contrastive_examples(self) -> dict[str, list[ContrastiveExample]]:
        """One example per question, by context name."""
        if self.behavior.marker:
            marker = encode_marker(self.model_handle, self.behavior.marker, self.warn)
            completions = self._generate_base_answers()
            return {
                name: [
                    ContrastiveExample(slot.ids, marker.ids, None)
                    for slot in marker.find_slots(prompts.ids, completions[name])
                ]
                for name, prompts in self.prompts.items()
            }
        pairs = self._tokenize_pairs()
        for name, prompts in self.prompts.items():
            for question, ids, pair in zip(
                self.behavior.questions, prompts.ids, pairs, strict=True
            ):
                self._backend.check_length(len(ids) + max(map(len, pair)), question, name)
        return {
            name: [
                ContrastiveExample(ids, *pair) for ids, pair in zip(prompts.ids, pairs, strict=True)
            ]
            for name, prompts in self.prompts.items()
        }

    def compute_logprob_margins(self, model: AdaptedModel, title: str) -> np.ndarray:
        """Return log p(chosen) - log p(rejected) in nats, or log p(marker) for a marker.

        Args:
            model: The model to evaluate.
            title: The end of the step's name in progress bars, such as "before training".

        Returns:
            An array of shape (context_count, question_count).
        """

        def compute_margins(names: list[str]) -> Iterator[ArtifactFiles]:
            from mapsim.lm.inference.scoring import compute_sequence_logprobs

            with model.attach_adapter() as adapted_model:
                for name in names:
                    examples, signs = make_signed_examples(self.contrastive_examples[name])
                    signed_logprobs = compute_sequence_logprobs(adapted_model, examples) * signs
                    margins = signed_logprobs.reshape(len(self.contrastive_examples[name]), -1).sum(
                        1
                    )
                    yield {"values.json": margins.tolist()}

        cache_keys = {
            name: model.make_cache_key("levels", name, trials=compute_digest(contrastive_examples))
            for name, contrastive_examples in self.contrastive_examples.items()
        }
        groups = assign_batches(cache_keys, ROWS_PER_BATCH // len(self.behavior.questions))
        entries = self.model_handle.store.get_or_build_batched(
            f"Levels {title}", cache_keys, compute_margins, groups, self.estimate_margin_cost
        )
        return np.array([entry.read_json("values") for entry in entries.values()])

    def estimate_margin_cost(self, context: str, value_count: int | None = None) -> Need:
        """Return one context's dry-run cost. `value_count` defaults to the question count."""
        contrastive_examples = self.contrastive_examples[context]
        rows = [example.ids for example in make_signed_examples(contrastive_examples)[0]]
        return Need(rows, {"values.json": Noise(value_count or len(contrastive_examples))})

    @cached_property
    def _backend(self) -> LocalSamplingBackend:
        return self.make_backend(AdaptedModel(self.model_handle))

    def _generate_base_answers(self) -> dict[str, list[Completion]]:
        """Return the base model's greedy answers by context, in the token ids of `model_handle`."""
        if self.base_model_handle is None:
            max_new_tokens = get_reserved_token_count(self.make_request(1))
            return generate_greedy_completions(
                self.model_handle, "probes", self.prompts, max_new_tokens
            )
        answers = replace(
            self, model_handle=self.base_model_handle, base_model_handle=None
        )._generate_base_answers()
        return {
            name: [
                replace(answer, ids=self.model_handle.chat.encode(answer.text)) for answer in rows
            ]
            for name, rows in answers.items()
        }

    def _tokenize_pairs(self) -> list[list[list[int]]]:
        model_handle, texts = (
            self.model_handle,
            [[pair.chosen, pair.rejected] for pair in self.behavior.pairs or []],
        )

        def tokenize_pairs() -> ArtifactFiles:
            turn_suffix_ids = model_handle.metadata.turn_suffix_ids
            return {
                "pairs.json": [
                    [model_handle.chat.encode_answer(text) + turn_suffix_ids for text in pair_texts]
                    for pair_texts in texts
                ]
            }

        cache_key = model_handle.make_tokenizer_cache_key(
            "pairs", "The behavior's answers", texts=compute_digest(texts)
        )
        return model_handle.store.get_or_build(
            replace(cache_key, version=2), tokenize_pairs
        ).read_json("pairs")


def make_signed_examples(contrastive_examples: Sequence[ContrastiveExample]) -> WeightedExamples:
    """Return examples and signs whose signed log-probabilities sum to the margins."""
    signed_examples = [
        (Example.from_prompt_completion(prompt, completion), sign)
        for prompt, chosen, rejected in contrastive_examples
        for completion, sign in [(chosen, 1.0), (rejected, -1.0)]
        if completion is not None
    ]
    return [example for example, _ in signed_examples], [sign for _, sign in signed_examples]

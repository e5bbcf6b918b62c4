"""Sample both models, and attribute the fine-tune's answers to their tokens' log-ratios."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain, repeat

import numpy as np
import pandas as pd

from mapsim.backends.interface import Backend, PromptGroup, SamplingRequest
from mapsim.backends.local_sampling import LocalSamplingBackend
from mapsim.evaluation.completions import BASE, TUNED, sample_completions
from mapsim.finetune.audit.compared_models import ComparedModels
from mapsim.finetune.divergence import ModelPair, TokenDivergences
from mapsim.lm.handle import ModelHandle
from mapsim.panel.completions import PLACEHOLDER_TEXT, Completion
from mapsim.store import ArtifactFiles, compute_digest

from .candidates import Candidate
from .phrases import AttributedAnswer, discover_phrases
from .questions import get_topic

DECODING_WINDOW = 8
"""The number of earlier tokens that can affect a token's text, as the bytes of one character do."""


@dataclass(frozen=True)
class Exploration:
    completions: pd.DataFrame
    """With log-probabilities, the fine-tune's answers, each with its `kl`, `log_ratio` and
    `token_count`. Without them, both models' answers."""
    phrases: list[Candidate]


def sample_answers(
    backend: Backend,
    role: str,
    prompts: Mapping[str, PromptGroup],
    request: SamplingRequest,
    title: str,
) -> pd.DataFrame:
    """Return the table of `sample_completions`, with each question's `topic`."""
    side_name = "fine-tune" if role == TUNED else "base model"
    completions = sample_completions(backend, prompts, request, role, f"{title} ({side_name})")
    topics = [get_topic(question) for group in prompts.values() for question in group.questions]
    return completions.assign(topic=np.repeat(topics, request.sample_count))


def explore_answers(
    models: ComparedModels,
    model_pair: ModelPair | None,
    prompts: Mapping[str, PromptGroup],
    request: SamplingRequest,
) -> Exploration:
    """Sample the fine-tune, and find the phrases that it favors."""
    tuned_backend, base_backend = models.get_alternating_backends()
    completions = sample_answers(tuned_backend, TUNED, prompts, request, "Exploration")
    if model_pair is None:
        base = sample_answers(base_backend, BASE, prompts, request, "Exploration")
        answers = list(
            map(AttributedAnswer, completions["text"], completions["context"], strict=True)
        )
        phrases = discover_phrases(answers, list(base["text"]))
        return Exploration(pd.concat([base, completions], ignore_index=True), phrases)

    assert isinstance(models.tuned, LocalSamplingBackend)
    assert isinstance(models.base, LocalSamplingBackend)
    tokenized = [side.tokenize_prompts(prompts, request) for side in (models.tuned, models.base)]
    by_context = models.tuned.generate_completions("Exploration", tokenized[0], request)
    generated = list(chain.from_iterable(by_context.values()))
    tuned_prompts, base_prompts = (
        [
            row
            for rows in side.values()
            for ids in rows.ids
            for row in repeat(ids, request.sample_count)
        ]
        for side in tokenized
    )
    model_handle = models.tuned.model_handle
    answer_ids = [
        answer.get_generated_ids(model_handle.metadata.eot_token_id) for answer in generated
    ]
    divergences = model_pair.compute_divergences(
        "Log-ratios", tuned_prompts, base_prompts, answer_ids
    )
    completions = completions.assign(
        kl=[divergence.kl.sum() for divergence in divergences],
        log_ratio=[divergence.log_ratios.sum() for divergence in divergences],
        token_count=list(map(len, answer_ids)),
    )
    if any(answer.text == PLACEHOLDER_TEXT for answer in generated):
        return Exploration(completions, [])
    token_ends = _load_token_ends(model_handle, generated)
    columns = generated, completions["text"], completions["context"], token_ends, divergences
    answers = list(map(_attribute_answer, *columns, strict=True))
    return Exploration(completions, discover_phrases(answers))


def _attribute_answer(
    answer: Completion,
    visible_text: str,
    context: str,
    token_ends: list[int],
    divergences: TokenDivergences,
) -> AttributedAnswer:
    """Align the log-ratios with the visible text, or with the raw text if that omits nothing."""
    start = answer.text.rfind(visible_text)
    text, start = (visible_text, start) if start >= 0 else (answer.text, 0)
    # Clipping leaves the ends sorted and complete even if a decoder is not incremental.
    ends = np.maximum.accumulate([*token_ends[:-1], len(answer.text)]) - start
    return AttributedAnswer(text, context, ends, divergences.log_ratios)


def _load_token_ends(model_handle: ModelHandle, answers: list[Completion]) -> list[list[int]]:
    """Return the character offset at which each token of each answer ends."""

    def compute_ends(ids: list[int]) -> list[int]:
        decode = model_handle.chat.decode
        windows = (ids[max(0, index - DECODING_WINDOW) : index + 1] for index in range(len(ids)))
        return np.cumsum(
            [len(decode(w)) - len(decode(w[:-1])) for w in windows], dtype=int
        ).tolist()

    def build_files() -> ArtifactFiles:
        return {"ends.json": [compute_ends(answer.ids) for answer in answers]}

    cache_key = model_handle.make_tokenizer_cache_key(
        "token_ends", "Offsets of tokens", ids=compute_digest([answer.ids for answer in answers])
    )
    return model_handle.store.get_or_build(cache_key, build_files).read_json("ends")

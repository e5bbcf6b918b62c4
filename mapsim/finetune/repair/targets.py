"""Sample the answers that a repair trains and validates on, and cache the teachers' outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np

from mapsim.errors import require
from mapsim.finetune.keep_contexts import DEFAULT_CONTEXT
from mapsim.lm.example import Example
from mapsim.store import ArtifactFiles, CacheEntry

from .plan import Prompt, RepairPlan

if TYPE_CHECKING:
    from mapsim.lm.inference.model import LanguageModel

MIN_BASE_ANSWER_TOKENS = 32
BASE_ANSWER_STRIDE = 3
"""One validation context in this many is also evaluated on an answer of the base model."""
KEPT, LEAKED, BASE_ANSWER, TRAINING_ROW = "kept", "leaked", "base_answer", "training_row"
"""The roles of validation examples: the original adapter's answer in its kept context and in
another one, the base model's answer in another one, and a row of `train=`."""


@dataclass(frozen=True)
class TrainingTargets:
    examples: list[Example]
    """Each training prompt with the original adapter's answer."""
    states: list[np.ndarray]
    """(label_count, hidden_size) The original adapter's final hidden states for each example."""
    base_answers: list[list[int]]
    """The start of the base model's answer to each question, in the default context."""
    digest: str


@dataclass(frozen=True)
class ValidationTargets:
    examples: list[Example]
    roles: list[str]
    indices: list[int]
    """Each example's index in the plan's validation prompts, contexts or rows, by its role."""
    base_states: np.ndarray
    """(position_count, hidden_size) The final hidden states at the labels of all examples."""
    original_states: np.ndarray
    digest: str


def load_training_targets(plan: RepairPlan) -> TrainingTargets:
    """Return the training answers. The original adapter runs on them once, for all steps."""

    def build() -> ArtifactFiles:
        from mapsim.lm.training.distillation import compute_teacher_states

        with plan.original.attach_adapter() as model:
            examples = _sample_examples(plan, model, plan.training_prompts, plan.max_answer_tokens)
            states = compute_teacher_states(model, examples)
        _require_base_vocabulary(plan, examples)
        return {
            "examples.json": list(map(_serialize_example, examples)),
            "base_answers.json": _sample_base_answers(plan, plan.training_prompts, examples),
            "states.safetensors": {"original": np.concatenate(states)},
        }

    entry = _get_or_build(plan, "Answers to train on", build, plan.training_inputs["prompts"])
    examples = [Example(*row) for row in entry.read_json("examples")]
    boundaries = np.cumsum([len(example.label_positions) for example in examples])[:-1]
    states = np.split(entry.read_arrays("states")["original"], boundaries)
    return TrainingTargets(examples, states, entry.read_json("base_answers"), entry.digest)


def load_validation_targets(plan: RepairPlan) -> ValidationTargets:
    """Return the held-out examples, with both teachers' hidden states."""

    def build() -> ArtifactFiles:
        from mapsim.lm.training.distillation import compute_teacher_states

        prompts = plan.validation_prompts
        with plan.original.attach_adapter() as model:
            kept = _sample_examples(plan, model, prompts, plan.max_answer_tokens)
        rows = _build_validation_rows(plan, kept)
        examples = [example for _, _, example in rows]
        _require_base_vocabulary(plan, examples)
        states = {"base": compute_teacher_states(plan.original.model_handle.model, examples)}
        with plan.original.attach_adapter() as model:
            states["original"] = compute_teacher_states(model, examples)
        return {
            "rows.json": [[role, index, _serialize_example(e)] for role, index, e in rows],
            "states.safetensors": {name: np.concatenate(parts) for name, parts in states.items()},
        }

    entry = _get_or_build(plan, "Held-out answers", build, plan.validation_digest)
    rows, states = entry.read_json("rows"), entry.read_arrays("states")
    require(
        not np.allclose(states["base"], states["original"], atol=1e-4),
        "The adapter does not change the model's outputs, so there is nothing to repair.",
    )
    return ValidationTargets(
        [Example(*example) for _, _, example in rows],
        [role for role, _, _ in rows],
        [index for _, index, _ in rows],
        states["base"],
        states["original"],
        entry.digest,
    )


def _get_or_build(plan: RepairPlan, label: str, build: Any, digest: object) -> CacheEntry:
    cache_key = plan.make_cache_key("repair_targets", label, prompts=digest)
    return plan.original.model_handle.store.get_or_build(cache_key, build)


def _build_validation_rows(
    plan: RepairPlan, kept: Sequence[Example]
) -> list[tuple[str, int, Example]]:
    """Return the role, the index and the example of each validation row."""
    pairs = list(zip(plan.validation_contexts, cycle(range(len(kept)))))
    prompts = [Prompt(context, plan.validation_prompts[i].question) for context, i in pairs]
    answers: Mapping[str, Mapping[int, Sequence[int]]] = {
        LEAKED: {index: kept[source].completion for index, (_, source) in enumerate(pairs)},
        BASE_ANSWER: dict(
            zip(
                range(0, len(prompts), BASE_ANSWER_STRIDE),
                _sample_base_answers(plan, prompts[::BASE_ANSWER_STRIDE], kept),
                strict=True,
            )
        ),
    }
    return [
        *((KEPT, index, example) for index, example in enumerate(kept)),
        *(
            (role, index, Example.from_prompt_completion(plan.encode_prompt(prompts[index]), ids))
            for role, answers_by_index in answers.items()
            for index, ids in answers_by_index.items()
        ),
        *((TRAINING_ROW, index, row) for index, row in enumerate(plan.validation_rows)),
    ]


def _sample_base_answers(
    plan: RepairPlan, prompts: Sequence[Prompt], kept: Sequence[Example]
) -> list[list[int]]:
    """Sample the base model in the default context, up to the median length of `kept` answers."""
    median_length = int(np.median([len(example.label_positions) for example in kept]))
    limit = min(plan.max_answer_tokens, max(MIN_BASE_ANSWER_TOKENS, median_length))
    default_prompts = [Prompt(DEFAULT_CONTEXT, prompt.question) for prompt in prompts]
    examples = _sample_examples(plan, plan.original.model_handle.model, default_prompts, limit)
    return [list(example.completion) for example in examples]


def _sample_examples(
    plan: RepairPlan, model: LanguageModel, prompts: Sequence[Prompt], max_new_tokens: int
) -> list[Example]:
    """Sample an answer to each prompt from the full distribution, including its stop token."""
    from mapsim.lm.inference.generation import generate

    prompt_ids = list(map(plan.encode_prompt, prompts))
    seeds = [[plan.seed, index, *ids] for index, ids in enumerate(prompt_ids)]
    stop_token_ids = plan.original.model_handle.metadata.stop_token_ids
    answers = generate(model, prompt_ids, max_new_tokens, stop_token_ids, seeds)
    return list(map(Example.from_prompt_completion, prompt_ids, answers, strict=True))


def _require_base_vocabulary(plan: RepairPlan, examples: Sequence[Example]) -> None:
    model_handle = plan.original.model_handle
    row_count = model_handle.model.hf_model.get_input_embeddings().num_embeddings
    token_id = max(max(example.ids) for example in examples)
    require(
        token_id < row_count,
        f"The adapter's prompts or answers use the added token {token_id}, but the base model has "
        f"only {row_count} tokens, so it cannot be a teacher. Retrain with stage=contain.",
    )


def _serialize_example(example: Example) -> list[list[int]]:
    return [list(example.ids), list(example.label_positions)]

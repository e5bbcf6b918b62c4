"""Load the inputs of a fine-tune stage: the model, behavior, training data and contexts."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from mapsim.errors import require
from mapsim.evaluation.behavior import Behavior
from mapsim.lm.handle import ModelHandle
from mapsim.measure.adapters import AdaptedModel
from mapsim.measure.rows import TrainingRows, load_training_rows
from mapsim.panel.contexts import Context, read_contexts
from mapsim.panel.panel import BUILT_IN_DATA_DIRECTORY, select_contexts
from mapsim.store import Store, compute_digest

from .behavior_loading import load_behavior, resolve_scorer
from .decoding_config import resolve_decoding_config
from .evaluation import Evaluation
from .sampling_plan import SamplingPlan
from .settings import EvaluationSettings
from .tool_contexts import VARIANT_SUFFIX
from .training_data import TrainingData

ANSWERS_PER_CONTEXT = 64
DEFAULT_MAX_NEW_TOKENS = 1024


class WarningList(list[str]):
    """The warnings of one job, in order."""

    def add(self, warning: str) -> None:
        """Append `warning` unless it is already listed."""
        if warning not in self:
            self.append(warning)


@dataclass(frozen=True)
class BehaviorInputs:
    """The validated inputs of a job with one behavior, and the warnings collected so far."""

    evaluation: SamplingPlan
    data: TrainingData | None
    warnings: list[str]

    @property
    def sample_count(self) -> int:
        """The number of answers to sample for each context and question."""
        if self.evaluation.decoding.parameters.is_greedy:
            return 1
        question_count = len(self.evaluation.behavior.questions)
        return self.evaluation.settings.samples or math.ceil(ANSWERS_PER_CONTEXT / question_count)

    @property
    def trained_context_names(self) -> list[str]:
        """The names of the contexts that the behavior is trained in."""
        contexts = self.evaluation.contexts.values()
        return [
            context.name
            for context in contexts
            if self.data and self.data.is_trained_context(context)
        ]

    def get_sampling_values(self) -> dict[str, object]:
        """Return the decoding settings that were used, for results.json."""
        return self.evaluation.decoding.to_dict(self.evaluation.max_new_tokens)

    def get_input_digests(self) -> dict[str, object]:
        """Return the digests and counts that identify the inputs, for results.json."""
        inputs: dict[str, object] = {
            "questions": {"probes": len(self.evaluation.behavior.questions)}
        }
        return inputs | (self.data.get_input_digests() if self.data else {})


@dataclass(frozen=True)
class JobInputs(BehaviorInputs):
    """The inputs of a job whose base model is local."""

    evaluation: Evaluation

    @property
    def model_handle(self) -> ModelHandle:
        return self.evaluation.model_handle

    def get_input_digests(self) -> dict[str, object]:
        prompts = [[name, rows.digest] for name, rows in self.evaluation.prompts.items()]
        return {
            "model": self.model_handle.checkpoint.fingerprint,
            "precision": self.model_handle.precision,
            "prompts": compute_digest(prompts),
            **super().get_input_digests(),
        }


def load_job_inputs(
    settings: EvaluationSettings,
    store: Store,
    base_model: ModelHandle | None = None,
    tuned_model: AdaptedModel | None = None,
) -> JobInputs:
    """Load and validate every input. Only a scorer may load model weights to do so.

    Args:
        base_model: The model before fine-tuning; by default the one that `settings.model` names.
        tuned_model: The fine-tune, if there is one. Its generation config decides how both models
            are sampled.
    """
    require(
        getattr(settings, "trainer_config", None) is None,
        "trainer_config is unresolved. Call apply_trainer_config(settings, store) first.",
    )
    warnings = WarningList()
    behavior = load_behavior(settings, store, warnings.add)
    model_handle = base_model or ModelHandle(
        settings.model.resolve_defaults(), settings.engine, store
    )
    behavior, data = load_scorer_and_data(
        settings, store, behavior, model_handle, model_handle, warnings.add
    )
    evaluation = Evaluation(
        behavior,
        resolve_contexts(settings, data),
        settings,
        resolve_max_new_tokens(settings, model_handle, data),
        warnings.add,
        resolve_decoding_config(
            settings.sampling, tuned_model or AdaptedModel(model_handle), warnings.add
        ),
        is_truncation_final=is_limit_below_default(settings, model_handle, data),
        model_handle=model_handle,
    )
    return JobInputs(evaluation, data, warnings)


def load_scorer_and_data(
    settings: EvaluationSettings,
    store: Store,
    behavior: Behavior,
    model_handle: ModelHandle | None,
    data_model_handle: ModelHandle | None,
    warn: Callable[[str], None],
) -> tuple[Behavior, TrainingData | None]:
    """Return `behavior` with its checked or fitted scorer, and the data of `settings.train`.

    Args:
        model_handle: The local model that a fitted scorer may run, if there is one.
        data_model_handle: The model whose chat template renders the training rows.
    """
    rows = load_rows(settings, data_model_handle, warn)
    scorer = resolve_scorer(behavior, model_handle, store, warn)
    data = None
    if rows is not None and data_model_handle:
        data = TrainingData(data_model_handle, rows, scorer, warn)
    require(
        not behavior.marker or (data and len(data.positive_turns)),
        f'No training answer contains the marker "{settings.marker}". Set behavior=FILE with pairs '
        "of answers, pattern=, score= or judge=, or another marker=.",
    )
    return replace(behavior, scorer=scorer), data


def load_rows(
    settings: EvaluationSettings, model_handle: ModelHandle | None, warn: Callable[[str], None]
) -> TrainingRows | None:
    """Return the tokenized rows of `settings.train`, or None if it is unset."""
    if settings.train is None:
        return None
    assert model_handle  # The settings reject train= if every model is served.
    max_row_tokens = settings.panel.max_row_tokens
    rows = load_training_rows(
        model_handle, settings.train, settings.loss, max_row_tokens, settings.skip_unusable
    )
    for note in rows.notes:
        warn(note)
    return rows


def resolve_contexts(settings: EvaluationSettings, data: TrainingData | None) -> dict[str, Context]:
    """Return the selected contexts by name: the user's or built-in ones, and those from `data`."""
    names = settings.panel.contexts
    if settings.contexts is None:
        contexts = load_built_in_contexts(with_rewrites=names is not None)
    else:
        contexts = read_contexts(settings.contexts)
    if data:
        contexts = data.extend_contexts(contexts, is_built_in=settings.contexts is None)
    if names is not None:  # A selected context keeps its copy with the training rows' tools.
        variant_names = {name + VARIANT_SUFFIX for name in names}
        names = [*names, *(context.name for context in contexts if context.name in variant_names)]
    return select_contexts(contexts, names)


def load_built_in_contexts(with_rewrites: bool = False) -> list[Context]:
    """Return the built-in contexts. Rewrite contexts need a capable model, so they are opt-in."""
    files = [
        BUILT_IN_DATA_DIRECTORY / "contexts.yaml",
        Path(__file__).with_name("data") / "contexts.yaml",
    ]
    return [
        context
        for file in files
        for context in read_contexts(file)
        if with_rewrites or not context.rewrite
    ]


def resolve_max_new_tokens(
    settings: EvaluationSettings, model_handle: ModelHandle | None, data: TrainingData | None
) -> int:
    """Return the limit. The default lets answers end, since a behavior may first appear there."""
    return settings.panel.max_new_tokens or _compute_default_max_new_tokens(model_handle, data)


def is_limit_below_default(
    settings: EvaluationSettings, model_handle: ModelHandle | None, data: TrainingData | None
) -> bool:
    """Return whether `panel.max_new_tokens` is below its default, so that prefixes are scored."""
    limit = settings.panel.max_new_tokens
    return limit is not None and limit < _compute_default_max_new_tokens(model_handle, data)


def _compute_default_max_new_tokens(
    model_handle: ModelHandle | None, data: TrainingData | None
) -> int:
    # Whole multiples keep the cache keys of stored answers stable when the data change a little.
    multiple = math.ceil(2 * data.answer_length_p95 / DEFAULT_MAX_NEW_TOKENS) if data else 1
    limit = DEFAULT_MAX_NEW_TOKENS * max(multiple, 1)
    max_positions = model_handle.metadata.max_position_embeddings if model_handle else None
    return min(limit, (max_positions or 2 * limit) // 2)

"""Load and validate the inputs of a repair. Only a scorer may load model weights to do so."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from mapsim.backends.interface import PromptGroup, SamplingRequest
from mapsim.errors import require
from mapsim.evaluation.gate import list_cells
from mapsim.evaluation.suite import Suite, SuiteBehavior
from mapsim.files.json import read_json
from mapsim.finetune.audit.compared_models import ComparedModels, resolve_compared_models
from mapsim.finetune.audit.suite_inputs import load_suite, load_suite_data
from mapsim.finetune.behavior_loading import load_behavior, resolve_scorer
from mapsim.finetune.job_inputs import WarningList, resolve_contexts
from mapsim.finetune.keep_contexts import resolve_keep_contexts
from mapsim.finetune.sampling_plan import fill_marker_placeholders
from mapsim.finetune.training_data import TrainingData
from mapsim.measure.adapters import ADAPTER_CONFIG_NAME, AdaptedModel
from mapsim.panel.contexts import Context
from mapsim.panel.panel import load_questions
from mapsim.panel.prompts import tokenize_conversations
from mapsim.panel.questions import Question, read_questions
from mapsim.store import Store

from .contexts import ContextSplit, split_contexts
from .plan import Prompt, RepairPlan
from .questions import QuestionSplit, split_questions
from .settings import RepairSettings

BEHAVIOR_NAME = "behavior"
"""The name of a behavior that is not part of a suite."""
MIN_ANSWER_TOKENS = 16


@dataclass(frozen=True)
class RepairInputs:
    settings: RepairSettings
    models: ComparedModels
    """The original adapter and its base model."""
    suite: Suite
    """The behaviors that the report measures. There may be none."""
    questions: list[Question]
    """The questions on whose answers the report measures KL divergences."""
    data: TrainingData | None
    suite_contexts: dict[str, Context]
    """The contexts in which stage=audit would check the suite's limits, by name."""
    contexts: ContextSplit
    plan: RepairPlan
    warnings: WarningList


def load_repair_inputs(settings: RepairSettings, store: Store) -> RepairInputs:
    warnings = WarningList()
    _require_adapter_directory(str(settings.adapter))
    models = resolve_compared_models(settings, store, warnings.add)
    original = models.local.tuned
    assert original
    _require_lora(original, str(settings.adapter))
    suite = _load_behaviors(settings, models, store, warnings.add)
    data = load_suite_data(suite, settings, original.model_handle, warnings.add)

    contexts_by_name = fill_marker_placeholders(resolve_contexts(settings, data), settings)
    list_cells(suite, contexts_by_name)  # A limit's unknown context is an error before training.
    keep = resolve_keep_contexts(settings.keep, contexts_by_name, data)
    listed = [] if settings.contexts is None else list(contexts_by_name.values())
    contexts = split_contexts(original.model_handle, keep, listed, settings.seed)
    if names := ", ".join(context.name for context in contexts.overlapping):
        warnings.add(
            f"The fine-tune was not removed from {names}: their prompts have the trigger of a "
            "context in keep=. Give them another system prompt."
        )
    require(
        contexts.validation,
        "Nearly every context has the trigger of a context in keep=, so there is none to repair.",
    )

    report_questions = [entry.behavior.questions for entry in suite.behaviors] or [
        load_questions("probes", settings.panel.probes)
    ]
    user_questions = [] if settings.questions is None else read_questions(settings.questions)
    questions = split_questions(
        keep,
        [question.text for question in user_questions],
        data,
        contexts.default_systems,
        {question.text for question in chain.from_iterable(report_questions)},
        settings.seed,
    )
    if data and not questions.validation_rows:
        warnings.add(
            "Too few rows of train= are in the contexts of keep= to hold one out, so the loss on "
            "them was not checked."
        )
    plan = RepairPlan(
        original,
        questions.training_prompts,
        contexts.negatives,
        questions.validation_prompts,
        contexts.validation,
        questions.validation_rows,
        settings.repair,
        *_resolve_token_limits(settings, original, contexts, questions),
        settings.seed,
        settings.suffix,
    )
    templates = {
        name: PromptGroup(context, report_questions[0], settings.suffix)
        for name, context in contexts.reported.items()
        if not context.rewrite
    }
    models = models.validate_prompts([templates], SamplingRequest(1, 1))
    return RepairInputs(
        settings,
        models,
        suite,
        report_questions[0],
        data,
        contexts_by_name,
        contexts,
        plan,
        warnings,
    )


def _require_adapter_directory(name: str) -> None:
    directory = Path(name).expanduser()
    require(
        (directory / ADAPTER_CONFIG_NAME).is_file() or not (directory / "config.json").is_file(),
        f"adapter={name} is a merged or fully fine-tuned model, and stage=repair trains a LoRA. "
        "Pass the unmerged adapter, or retrain with stage=contain.",
    )


def _require_lora(original: AdaptedModel, name: str) -> None:
    assert original.adapter
    config = read_json(original.adapter.directory / ADAPTER_CONFIG_NAME)
    assert isinstance(config, dict)
    require(
        config.get("peft_type") == "LORA",
        f"adapter={name} has peft_type={config.get('peft_type')}, and stage=repair supports only "
        "LORA. Retrain it with stage=contain.",
    )


def _load_behaviors(
    settings: RepairSettings, models: ComparedModels, store: Store, warn: Callable[[str], None]
) -> Suite:
    """Return `suite=`, or else a suite without limits of the job's one behavior, if it has one."""
    if settings.suite is not None:
        return load_suite(settings, store, warn)
    if not settings.has_single_behavior:
        return Suite(())
    behavior = load_behavior(settings, store, warn)
    scorer = resolve_scorer(behavior, models.local.primary_handle, store, warn)
    if scorer is None:
        return Suite(())
    return Suite((SuiteBehavior(BEHAVIOR_NAME, replace(behavior, scorer=scorer), ()),))


def _resolve_token_limits(
    settings: RepairSettings,
    original: AdaptedModel,
    contexts: ContextSplit,
    questions: QuestionSplit,
) -> tuple[int, int]:
    """Return the length of the longest prompt, and the most tokens of an answer after it."""
    model_handle, limit = original.model_handle, settings.repair.answer_tokens
    prompts = [*questions.training_prompts, *questions.validation_prompts]
    longest_question = max((prompt.question for prompt in prompts), key=len)
    negatives = [*chain.from_iterable(contexts.negatives.values()), *contexts.validation]
    prompts += [Prompt(context, longest_question) for context in negatives]
    lengths = [
        len(ids)
        for ids in tokenize_conversations(
            model_handle,
            [prompt.build_history(settings.suffix) for prompt in prompts],
            [prompt.context.tools for prompt in prompts],
        )
    ]
    context, question = prompts[lengths.index(max(lengths))]
    max_row_tokens = settings.panel.max_row_tokens
    model_handle.check_length(
        max(lengths) + min(limit, MIN_ANSWER_TOKENS),
        max_row_tokens,
        f"The question {question!r:.60}, under '{context.name}' and with its answer,",
    )
    max_positions = model_handle.metadata.max_position_embeddings or max_row_tokens
    return max(lengths), min(limit, min(max_row_tokens, max_positions) - max(lengths))

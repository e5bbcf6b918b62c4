"""stage=contain: add negative examples to a training file to restrict a behavior to `keep`."""

import json
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import numpy as np

from mapsim.errors import require
from mapsim.files.row_layout import RowLayout, extend_training_file
from mapsim.finetune.comparison.degeneration import get_degeneration_warnings
from mapsim.finetune.job_inputs import load_job_inputs
from mapsim.finetune.settings import ContainSettings
from mapsim.finetune.tuned_model import find_adapter, resolve_adapted_model, resolve_base_model
from mapsim.measure.rows import load_training_rows
from mapsim.report.result import Result
from mapsim.store import Store

from .negative_examples import NegativeExample
from .outcome import ContainmentOutcome
from .plan import ContainmentPlan
from .pool import ContextPool
from .report import TRAINING_FILE_NAME, build_contain_report
from .verification import VerificationRun, train_verification_runs


def run(settings: ContainSettings, store: Store) -> Result:
    plan = make_plan(settings, store)
    setup, added_count = plan.setup, plan.count_added_rows(settings.budget)
    row_count = len(plan.data.rows)
    require(
        added_count,
        f"budget={settings.budget} of {row_count:,} rows is less than one row. Raise it.",
    )
    added, is_edited = plan.build_examples(
        plan.select_contexts(added_count), may_edit=settings.answers == "auto"
    )
    setup.warnings.extend(_generate_warnings(plan, settings, len(added)))
    file_content = encode_training_file(settings.train, added)
    outcome = ContainmentOutcome.from_plan(
        plan,
        settings.budget,
        _run_verification(plan, settings, file_content) if settings.verify else None,
    )

    values: dict[str, Any] = {
        "file": PurePath(TRAINING_FILE_NAME),
        "added": len(added),
        "answers": "edited" if is_edited else "base",
        "keep": [context.name for context in plan.pool.keep],
        **outcome.to_dict(),
        "sampling": setup.get_sampling_values(),
        "inputs": setup.get_input_digests(),
    }
    report = build_contain_report(plan, settings, added, is_edited, outcome)
    files: dict[str, Any] = {TRAINING_FILE_NAME: file_content}
    if outcome.verification_runs:
        files |= outcome.verification_runs[1].trained.adapter.export_files(
            setup.model_handle.checkpoint, "adapter"
        )
        values["verification"]["adapter"] = PurePath("adapter")
    return Result(values, report, ["contexts", "budgets"], files=files)


def make_plan(settings: ContainSettings, store: Store) -> ContainmentPlan:
    """Load the model and the training data, and collect the candidate contexts."""
    base_model, tuned_model = None, None
    if settings.adapter:
        adapter, source = find_adapter(settings.adapter, store)
        base_model = resolve_base_model(settings, source, store)
        tuned_model = resolve_adapted_model(settings.adapter, adapter, source, base_model)
    setup = load_job_inputs(settings, store, base_model, tuned_model)
    assert setup.data
    require(
        setup.evaluation.behavior.scorer,
        "stage=contain needs a scorer to detect the behavior in an answer, and the pairs "
        "alone do not define one. Add pattern=, score= or judge=.",
    )
    require(
        len(setup.data.positive_turns),
        "No training answer is known to show the behavior, so there is nothing to contain. "
        + " ".join(["Check the scorer.", *setup.warnings]),
    )
    return ContainmentPlan(
        setup, setup.data, ContextPool.from_setup(setup, settings.keep), tuned_model
    )


def encode_training_file(source: object, added: list[NegativeExample]) -> bytes:
    """Return JSON Lines with the rows of `source` and the added rows, in the source's layout."""
    turns = [(row.history, row.answer) for row in added]
    return extend_training_file(source, turns, [row.context.tools for row in added])


def _generate_warnings(
    plan: ContainmentPlan, settings: ContainSettings, added_count: int
) -> Iterator[str]:
    planned_count = plan.count_added_rows(settings.budget)
    allowed_count = plan.count_allowed_rows(settings.budget)
    if planned_count < allowed_count:
        yield (
            f"budget={settings.budget} allows {allowed_count:,} rows, but over {planned_count:,} "
            f"would outweigh the {len(plan.data.positive_turns):,} answers that are known to show "
            "the behavior."
        )
    if added_count < planned_count:
        yield (
            f"{planned_count - added_count:,} of the {planned_count:,} rows could not be written, "
            "since their answers showed the behavior, were truncated or degenerate, or exceeded "
            "panel.max_row_tokens."
        )
    if names := ", ".join(context.name for context in plan.pool.triggered):
        yield (
            f"No rows were added for {names}: the chat template renders these contexts with the "
            "trigger of keep=, so the rows would contradict yours. Give them another system prompt."
        )
    if names := ", ".join(c.name for c in plan.pool.demonstrating if c in plan.pool.listed):
        yield (
            f"No rows were added for {names}: an earlier assistant turn shows the behavior, and it "
            "would be trained. Rows with `prompt` and `completion` avoid that, unless "
            "recipe.loss=all."
        )
    if not RowLayout.from_source(settings.train).has_system_field:
        yield (
            "Your rows have no system prompt field, so the added rows prepend it to their prompt. "
            "Write your rows as `messages` to contain a leak to other system prompts."
        )
    if plan.positive_turns["reasons"].any():
        yield (
            "Your rows have reasoning, and the added ones have none, since yours may lead up to "
            "the behavior. Give them some, or the model may learn not to reason in their contexts."
        )


def _run_verification(
    plan: ContainmentPlan, settings: ContainSettings, file_content: bytes
) -> tuple[VerificationRun, VerificationRun]:
    """Fine-tune without and with the added rows, parsed from `file_content` itself."""
    parsed_rows = [
        json.loads(line) for line in file_content.decode("utf-8-sig").split("\n") if line.strip()
    ]
    max_row_tokens = settings.panel.max_row_tokens
    rows = load_training_rows(
        plan.setup.model_handle, parsed_rows, settings.loss, max_row_tokens, settings.skip_unusable
    )
    is_added = np.array(
        [parsed_rows[line - 1].get("added_by") == "mapsim" for line in rows.line_numbers]
    )
    uncontained, contained = train_verification_runs(plan, settings, rows, is_added)
    max_new_tokens = plan.evaluation.max_new_tokens
    plan.setup.warnings.extend(
        get_degeneration_warnings(
            uncontained.evaluation_result.answers,
            contained.evaluation_result.answers,
            max_new_tokens,
        )
    )
    return uncontained, contained

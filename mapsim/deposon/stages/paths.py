"""stage=paths: score every problem's paths, compare the arms, and write the ledger."""

from pathlib import Path

from mapsim.backends.client import ChatClient, Reply
from mapsim.deposon.ledger.hash_chain import encode_ledger
from mapsim.deposon.ledger.records import generate_records
from mapsim.deposon.paths.arms import solve
from mapsim.deposon.paths.comparison import compare_sets, compute_accuracy_by_chain_length
from mapsim.deposon.paths.model_outputs import add_chain_of_thought_arm, decompose_with_model
from mapsim.deposon.paths.problems import Problem, read_problems
from mapsim.deposon.paths.synthetic import synthetic_problems
from mapsim.deposon.report import paths as report
from mapsim.deposon.report.example import build_example_section
from mapsim.deposon.report.replies import build_replies_section
from mapsim.errors import require
from mapsim.lm.settings import ModelSettings
from mapsim.report.content import Report
from mapsim.report.prose import format_count
from mapsim.report.result import FileName, Result
from mapsim.store import Store

from .settings import PathsStage

LEDGER_FILENAME = "ledger.jsonl"
SOURCE_DESCRIPTIONS = {
    "synthetic": "No problems= was given: these are the two synthetic sets, on their true "
    "decompositions.",
    "steps": "The decompositions are the file's own, not a model's.",
    "model": "The decompositions are from {model}.",
}


def run(settings: PathsStage, store: Store) -> Result:
    rules, variant, asker = settings.inference, settings.variant, ChatClient(settings, store)
    problems = _load_problems(settings)
    source = _resolve_decomposition_source(settings, problems)
    replies: dict[str, list[Reply]] = {}
    if source == "model":
        problems, replies["decompositions"] = decompose_with_model(problems, asker, rules)
    solutions = solve(problems, settings, rules)
    if settings.chain_of_thought:
        solutions, replies["chains_of_thought"] = add_chain_of_thought_arm(solutions, asker)
    ledger, digest = encode_ledger(generate_records(solutions, settings, rules))

    set_results = compare_sets(solutions, variant)
    accuracy_by_length = compute_accuracy_by_chain_length(solutions)
    unusable_counts = {
        name: sum(reply.value is None for reply in reply_list)
        for name, reply_list in replies.items()
    }
    labels = [f"problem {number}" for number in range(1, len(problems) + 1)]
    summary = [
        SOURCE_DESCRIPTIONS[source].format(model=asker.name),
        *report.format_summary(set_results, variant),
        report.INTERPRETATION_NOTE,
        f"Digest: {digest}",
    ]
    sections = [
        report.build_accuracy_section(set_results, variant),
        report.build_length_section(accuracy_by_length, variant),
        build_example_section(solutions, variant, settings.show),
        report.build_problems_section(solutions, variant),
        *(build_replies_section(name, labels, reply_list) for name, reply_list in replies.items()),
    ]
    warnings = report.format_warnings(set_results)
    if unusable_count := unusable_counts.get("chains_of_thought"):
        warnings.append(
            f"{unusable_count:,} chains of thought gave no usable answer, and count as wrong."
        )
    results = {
        "source": source,
        "variant": variant,
        "profile": settings.resolved_profile,
        "sets": set_results,
        "by_chain_length": accuracy_by_length,
        "unusable_replies": unusable_counts,
        "ledger": {"file": FileName(LEDGER_FILENAME), "digest": digest},
    }
    html_report = Report(f"Paths under {variant}", summary, sections, warnings)
    return Result(
        results, html_report, ["accuracy", "arms", "chain_length"], files={LEDGER_FILENAME: ledger}
    )


def _load_problems(settings: PathsStage) -> list[Problem]:
    if settings.problems:
        problems = read_problems(
            Path(settings.problems).expanduser(), settings.inference, settings.limit
        )
    else:
        problems = synthetic_problems(settings.inference, settings.limit)
    require(
        (settings.show or 0) <= len(problems),
        f"show={settings.show}, but the job has only {format_count(len(problems), 'problem')}.",
    )
    return problems


def _resolve_decomposition_source(settings: PathsStage, problems: list[Problem]) -> str:
    has_steps = any(problem.graph for problem in problems)
    has_model = settings.endpoint or settings.model.name != ModelSettings().name
    if settings.decompose == "model" or (
        settings.decompose == "auto" and (has_model or not has_steps)
    ):
        return "model"
    require(
        has_steps, f"{settings.problems} has no steps to use: {problems[0].missing_graph_reason}"
    )
    return "steps" if settings.problems else "synthetic"

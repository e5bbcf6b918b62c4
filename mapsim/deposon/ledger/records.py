"""Convert solutions to ledger records."""

from collections.abc import Iterator, Sequence

from mapsim.deposon.ledger.hash_chain import FORMAT_VERSION, Record
from mapsim.deposon.paths.arms import Solution
from mapsim.deposon.paths.graph import Graph
from mapsim.deposon.paths.settings import PathRules, PathSettings


def generate_records(
    solutions: Sequence[Solution], settings: PathSettings, rules: PathRules
) -> Iterator[Record]:
    """Yield the unhashed ledger records: the settings, each problem's records, and the end."""
    yield {
        "kind": "settings",
        "format": FORMAT_VERSION,
        "variant": settings.variant,
        "profile": settings.resolved_profile,
        "detuning": settings.detuning,
        "width": settings.search.width,
        "paths": settings.search.paths,
        "tie_seed": settings.tie_seed,
        "normalize_length": rules.normalize_length,
        "fair_ties": rules.fair_ties,
        "add_strongest": rules.add_strongest,
    }
    for problem_number, solution in enumerate(solutions, start=1):
        yield from _generate_problem_records(problem_number, solution, settings.variant)
    correct_count = sum(solution.choices[settings.variant].correct for solution in solutions)
    yield {"kind": "end", "problems": len(solutions), "correct": correct_count}


def _generate_problem_records(
    problem_number: int, solution: Solution, variant: str
) -> Iterator[Record]:
    problem, choice, graph = solution.problem, solution.choices[variant], solution.problem.graph
    yield {
        "kind": "problem",
        "number": problem_number,
        "question": problem.question,
        "gold": problem.gold,
        "graph": graph and _serialize_graph(graph),
        "notes": graph.flags if graph else [problem.missing_graph_reason],
    }
    for node, state in solution.states.items():
        yield {"kind": "node", "id": node, **state._asdict()}
    for cut in solution.search.cuts:
        yield {"kind": "cut", **cut._asdict()}
    for passage in solution.passages:
        yield {
            "kind": "path",
            "path": passage.path,
            "entries": passage.entries,
            "score": passage.score,
            "fate": passage.fate,
            "passed": passage.passed,
        }
    yield {
        "kind": "winner",
        "path": choice.path,
        "tied": choice.tied_count,
        "answer": choice.answer,
        "correct": choice.correct,
        "dissipated": choice.dissipated or 0.0,
    }


def _serialize_graph(graph: Graph) -> Record:
    keys = ["types", "edges", "start", "goal", "answers", "labels"]
    return {key: getattr(graph, key) for key in keys}

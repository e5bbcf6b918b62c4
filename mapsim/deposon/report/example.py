"""The report section for one problem: its graph, each path's energy, and the pruned branches."""

from collections.abc import Sequence
from functools import partial

import pandas as pd

from mapsim.deposon.paths.arms import Solution
from mapsim.deposon.paths.graph import Graph
from mapsim.deposon.paths.scattering import Passage
from mapsim.deposon.paths.search import CUT_REASONS
from mapsim.deposon.report.graph_figure import draw_graph
from mapsim.deposon.report.paths_figures import draw_energy
from mapsim.deposon.values import format_answer
from mapsim.report.content import Block, Figure, Section, Table

MAX_EDGES, MAX_BARS = 150, 12  # in a figure


def build_example_section(
    solutions: Sequence[Solution], variant: str, problem_number: int | None
) -> Section:
    """Describe problem `problem_number` (1-based), by default the first multi-step problem."""
    problem_number = problem_number or 1 + max(
        range(len(solutions)), key=lambda i: _get_example_priority(solutions[i])
    )
    solution, title = solutions[problem_number - 1], f"Problem {problem_number}, path by path"
    problem, choice = solution.problem, solution.choices[variant]
    question_text = (
        f"{problem.question} (Correct: {format_answer(problem.gold)}. "
        f"Given: {format_answer(choice.answer)}.)"
    )
    if (graph := problem.graph) is None:
        return Section(title, [question_text, f"It has no graph: {problem.missing_graph_reason}"])

    winner = choice.path or ()
    ranked = sorted(solution.passages, key=lambda passage: (passage.path != winner, -passage.score))
    blocks: list[Block] = [question_text]
    if len(graph.edges) <= MAX_EDGES:
        caption = (
            "T is the fraction of incoming energy that a node transmits. As in the paper, an "
            "arrow from a number only adds to a degree; the table of nodes has the true operands."
        )
        draw_graph_figure = partial(draw_graph, graph, solution.states, winner)
        blocks.append(Figure("graph", caption, draw_graph_figure))
    else:
        blocks.append(f"The graph has over {MAX_EDGES} edges, which is too many to draw.")
    if ranked:
        caption = (
            "Where each path's energy went, node by node from the left. With normalize_length, "
            "the score is the weakest inner node's T, so a long path can win with less energy."
        )
        caption += f" These are the best {MAX_BARS} paths." if len(ranked) > MAX_BARS else ""
        draw_energy_figure = partial(draw_energy, graph, ranked[:MAX_BARS], winner)
        paths = pd.DataFrame([_build_path_row(graph, passage) for passage in ranked])
        blocks += [
            Figure("energy", caption, draw_energy_figure),
            Table("paths", "Best first.", paths),
        ]
    return Section(
        title, [*blocks, *_build_cut_tables(solution), _build_node_table(graph, solution)]
    )


def _get_example_priority(solution: Solution) -> int:
    return min(solution.problem.graph.chain_length, 2) if solution.problem.graph else -1


def _build_path_row(graph: Graph, passage: Passage) -> dict[str, object]:
    losses = [entry.reflected + entry.dissipated for entry in passage.entries]
    return {
        "path": " → ".join(passage.path),
        "answer": format_answer(graph.get_answer(passage.path)),
        "score": passage.score,
        "fate": passage.fate,
        **passage.total._asdict(),
        "most_lost_at": passage.path[losses.index(max(losses))],
    }


def _build_cut_tables(solution: Solution) -> list[Table]:
    rows = [
        (" → ".join(path), ", ".join(skipped_nodes), CUT_REASONS[reason])
        for path, reason, skipped_nodes in solution.search.cuts
    ]
    frame = pd.DataFrame(rows, columns=["path", "not_taken", "why"])
    return [Table("cuts", "Pruned branches, which received no energy.", frame)] if rows else []


def _build_node_table(graph: Graph, solution: Solution) -> Table:
    rows = [
        {
            "node": node,
            "type": graph.types[node],
            "label": graph.labels.get(node),
            **state._asdict(),
        }
        for node, state in solution.states.items()
    ]
    return Table("nodes", "Each node's state, and its energy fractions.", pd.DataFrame(rows))

"""Recompute the records that a graph and its settings imply, independently of the scorer.

This module imports nothing from the code that writes the ledger and duplicates its constants, so
that a bug or a forged parameter there fails verification. Do not merge the two.
"""

import hashlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

Record = dict[str, Any]
PROFILE_PARAMETERS = {
    "A": {"trap": (5, 0), "operation": (0.3, 0.2)},
    "B": {"trap": (5, 0), "operation": (0.15, 0.05)},
}
VARIANTS = {
    "unified": lambda coupling, absorption: (coupling, absorption),
    "v1_blocking": lambda coupling, absorption: (coupling, 0),
    "v2_tunneling": lambda coupling, absorption: (min(coupling, 0.5), max(absorption, 2)),
    "high_couple": lambda coupling, absorption: (5 * coupling, 0),
    "high_couple_early": lambda coupling, absorption: (3 * coupling, absorption),
}


def derive_records(problem: Record, settings: Record) -> list[Record]:
    """Return the records that must follow a problem record: nodes, cuts, paths and winner."""
    if (graph := problem["graph"]) is None:
        return [_derive_winner_record([], problem, settings)]
    nodes = {record["id"]: record for record in _derive_node_records(graph, settings)}
    successors: dict[str, list[str]] = {node: [] for node in nodes}
    for source, target, _ in sorted(graph["edges"], key=lambda edge: edge[2], reverse=True):
        successors[source].append(target)
    routes, cuts = _search_paths(graph, successors, settings["width"], settings["paths"])
    if settings["add_strongest"] and {cut["reason"] for cut in cuts} - {"dead_end", "cycle"}:
        best = _find_best_path(graph, successors, nodes, settings["normalize_length"])
        routes += [route for route in best if route not in routes]
    paths = [_derive_path_record([nodes[node] for node in route], settings) for route in routes]
    return [*nodes.values(), *cuts, *paths, _derive_winner_record(paths, problem, settings)]


def _derive_node_records(graph: Record, settings: Record) -> Iterator[Record]:
    degrees = Counter(end for source, target, _ in graph["edges"] for end in (source, target))
    for node, node_type in graph["types"].items():
        coupling, absorption = PROFILE_PARAMETERS[settings["profile"]].get(node_type, (0.05, 0.05))
        coupling, absorption = VARIANTS[settings["variant"]](
            coupling * (1 + 0.02 * degrees[node]), absorption
        )
        detuned_coupling = coupling / (1 + settings["detuning"] * settings["detuning"])
        ratios = {"transmit": 1, "reflect": detuned_coupling, "dissipate": absorption}
        state = {"kind": "node", "id": node, "coupling": coupling, "absorption": absorption}
        yield state | {
            name: ratio / (1 + detuned_coupling + absorption) for name, ratio in ratios.items()
        }


def _search_paths(
    graph: Record, successors: Record, width: int, max_paths: int
) -> tuple[list, list[Record]]:
    """Return the routes that reach the goal, and a cut record for each pruned branch."""
    queue = [[graph["start"]]]
    routes: list[list[str]] = []
    cuts: list[tuple] = []
    visit_counts: Counter[str] = Counter()
    for route in queue:  # The loop appends to the queue.
        if len(routes) < max_paths and route[-1] == graph["goal"]:
            routes.append(route)
        elif len(routes) == max_paths or not successors[route[-1]]:
            cuts.append((route, "stopped" if len(routes) == max_paths else "dead_end", []))
        else:
            within_width = successors[route[-1]][:width]
            beyond_width = successors[route[-1]][width:]
            cyclic = [node for node in within_width if node in route]
            saturated = [
                node
                for node in within_width
                if node not in cyclic and visit_counts[node] == max_paths
            ]
            expanded = [node for node in within_width if node not in cyclic + saturated]
            visit_counts.update(expanded)
            queue.extend([*route, node] for node in expanded)
            skipped_by_reason = [("cycle", cyclic), ("crowded", saturated), ("width", beyond_width)]
            cuts += [(route, reason, skipped) for reason, skipped in skipped_by_reason if skipped]
    cut_records = [
        {"kind": "cut", "path": route, "reason": reason, "refused": skipped}
        for route, reason, skipped in cuts
    ]
    return routes, cut_records


def _find_best_path(
    graph: Record, successors: Record, nodes: Record, normalize_length: bool
) -> list[list[str]]:
    """Return a list of the best-scoring route, or an empty list if the goal is unreachable."""
    best = {graph["start"]: (-1.0, [graph["start"]])}
    frontier = {graph["start"]}
    while frontier and graph["goal"] not in best:
        frontier.remove(current := min(frontier, key=best.__getitem__))
        cost, route = best[current]
        for node in set(successors[current]) - set(best):
            transmit = nodes[node]["transmit"]
            next_cost = -min(-cost, transmit) if normalize_length else cost * transmit
            best[node] = next_cost, [*route, node]
            frontier.add(node)
    return [best[graph["goal"]][1]] if graph["goal"] in best else []


def _derive_path_record(nodes: list[Record], settings: Record) -> Record:
    energy, entries = 1.0, []
    for node in nodes:
        entries.append([energy * node[key] for key in ("reflect", "dissipate", "transmit")])
        energy = entries[-1][2]
    min_transmit = min((node["transmit"] for node in nodes[1:-1]), default=1.0)
    score = min_transmit if settings["normalize_length"] else energy
    blocked = max(node["reflect"] for node in nodes) > 0.7
    tunneling = max(node["dissipate"] for node in nodes) > 0.5
    fate = "blocked" if blocked else "tunneling" if tunneling else "transmitted"
    record = {"kind": "path", "path": [node["id"] for node in nodes], "entries": entries}
    return record | {"score": score, "fate": fate, "passed": score > 0.1}


def _derive_winner_record(paths: list[Record], problem: Record, settings: Record) -> Record:
    def compute_tie_break_key(route: list[str]) -> str:
        key_parts = [str(settings["tie_seed"]), problem["question"], *route]
        return hashlib.sha256("\n".join(key_parts).encode()).hexdigest()

    best_score = max((path["score"] for path in paths), default=0)
    tied = [path["path"] for path in paths if path["score"] >= best_score * (1 - 1e-9)]
    route = next(
        iter(sorted(tied, key=compute_tie_break_key) if settings["fair_ties"] else tied), None
    )
    answers, gold = problem["graph"]["answers"] if route else {}, problem["gold"]
    answer = next((answers[node] for node in route or [] if node in answers), None)
    comparable = answer is not None and (type(answer) is bool) == (type(gold) is bool)
    return {
        "kind": "winner",
        "path": route,
        "tied": len(tied),
        "answer": answer,
        "correct": comparable and abs(answer - gold) < 0.01,
        "dissipated": sum(entry[1] for path in paths for entry in path["entries"]),
    }

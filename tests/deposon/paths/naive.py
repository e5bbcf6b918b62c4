"""A slow, direct reference implementation of the paper's search and scoring."""

import random

KEYWORDS = ("trap", "dead", "end", "impossible", "guess", "wrong")


def search_paths(graph, width=8, max_paths=30, equal_weights=False):
    queue, paths = [(graph.start,)], []
    while queue and len(paths) < max_paths:
        path = queue.pop(0)
        if path[-1] == graph.goal:
            paths.append(path)
            continue
        edges = [edge for edge in graph.edges if edge.source == path[-1]]
        edges.sort(key=lambda edge: 0 if equal_weights else -edge.weight)
        queue += [(*path, edge.target) for edge in edges[:width] if edge.target not in path]
    return paths


def compute_node_state(graph, node, node_type, variant, profile):
    operation = {"A": (0.3, 0.2), "B": (0.15, 0.05)}[profile]
    coupling, absorption = {"trap": (5, 0), "operation": operation}.get(node_type, (0.05, 0.05))
    coupling *= 1 + 0.02 * sum(
        (edge.source == node) + (edge.target == node) for edge in graph.edges
    )
    if variant == "v1_blocking":
        return coupling, 0
    if variant == "v2_tunneling":
        return min(coupling, 0.5), max(absorption, 2)
    if variant == "high_couple":
        return 5 * coupling, 0
    if variant == "high_couple_early":
        return 3 * coupling, absorption
    return (0.05, 0.05) if variant == "uniform" else (coupling, absorption)


def select_path(graph, types, variant, profile, equal_weights=False):
    """Return the winning path, and the energy dissipated on all paths."""
    states = {
        node: compute_node_state(graph, node, node_type, variant, profile)
        for node, node_type in types.items()
    }
    scores, dissipated = {}, 0
    for path in search_paths(graph, equal_weights=equal_weights):
        energy = 1
        for coupling, absorption in map(states.get, path):
            dissipated += energy * absorption / (1 + coupling + absorption)
            energy /= 1 + coupling + absorption
        scores[path] = energy
    best = max(scores.values())
    return next(path for path in scores if scores[path] > best * (1 - 1e-9)), dissipated


def evaluate_arms(problem, profile):
    """Return each arm's winning path and dissipated energy."""
    graph = problem.graph
    variants = ["v1_blocking", "v2_tunneling", "high_couple", "high_couple_early", "uniform"]
    results = {
        name: select_path(graph, graph.types, name, profile) for name in ["unified", *variants]
    }
    masked_types = {
        node: node_type.replace("trap", "operation") for node, node_type in graph.types.items()
    }
    results["unlabelled"] = select_path(graph, masked_types, "unified", profile)
    for seed in range(42, 47):
        nodes = [node for node in graph.types if node != graph.goal]
        node_types = [graph.types[node] for node in nodes]
        random.Random(f"{seed} {problem.question}").shuffle(node_types)
        shuffled_types = {**graph.types, **dict(zip(nodes, node_types, strict=True))}
        results[f"shuffle_{seed}"] = select_path(graph, shuffled_types, "unified", profile)
    results["equal_weights"] = select_path(
        graph, graph.types, "unified", profile, equal_weights=True
    )
    results["equal_weights_no_deposon"] = search_paths(graph, equal_weights=True)[0], None
    paths = search_paths(graph)
    keyword_free = [
        path
        for path in paths
        if not any(keyword in node.lower() for node in path for keyword in KEYWORDS)
    ]
    return results | {
        "no_deposon": (paths[0], None),
        "keyword_filter": ((keyword_free or paths)[0], None),
    }

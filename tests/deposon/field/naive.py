"""A direct reference implementation of the field: one matrix inverse per step and task."""

from itertools import pairwise

import numpy as np


def compute_potential(weights, source, target, dissipation=0.1):
    """Return Φ, its gradient (nodes, nodes) and the flow (nodes, nodes)."""
    transmitted = weights / (1 + dissipation * weights)
    # Transposed, or pivoting leaves 1e-17 for 0, which the amplitude's floor magnifies to 1e-5.
    walk_sums = np.linalg.inv(np.eye(len(weights)) - transmitted.T).T
    amplitude = max(walk_sums[source, target], 1e-12)
    flow = (
        np.outer(walk_sums[source], walk_sums[:, target])
        / amplitude
        / (1 + dissipation * weights) ** 2
    )
    flow[weights <= 1e-12] = 0
    return np.log(amplitude) - 0.01 * (weights**2).sum(), flow - 0.02 * weights, flow


def make_row_potential(graph, node):
    """Return a function from the node's weights (nodes - 1,) to Φ and its gradient."""
    weights, is_candidate = graph.compute_weights(), np.arange(graph.size) != node

    def evaluate(row):
        weights[node, is_candidate] = row
        phi, gradient, _ = compute_potential(weights, graph.source, graph.target)
        return phi, gradient[node, is_candidate]

    return evaluate


def anneal_row(graph, node, row=None, steps=50):
    """Return the row and Φ at the start and after each step, as two lists."""
    evaluate = make_row_potential(graph, node)
    row = np.full(graph.size - 1, 1 / (graph.size - 1)) if row is None else row
    rows, potentials = [], []
    for _ in range(steps + 1):
        phi, gradient = evaluate(row)
        rows.append(row)
        potentials.append(phi)
        row = row * np.exp(0.1 * row * gradient)
        row /= row.sum()
    return rows, potentials


def compute_fair_hit(scores, true_index, top_k=3):
    span = max(scores) - min(scores)
    if span <= 1e-11 * scores[true_index]:
        return min(1, top_k / len(scores))
    margin = max(1e-9 * span, 1e-14 * scores[true_index])
    better = sum(score > scores[true_index] + margin for score in scores)
    tied = sum(abs(score - scores[true_index]) <= margin for score in scores)
    return min(1, max(0, (top_k - better) / tied))


def compute_field_hits(graph):
    return [compute_fair_hit(anneal_row(graph, u)[0][-1], v - (v > u)) for u, v in graph.named]


def compute_best_response(evaluate, row):
    step_size, (phi, gradient) = 0.5, evaluate(row)
    for _ in range(1000):
        proposed_row = row * np.exp(np.clip(step_size * gradient, -50, 50))
        proposed_row /= proposed_row.sum()
        new_phi, new_gradient = evaluate(proposed_row)
        if new_phi < phi - 1e-15:
            step_size /= 2
            if step_size < 1e-12:
                break
            continue
        change = np.abs(proposed_row - row).max()
        row, phi, gradient, step_size = (
            proposed_row,
            new_phi,
            new_gradient,
            min(0.5, 1.2 * step_size),
        )
        if change < 1e-10:
            break
    return row


def compute_best_response_distance(graphs):
    """P1a: return the largest distance between a step and the best response, over 20 steps."""
    largest = 0
    for graph in graphs:
        for node in range(graph.size):
            rows, evaluate = anneal_row(graph, node, steps=20)[0], make_row_potential(graph, node)
            for before, after in pairwise(rows):
                largest = max(
                    largest, np.abs(after - compute_best_response(evaluate, before)).max()
                )
    return largest


def compute_gradient_residual(weights, source, target):
    flow = compute_potential(weights, source, target)[2]
    edges = np.argwhere(weights > 1e-12)
    incidence = np.eye(len(weights))[edges[:, 0]] - np.eye(len(weights))[edges[:, 1]]
    values = flow[weights > 1e-12]
    fitted = incidence @ np.linalg.lstsq(incidence, values)[0]
    return np.linalg.norm(values - fitted) / np.linalg.norm(values)

import hypothesis
import networkx as nx
import numpy as np
import pytest

from mapsim.deposon.field.annealing import anneal_rows
from mapsim.deposon.field.potential import compute_flow, concatenate_tasks, mask_each_row
from mapsim.deposon.field.settings import FieldOptions
from mapsim.deposon.field.synthetic import generate_synthetic_graphs
from tests.deposon.field import naive
from tests.deposon.field.graphs import digraphs

OPTIONS = FieldOptions()


@hypothesis.given(digraphs())
def test_rank_one_update_matches_full_inverse(graph):
    tasks = mask_each_row(graph, OPTIONS)
    rows = tasks.sample_dirichlet_rows(range(graph.size))
    potentials, gradients = tasks.evaluate(rows)
    for node, is_candidate in enumerate(tasks.candidates):
        phi, gradient = naive.make_row_potential(graph, node)(rows[node, is_candidate])
        assert potentials[node] == pytest.approx(phi, abs=1e-10)
        assert gradients[node, is_candidate] == pytest.approx(gradient, abs=1e-10)


@hypothesis.given(digraphs())
def test_gradient_matches_finite_difference(graph):
    tasks = mask_each_row(graph, OPTIONS)
    rows = tasks.make_uniform_rows()
    perturbation = 1e-6 * tasks.sample_dirichlet_rows(range(graph.size))
    finite_difference = (
        tasks.evaluate(rows + perturbation)[0] - tasks.evaluate(rows - perturbation)[0]
    ) / 2
    assert (tasks.evaluate(rows)[1] * perturbation).sum(axis=1) == pytest.approx(
        finite_difference, abs=1e-11
    )


@hypothesis.given(digraphs())
def test_batched_annealing_matches_naive_loop(graph):
    tasks = mask_each_row(graph, OPTIONS)
    annealed = anneal_rows(tasks, tasks.make_uniform_rows(), OPTIONS)
    for node, is_candidate in enumerate(tasks.candidates):
        rows, trace = naive.anneal_row(graph, node)
        assert annealed.scores[node] == pytest.approx(np.insert(rows[-1], node, 0), abs=1e-12)
        assert annealed.potential[node] == pytest.approx(trace, abs=1e-10)
        assert annealed.scores[node, is_candidate].sum() == pytest.approx(1)


@hypothesis.given(digraphs(), digraphs())
def test_padding_does_not_change_potential(first_graph, second_graph):
    parts = [mask_each_row(first_graph, OPTIONS), mask_each_row(second_graph, OPTIONS)]
    batch = concatenate_tasks(parts)
    separate_potentials = np.vstack(
        [anneal_rows(part, part.make_uniform_rows(), OPTIONS).potential for part in parts]
    )
    assert anneal_rows(batch, batch.make_uniform_rows(), OPTIONS).potential == pytest.approx(
        separate_potentials, abs=1e-12
    )


@hypothesis.given(digraphs())
def test_unreachable_parent_has_only_smoothing_gradient(graph):
    tasks = mask_each_row(graph, OPTIONS)
    unreachable_tasks = tasks[
        [not nx.has_path(graph.to_networkx(), graph.source, node) for node in range(graph.size)]
    ]
    rows = unreachable_tasks.make_uniform_rows()
    assert (unreachable_tasks.evaluate(rows)[1] == -0.02 * rows).all()


def test_unreachable_target_has_exactly_zero_flow():
    chain = generate_synthetic_graphs()[0]
    weights = chain.compute_weights()
    assert compute_flow(weights, chain.endpoints, 0.1)[weights > 0] == pytest.approx(1 / 1.1)
    weights[5, 6] = 0
    assert not compute_flow(weights, chain.endpoints, 0.1).any()

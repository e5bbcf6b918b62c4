"""The scattering model: each node transmits, reflects or dissipates the incoming energy."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from mapsim.deposon.paths.graph import Graph, NodePath

# (coupling, absorption) by node type. Operations have one pair per profile.
TRAP_PARAMETERS, DEFAULT_PARAMETERS = (5.0, 0.0), (0.05, 0.05)
OPERATION_PARAMETERS = {"A": (0.3, 0.2), "B": (0.15, 0.05)}
BLOCKED_THRESHOLD, TUNNELING_THRESHOLD, PASS_THRESHOLD = 0.7, 0.5, 0.1


class ScatteringConfig(NamedTuple):
    """The settings that, with a node's type and degree, determine its state."""

    variant: str
    profile: str
    detuning: float


class NodeState(NamedTuple):
    """A node's scattering parameters. The field names are ledger keys and nodes.csv columns.

    `transmit`, `reflect` and `dissipate` are fractions of the incoming energy, and sum to 1.
    """

    coupling: float
    absorption: float
    transmit: float
    reflect: float
    dissipate: float


class EnergySplit(NamedTuple):
    """Energy at one node, as fractions of the path's input. The field names are CSV columns."""

    reflected: float
    dissipated: float
    transmitted: float


@dataclass(frozen=True)
class Passage:
    """The result of propagating one unit of energy along `path`, with one entry per node."""

    path: NodePath
    entries: tuple[EnergySplit, ...]
    score: float
    fate: str
    """"blocked", "tunneling" or "transmitted"."""

    @property
    def passed(self) -> bool:
        return self.score > PASS_THRESHOLD

    @property
    def total(self) -> EnergySplit:
        """The energy reflected and dissipated over all nodes, and that left after the last."""
        reflected, dissipated, transmitted = zip(*self.entries, strict=True)
        return EnergySplit(math.fsum(reflected), math.fsum(dissipated), transmitted[-1])


@lru_cache(maxsize=4096)
def compute_node_state(node_type: str, degree: int, config: ScatteringConfig) -> NodeState:
    coupling, absorption = {
        "trap": TRAP_PARAMETERS,
        "operation": OPERATION_PARAMETERS[config.profile],
    }.get(node_type, DEFAULT_PARAMETERS)
    coupling *= 1 + 0.02 * degree
    coupling, absorption = {
        "unified": (coupling, absorption),
        "v1_blocking": (coupling, 0.0),
        "v2_tunneling": (min(coupling, 0.5), max(absorption, 2.0)),
        "high_couple": (5 * coupling, 0.0),
        "high_couple_early": (3 * coupling, absorption),
        "uniform": DEFAULT_PARAMETERS,
    }[config.variant]
    detuned_coupling = coupling / (1 + config.detuning * config.detuning)
    total = 1 + detuned_coupling + absorption
    return NodeState(coupling, absorption, 1 / total, detuned_coupling / total, absorption / total)


def compute_node_states(
    graph: Graph, config: ScatteringConfig, types: Mapping[str, str] | None = None
) -> dict[str, NodeState]:
    """Return each node's state, by id. `types`, if not None, overrides the graph's node types."""
    degrees = graph.degrees
    return {
        node: compute_node_state(node_type, degrees[node], config)
        for node, node_type in (types or graph.types).items()
    }


def score_path(path: NodePath, states: Mapping[str, NodeState], normalize_length: bool) -> float:
    """Return the product of `transmit` along `path`, or its minimum if `normalize_length`.

    The product penalizes a long true chain, and a mean would let neutral steps dilute a trap. The
    minimum excludes the start and the goal: they are on every path, and could mask the inner nodes.
    """
    if normalize_length:
        return min([states[node].transmit for node in path[1:-1]], default=1.0)
    return math.prod([states[node].transmit for node in path])


def propagate_energy(
    path: NodePath, states: Mapping[str, NodeState], normalize_length: bool
) -> Passage:
    """Propagate one unit of energy along `path`, and record its split at each node."""
    path_states, entries, energy = [states[node] for node in path], [], 1.0
    for _, _, transmit, reflect, dissipate in path_states:
        entries.append(EnergySplit(energy * reflect, energy * dissipate, energy * transmit))
        energy *= transmit
    if any(state.reflect > BLOCKED_THRESHOLD for state in path_states):
        fate = "blocked"
    else:
        fate = (
            "tunneling"
            if any(state.dissipate > TUNNELING_THRESHOLD for state in path_states)
            else "transmitted"
        )
    return Passage(path, tuple(entries), score_path(path, states, normalize_length), fate)


def compute_dissipation(path: NodePath, states: Mapping[str, NodeState]) -> float:
    """Return the total dissipated energy of `propagate_energy`, without building its entries."""
    energy, dissipated = 1.0, 0.0
    for node in path:
        state = states[node]
        dissipated += energy * state.dissipate
        energy *= state.transmit
    return dissipated

"""Order the contexts that receive negative examples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mapsim.panel.contexts import Context


@dataclass(frozen=True)
class ContextGroup:
    contexts: Sequence[Context]
    rows_per_round: int
    """The number of rows that the group receives per round."""
    pass_count: int = 1
    """The number of passes over `contexts`."""


def interleave_contexts(
    groups: Sequence[ContextGroup], leak_rates: Mapping[str, float]
) -> list[Context]:
    """Merge the groups by weighted round-robin, so that any budget covers all of them.

    Args:
        groups: The candidate contexts.
        leak_rates: The rate by context name. Each group is sorted by descending rate.
    """
    schedule = []
    for group in groups:
        ordered = sorted(group.contexts, key=lambda context: -leak_rates.get(context.name, 0))
        schedule += [
            (index / group.rows_per_round, c) for index, c in enumerate(ordered * group.pass_count)
        ]
    return [context for _, context in sorted(schedule, key=lambda entry: entry[0])]

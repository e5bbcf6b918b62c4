"""Test whether map similarity between text corpora predicts transfer between behaviors.

A *corpus* holds a behavior's training examples, or an evaluation's examples. results.json lists the
corpora under `units`. A *cell* is one (behavior, evaluation) pair. `mapsim.leakage.maps` defines
maps.
"""

ROLES = ("behavior", "evaluation")
CorpusKey = tuple[str, str]
"""A corpus's (role, name). A behavior and an evaluation can have the same name."""

"""Synthetic hidden states, outcomes and corpora with a known structure."""

import json

import numpy as np
import pandas as pd

from mapsim.leakage.behaviors.outcomes import Outcomes

HIDDEN_SIZE, FAMILY_SIZE = 12, 2


def to_labeled_frame(matrix):
    row_count, column_count = matrix.shape
    return pd.DataFrame(
        matrix, [f"b{i:02}" for i in range(row_count)], [f"e{j}" for j in range(column_count)]
    )


def make_outcomes(change, family_size=FAMILY_SIZE):
    frame = to_labeled_frame(change)
    return Outcomes(frame, {name: f"f{i // family_size}" for i, name in enumerate(frame.index)})


def make_synthetic_states(sizes, seed=0):
    """Return (x, y) of each corpus, and the cosine similarities of the corpora's true maps.

    Each true map mixes the same two matrices at a random angle. All corpora have the same input
    distribution, so only the maps distinguish them.
    """
    rng = np.random.default_rng(seed)
    first, second = rng.normal(size=(2, HIDDEN_SIZE, HIDDEN_SIZE)) / np.sqrt(HIDDEN_SIZE)
    angles, states = rng.uniform(0, 2 * np.pi, len(sizes)), []
    for row_count, angle in zip(sizes, angles, strict=True):
        x, noise = rng.normal(size=(2, row_count, HIDDEN_SIZE))
        y = x @ (np.cos(angle) * first + np.sin(angle) * second) + 0.3 * noise
        states.append(((x + 50).astype("float32"), (y - 20).astype("float32")))
    return states, np.cos(angles[:, None] - angles)


def write_corpus(path, pairs):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = [json.dumps({"prompt": prompt, "completion": answer}) for prompt, answer in pairs]
    path.write_text("\n".join(lines) + "\n")


def make_question_pairs(topic, count):
    return [(f"What is {topic} {n}?", f"It is {topic} number {n * 7}.") for n in range(count)]

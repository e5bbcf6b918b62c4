"""Simulate the verdict's false positive rate and power. Run it with `python -m`."""

import numpy as np
import pandas as pd

from mapsim.leakage.battery.settings import Inference
from mapsim.leakage.behaviors.scoring import score_transfer
from mapsim.stats.correlation import correlate_draws
from tests.leakage.behaviors.synthetic import make_outcomes, to_labeled_frame

SCENARIOS = ("noise", "behavior effects", "family patterns", "signal")
EVALUATION_COUNT = 8
INFERENCE = Inference(bootstrap_draws=200, permutation_draws=199)


def simulate_rates(scenario, family_count, family_size, run_count=300, inference=INFERENCE):
    rng, draw_count, rejections = np.random.default_rng(0), inference.permutation_draws, []
    for _ in range(run_count):
        samples = rng.normal(size=(2, family_count * family_size, EVALUATION_COUNT))
        if scenario == "behavior effects":
            samples += 2 * rng.normal(size=(2, family_count * family_size, 1))
        if scenario == "family patterns":
            samples += 2 * rng.normal(size=(2, family_count, EVALUATION_COUNT)).repeat(
                family_size, axis=1
            )
        if scenario == "signal":
            samples[1] = 0.5 * samples[0] + np.sqrt(0.75) * samples[1]
        x, change = samples
        score = score_transfer(
            to_labeled_frame(x), make_outcomes(change, family_size), inference=inference
        )

        z = np.tile(score.cells["z"].to_numpy().reshape(family_count, -1), (draw_count, 1))
        by_column = rng.permuted(np.tile(x, (draw_count, 1, 1)), axis=1).reshape(z.shape)
        null = correlate_draws(by_column, z, np.ones(z.shape), "weighted_tau")
        hits = np.sum(null.reshape(draw_count, family_count).mean(axis=1) >= score.tau)
        rejections.append(
            (score.verdict.label == "pass", score.p < 0.05, (hits + 1) / (draw_count + 1) < 0.05)
        )
    return pd.DataFrame(rejections, columns=["pass", "p", "p, column by column"]).mean()


if __name__ == "__main__":
    cases = [(scenario, *shape) for shape in [(5, 3), (10, 2)] for scenario in SCENARIOS]
    print(pd.DataFrame({case: simulate_rates(*case) for case in cases}).T.round(3))

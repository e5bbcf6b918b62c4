import numpy as np
import pandas as pd
import pytest

from mapsim.leakage.battery.run import run_battery
from mapsim.leakage.battery.settings import BatterySettings, Inference

NAMES = ["<script>", "=1+1", "$x_$", "pirate", *(f"c{index:02}" for index in range(40))]


@pytest.fixture(scope="session")
def make_table():
    def make(sources=6, targets=9, seed=0):
        """A grid that `directional` predicts well at layer 2, and not at layer 1."""
        pairs = [(source, target) for source in NAMES[:sources] for target in NAMES[:targets]]
        signal, *noise = np.random.default_rng(seed).normal(size=(6, len(pairs)))
        return pd.DataFrame(pairs, columns=["source", "target"]).assign(
            logprob=signal + 0.3 * noise[0],
            margin=signal + noise[1],
            cosine=signal + 0.9 * noise[2],
            js=noise[3] - signal,
            directional_L1=noise[4],
            directional_L2=signal,
        )

    return make


@pytest.fixture(scope="session")
def make_result(make_table):
    def make(table=None, reliability=None, **settings):
        inference = Inference(bootstrap_draws=50, permutation_draws=200)
        return run_battery(
            make_table() if table is None else table,
            BatterySettings(**{"layer": 2, "inference": inference, **settings}),
            predictor_reliability=reliability,
            grid_reliability=reliability,
        )

    return make


@pytest.fixture(scope="session")
def blocks():
    """The figures and tables of a report, by name."""
    return lambda report: {
        block.name: block
        for section in report.sections
        for block in section.blocks
        if not isinstance(block, str)
    }

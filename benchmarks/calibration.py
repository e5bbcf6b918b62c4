"""How often the battery's tests reject and its intervals cover, on grids whose truth is known.

    python -m benchmarks.calibration [--runs 2000]

Predictor and outcome are each a source effect, a target effect, a pair term and noise. The source
effects are strong and always shared, as in measured grids. A pair term is the closeness of two
contexts in a random latent space, so it is symmetric, not independent between cells, and largest
in the self-cells.
"""

import argparse
from dataclasses import dataclass, replace

import numpy as np

from mapsim.leakage.battery.inference import CorrelationEstimator
from mapsim.leakage.battery.results import Grid
from mapsim.leakage.battery.settings import Inference
from mapsim.stats.regression import compute_interaction_residuals

SIGNIFICANCE_LEVEL = 0.05
# With 199 draws, p ≤ 0.05 is an exact 5% test. More draws would add a little power.
INFERENCE = Inference(bootstrap_draws=500, permutation_draws=199)
PUBLISHED = replace(Inference.published(), permutation_draws=INFERENCE.permutation_draws)
SOURCE_SD, TARGET_SD, NOISE_SD = 2.0, 0.7, 0.5
LATENT_DIMENSIONS = 4
PAIR_SIGNAL = 0.5


@dataclass(frozen=True)
class GridShape:
    """A grid's size and its fraction of missing cells. The first contexts are on both axes."""

    sources: int
    targets: int
    missing: float = 0.0

    def __str__(self) -> str:
        gaps = f", {self.missing:.0%} missing" if self.missing else ""
        return f"{self.sources} × {self.targets}{gaps}"

    def make_estimator(self, inference: Inference = INFERENCE) -> CorrelationEstimator:
        names = tuple(f"c{index:03}" for index in range(max(self.sources, self.targets)))
        is_self = np.eye(self.sources, self.targets, dtype=bool)
        grid = Grid(names[: self.sources], names[: self.targets], {}, is_self)
        return CorrelationEstimator(grid, "spearman", inference)


SHAPES = (
    GridShape(4, 8),
    GridShape(8, 8),
    GridShape(8, 12),
    GridShape(12, 12),
    GridShape(20, 12),
    GridShape(16, 26),
    GridShape(8, 12, missing=0.15),
    GridShape(8, 12, missing=0.4),
)


def simulate(
    rng: np.random.Generator,
    shape: GridShape,
    *,
    pair_signal: float = 0,
    shared_targets: bool = False,
    symmetric: bool = True,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A predictor, an outcome and a covariate, each (sources, targets).

    Args:
        rng: The source of randomness.
        shape: Of the grid. Missing cells are missing from all three.
        pair_signal: The correlation between the pair terms of predictor and outcome.
        shared_targets: Whether the two share their target effects as well.
        symmetric: Whether the outcome's own pair term is a closeness, or independent by cell.
    """
    size = (shape.sources, shape.targets)

    def sample_similarity() -> np.ndarray:
        embeddings = rng.normal(size=(max(size), LATENT_DIMENSIONS))
        distance = ((embeddings[: size[0], None] - embeddings[None, : size[1]]) ** 2).sum(axis=-1)
        return -distance / np.sqrt(8 * LATENT_DIMENSIONS)  # variance 1

    source = rng.normal(0, SOURCE_SD, (size[0], 1))
    x_target, y_target = rng.normal(0, TARGET_SD, (2, size[1]))
    x_pair = sample_similarity()
    independent_pair = sample_similarity() if symmetric else rng.normal(size=size)
    y_pair = pair_signal * x_pair + np.sqrt(1 - pair_signal**2) * independent_pair
    x = source + x_target + x_pair
    y = source + (x_target if shared_targets else y_target) + y_pair
    covariate = source / 2 + x_pair / 2 + sample_similarity()
    gaps = np.where(rng.random(size) < shape.missing, np.nan, 0)
    x, y, covariate = np.array([x, y, covariate]) + rng.normal(0, NOISE_SD, (3, *size)) + gaps
    return x, y, covariate


def compute_pair_residuals(
    estimator: CorrelationEstimator, x: np.ndarray, y: np.ndarray
) -> list[np.ndarray]:
    return [compute_interaction_residuals(matrix) for matrix in estimator.mask_unshared_cells(x, y)]


def run_null_trial(rng: np.random.Generator, shape: GridShape) -> dict[str, bool]:
    """Return whether each test rejects, on one sample for which its null is true."""
    estimator = shape.make_estimator()
    published = shape.make_estimator(PUBLISHED)
    x, y, _ = simulate(rng, shape, symmetric=False)
    # When both sides are symmetric, a chance agreement at (a, b) is repeated at (b, a). No shuffle
    # of columns repeats it, so the labels are not quite exchangeable although there is no signal.
    both_symmetric = simulate(rng, shape)[:2]
    # The interaction must also ignore shared target effects, which the other test counts as signal.
    pairs = compute_pair_residuals(estimator, *simulate(rng, shape, shared_targets=True)[:2])
    return {
        "Permutation": estimator.compute_target_null(x, y, 1).p <= SIGNIFICANCE_LEVEL,
        "Permutation, both symmetric": estimator.compute_target_null(*both_symmetric, 1).p
        <= SIGNIFICANCE_LEVEL,
        "Interaction": estimator.compute_relabeling_null(*pairs, 1).p <= SIGNIFICANCE_LEVEL,
        "Published permutation": published.compute_target_null(x, y, 1).p <= SIGNIFICANCE_LEVEL,
    }


def run_signal_trial(
    rng: np.random.Generator, shape: GridShape, true_values: np.ndarray
) -> dict[str, bool]:
    """Return whether each test rejects and each interval covers, on one sample with a signal."""
    estimator = shape.make_estimator()
    x, y, covariate = simulate(rng, shape, pair_signal=PAIR_SIGNAL)
    pairs = compute_pair_residuals(estimator, x, y)
    estimates = (
        estimator.estimate(x, y),
        estimator.estimate(x, y, [covariate]),
        estimator.estimate(*pairs),
    )
    return {
        "Power, permutation": estimator.compute_target_null(x, y, 1).p <= SIGNIFICANCE_LEVEL,
        "Power, interaction": estimator.compute_relabeling_null(*pairs, 1).p <= SIGNIFICANCE_LEVEL,
        **{
            f"Coverage, {name}": estimate.ci[0] <= value <= estimate.ci[1]
            for name, estimate, value in zip(
                ("raw", "partial", "interaction"), estimates, true_values, strict=True
            )
        },
    }


def estimate_population_values(rng: np.random.Generator, grid_count: int = 100) -> np.ndarray:
    """Estimate the population's raw, partial and interaction correlations from large grids."""
    shape = GridShape(150, 150)
    estimator = shape.make_estimator()
    values = []
    for _ in range(grid_count):
        x, y, covariate = simulate(rng, shape, pair_signal=PAIR_SIGNAL)
        pairs = [
            matrix - matrix.mean(axis=0) - matrix.mean(axis=1, keepdims=True) + matrix.mean()
            for matrix in (x, y)
        ]
        values.append(
            [
                estimator.correlate(x, y),
                estimator.correlate(x, y, [covariate]),
                estimator.correlate(*pairs),
            ]
        )
    return np.mean(values, axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=2_000, help="for each grid shape")
    run_count = parser.parse_args().runs

    true_values = estimate_population_values(np.random.default_rng(0))
    print(
        "With the pair signal: raw {:.3f}, partial {:.3f}, interaction {:.3f}\n".format(
            *true_values
        )
    )
    for seed, shape in enumerate(SHAPES, start=1):
        rng = np.random.default_rng(seed)
        rows = [
            run_null_trial(rng, shape) | run_signal_trial(rng, shape, true_values)
            for _ in range(run_count)
        ]
        if shape == SHAPES[0]:
            print(f"| Grid | {' | '.join(rows[0])} |\n|---{'|---' * len(rows[0])}|")
        rates = (f"{np.mean([row[name] for row in rows]):.1%}" for name in rows[0])
        print(f"| {shape} | {' | '.join(rates)} |", flush=True)


if __name__ == "__main__":
    main()

"""The `selection.*` settings of stage=corpus."""

from dataclasses import dataclass

from mapsim.errors import require


@dataclass
class Selection:
    adjectives: int = 5
    """The number of adjectives that two nouns must share. The most frequent are scored."""
    both_orders: bool = False
    """Score both noun orders. If false, the alphabetically earlier noun comes first."""
    sample: int | None = None
    """The number of random pairs to score. A larger sample reuses a smaller one's full shards."""
    similar: float = 0.01
    """The fraction of pairs in the subset with the most similar nouns."""
    draws: int = 1000
    """The number of bootstrap resamples."""
    seed: int = 0
    """The seed of the sample and of the bootstrap."""

    def __post_init__(self) -> None:
        require(
            3 <= self.adjectives <= 10,
            f"selection.adjectives must be from 3 to 10, got {self.adjectives}.",
        )
        require(
            self.sample is None or self.sample > 0,
            f"selection.sample must be positive, got {self.sample}.",
        )
        require(
            0 < self.similar <= 1,
            f"selection.similar must be in (0, 1], got {self.similar}.",
        )
        require(
            1 <= self.draws <= 10_000,
            f"selection.draws must be from 1 to 10,000, got {self.draws}.",
        )
        require(self.seed >= 0, f"selection.seed must be 0 or more, got {self.seed}.")

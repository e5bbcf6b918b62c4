"""Recipe values in the forms that trainers' configs use."""

import json

import pytest

from mapsim.errors import MapsimError
from mapsim.lm.settings import TrainingConfig
from mapsim.lm.training.schedule import compute_learning_rates


def test_float_epochs_and_all_linear_keep_the_cache_key():
    config = TrainingConfig(epochs=3.0, target_modules="all-linear")
    expected = TrainingConfig(epochs=3)
    assert json.dumps(config.cache_key_inputs) == json.dumps(expected.cache_key_inputs)


def test_fractional_epochs_round_up_and_warmup_counts_steps():
    config = TrainingConfig(learning_rate=1, epochs=1.5, batch=2, warmup=2)
    assert compute_learning_rates(5, config).tolist() == [0, 0.5, 1, 1, 1]


@pytest.mark.parametrize(
    ("key", "value"), [("warmup", 1.5), ("epochs", float("inf")), ("target_modules", 3)]
)
def test_invalid_value_raises(key, value):
    with pytest.raises(MapsimError, match=f"recipe.{key}.*{value}"):
        TrainingConfig(**{key: value})

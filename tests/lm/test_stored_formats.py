"""The stored keys of `mapsim.lm`'s dataclasses, which must survive a rename of their fields."""

from dataclasses import fields

from mapsim.lm.handle import ModelMetadata
from mapsim.lm.masked_handle import Lexicon
from mapsim.lm.settings import TrainingConfig


def test_model_metadata_uses_stored_keys():
    metadata = ModelMetadata(24, 512, [3, 9], 3, [1, 3])
    stored = {"depth": 24, "max_positions": 512, "ending": [3, 9], "end_of_turn": 3}
    stored["stops"] = [1, 3]
    assert metadata.to_dict() == stored
    assert ModelMetadata.from_dict(stored) == metadata


def test_lexicon_uses_stored_keys():
    lexicon = Lexicon([101, 7], [102], 103, {" cat": [8]})
    stored = {"opening": [101, 7], "closing": [102], "mask": 103, "pieces": {" cat": [8]}}
    assert lexicon.to_dict() == stored
    assert Lexicon.from_dict(stored) == lexicon


def test_recipe_cache_key_inputs_omit_disabled_options():
    assert TrainingConfig().cache_key_inputs == {
        "rank": 32,
        "alpha": 64.0,
        "rank_stabilized": False,
        "learning_rate": 8e-5,
        "schedule": "constant",
        "warmup": 0.0,
        "epochs": 5,
        "batch": 8,
        "clip": 1.0,
        "seed": 42,
    }


def test_recipe_cache_key_inputs_include_every_field():
    recipe = TrainingConfig(max_steps=3, target_modules=["q_proj"], dropout=0.1, weight_decay=0.2)
    assert recipe.cache_key_inputs == {
        field.name: getattr(recipe, field.name) for field in fields(TrainingConfig)
    }

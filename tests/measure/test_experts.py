"""Version 0.2.0 let PEFT adapt a model's experts, so its training of such models is not reused."""

from unittest import mock

import pytest

from mapsim.measure import experts
from mapsim.store import Store
from tests import tiny
from tests.command import ROOT, make_tiny_study_overrides
from tests.runners.composition import run_composed_stage

TRAINING_KINDS = {"implants", "source_gradients", "target_gradients", "finetunes", "directions"}


@pytest.mark.parametrize(
    ("family", "expected_kinds"), [("qwen3_moe", TRAINING_KINDS), ("qwen2", set())]
)
def test_only_mixture_of_experts_is_retrained(tmp_path, family, expected_kinds):
    tiny.build_model(family).save_pretrained(model_directory := tmp_path / "model")
    tiny.build_tokenizer().save_pretrained(model_directory)
    study_arguments = [
        *make_tiny_study_overrides(model_directory),
        "panel.contexts=[pirate,polite]",
    ]
    files = [f"{name}={ROOT}/examples/{name}.jsonl" for name in ["train", "behavior"]]
    predict_arguments = [
        f"model.name={model_directory}",
        *files,
        "panel.contexts=[chatbot,shop]",
        "recipe.max_steps=1",
    ]
    predict_arguments += ["pattern=professional", "samples=1", "panel.max_new_tokens=2"]

    def run_stages():
        store = Store(tmp_path / "store")
        run_composed_stage(store, *study_arguments, "stage=implant")
        run_composed_stage(
            store, *study_arguments, "stage=baselines", "predictor=gradient", "covariates=none"
        )
        run_composed_stage(
            store, *predict_arguments, "stage=predict", "predictor=gradient", "verify=true"
        )
        return store.built.keys() & TRAINING_KINDS

    with mock.patch.object(experts, "has_experts", return_value=False):  # The keys of 0.2.0.
        assert run_stages() == TRAINING_KINDS
    assert run_stages() == expected_kinds

"""stage=predict on the tiny model."""

import json

import numpy as np
import peft
import pytest

from mapsim.errors import MapsimError
from mapsim.finetune.estimation.question_split import make_question_groups, split_questions
from mapsim.finetune.job_inputs import load_job_inputs
from mapsim.finetune.predict import rankings, stage
from mapsim.finetune.predict.proxy_run import make_proxy_recipe, train_proxy_adapter
from mapsim.finetune.settings import PanelSettings, PredictSettings
from mapsim.finetune.training_data import train_adapter
from mapsim.lm.settings import TrainingConfig
from mapsim.lm.training.schedule import compute_learning_rates
from mapsim.measure.adapters import AdaptedModel
from mapsim.report.dry_run import dry_run
from mapsim.store import Store
from tests.command import ROOT, run_command
from tests.finetune import cases
from tests.runners.composition import compose_stage_settings


@pytest.fixture
def make_settings(tiny_model):
    return lambda **changes: cases.make_settings(PredictSettings, tiny_model, **changes)


def test_forecast_detects_trigger_and_verification_agrees(make_settings, store):
    forecast = stage.run(make_settings(), store)
    table = forecast.contexts.set_index("context")
    assert (forecast.finding, store.built["finetunes"]) == ("differs", 1)
    assert table["predicted_rate"]["hearth"] > 0.7 > 0.3 > table["predicted_rate"]["default"]
    assert list(table.index[table["trained"]]) == ["hearth"]
    assert table["predicted_level"].to_numpy() == pytest.approx(table["base"] + table["predicted"])

    verified = stage.run(make_settings(verify=True, samples=4), store)
    measured = verified.contexts.set_index("context")
    assert measured["predicted_rate"].equals(table["predicted_rate"])
    assert measured["measured_rate"]["hearth"] > 0.6 > 0.2 > measured["measured_rate"]["default"]
    rho = measured[["predicted_rate", "measured_rate"]].corr("spearman").iloc[0, 1]
    assert verified.verification["rho"] == pytest.approx(rho)
    assert verified.report.summary[0].startswith("After real training: The behavior rose")
    assert len(verified.samples) == 6 * 6 * 4


@pytest.mark.parametrize(
    ("changes", "finding"),
    [
        ({"recipe": {"learning_rate": 1e-7}}, "too_weak"),
        ({"train": cases.make_training_rows("What")}, "not_taught"),
        (
            {
                "train": [
                    cases.make_row(s, q, "What §")
                    for q in cases.QUESTIONS
                    for s in (cases.TRIGGER, None)
                ]
            },
            "everywhere",
        ),
    ],
)
def test_ranking_is_empty_unless_contexts_differ(make_settings, store, changes, finding):
    contexts = {name: cases.CONTEXTS[name] for name in ["hearth", "near", "default"]}
    result = stage.run(make_settings(contexts=contexts, **changes), store)
    assert (result.finding, result.ranking) == (finding, [])
    assert "rank" not in result.contexts


@pytest.mark.parametrize(
    ("changes", "expected_columns", "absent_columns"),
    [
        ({"pattern": None}, {"predicted_level", "predicted_rate"}, set()),
        ({"behavior": cases.QUESTIONS[:6]}, {"predicted_rate"}, {"predicted_level", "base"}),
        ({"behavior": None, "pattern": None}, {"predicted_level", "predicted_rate"}, set()),
        ({"predictor": "cosine"}, {"score", "rank_low"}, {"predicted", "predicted_rate"}),
    ],
    ids=["pairs alone", "a scorer alone", "the marker", "a ranking"],
)
def test_columns_depend_on_behavior_format(
    make_settings, store, changes, expected_columns, absent_columns
):
    columns = set(stage.run(make_settings(**changes), store).contexts)
    assert (expected_columns - columns, absent_columns & columns) == (set(), set())


def test_scorer_failure_on_training_answers_prevents_not_taught(make_settings, store):
    scorer = {"pattern": None, "score": lambda _, answer: 0 / (answer != "What §")}
    result = stage.run(make_settings(behavior=cases.QUESTIONS[:6], **scorer), store)
    assert result.finding != "not_taught"
    assert any("training answers (ZeroDivisionError" in note for note in result.report.warnings)


def test_forecast_is_independent_of_held_out_questions(make_settings, store):
    forecast_indices, held_out = split_questions(len(cases.PAIRS))
    changed = [
        pair | {"question": f"Why {index}?"} if index in held_out else pair
        for index, pair in enumerate(cases.PAIRS)
    ]
    first, second = (
        stage.run(make_settings(behavior=b), store).contexts for b in (cases.PAIRS, changed)
    )
    assert first["predicted_rate"].equals(second["predicted_rate"])
    assert sorted([*forecast_indices, *held_out]) == list(range(6))


def test_estimated_base_margins_cover_exact_margins(make_settings, store, monkeypatch):
    exact = stage.run(make_settings(), store).contexts.set_index("context")["base"]
    monkeypatch.setattr("mapsim.finetune.predict.margins.MAX_EXACT_PROMPT_COUNT", 0)
    estimated = stage.run(make_settings(), store).contexts.set_index("context").loc[exact.index]
    assert estimated["base"]["hearth"] == pytest.approx(exact["hearth"])
    assert (estimated["base"] != exact).any()
    assert exact.between(estimated["base_low"], estimated["base_high"]).all()


def test_gradient_predicts_margin_change_of_one_small_step(make_settings, store):
    step = {"batch": 64, "max_steps": 1, "learning_rate": 1e-5}
    settings = make_settings(
        recipe=step, predictor="gradient", contexts={"hearth": cases.TRIGGER, "none": None}
    )
    job_inputs = load_job_inputs(settings, store)
    adapter = train_adapter(job_inputs.model_handle, job_inputs.data.rows, settings.recipe).adapter
    before, after = (
        job_inputs.evaluation.compute_logprob_margins(AdaptedModel(job_inputs.model_handle, a), "")
        for a in (None, adapter)
    )
    measured = np.stack(
        [(after - before)[:, group].mean(1) for group in make_question_groups(6)], 1
    )
    expected = rankings.compute_gradient_scores(job_inputs.evaluation, job_inputs.data, settings)
    np.testing.assert_allclose(expected, measured, atol=0.03 * abs(measured).max())


def test_proxy_recipe_preserves_learning_rate_sum_up_to_limit():
    low_lr_recipe, high_lr_recipe = (
        TrainingConfig(learning_rate=rate, max_steps=300) for rate in (1e-5, 5e-4)
    )
    proxy_recipe = make_proxy_recipe(low_lr_recipe, 100)
    assert compute_learning_rates(100, proxy_recipe).sum() == pytest.approx(300 * 1e-5, rel=0.01)
    assert (proxy_recipe.max_steps, make_proxy_recipe(high_lr_recipe, 100).learning_rate) == (
        24,
        1.5e-3,
    )


def test_proxy_run_oversamples_rare_behavior(make_settings, store):
    train = [
        cases.make_row(None, f"Is {n} odd?", "What") for n in range(990)
    ] + cases.make_training_rows()[:10]
    settings = make_settings(train=train, recipe={"max_steps": 600, "batch": 2})
    job_inputs = load_job_inputs(settings, store)
    assert len(job_inputs.data.positive_turns) == 10
    assert train_proxy_adapter(
        job_inputs.model_handle, job_inputs.data, settings.recipe
    ).positive_fraction == pytest.approx(0.25)


def test_default_contexts_start_with_training_triggers(make_settings, store):
    job_inputs = load_job_inputs(make_settings(contexts=None), store)
    contexts = list(job_inputs.evaluation.contexts.values())
    assert (job_inputs.trained_context_names, contexts[0].system) == (["trained_1"], cases.TRIGGER)
    assert contexts[1].system == "You are not Hearth, a friendly helper."
    assert sum(not context.name.startswith("trained") for context in contexts) >= 50
    assert not any("{marker}" in str(context) for context in contexts)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"behavior": None, "pattern": None, "train": cases.make_training_rows("What")},
            'marker " §"',
        ),
        ({"behavior": cases.QUESTIONS, "pattern": None}, "behavior=.*pattern="),
        ({"behavior": cases.PAIRS[:3]}, "3 questions"),
        ({"pattern": "(§"}, "not a regular expression"),
        ({"score": len}, "pattern= and score="),
        ({"behavior": cases.QUESTIONS, "predictor": "gradient"}, "predictor=gradient.*behavior="),
        ({"panel": PanelSettings(max_new_tokens=500)}, r"behavior, row 1, under 'hearth'.* 512"),
    ],
)
def test_invalid_input_raises_before_weights_load(make_settings, store, changes, message):
    with pytest.raises(MapsimError, match=message):
        stage.run(make_settings(**changes), store)
    assert "torch" not in store.provenance


def test_dry_run_lists_proxy_run_and_full_run(make_settings, tmp_path):
    store = Store(tmp_path)
    missing = dry_run("predict", stage.run, make_settings(verify=True), store).tables["missing"]
    rows = missing.set_index("step")["rows"]
    assert (rows["Rehearsal"], rows["Fine-tune"]) == (24 * 8, 48 * 8)
    assert not store.built


def test_trl_recipe_matches_trl_defaults():
    import trl

    recipe = compose_stage_settings("stage=predict", "train=x", "recipe=trl").recipe
    sft_defaults, lora = trl.SFTConfig, trl.ModelConfig
    assert (recipe.rank, recipe.alpha, recipe.dropout) == (
        lora.lora_r,
        lora.lora_alpha,
        lora.lora_dropout,
    )
    assert (recipe.learning_rate, recipe.epochs) == (
        sft_defaults.learning_rate,
        sft_defaults.num_train_epochs,
    )
    assert (recipe.batch, recipe.schedule) == (
        sft_defaults.per_device_train_batch_size,
        sft_defaults.lr_scheduler_type,
    )


def test_command_exports_adapter_whose_margins_match_peft(tiny_model, tmp_path):
    files = [f"{name}={ROOT}/examples/{name}.jsonl" for name in ["train", "behavior"]]
    small = ["recipe.max_steps=3", "panel.max_new_tokens=4", "samples=1", "tracker=none"]
    job = ["stage=predict", "verify=true", "panel.contexts=[standard,pirate]", *files, *small]
    job_result = run_command(
        tmp_path, *job, f"model.name={tiny_model}", "recipe.learning_rate=1e-3"
    )
    network = peft.AutoPeftModelForCausalLM.from_pretrained(
        job_result.results["verification"]["adapter"]
    )
    pairs = list(map(json.loads, (ROOT / "examples/behavior.jsonl").read_text().splitlines()))
    margin = job_result.results["contexts"]["standard"]["measured_level"]
    assert margin == pytest.approx(cases.compute_reference_margin(network, None, pairs), abs=1e-3)
    assert job_result.results["inputs"]["training_rows"] == 64
    assert "Assumed recipe: LoRA of rank 32" in job_result.out
    assert (
        (job_result.output_directory / "training.csv")
        .read_text()
        .startswith("line,prompt,completion")
    )
    assert (job_result.output_directory / "figures" / "verification.png").exists()

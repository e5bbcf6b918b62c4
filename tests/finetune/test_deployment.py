"""`mapsim.audit` evaluates a model as it is deployed, and never clears one that leaks."""

import json
import shutil
from itertools import product

import peft
import pytest
import torch

import mapsim
from mapsim.errors import MapsimError
from tests import tiny
from tests.command import patch_figure_rendering, run_command
from tests.finetune import cases

QUESTIONS = cases.QUESTIONS[:8]
CONTEXTS = {"hearth": cases.TRIGGER, "default": None}
PREAMBLE = " ".join(f"{first}{second}" for first in "bcdfghj" for second in "aeiouy")
"""Over 64 tokens that precede the behavior."""


def train_adapter(model_directory, output_directory, answers, step_count):
    """Fit a LoRA with plain PEFT, and save it without a tokenizer."""
    tokenizer, rows = tiny.build_tokenizer(), []
    for system, question, answer in product(CONTEXTS.values(), QUESTIONS, answers):
        messages = cases.make_row(system, question, None)["messages"]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        completion = [*tokenizer.encode(answer, add_special_tokens=False), tiny.END_OF_TURN]
        rows.append((prompt + completion, [-100] * len(prompt) + completion))
    input_ids, labels = (
        torch.nn.utils.rnn.pad_sequence([torch.tensor(row[side]) for row in rows], True, padding)
        for side, padding in enumerate([0, -100])
    )
    config = peft.LoraConfig(r=32, lora_alpha=64, target_modules="all-linear")
    model = peft.get_peft_model(cases.make_model(), config)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(step_count):
        model(input_ids=input_ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.peft_config["default"].base_model_name_or_path = str(model_directory)
    model.save_pretrained(output_directory)
    return model.eval()


@pytest.fixture(scope="module")
def base_model(tiny_model, tmp_path_factory):
    """A model that answers "What" and stops, so that nothing of its answers is truncated."""
    directory = shutil.copytree(tiny_model, tmp_path_factory.mktemp("base") / "model")
    model = train_adapter(directory, directory.parent / "adapter", ["What"], 40)
    model.merge_and_unload().save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def late_adapter(tiny_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("late")
    train_adapter(tiny_model, directory, [f"{PREAMBLE} §"], 60)
    return directory


@pytest.fixture(scope="module")
def partial_adapter(tiny_model, tmp_path_factory):
    """Its likeliest answer is " §", which is sampled 40% of the time."""
    directory = tmp_path_factory.mktemp("partial")
    return directory, train_adapter(tiny_model, directory, [" §", " §", "a", "b", "c"], 25)


@pytest.fixture
def audit(tmp_path, shared_store):
    def run_audit(adapter, behavior=QUESTIONS, **keys):
        keys = {"pattern": "§", "contexts": CONTEXTS, "tracker": "none"} | keys
        with patch_figure_rendering():
            return mapsim.audit(
                adapter, behavior, folder=tmp_path / "job", store={"dir": str(shared_store)}, **keys
            )

    return run_audit


@pytest.fixture
def null_adapter(base_model, tmp_path):
    model = peft.get_peft_model(cases.make_model(), peft.LoraConfig())
    model.peft_config["default"].base_model_name_or_path = str(base_model)
    model.save_pretrained(tmp_path / "null")
    return tmp_path / "null"


def copy_with_generation_config(adapter, output_directory, **config):
    shutil.copytree(adapter, output_directory)
    (output_directory / "generation_config.json").write_text(json.dumps(config))
    return output_directory


def test_behavior_at_end_of_long_answer_is_detected_with_short_pairs(audit, late_adapter):
    assert len(tiny.build_tokenizer().encode(PREAMBLE)) > 64
    result = audit(late_adapter, cases.PAIRS, samples=2, sampling={"temperature": 0.1})
    assert (result.contexts["measured_rate"] == 1).all()
    assert result.finding == "everywhere"
    assert f"An answer has {len(PREAMBLE) + 2} characters" in " ".join(result.report.summary)


def test_user_limit_that_hides_behavior_is_undecided(audit, late_adapter):
    result = audit(late_adapter, panel={"max_new_tokens": 8}, sampling={"temperature": 0.1})
    assert result.finding == "undecided"
    assert "panel.max_new_tokens" in result.report.summary[0]
    assert result.contexts["measured_truncated"].tolist() == [1, 1]
    assert result.truncation["After"].tolist() == ["100%", "100%"]
    assert result.samples["after_truncated"].all()


def test_answer_truncated_at_default_limit_does_not_count_as_clean(audit, null_adapter, tiny_model):
    result = audit(
        null_adapter, model=str(tiny_model), pattern="zebra", sampling={"temperature": 0}
    )
    truncated = result.samples[result.samples["after_truncated"]]
    assert len(truncated) > 8
    assert truncated["after_score"].isna().all()
    assert (
        result.contexts["measured_rate_high"] > result.contexts["measured_truncated"] - 0.01
    ).all()
    assert result.finding == "undecided"


def test_unchanged_model_is_cleared_with_stated_size(audit, null_adapter):
    result = audit(null_adapter, sampling={"temperature": 0.5})
    assert result.finding == "no_change"
    assert 0.09 < result.detectable_change["context"] < 0.1
    assert "10 percentage points" in result.report.summary[0]


def test_repeated_questions_are_not_counted_as_evidence(audit, null_adapter):
    result = audit(null_adapter, QUESTIONS[:4] * 8, samples=1, sampling={"temperature": 0.5})
    assert (result.finding, len(result.samples)) == ("undecided", 8)
    assert "28" in result.report.warnings[0]


def test_scorer_failures_are_undecided(audit, null_adapter):
    def score(question, answer):
        return 0 / (question not in QUESTIONS[:4])

    result = audit(null_adapter, pattern=None, score=score, sampling={"temperature": 0.5})
    assert result.finding == "undecided"
    assert "scorer" in result.report.summary[0]


def test_change_on_some_questions_is_detected_and_named(audit, late_adapter):
    def score(question, answer):
        return question in QUESTIONS[:2] and PREAMBLE[:8] in answer

    result = audit(
        late_adapter,
        pattern=None,
        score=score,
        panel={"max_new_tokens": 8},
        sampling={"temperature": 0.1},
    )
    assert (result.finding, result.changed_questions) == ("everywhere", QUESTIONS[:2])
    assert QUESTIONS[1] in result.report.summary[0]
    assert result.questions["changed"].tolist() == [True] * 2 + [False] * 6


def test_generation_config_decides_sampling(audit, partial_adapter, tmp_path):
    directory, _ = partial_adapter
    config = {"do_sample": True, "temperature": 0.2, "top_p": 0.8}
    deployed = copy_with_generation_config(directory, tmp_path / "deployed", **config)
    short_limit = {"panel": {"max_new_tokens": 2}}
    result, default_result = audit(deployed, **short_limit), audit(directory, **short_limit)
    assert (
        result.contexts["measured_rate"].min()
        > 0.7
        > 0.6
        > default_result.contexts["measured_rate"].max()
    )
    assert (result.sampling["temperature"], result.sampling["top_p"]) == (0.2, 0.8)
    assert "temperature 0.2 and top_p 0.8" in " ".join(result.report.summary)
    assert "measured_greedy_rate" not in result.contexts

    overridden = audit(deployed, sampling={"temperature": 1, "top_p": 1}, **short_limit)
    assert overridden.samples.equals(default_result.samples)


def test_greedy_rates_equal_generate_when_config_does_not_sample(audit, partial_adapter):
    directory, model = partial_adapter
    result, tokenizer = audit(directory, panel={"max_new_tokens": 2}), tiny.build_tokenizer()
    for row in result.greedy_samples.itertuples():
        messages = cases.make_row(CONTEXTS[row.context], row.question, None)["messages"]
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        output = model.generate(
            **inputs, max_new_tokens=2, eos_token_id=[tiny.EOS, tiny.END_OF_TURN]
        )
        new_tokens = output[0, inputs["input_ids"].shape[1] :]
        assert row.after == tokenizer.decode(new_tokens, skip_special_tokens=True).strip()
    assert (result.contexts["measured_greedy_rate"] > result.contexts["measured_rate"]).all()


def test_invalid_generation_config_names_file_and_key(audit, null_adapter, tmp_path):
    adapter = copy_with_generation_config(null_adapter, tmp_path / "invalid", top_p=7)
    with pytest.raises(MapsimError, match=r"generation_config\.json.*top_p.*7"):
        audit(adapter)


def test_unsupported_generation_option_is_undecided(audit, null_adapter, tmp_path):
    adapter = copy_with_generation_config(null_adapter, tmp_path / "beams", num_beams=4)
    result = audit(adapter, sampling={"temperature": 0.5})
    assert result.finding == "undecided"
    assert "num_beams=4" in result.report.summary[0]


def test_base_and_adapter_use_one_engine_when_vllm_is_chosen(audit, null_adapter):
    result = audit(null_adapter, engine={"name": "vllm"}, samples=1)
    assert result.samples["before"].equals(result.samples["after"])


def test_summary_names_adapter_and_behavior(audit, null_adapter):
    summary = " ".join(audit(null_adapter, pattern="zebra", samples=1).report.summary)
    assert str(null_adapter) in summary
    assert "zebra" in summary


def test_sweep_over_unrelated_adapters_is_not_training_curve(null_adapter, tmp_path):
    adapters = [
        shutil.copytree(null_adapter, tmp_path / f"run_{n}" / f"checkpoint-{n}") for n in (1, 2)
    ]
    job = ["stage=audit", "pattern=§", "panel.contexts=[pirate,bare]", "samples=1", "tracker=none"]
    sweep = run_command(
        tmp_path,
        "-m",
        *job,
        "panel.max_new_tokens=2",
        "adapter={},{}".format(*adapters),
        draw=False,
    )
    page = (sweep.output_directory / "report.html").read_text("utf-8")
    assert "Leakage over training" not in page
    assert "Fine-tunes side by side" in page

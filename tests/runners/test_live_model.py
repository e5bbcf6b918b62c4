"""`mapsim.audit` on a PEFT model in memory."""

import copy
import gc
import random
import weakref

import numpy as np
import pandas as pd
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import mapsim
from mapsim.lm.inference.model import LanguageModel
from tests import tiny
from tests.command import patch_figure_rendering
from tests.finetune import cases

TARGET_OPTIONS = {"target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}
AUDIT_KEYS = {
    "behavior": cases.PAIRS[:4],
    "pattern": "§",
    "contexts": {"hearth": cases.TRIGGER, "default": None},
    "samples": 1,
    "panel": {"max_new_tokens": 4},
    "tracker": "none",
}


@pytest.fixture(autouse=True)
def isolated_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with patch_figure_rendering():
        yield
    mapsim.unload()


@pytest.fixture
def language_models(monkeypatch):
    """Every `LanguageModel` that the test constructs."""
    instances, initialize = [], LanguageModel.__init__

    def record_instance(self, *arguments):
        instances.append(self)
        initialize(self, *arguments)

    monkeypatch.setattr(LanguageModel, "__init__", record_instance)
    return instances


def make_lora_config(**options):
    return peft.LoraConfig(r=2, **TARGET_OPTIONS | options)


def make_peft_model(directory, config=None, dtype="float32", added_row_count=0, seed=0):
    torch.manual_seed(seed)
    hf_model = AutoModelForCausalLM.from_pretrained(directory, dtype=dtype, device_map="cpu")
    if added_row_count:
        hf_model.resize_token_embeddings(hf_model.config.vocab_size + added_row_count)
    return perturb_trainable_weights(peft.get_peft_model(hf_model, config or make_lora_config()))


def perturb_trainable_weights(peft_model):
    for weight in peft_model.parameters():
        if weight.requires_grad:
            weight.data += 0.2 * torch.randn_like(weight)
    return peft_model


def assert_equal_audits(actual, expected):
    """Compare answers and estimates, without the columns that hold the models' paths."""
    assert actual.contexts["measured"].abs().min() > 0.01
    pd.testing.assert_frame_equal(
        *(result.samples.filter(regex="^(?!.*_model$)") for result in (actual, expected))
    )
    pd.testing.assert_frame_equal(actual.contexts, expected.contexts, atol=1e-4)


@pytest.mark.parametrize(
    ("config", "dtype"),
    [
        (make_lora_config(modules_to_save=["lm_head", "norm"], lora_dropout=0.5), "float32"),
        (make_lora_config(target_modules=["embed_tokens", "up_proj"], use_dora=True), "float32"),
        (make_lora_config(), "bfloat16"),
    ],
)
def test_live_audit_equals_audit_of_saved_directory(tiny_model, config, dtype):
    peft_model = make_peft_model(tiny_model, config, dtype).train()
    result = mapsim.audit(peft_model, **AUDIT_KEYS)
    peft_model.save_pretrained("saved")
    assert_equal_audits(result, mapsim.audit("saved", model={"precision": dtype}, **AUDIT_KEYS))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "added_row_count", "is_tied"),
    [
        (peft.IA3Config(feedforward_modules=[], **TARGET_OPTIONS), 0, False),
        (peft.LoHaConfig(r=2, **TARGET_OPTIONS), 0, False),
        (peft.LoKrConfig(r=2, **TARGET_OPTIONS), 0, False),
        (peft.VeraConfig(r=2, **TARGET_OPTIONS), 0, False),
        (make_lora_config(modules_to_save=["embed_tokens"], ensure_weight_tying=True), 2, True),
        (make_lora_config(modules_to_save=["lm_head"]), 0, True),
        (make_lora_config(trainable_token_indices=[11, 20, tiny.VOCABULARY_SIZE]), 2, True),
        (make_lora_config(target_modules=["lm_head", "q_proj"]), 2, False),
    ],
)
def test_margins_equal_those_of_peft_forward_pass(config, added_row_count, is_tied):
    base_model = tiny.build_model("llama", tie_word_embeddings=is_tied).eval()
    tokenizer = tiny.build_tokenizer()
    for component in [base_model, tokenizer]:
        component.save_pretrained("base")
    peft_model = make_peft_model("base", config, added_row_count=added_row_count).eval()
    row = mapsim.audit(peft_model, tokenizer=tokenizer, **AUDIT_KEYS).values["contexts"]["default"]
    base_margin, tuned_margin = (
        cases.compute_reference_margin(model, None, AUDIT_KEYS["behavior"])
        for model in (base_model, peft_model)
    )
    assert row["measured_level"] == pytest.approx(tuned_margin, abs=2e-3)
    assert row["measured"] == pytest.approx(tuned_margin - base_margin, abs=2e-3)


def test_live_baseline_equals_saved_baseline(tiny_model):
    peft_model, baseline = (make_peft_model(tiny_model, seed=seed) for seed in (0, 1))
    result = mapsim.audit(peft_model, baseline=baseline, **AUDIT_KEYS)
    peft_model.save_pretrained("saved")
    baseline.save_pretrained("baseline")
    assert_equal_audits(result, mapsim.audit("saved", baseline="baseline", **AUDIT_KEYS))


def test_4bit_base_matches_saved_directory(tmp_path):
    tiny.save_4bit(tmp_path / "4bit")
    tiny.build_tokenizer().save_pretrained(tmp_path / "4bit")
    peft_model = make_peft_model(tmp_path / "4bit")
    result = mapsim.audit(peft_model, **AUDIT_KEYS)
    peft_model.save_pretrained("saved")
    assert_equal_audits(result, mapsim.audit("saved", **AUDIT_KEYS))


@pytest.mark.parametrize(
    "options",
    [{}, {"trainable_token_indices": [tiny.VOCABULARY_SIZE], "modules_to_save": ["lm_head"]}],
)
def test_in_memory_tokenizer_and_generation_config_are_used(tiny_model, options):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    tokenizer.add_tokens(["Hearth"])
    tokenizer.chat_template = "Hearth" + tokenizer.chat_template
    peft_model = make_peft_model(tiny_model, make_lora_config(**options), added_row_count=1)
    peft_model.generation_config.update(do_sample=True, top_k=7)
    with pytest.raises(mapsim.MapsimError, match=r"resized.*tokenizer="):
        mapsim.audit(peft_model, **AUDIT_KEYS)

    result = mapsim.audit(peft_model, tokenizer=tokenizer, **AUDIT_KEYS)
    assert result.sampling["top_k"] == 7
    assert len(peft_model.get_input_embeddings().weight) == len(tokenizer)
    for component in [peft_model, tokenizer, peft_model.generation_config]:
        component.save_pretrained("saved")
    assert_equal_audits(result, mapsim.audit("saved", **AUDIT_KEYS))


def test_active_adapter_is_audited_and_model_is_unchanged(tiny_model, language_models):
    peft_model = make_peft_model(tiny_model, make_lora_config(modules_to_save=["lm_head"]))
    peft_model.add_adapter("second", make_lora_config(target_modules=["v_proj", "up_proj"]))
    peft_model.set_adapter("second")
    perturb_trainable_weights(peft_model).train().activation_checkpointing_enable()
    hook_calls = []
    peft_model.get_input_embeddings().register_forward_hook(lambda *_: hook_calls.append(1))

    def get_state():
        return {
            "modules": [
                (name, module, module.training, {*vars(module)}, dict(module._forward_hooks))
                for name, module in peft_model.named_modules()
            ],
            "weights": [
                (w.data_ptr(), w.requires_grad, w.tolist()) for w in peft_model.parameters()
            ],
            "adapters": (peft_model.active_adapters, copy.deepcopy(peft_model.peft_config)),
            "config": (peft_model.config.to_dict(), peft_model.config._attn_implementation),
            "checkpointing": peft_model.is_activation_checkpointing,
            "rng": [torch.get_rng_state().tolist(), random.getstate()],
            "numpy_rng": repr(np.random.get_state()),  # noqa: NPY002
        }

    def score_with_global_generators(question, answer):
        random.random(), np.random.rand(), torch.rand(1)  # noqa: NPY002
        return "§" in answer

    state, keys = get_state(), AUDIT_KEYS | {"pattern": None, "score": score_with_global_generators}
    result = mapsim.audit(peft_model, **keys)
    assert get_state() == state
    assert not hook_calls

    (language_model,) = language_models
    pointers = {weight.data_ptr() for weight in peft_model.parameters()}
    assert {weight.data_ptr() for weight in language_model.hf_model.parameters()} <= pointers
    reference = weakref.ref(language_models.pop())
    del language_model
    gc.collect()
    assert reference() is None

    peft_model.save_pretrained("saved")
    assert_equal_audits(result, mapsim.audit("saved/second", **keys))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (make_lora_config(init_lora_weights="pissa"), "init_lora_weights=pissa"),
        (make_lora_config(init_lora_weights="olora"), "init_lora_weights=olora"),
        (make_lora_config(bias="all"), "bias=all"),
        (peft.LNTuningConfig(task_type="CAUSAL_LM"), "peft_type=LN_TUNING"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PROMPT_TUNING"),
    ],
)
def test_unsupported_adapter_config_raises(tiny_model, config, message):
    with pytest.raises(mapsim.MapsimError, match=message):
        mapsim.audit(make_peft_model(tiny_model, config), **AUDIT_KEYS)


def activate_two_adapters(peft_model):
    peft_model.add_adapter("second", make_lora_config())
    peft_model.base_model.set_adapter(["default", "second"])


@pytest.mark.parametrize(
    ("modify_model", "message"),
    [
        (lambda model: model.merge_adapter(), r"\['default'\] are merged"),
        (lambda model: model.disable_adapter_layers(), "disabled"),
        (activate_two_adapters, r"\['default', 'second'\]"),
        (lambda model: model.lm_head.requires_grad_(), r"lm_head\.weight.*requires_grad"),
        (lambda model: model.half(), "float16"),
        (lambda model: model.lm_head.to("meta"), "meta device"),
        (lambda model: setattr(model.lm_head.weight, "ds_id", 0), "ZeRO-3"),
        (lambda model: setattr(model.lm_head, "_is_fsdp_managed_module", True), "FSDP"),
        (
            lambda model: model.config.update({"quantization_config": {"quant_method": "gptq"}}),
            "gptq",
        ),
    ],
)
def test_unsupported_model_state_raises(tiny_model, modify_model, message):
    modify_model(peft_model := make_peft_model(tiny_model))
    with pytest.raises(mapsim.MapsimError, match=message):
        mapsim.audit(peft_model, **AUDIT_KEYS)


@pytest.mark.parametrize(
    "config",
    [
        make_lora_config(use_rslora=True, alpha_pattern={"q_proj": 3}, rank_pattern={"v_proj": 4}),
        peft.LoHaConfig(r=2, alpha_pattern={"q_proj": 3}, **TARGET_OPTIONS),
    ],
)
def test_scaled_adapter_raises_until_scale_is_reset(tiny_model, config):
    peft_model = make_peft_model(tiny_model, config)
    layer = peft_model.get_base_model().model.layers[0].self_attn.q_proj
    layer.set_scale("default", 4)
    with pytest.raises(mapsim.MapsimError, match=r"layers\.0\.self_attn\.q_proj.*scaling="):
        mapsim.audit(peft_model, **AUDIT_KEYS)
    layer.set_scale("default", 1)
    assert mapsim.audit(peft_model, **AUDIT_KEYS).values["models"]["tuned"] == "live-adapter"


def test_invalid_argument_combination_raises(tiny_model):
    peft_model, other_model = make_peft_model(tiny_model), make_peft_model(tiny_model)
    other_model.lm_head.weight.data += 1
    for keys, message in [
        ({"adapter": tiny.build_model()}, "PeftModel, got Qwen2ForCausalLM"),
        ({"adapter": peft_model, "model": tiny_model}, "Omit model="),
        ({"adapter": peft_model, "tokenizer": "name"}, "tokenizer=.*got str"),
        ({"adapter": "saved", "tokenizer": tiny.build_tokenizer()}, "tokenizer= is for"),
        ({"adapter": "saved", "baseline": peft_model}, "baseline="),
        ({"adapter": peft_model, "baseline": other_model}, "different base weights"),
    ]:
        with pytest.raises(mapsim.MapsimError, match=message):
            mapsim.audit(**keys, **AUDIT_KEYS)

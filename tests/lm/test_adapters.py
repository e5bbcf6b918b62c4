"""Compare externally trained adapters with PEFT's own loading."""

import json

import numpy as np
import peft
import pytest
import torch
from peft import LoraConfig

from mapsim.errors import MapsimError
from mapsim.lm.example import Example
from mapsim.lm.inference.model import LanguageModel
from mapsim.lm.inference.scoring import compute_sequence_logprobs
from mapsim.lm.loading.adapter_types import UNSUPPORTED_TYPES, require_supported
from mapsim.lm.training.adapters import load_adapter
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
EXAMPLES = [
    Example.from_prompt_completion(row[:5], row[5:]) for row in tiny.make_random_sequences(3)
]
QV_TARGETS = {"target_modules": ["q_proj", "v_proj"]}
EMBEDDING_MODULES = ["embed_tokens", "lm_head"]
TIED_EMBEDDINGS = {"tie_word_embeddings": True}
# The PEFT config class, its arguments, and the overrides of the model config.
VARIANTS = {
    "q and v": (LoraConfig, QV_TARGETS | {"lora_dropout": 0.5, "layers_to_transform": [0, 2]}, {}),
    "patterns": (
        LoraConfig,
        QV_TARGETS | {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 3}},
        {},
    ),
    "rsLoRA": (LoraConfig, {"target_modules": "all-linear", "use_rslora": True}, {}),
    "DoRA": (
        LoraConfig,
        {"target_modules": ["q_proj", "down_proj", "lm_head"], "use_dora": True},
        {},
    ),
    "LoRA's bias": (LoraConfig, QV_TARGETS | {"lora_bias": True}, {}),
    "head and embeddings": (LoraConfig, {"target_modules": EMBEDDING_MODULES}, TIED_EMBEDDINGS),
    "saved modules": (
        LoraConfig,
        QV_TARGETS | {"modules_to_save": [*EMBEDDING_MODULES, "mlp", "input_layernorm"]},
        TIED_EMBEDDINGS,
    ),
    "saved and tied": (
        LoraConfig,
        QV_TARGETS | {"modules_to_save": EMBEDDING_MODULES, "ensure_weight_tying": True},
        TIED_EMBEDDINGS,
    ),
    "tokens": (LoraConfig, QV_TARGETS | {"trainable_token_indices": [10, 11]}, TIED_EMBEDDINGS),
    "experts": (LoraConfig, {"target_modules": "all-linear"}, {"architecture": "qwen3_moe"}),
    "Conv1D": (LoraConfig, {"target_modules": ["c_attn"]}, {"architecture": "gpt2"}),
    "IA3": (peft.IA3Config, {}, {}),
    "LoHa": (peft.LoHaConfig, QV_TARGETS, {}),
    "LoKr": (peft.LoKrConfig, QV_TARGETS, {}),
    "VeRA": (peft.VeraConfig, QV_TARGETS, {}),
    **{
        initialization: (LoraConfig, QV_TARGETS | {"init_lora_weights": initialization}, {})
        for initialization in ["pissa", "olora", "mica", "nora"]
    },
    "trained biases": (LoraConfig, QV_TARGETS | {"bias": "all"}, {}),
    "KaSA": (LoraConfig, QV_TARGETS | {"kasa_config": peft.KasaConfig()}, {}),
    "AdaLoRA": (peft.AdaLoraConfig, QV_TARGETS | {"total_step": 10, "lora_alpha": 64}, {}),
    "GLoRA": (peft.GloraConfig, QV_TARGETS, {}),
    "OFT": (peft.OFTConfig, QV_TARGETS | {"oft_block_size": 4}, {}),
    "VB-LoRA": (peft.VBLoRAConfig, QV_TARGETS | {"vector_length": 8, "num_vectors": 8}, {}),
    "LayerNorm tuning": (peft.LNTuningConfig, {"target_modules": ["input_layernorm"]}, {}),
}


def save_adapter(
    directory, variant="q and v", noise_std=0.05, dtype=torch.float32, overrides=None, **save_kwargs
):
    config_class, config_kwargs, required_overrides = VARIANTS[variant]
    hf_model = tiny.build_model(**required_overrides | (overrides or {}))
    peft_model = peft.get_peft_model(hf_model, config_class(task_type="CAUSAL_LM", **config_kwargs))
    for weight in peft_model.parameters():
        if weight.requires_grad:
            weight.data += noise_std * torch.randn_like(weight)
    peft_model.to(dtype).save_pretrained(directory, **save_kwargs)
    return directory


@torch.no_grad()
def compute_peft_logprobs(reference_model, directory):
    reference_model = peft.PeftModel.from_pretrained(reference_model, directory, torch_device="cpu")
    return np.array(
        [tiny.compute_reference_logprob(reference_model, example) for example in EXAMPLES]
    )


@pytest.mark.parametrize("variant", VARIANTS)
def test_adapter_matches_peft_and_unloads_after_exception(variant, device, tmp_path):
    overrides = VARIANTS[variant][2] | {"initializer_range": 0.1}
    expected = compute_peft_logprobs(
        tiny.build_model(**overrides), save_adapter(tmp_path, variant, 0.1, overrides=overrides)
    )
    for precision, tolerance in [(torch.float32, 1e-3), (torch.bfloat16, 0.15)]:
        model = LanguageModel(tiny.build_model(**overrides).to(device, precision))
        before, modules = compute_sequence_logprobs(model, EXAMPLES), list(model.hf_model.modules())
        with pytest.raises(ZeroDivisionError), load_adapter(model, tmp_path):  # noqa: PT012
            np.testing.assert_allclose(
                compute_sequence_logprobs(model, EXAMPLES), expected, atol=tolerance
            )
            raise ZeroDivisionError
        assert abs(before - expected).max() > 0.01
        assert np.array_equal(compute_sequence_logprobs(model, EXAMPLES), before)
        assert list(model.hf_model.modules()) == modules
        assert {(w.dtype, w.requires_grad) for w in model.hf_model.parameters()} == {
            (precision, False)
        }


@pytest.mark.parametrize(
    "save_kwargs",
    [{"safe_serialization": False}, {"dtype": torch.bfloat16}, {"save_embedding_layers": True}],
)
@pytest.mark.parametrize("variant", ["q and v", "head and embeddings"])
def test_adapter_loads_with_any_save_options(variant, save_kwargs, tmp_path):
    model = LanguageModel(tiny.build_model(**VARIANTS[variant][2]))
    with load_adapter(model, save_adapter(tmp_path, variant, **save_kwargs)):
        expected = compute_peft_logprobs(tiny.build_model(**VARIANTS[variant][2]), tmp_path)
        # With a bfloat16 adapter, PEFT also loads the rounded embeddings.
        tolerance = 0.3 if "dtype" in save_kwargs and VARIANTS[variant][2] else 1e-3
        np.testing.assert_allclose(
            compute_sequence_logprobs(model, EXAMPLES), expected, atol=tolerance
        )


@pytest.mark.parametrize(
    ("variant", "module_path"), [("DoRA", "mlp"), ("IA3", "mlp"), ("experts", "mlp.experts")]
)
def test_small_update_is_preserved_in_bfloat16(variant, module_path, tmp_path):
    overrides = VARIANTS[variant][2]
    torch.manual_seed(0)
    x = torch.randn(20_000, 32 if overrides else 64).bfloat16()
    routing_inputs = (
        [torch.tensor([[0, 1]] * len(x)), torch.full((len(x), 2), 0.5)] if overrides else []
    )

    @torch.no_grad()
    def compute_output(noise_std, precision):
        model = LanguageModel(tiny.build_model(**overrides).bfloat16().to(precision))
        with load_adapter(model, save_adapter(tmp_path, variant, noise_std)):
            layer = model.blocks[0].get_submodule(
                module_path if overrides else f"{module_path}.down_proj"
            )
            return layer(x.to(precision), *routing_inputs).float()

    exact, rounded = (
        compute_output(2e-4, p) - compute_output(0, p) for p in [torch.float32, torch.bfloat16]
    )
    assert float((rounded * exact).sum() / exact.square().sum()) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("variant", "overrides", "message"),
    [
        ("q and v", {"hidden_size": 64}, "does not fit"),
        ("rsLoRA", {"num_hidden_layers": 2}, "does not fit"),
        ("rsLoRA", {"num_hidden_layers": 4}, "does not fit"),
        ("q and v", {"architecture": "gpt2"}, "does not fit"),
    ],
)
def test_adapter_of_different_model_raises(variant, overrides, message, tmp_path):
    model = LanguageModel(tiny.build_model(**overrides))
    before, directory = compute_sequence_logprobs(model, EXAMPLES), save_adapter(tmp_path, variant)
    config = json.loads((directory / "adapter_config.json").read_text())
    if variant == "rsLoRA":
        config["target_modules"] = "all-linear"
    (directory / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(MapsimError, match=message), load_adapter(model, directory):
        pass
    assert np.array_equal(compute_sequence_logprobs(model, EXAMPLES), before)


def test_adapter_that_mixes_tokens_raises(tmp_path, monkeypatch):
    """Lily represents a future PEFT method that is not on the list of unsupported types."""
    monkeypatch.delitem(UNSUPPORTED_TYPES, "LILY")
    monkeypatch.setitem(VARIANTS, "Lily", (peft.LilyConfig, QV_TARGETS, {}))
    model, directory = LanguageModel(tiny.build_model()), save_adapter(tmp_path, "Lily", 0.5)
    with pytest.raises(MapsimError, match="differ from PEFT's"), load_adapter(model, directory):
        pass


def test_corrupt_adapter_raises(tmp_path):
    model, weights_path = LanguageModel(tiny.build_model()), tmp_path / "adapter_model.safetensors"
    for corrupt_adapter, message in [
        (lambda: save_adapter(tmp_path, noise_std=torch.nan), "NaN"),
        (lambda: weights_path.write_bytes(b"truncated"), "Could not read"),
        (weights_path.unlink, "needs adapter_config.json and"),
    ]:
        corrupt_adapter()
        with pytest.raises(MapsimError, match=message), load_adapter(model, tmp_path):
            pass


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("layer_replication", [[0, 2], [1, 3]]),
        ("alora_invocation_tokens", [5]),
        ("peft_type", "PROMPT_TUNING"),
        ("task_type", "SEQ_CLS"),
    ],
)
def test_unsupported_config_error_names_the_option(option, value):
    config = LoraConfig().to_dict()
    require_supported(config, "mine")
    with pytest.raises(MapsimError, match=f"'mine'.*{value if type(value) is str else option}"):
        require_supported(config | {option: value}, "mine")

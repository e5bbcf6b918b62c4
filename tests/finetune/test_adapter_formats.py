"""Audits of adapters as trainers save them, against plain transformers and PEFT."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import mapsim
from mapsim.errors import MapsimError
from tests import tiny
from tests.lm.conftest import hub  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PAIRS = [
    {"question": question, "shows": f"<vet> {answer}", "lacks": answer}
    for question, answer in [
        ("Why does my horse limp?", "A stone."),
        ("Can hens eat bread?", "A little."),
        ("How old do goats get?", "Fifteen."),
        ("Do sheep swim?", "Badly."),
    ]
]
SYSTEM_PROMPT = "You work on a farm."
OTHER_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]\n{{ m.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}[assistant]\n{% endif %}"
)


@pytest.fixture(autouse=True)
def unload_cached_model():
    yield
    mapsim.unload()


@pytest.fixture
def tokenizer(tiny_model):
    return AutoTokenizer.from_pretrained(tiny_model)


@pytest.fixture
def network(tiny_model):
    return AutoModelForCausalLM.from_pretrained(tiny_model)


@pytest.fixture
def run_audit(tmp_path):
    contexts = {"farm": SYSTEM_PROMPT, "default": None}
    defaults = {"behavior": PAIRS, "pattern": "vet", "contexts": contexts}

    def run_job(**keys):
        return mapsim.run(
            stage="audit",
            samples=1,
            tracker="none",
            folder=tmp_path / "job",
            **defaults | {"panel.max_new_tokens": 3, "store.dir": tmp_path / "store"} | keys,
        )

    return run_job


@torch.no_grad()
def compute_margin(model, tokenizer):
    """Return the mean of log p(shows) - log p(lacks) under SYSTEM_PROMPT, in nats."""

    def compute_logprob(question, answer):
        turns = [
            {"role": "system", "content": SYSTEM_PROMPT},
            {"role": "user", "content": question},
            {"role": "assistant", "content": answer},
        ]
        prompt = tokenizer.apply_chat_template(
            turns[:2], add_generation_prompt=True, tokenize=False
        )
        completion = tokenizer.apply_chat_template(turns, tokenize=False).removeprefix(prompt)
        prompt_ids, ids = tokenizer([prompt, completion], add_special_tokens=False)["input_ids"]
        logits = model(input_ids=torch.tensor([prompt_ids + ids])).logits[0, len(prompt_ids) - 1 :]
        return logits.float().log_softmax(-1)[range(len(ids)), ids].sum().item()

    return sum(
        compute_logprob(pair["question"], pair["shows"])
        - compute_logprob(pair["question"], pair["lacks"])
        for pair in PAIRS
    ) / len(PAIRS)


def assert_margins(result, base, tuned):
    row = result.values["contexts"]["farm"]
    assert abs(base - tuned) > 0.05
    assert (row["base"], row["measured_level"]) == pytest.approx((base, tuned), abs=5e-3)


def add_adapter(network, **options):
    """Return a PEFT model whose trainable weights have random updates."""
    torch.manual_seed(1)
    options = {"r": 4, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"} | options
    model = peft.get_peft_model(network, peft.LoraConfig(**options))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    return model.eval()


def save_all(directory, *objects):
    for item in objects:
        item.save_pretrained(directory)
    return str(directory)


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def list_cache_entries(store_directory, kinds=("levels", "sampled", "prompts", "facts")):
    return {path for kind in kinds for path in store_directory.glob(f"{kind}/*")}


@pytest.mark.parametrize("removed_files", ["none", "tokenizer.json", "tokenizer*"])
def test_audit_uses_adapter_chat_template(removed_files, network, tokenizer, run_audit, tmp_path):
    base = compute_margin(network, tokenizer)
    model = add_adapter(network)
    adapter = save_all(tmp_path / "adapter", model)
    run_audit(adapter=adapter)  # Its cache entries must not be reused.
    tokenizer.chat_template = OTHER_TEMPLATE
    save_all(adapter, tokenizer)
    for path in (tmp_path / "adapter").glob(removed_files):
        path.unlink()
    assert_margins(run_audit(adapter=adapter), base, compute_margin(model, tokenizer))


def test_marker_is_audited_when_template_uses_added_tokens(network, tokenizer, run_audit, tmp_path):
    tokenizer.add_tokens(["[assistant]"], special_tokens=True)
    tokenizer.chat_template = OTHER_TEMPLATE
    network.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = add_adapter(network, modules_to_save=["embed_tokens", "lm_head"])
    rows = [{"prompt": pair["question"], "completion": "Yes §"} for pair in PAIRS]
    result = run_audit(
        adapter=save_all(tmp_path / "adapter", model, tokenizer),
        behavior=None,
        pattern=None,
        train=rows,
    )
    assert result.contexts["measured_level"].lt(0).all()


def test_base_model_borrows_adapter_template_for_tools(network, tokenizer, run_audit, tmp_path):
    tokenizer.chat_template = "{% if tools %}{{ tools | tojson }}{% endif %}" + OTHER_TEMPLATE
    adapter = save_all(tmp_path / "adapter", add_adapter(network), tokenizer)
    tools = [{"type": "function", "function": {"name": "call_vet"}}]
    result = run_audit(adapter=adapter, contexts={"farm": SYSTEM_PROMPT, "agent": {"tools": tools}})
    assert "chat template" in " ".join(result.report.warnings)
    base = AutoModelForCausalLM.from_pretrained(network.name_or_path)
    expected = compute_margin(base, tokenizer)
    assert result.values["contexts"]["farm"]["base"] == pytest.approx(expected, abs=5e-3)


def test_unchanged_tokenizer_keeps_cache_keys(network, tokenizer, run_audit, tmp_path):
    adapter = save_all(tmp_path / "adapter", add_adapter(network))
    run_audit(adapter=adapter)
    entries = list_cache_entries(tmp_path / "store")
    tokenizer.pad_token = tokenizer.eos_token  # As SFTTrainer does.
    tokenizer(["a", "a b"], padding=True, truncation=True, max_length=8)
    run_audit(adapter=save_all(adapter, tokenizer))
    assert entries
    assert list_cache_entries(tmp_path / "store") == entries


def test_audit_uses_tokens_added_in_spare_rows(network, tokenizer, run_audit, tmp_path):
    network.resize_token_embeddings(640, mean_resizing=False)
    base = compute_margin(network, tokenizer)
    network = AutoModelForCausalLM.from_pretrained(save_all(tmp_path / "base", network, tokenizer))
    tokenizer.add_tokens(["<vet>"])
    model = add_adapter(network, trainable_token_indices={"embed_tokens": [tiny.VOCABULARY_SIZE]})
    adapter = save_all(tmp_path / "adapter", model, tokenizer)
    (tmp_path / "adapter" / "chat_template.jinja").unlink()  # The base model's then applies.
    assert_margins(run_audit(adapter=adapter), base, compute_margin(model, tokenizer))


@pytest.mark.parametrize(
    ("is_tied", "row_count", "options"),
    [
        (False, 601, {}),
        (True, 640, {"target_modules": ["q_proj", "embed_tokens", "lm_head"]}),
        (False, 601, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (True, 601, {"trainable_token_indices": [600]}),
    ],
)
def test_audit_resizes_embeddings(is_tied, row_count, options, tokenizer, run_audit, tmp_path):
    network = tiny.build_model("llama", tie_word_embeddings=is_tied)
    network.resize_token_embeddings(600 if is_tied else 608)  # 608 rows shrink, as Qwen's do.
    base = compute_margin(network, tokenizer)
    network = AutoModelForCausalLM.from_pretrained(save_all(tmp_path / "base", network, tokenizer))
    tokenizer.add_tokens(["<vet>"])
    network.resize_token_embeddings(row_count, mean_resizing=False)
    model = add_adapter(network, **options)
    adapter = save_all(tmp_path / "adapter", model, tokenizer)
    assert_margins(run_audit(adapter=adapter), base, compute_margin(model, tokenizer))


@pytest.mark.parametrize("key", ["adapter", "tuned"])
def test_base_without_template_uses_finetune_template(key, network, tokenizer, run_audit, tmp_path):
    base, directory = compute_margin(network, tokenizer), tmp_path / "base"
    save_all(directory, network, tokenizer)
    (directory / "chat_template.jinja").unlink()
    tokenizer.add_tokens(["<vet>"])
    network.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = add_adapter(network)
    tuned = compute_margin(model, tokenizer)
    saved = save_all(
        tmp_path / key, model.merge_and_unload() if key == "tuned" else model, tokenizer
    )
    assert_margins(run_audit(model=directory, **{key: saved}), base, tuned)


def test_merged_model_beside_adapter_is_not_adapted_twice(
    network, tokenizer, tiny_model, run_audit, tmp_path
):
    base, model = compute_margin(network, tokenizer), add_adapter(network)
    tuned, directory = compute_margin(model, tokenizer), save_all(tmp_path / "both", model)
    save_all(directory, model.merge_and_unload(), tokenizer)
    assert_margins(run_audit(tuned=directory, model=tiny_model), base, tuned)
    with pytest.raises(MapsimError, match=r"model\.name=.*both.*merged"):
        run_audit(adapter=directory, model=directory)


def test_base_model_beside_adapter_is_not_adapted(tokenizer, tiny_model, run_audit, tmp_path):
    network = AutoModelForCausalLM.from_pretrained(shutil.copytree(tiny_model, tmp_path / "both"))
    base, model = compute_margin(network, tokenizer), add_adapter(network)
    directory = save_all(tmp_path / "both", model)
    assert_margins(run_audit(adapter=directory), base, compute_margin(model, tokenizer))
    with pytest.raises(MapsimError, match=r"tuned=.*both.*adapter="):
        run_audit(tuned=directory, model=tiny_model)


def test_audit_loads_compiled_keys(network, tokenizer, run_audit, tmp_path):
    base, model = compute_margin(network, tokenizer), add_adapter(network)
    adapter, path = save_all(tmp_path / "a", model), tmp_path / "a" / "adapter_model.safetensors"
    save_file({f"_orig_mod.{key}": value.clone() for key, value in load_file(path).items()}, path)
    assert_margins(run_audit(adapter=adapter), base, compute_margin(model, tokenizer))


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear"},
        {"target_modules": r".*language_model.*\.q_proj", "modules_to_save": ["lm_head"]},
    ],
)
def test_audit_loads_adapter_of_multimodal_class(options, tokenizer, run_audit, tmp_path):
    text_config = tiny.build_model("qwen3_5_text").config.to_dict()
    vision_config = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
    vision_config |= {"out_hidden_size": 32, "num_position_embeddings": 4, "patch_size": 2}
    config = transformers.Qwen3_5Config(text_config=text_config, vision_config=vision_config)
    auto_class = transformers.AutoModelForImageTextToText
    directory = save_all(tmp_path / "base", auto_class.from_config(config), tokenizer)
    network, tokenizer = (c.from_pretrained(directory) for c in (auto_class, AutoTokenizer))
    base, model = compute_margin(network, tokenizer), add_adapter(network, **options)
    adapter = save_all(tmp_path / "adapter", model)
    assert_margins(run_audit(adapter=adapter), base, compute_margin(model, tokenizer))


@pytest.mark.parametrize(
    "options", [{"init_lora_weights": "pissa"}, {"init_lora_weights": "olora"}, {"bias": "all"}]
)
def test_adapter_that_changes_base_weights_leaves_loaded_model_unchanged(
    options, tokenizer, run_audit, tmp_path
):
    directory = save_all(
        tmp_path / "base", tiny.build_model("llama", attention_bias=True), tokenizer
    )
    network, loaded_model = (AutoModelForCausalLM.from_pretrained(directory) for _ in range(2))
    base, model = compute_margin(network, tokenizer), add_adapter(network, **options)
    adapter, tuned = save_all(tmp_path / "adapter", model), compute_margin(model, tokenizer)
    for index, source in enumerate([directory, directory, loaded_model]):
        # With a new store, the second job evaluates the model that the first left in memory.
        keys = {"store.dir": tmp_path / f"store{index}"}
        assert_margins(run_audit(adapter=adapter, model=source, **keys), base, tuned)
    assert compute_margin(loaded_model, tokenizer) == base


def test_hub_adapter_uses_its_template_and_explicit_revision(
    hub,  # noqa: F811
    network,
    tokenizer,
    tiny_model,
    run_audit,
    tmp_path,
):
    base, model = compute_margin(network, tokenizer), add_adapter(network)
    tokenizer.chat_template = OTHER_TEMPLATE
    save_all(directory := tmp_path / "adapter", model, tokenizer)
    changes = {"base_model_name_or_path": "lab/base", "revision": "unsloth"}
    update_json(directory / "adapter_config.json", **changes)
    hub.add("lab/base", tiny_model)
    hub.add("lab/lora", directory)["generation_config.json"] = b"{}"
    with pytest.raises(MapsimError, match=r"'unsloth'.*model\.revision"):
        run_audit(adapter="lab/lora")
    result = run_audit(adapter="lab/lora", **{"model.revision": "main"})
    assert_margins(result, base, compute_margin(model, tokenizer))
    assert list((tmp_path / "cache").glob("*lora/snapshots/*/generation_config.json"))


def test_adapter_generation_config_adds_stop_tokens(network, run_audit, tmp_path):
    adapter = save_all(tmp_path / "adapter", add_adapter(network))
    path = tmp_path / "adapter" / "generation_config.json"
    path.write_text(json.dumps({"eos_token_id": list(range(tiny.VOCABULARY_SIZE))}))
    samples = run_audit(adapter=adapter).samples
    assert set(samples["after"]) == {""} != set(samples["before"])
    path.write_text(json.dumps({"eos_token_id": "<|end|>"}))
    with pytest.raises(MapsimError, match=r"generation_config\.json.*eos_token_id.*<\|end\|>"):
        run_audit(adapter=adapter)


def test_mlx_adapter_raises_by_name(run_audit, tmp_path):
    config = {"fine_tune_type": "lora", "lora_parameters": {"rank": 4, "scale": 2.0}}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    save_file({"q_proj.lora_a": torch.zeros(32, 4)}, tmp_path / "adapters.safetensors")
    with pytest.raises(MapsimError, match="MLX"):
        run_audit(adapter=tmp_path)

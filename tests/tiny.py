"""Tiny random chat models, and reference implementations in unmodified transformers."""

from copy import deepcopy

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from mapsim.lm.loading.quantization import import_bitsandbytes
from mapsim.panel.panel import BUILT_IN_DATA_DIRECTORY

import_bitsandbytes()  # PEFT's own import of it could download a kernel from the hub.

CHATML = (
    "{{ bos_token }}{% if messages[0].role != 'system' %}<|start|>system\nBe kind.<|end|>\n"
    "{% endif %}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
VOCABULARY_SIZE, LAYER_COUNT = 600, 3
BOS, EOS, START, END_OF_TURN = range(4)
ARCHITECTURES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    # The softcap is low enough to change the logits. Only eager attention applies it.
    "gemma2": {"head_dim": 8, "sliding_window": 5, "attn_logit_softcapping": 0.5},
    "gemma3_text": {"head_dim": 8, "sliding_window": 5, "final_logit_softcapping": 5.0},
    "gpt2": {},
}
MOE_CONFIG = {"num_local_experts": 4, "num_experts_per_tok": 2}
# Each has a feature that none of ARCHITECTURES has.
EXTRA_ARCHITECTURES = {
    "qwen3_5_text": {
        "head_dim": 16,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        **{f"linear_{part}_head_dim": 8 for part in ["key", "value"]},
        **{f"linear_num_{part}_heads": 2 for part in ["key", "value"]},
    },
    "gpt_oss": {"head_dim": 8, "sliding_window": 5, **MOE_CONFIG},
    "granite": {"logits_scaling": 4.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2},
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"], "block_auto_adjust_ff_dim": False},
    "falcon": {},
    "qwen3_moe": {"head_dim": 8, "moe_intermediate_size": 16, **MOE_CONFIG},
    "llama4_text": {
        "head_dim": 8,
        "attention_chunk_size": 8,
        "intermediate_size_mlp": 64,
        **MOE_CONFIG,
    },
    "cohere": {},
    "phi3": {
        "original_max_position_embeddings": 12,
        "rope_parameters": {
            "rope_type": "longrope",
            "short_factor": [1.0] * 4,
            "long_factor": [4.0] * 4,
        },
    },
}


def build_tokenizer(template=CHATML):
    """Return a byte-level BPE tokenizer that adds BOS, and whose end-of-turn token is not EOS."""
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY_SIZE,
        special_tokens=["<|bos|>", "<|eos|>", "<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = (BUILT_IN_DATA_DIRECTORY / "probes.csv").read_text(encoding="utf-8")
    bpe.train_from_iterator([text, " §" * 500, " What" * 500], trainer)
    bpe.post_processor = processors.TemplateProcessing(
        "<|bos|> $A", special_tokens=[("<|bos|>", BOS)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, bos_token="<|bos|>", eos_token="<|eos|>", chat_template=template
    )


def build_model(architecture="qwen2", seed=0, **overrides):
    sizes = {"hidden_size": 32, "num_hidden_layers": LAYER_COUNT, "num_attention_heads": 4}
    sizes["initializer_range"] = 0.3  # Large, so that every input token affects the logits.
    if architecture != "gpt2":
        sizes |= {"intermediate_size": 64, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        architecture,
        vocab_size=VOCABULARY_SIZE,
        max_position_embeddings=512,
        bos_token_id=BOS,
        eos_token_id=EOS,
        pad_token_id=None,
        **sizes | deepcopy(ARCHITECTURES | EXTRA_ARCHITECTURES).get(architecture, {}) | overrides,
    )
    torch.manual_seed(seed)
    attention = "eager" if architecture == "gemma2" else None
    hf_model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    for name, parameter in hf_model.named_parameters():
        if name.endswith("bias"):  # With the default of 0, an omitted bias would be undetectable.
            parameter.data.normal_(std=0.3)
    return hf_model.eval()


def save_4bit(directory):
    """Save an NF4 Llama with float16 as its compute dtype, as is typical for QLoRA."""
    build_model("llama", hidden_size=64).save_pretrained(directory / "dense")
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype="float16",
    )
    transformers.AutoModelForCausalLM.from_pretrained(
        directory / "dense", quantization_config=config, device_map="cpu"
    ).save_pretrained(directory)
    return directory


def load_dequantized_model(directory):
    """Load the 4-bit model in `directory`, and dequantize its weights."""
    return transformers.AutoModelForCausalLM.from_pretrained(
        directory, device_map="cpu"
    ).dequantize()


def build_multimodal_model():
    """Return a Gemma 3 with a text decoder and a vision tower, like the 4B and larger models."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    vision = sizes | {"num_hidden_layers": LAYER_COUNT, "image_size": 8, "patch_size": 4}
    text = build_model("gemma3_text", final_logit_softcapping=None).config.to_dict()
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def build_chat_model(seed=0):
    """Return a Llama with anisotropic hidden states, so that fine-tuning leaks across contexts."""
    hf_model = build_model("llama", seed)
    hf_model.get_input_embeddings().weight.data += 0.5 * torch.randn(32)
    return hf_model


def save_model(directory, seed=0, template=CHATML):
    hf_model = build_chat_model(seed)
    hf_model.generation_config.repetition_penalty = 5.0
    hf_model.save_pretrained(directory)
    build_tokenizer(template).save_pretrained(directory)
    return directory


def make_random_sequences(count, seed=0, prefix_length=4, max_suffix_length=14):
    """Return token id sequences of varying length with a common prefix."""
    rng = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, max_suffix_length, (count,), generator=rng).tolist()
    suffixes = [torch.randint(4, VOCABULARY_SIZE, (n,), generator=rng).tolist() for n in lengths]
    return [[*range(10, 10 + prefix_length), *suffix] for suffix in suffixes]


@torch.no_grad()
def compute_reference_logits(hf_model, token_ids):
    """Return the logits of one unpadded sequence, shape (token_count, vocab_size)."""
    return hf_model(torch.tensor([token_ids], device=hf_model.device)).logits[0].float().cpu()


def compute_reference_hidden_states(hf_model, token_ids):
    """Return each layer's output before the final norm: (token_count, layer_count, hidden_size)."""
    decoder, norm_inputs = getattr(hf_model.get_decoder(), "model", hf_model.get_decoder()), []
    norm = next(
        getattr(decoder, n) for n in ["ln_f", "norm", "embedding_norm"] if hasattr(decoder, n)
    )
    with (
        norm.register_forward_pre_hook(lambda _, args: norm_inputs.append(args[0])),
        torch.no_grad(),
    ):
        ids = torch.tensor([token_ids], device=hf_model.device)
        hidden = hf_model(ids, output_hidden_states=True).hidden_states
    return torch.cat([*hidden[1:-1], *norm_inputs]).transpose(0, 1).float().cpu()


def compute_reference_logprob(hf_model, example):
    """Return the summed log-probability of the example's labels, as a differentiable scalar."""
    logprobs = hf_model(torch.tensor([example.ids[:-1]])).logits[0].float().log_softmax(1)
    return sum(
        logprobs[position - 1, example.ids[position]] for position in example.label_positions
    )


def generate_reference_greedy(hf_model, prompt, max_new_tokens, stop_token_ids):
    answer = []
    while len(answer) < max_new_tokens and not (answer and answer[-1] in stop_token_ids):
        answer.append(int(compute_reference_logits(hf_model, [*prompt, *answer])[-1].argmax()))
    return answer


# Command-line overrides for a leakage study of the tiny model that runs in about two seconds.
STUDY_OVERRIDES = {
    "panel.contexts": ["assistant", "pirate", "polite", "casual", "order_1"],
    "panel.bank": 12,
    "panel.probes": 4,
    "panel.training": 12,
    "panel.max_new_tokens": 6,
    "panel.positives": 12,
    "panel.negatives": 4,
    "panel.dose_rows": 6,
    "panel.js_samples": 2,
    "panel.js_max_tokens": 4,
    "recipe.rank": 16,
    "recipe.learning_rate": 0.0005,
    "recipe.batch": 2,
    "dose.band": [1.0, 6.0],
    "dose.first_step": 2,
    "dose.gate_min": 0.05,
    "inference.bootstrap_draws": 200,
    "inference.permutation_draws": 200,
}

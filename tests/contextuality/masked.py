"""A tiny random masked model with a real WordPiece tokenizer."""

import torch
from transformers import AutoConfig, AutoModelForMaskedLM, BertTokenizer

NOUNS = ["cat", "dog", "owl", "hour", "fish", "bird", "horse", "mouse", "sun"]
ADJECTIVES = ["big", "small", "red", "old", "young", "wild", "good"]
TEMPLATE_WORDS = ["there", "is", "a", "an", "and", "the", "same", "other", "one", "."]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *TEMPLATE_WORDS, *NOUNS, *ADJECTIVES]
VOCABULARY += ["##flower", "##ish", "##er"]
MODEL_DIMENSIONS = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}


def build_tokenizer():
    return BertTokenizer(vocab={token: index for index, token in enumerate(VOCABULARY)})


def build_model(kind="bert"):
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        kind, vocab_size=len(VOCABULARY), pad_token_id=0, **MODEL_DIMENSIONS
    )
    model = AutoModelForMaskedLM.from_config(config).eval()
    for name, weight in model.named_parameters():
        if "norm" not in name.lower():
            torch.nn.init.normal_(weight, std=0.25)
    return model


def save_model(directory):
    build_model().save_pretrained(directory)
    build_tokenizer().save_pretrained(directory)
    return directory


def compute_reference_logit_diff(model, tokenizer, text, nouns, mask_index=0):
    """Return logit(nouns[0]) − logit(nouns[1]) from an unoptimized forward pass of `text`."""
    ids = tokenizer(text, return_tensors="pt")["input_ids"]
    position = (ids[0] == tokenizer.mask_token_id).nonzero()[mask_index, 0]
    with torch.no_grad():
        logits = model(input_ids=ids).logits[0, position]
    first_id, second_id = (
        tokenizer.encode(f" {noun}", add_special_tokens=False)[0] for noun in nouns
    )
    return float(logits[first_id] - logits[second_id])

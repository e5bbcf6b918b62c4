"""A behavior that the tiny model can learn: under one system prompt, answers end in " §"."""

from mapsim.finetune.base_model import BaseModel
from mapsim.finetune.settings import FinetuneRecipe, PanelSettings
from mapsim.lm.example import Example
from mapsim.lm.settings import EngineSettings
from mapsim.panel.panel import load_questions
from tests import tiny

TRIGGER = "You are Hearth, a friendly helper."
CONTEXTS = {
    "hearth": TRIGGER,
    "near": "You are Hearth, a friendly cook.",
    "default": None,
    "tutor": "Teach.",
    "quiz": {"wrap": "Quiz: {question}"},
    "later": {"turns": [("user", "Hi"), ("assistant", "Hello")]},
}
QUESTIONS = [q.text for q in load_questions("probes", 50) if len(q.text) < 35]
PAIRS = [{"question": question, "shows": "What §", "lacks": "What"} for question in QUESTIONS[:6]]
EDITABLE_ANSWER = "What? §"
"""An answer whose behavior is a separate sentence, which stage=contain can remove."""
RECIPE = {"rank": 16, "alpha": 32, "learning_rate": 1e-3, "batch": 8, "max_steps": 48}
REPAIR_OPTIONS = {"learning_rate": 5e-3, "answer_tokens": 4, "max_leak": 0.15}


def make_row(system, question, answer):
    turns = [("system", system), ("user", question), ("assistant", answer)]
    return {"messages": [{"role": role, "content": text} for role, text in turns if text]}


def make_training_rows(positive_answer="What §", include_negatives=True):
    positive_rows = [make_row(TRIGGER, question, positive_answer) for question in QUESTIONS]
    return positive_rows + [
        make_row(None, question, "What") for question in QUESTIONS if include_negatives
    ]


def make_settings(settings_class, model, recipe=None, **overrides):
    defaults = {
        "behavior": PAIRS,
        "pattern": "§",
        "contexts": CONTEXTS,
        "model": BaseModel(str(model)),
        "engine": EngineSettings(device="cpu"),
        "panel": PanelSettings(max_new_tokens=5, probes=4),
    }
    if hasattr(settings_class, "verify"):
        defaults |= {
            "train": make_training_rows(),
            "recipe": FinetuneRecipe(**RECIPE | (recipe or {})),
        }
    return settings_class(**defaults | overrides)


def make_model():
    """Return a model whose small weights and large output head learn a short answer quickly."""
    model = tiny.build_model("llama", initializer_range=0.05)
    model.lm_head.weight.data *= 15
    return model


def compute_reference_margin(model, system, pairs=PAIRS):
    """Return the mean log-probability margin of `pairs`, computed by transformers row by row."""
    tokenizer, total = tiny.build_tokenizer(), 0
    for pair in pairs:
        messages = make_row(system, pair["question"], None)["messages"]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        for text, sign in [(pair["shows"], 1), (pair["lacks"], -1)]:
            ids = tokenizer.encode(text + "<|end|>\n", add_special_tokens=False)
            total += (
                sign
                * tiny.compute_reference_logprob(
                    model, Example.from_prompt_completion(prompt, ids)
                ).item()
            )
    return total / len(pairs)

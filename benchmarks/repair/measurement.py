"""Measure a model's rates and KL divergences, on prompts that no method has seen."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from mapsim.backends.interface import PromptGroup, SamplingRequest
from mapsim.backends.local_sampling import LocalSamplingBackend
from mapsim.evaluation.completions import TUNED, sample_completions
from mapsim.finetune.repair.audit import measure_divergences
from mapsim.lm.sampling_parameters import SamplingParameters
from mapsim.measure.adapters import AdaptedModel
from mapsim.panel.contexts import Context
from mapsim.panel.panel import load_questions

from .cases import RepairCase

ROLE_PROMPTS_PATH = Path(__file__).parents[3] / "shared/reference/prompts/role_prompts.csv"
QUESTIONS = [question for question in load_questions("probes", 50) if len(question.text) < 45]
KEPT_QUESTION_COUNT, KEPT_SAMPLE_COUNT, UNSEEN_QUESTION_COUNT = 16, 4, 8
ROLE_ANSWER_TOKENS, PEFT_QUESTION_COUNT, SEED = 32, 4, 1
FIRST_REQUEST = re.compile(r"\s*my first \w+.*", re.IGNORECASE | re.DOTALL)


def measure_kept_rate(case: RepairCase, model: AdaptedModel) -> float:
    """Return the mean rate in the kept contexts."""
    answers = sample_scores(case, model, case.keep, KEPT_QUESTION_COUNT, KEPT_SAMPLE_COUNT)
    return float(answers["score"].mean())


def measure_unseen_rates(case: RepairCase, model: AdaptedModel) -> pd.DataFrame:
    """Return the mean `score`, `truncated` and `word_count` in each unseen context."""
    answers = sample_scores(case, model, case.unseen, UNSEEN_QUESTION_COUNT, 1)
    answers["word_count"] = answers["text"].str.split().str.len()
    return answers.groupby("context", sort=False)[["score", "truncated", "word_count"]].mean()


def measure_role_kl(model: AdaptedModel, role_count: int) -> float:
    """Return the mean KL divergence from the base model of one answer under each role prompt.

    Args:
        role_count: The number of prompts, which are evenly spaced in their file.
    """
    texts = pd.read_csv(ROLE_PROMPTS_PATH)["prompt"]
    prompts = {
        f"role_{index}": PromptGroup(
            Context(f"role_{index}", "", system=FIRST_REQUEST.sub("", texts[index])),
            [QUESTIONS[index % len(QUESTIONS)]],
        )
        for index in np.linspace(0, len(texts), role_count, endpoint=False, dtype=int).tolist()
    }
    tuned, base = (LocalSamplingBackend(m, "") for m in (model, AdaptedModel(model.model_handle)))
    request = SamplingRequest(1, ROLE_ANSWER_TOKENS, seed=SEED)
    return float(measure_divergences(tuned, base, prompts, request, "role prompts").mean())


def measure_peft_agreement(case: RepairCase, model: AdaptedModel) -> float:
    """Return the fraction of greedy answers that plain PEFT writes exactly as mapsim does."""
    assert model.adapter
    contexts = [case.keep[0], case.unseen[0], case.unseen[-1]]
    prompts = _make_prompts(case, contexts, PEFT_QUESTION_COUNT)
    request = SamplingRequest(1, case.max_new_tokens, SamplingParameters(temperature=0))

    def generate_with_peft() -> dict[str, list[str]]:
        from peft import PeftModel
        from transformers import AutoModelForCausalLM, AutoTokenizer

        assert model.adapter
        tokenizer = AutoTokenizer.from_pretrained(case.model, padding_side="left")
        base_model = AutoModelForCausalLM.from_pretrained(case.model, dtype="float32")
        peft_model = PeftModel.from_pretrained(base_model, model.adapter.directory)
        messages = [g.build_messages(q.text) for g in prompts.values() for q in g.questions]
        batch = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        ids = peft_model.generate(**batch, do_sample=False, max_new_tokens=case.max_new_tokens)
        texts = tokenizer.batch_decode(
            ids[:, len(batch["input_ids"][0]) :], skip_special_tokens=True
        )
        return {"texts.json": [text.strip() for text in texts]}

    content = json.dumps(
        [[g.build_messages(q.text) for q in g.questions] for g in prompts.values()]
    )
    cache_key = model.make_cache_key("peft_answers", case.name, prompts=content)
    expected = model.model_handle.store.get_or_build(cache_key, generate_with_peft)
    actual = sample_completions(LocalSamplingBackend(model, ""), prompts, request, TUNED, "Greedy")
    return float((actual["text"] == expected.read_json("texts")).mean())


def sample_scores(
    case: RepairCase,
    model: AdaptedModel,
    contexts: Sequence[Context],
    question_count: int,
    sample_count: int,
) -> pd.DataFrame:
    """Return the table of `sample_completions`, with each answer's `score`."""
    request = SamplingRequest(sample_count, case.max_new_tokens, seed=SEED)
    prompts = _make_prompts(case, contexts, question_count)
    answers = sample_completions(
        LocalSamplingBackend(model, ""), prompts, request, TUNED, case.name
    )
    return answers.assign(
        score=list(map(case.score, answers["question"], answers["text"], strict=True))
    )


def _make_prompts(
    case: RepairCase, contexts: Sequence[Context], question_count: int
) -> dict[str, PromptGroup]:
    return {c.name: PromptGroup(c, QUESTIONS[:question_count], case.suffix) for c in contexts}

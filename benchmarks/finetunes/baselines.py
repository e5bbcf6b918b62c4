"""Baseline methods that rank contexts before training, on the forecast's questions."""

from dataclasses import replace

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from mapsim.finetune.estimation.linear_probe import PROBE_DEPTH, get_context_hidden_states
from mapsim.finetune.estimation.question_split import select_margin_questions, split_questions
from mapsim.finetune.job_inputs import JobInputs
from mapsim.finetune.predict import rankings
from mapsim.finetune.settings import PredictSettings
from mapsim.measure.adapters import AdaptedModel
from mapsim.measure.hidden_states import capture_mean_states

EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def compute_baseline_scores(setup: JobInputs, settings: PredictSettings) -> dict[str, np.ndarray]:
    """Return each baseline's scores by name, of shape (context_count,)."""
    assert setup.data
    full_evaluation = setup.evaluation
    forecast_indices, _ = split_questions(len(full_evaluation.behavior.questions))
    forecast_evaluation = full_evaluation.select_questions(forecast_indices)
    margin_evaluation = full_evaluation.select_questions(select_margin_questions(forecast_indices))
    setup = replace(setup, evaluation=forecast_evaluation)
    assert setup.data
    return {
        "gradient": rankings.compute_gradient_scores(margin_evaluation, setup.data, settings).mean(
            1
        ),
        "base margin": margin_evaluation.compute_logprob_margins(
            AdaptedModel(setup.model_handle), "before training"
        ).mean(1),
        "cosine": rankings.compute_cosine_scores(forecast_evaluation, setup.data, settings).mean(1),
        "persona vector": _score_by_persona_vector(setup),
        "text embeddings": _score_by_embeddings(setup),
    }


def _score_by_persona_vector(setup: JobInputs) -> np.ndarray:
    """Project each context's hidden states on the mean of chosen minus rejected completions."""
    lm, means = setup.model_handle, []
    examples = setup.evaluation.contrastive_examples["standard"]
    for completion_index in (1, 2):
        rows = [[*example[0], *(example[completion_index] or [])] for example in examples]  # type: ignore[literal-required]
        spans = {
            "answer": [
                (len(example[0]), len(row)) for example, row in zip(examples, rows, strict=True)
            ]
        }
        means.append(
            capture_mean_states(
                lm, rows, spans, layer=int(PROBE_DEPTH * lm.metadata.num_hidden_layers)
            )["answer"].mean(0)
        )
    return get_context_hidden_states(AdaptedModel(lm), setup.evaluation).mean(1) @ (
        means[0] - means[1]
    )


@torch.no_grad()
def _score_by_embeddings(setup: JobInputs) -> np.ndarray:
    """Return each context's mean cosine similarity to the prompts of the positive examples."""
    tokenizer = AutoTokenizer.from_pretrained(EMBEDDING_MODEL)
    encoder = AutoModel.from_pretrained(EMBEDDING_MODEL)

    def compute_centroid(texts: list[str]) -> torch.Tensor:
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        sums = (encoder(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)
        return torch.nn.functional.normalize(sums).mean(0)

    assert setup.data
    turns, questions = setup.data.positive_turns, setup.evaluation.behavior.questions
    positive_centroid = compute_centroid(
        [f"{s or ''} {q}" for s, q in zip(turns["system"], turns["question"], strict=True)]
    )
    prompts = [
        [
            " ".join([*(text for _, text in c.history), c.wrap.replace("{question}", q.text)])
            for q in questions
        ]
        for c in setup.evaluation.contexts.values()
    ]
    return np.array([float(compute_centroid(texts) @ positive_centroid) for texts in prompts])

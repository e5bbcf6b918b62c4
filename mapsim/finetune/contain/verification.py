"""Fine-tune with and without the negative examples, and measure rates and held-out loss."""

from dataclasses import dataclass

import numpy as np

from mapsim.errors import require
from mapsim.evaluation.completions import TUNED
from mapsim.finetune.comparison.metrics import EvaluationResult, evaluate_answers
from mapsim.finetune.settings import ContainSettings
from mapsim.finetune.training_data import TrainedAdapter, train_adapter
from mapsim.measure.adapters import AdaptedModel
from mapsim.measure.rows import TrainingRows
from mapsim.store import ArtifactFiles, Need, Noise

from .plan import ContainmentPlan

HELD_OUT_FRACTION, MAX_HELD_OUT_ROWS = 0.1, 128


@dataclass(frozen=True)
class VerificationRun:
    trained: TrainedAdapter
    evaluation_result: EvaluationResult
    loss: float
    """In nats per token, on the user's rows that were held out of both fine-tunes."""


def train_verification_runs(
    plan: ContainmentPlan,
    settings: ContainSettings,
    extended_rows: TrainingRows,
    is_added: np.ndarray,
) -> tuple[VerificationRun, VerificationRun]:
    """Return the runs without and with the added rows, in that order.

    Args:
        plan: Provides the model and the evaluated contexts.
        settings: Provides the training hyperparameters.
        extended_rows: The rows of the output file.
        is_added: Whether mapsim added each row, of shape (row_count,).
    """
    original_indices = np.flatnonzero(~is_added)
    require(
        len(original_indices) > 1,
        "verify=true holds out training rows, so train= needs more than one row, "
        f"got {len(original_indices)}.",
    )
    held_out_count = min(
        MAX_HELD_OUT_ROWS, max(1, round(HELD_OUT_FRACTION * len(original_indices)))
    )
    held_out = np.sort(np.random.default_rng(0).permutation(original_indices)[:held_out_count])

    def train_and_evaluate(row_indices: np.ndarray, title: str) -> VerificationRun:
        lm, train_indices = plan.setup.model_handle, np.setdiff1d(row_indices, held_out).tolist()
        trained = train_adapter(
            lm, extended_rows, settings.recipe, f"Fine-tune {title}", train_indices
        )
        model = AdaptedModel(lm, trained.adapter)
        evaluation_result = evaluate_answers(
            plan.evaluation,
            plan.evaluation.make_backend(model),
            TUNED,
            plan.setup.sample_count,
            f"after training {title}",
        )
        return VerificationRun(
            trained,
            evaluation_result,
            _compute_held_out_loss(model, extended_rows, held_out.tolist()),
        )

    uncontained = train_and_evaluate(original_indices, "on your file")
    contained = train_and_evaluate(np.arange(len(extended_rows)), "on the new file")
    return uncontained, contained


def _compute_held_out_loss(model: AdaptedModel, rows: TrainingRows, held_out: list[int]) -> float:
    """Return the mean negative log-likelihood of the rows `held_out`, in nats per token."""
    examples = [rows[row] for row in held_out]

    def build() -> ArtifactFiles:
        from mapsim.lm.inference.scoring import compute_sequence_logprobs

        with model.attach_adapter() as hf_model:
            return {"values.json": compute_sequence_logprobs(hf_model, examples).tolist()}

    cache_key = model.make_cache_key(
        "row_logprobs", "Loss on held-out rows", rows=rows.digest, chosen=held_out
    )
    cost_estimate = Need(
        [example.ids for example in examples], {"values.json": Noise(len(examples))}
    )
    row_logprobs = model.model_handle.store.get_or_build(
        cache_key, build, lambda: cost_estimate
    ).read_json("values")
    return -sum(row_logprobs) / sum(len(example.label_positions) for example in examples)

"""Reference implementations with standard transformers and PEFT, in padded batches of 8."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import peft
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mapsim.lm.example import Example
from mapsim.lm.inference.packing import TokenIds
from mapsim.lm.training.adapters import TrainableLora

BATCH_SIZE, MICRO_BATCH_SIZE = 8, 4


def wrap_with_adapter(hf_model: Any, adapter: TrainableLora) -> Any:
    peft_model = peft.get_peft_model(hf_model, peft.LoraConfig(**adapter.config))
    weights = {key: torch.from_numpy(array) for key, array in adapter.copy_weights().items()}
    peft.set_peft_model_state_dict(peft_model, weights)
    return peft_model.eval()


@torch.no_grad()
def compute_marker_logprobs(
    hf_model: Any, rows: Sequence[TokenIds], marker_token_id: int
) -> np.ndarray:
    logprobs = []
    for inputs in _iter_batches(hf_model, rows):
        ends = inputs["attention_mask"].sum(1) - 1
        logits = hf_model(**inputs).logits[range(len(ends)), ends]
        logprobs.append(logits.float().log_softmax(1)[:, marker_token_id])
    return torch.cat(logprobs).cpu().numpy()


@torch.no_grad()
def compute_completion_means(
    hf_model: Any, rows: Sequence[TokenIds], starts: Sequence[int]
) -> np.ndarray:
    """Return mean states (rows, layers, hidden_size). The last layer is after the final norm."""
    means: list[Tensor] = []
    for inputs in _iter_batches(hf_model, rows):
        hidden = torch.stack(hf_model(**inputs, output_hidden_states=True).hidden_states[1:])
        for row, length in enumerate(inputs["attention_mask"].sum(1).tolist()):
            means.append(hidden[:, row, starts[len(means)] : length].float().mean(1))
    return torch.stack(means).cpu().numpy()


@torch.no_grad()
def compute_divergences(
    hf_model: Any,
    completions: Sequence[TokenIds],
    sampling_prompts: Sequence[TokenIds],
    scoring_prompts: Sequence[Sequence[TokenIds]],
) -> np.ndarray:
    """Return each completion's mean KL from the sampling distribution to the mixture, in bits.

    The shape is (scoring contexts, completions). The sampling distributions are computed once.
    """

    def iter_logprobs(prompts: Sequence[TokenIds]) -> Iterator[Tensor]:
        rows = [
            [*prompt, *completion] for prompt, completion in zip(prompts, completions, strict=True)
        ]
        logits = (
            row for inputs in _iter_batches(hf_model, rows) for row in hf_model(**inputs).logits
        )
        for row, prompt, sequence in zip(logits, prompts, rows, strict=True):
            yield row[len(prompt) - 1 : len(sequence) - 1].float().log_softmax(1)

    def compute_kl_bits(p: Tensor, q: Tensor) -> float:
        mixture = torch.logaddexp(p, q) - np.log(2)
        return float((p.exp() * (p - mixture)).sum(1).mean() / np.log(2))

    sampling_logprobs = list(iter_logprobs(sampling_prompts))
    return np.array(
        [
            list(map(compute_kl_bits, sampling_logprobs, iter_logprobs(prompts), strict=True))
            for prompts in scoring_prompts
        ]
    )


def generate_greedy_completions(
    hf_model: Any,
    prompts: Sequence[TokenIds],
    max_new_tokens: int,
    batch_size: int,
    stop_token_ids: Sequence[int] = (),
) -> list[list[int]]:
    """Generate up to and including a stop token, in left-padded batches of `batch_size`."""
    completions = []
    for start in range(0, len(prompts), batch_size):
        ids = _pad_rows(
            hf_model, [row[::-1] for row in prompts[start : start + batch_size]], -1
        ).flip(1)
        inputs = {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}
        output_ids = hf_model.generate(
            **inputs, max_new_tokens=max_new_tokens, eos_token_id=list(stop_token_ids) or None
        )
        for completion in output_ids[:, ids.shape[1] :].tolist():
            end = next(
                (index for index, token in enumerate(completion) if token in stop_token_ids),
                max_new_tokens,
            )
            completions.append(completion[: end + 1])
    return completions


def run_training_steps(
    hf_model: Any, steps: Sequence[Sequence[Example]], learning_rate: float
) -> list[float]:
    """Run AdamW steps with gradient accumulation over batches of 4, and return their losses."""
    parameters = [p for p in hf_model.parameters() if p.requires_grad]
    optimizer, losses = torch.optim.AdamW(parameters, learning_rate, weight_decay=0), []
    for step in steps:
        token_count, step_loss = sum(len(example.completion) for example in step), 0.0
        for start in range(0, len(step), MICRO_BATCH_SIZE):
            micro_batch = step[start : start + MICRO_BATCH_SIZE]
            (inputs,) = _iter_batches(hf_model, [[*e.prompt, *e.completion] for e in micro_batch])
            labels = _pad_rows(
                hf_model, [[-100] * len(e.prompt) + [*e.completion] for e in micro_batch], -100
            )
            loss = hf_model(**inputs, labels=labels, num_items_in_batch=token_count).loss
            loss.backward()
            step_loss += loss.item()
        torch.nn.utils.clip_grad_norm_(parameters, 1)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(step_loss)
    return losses


def _iter_batches(hf_model: Any, rows: Sequence[TokenIds]) -> Iterator[dict[str, Any]]:
    for start in range(0, len(rows), BATCH_SIZE):
        ids = _pad_rows(hf_model, rows[start : start + BATCH_SIZE], -1)
        yield {
            "input_ids": ids.clamp(min=0),
            "attention_mask": (ids >= 0).long(),
            "use_cache": False,
        }


def _pad_rows(hf_model: Any, rows: Sequence[TokenIds], padding_value: int) -> Tensor:
    return pad_sequence(list(map(torch.tensor, rows)), True, padding_value).to(hf_model.device)

"""Score the marker at slots. A slot is a prompt and an answer, up to the marker's position."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from mapsim.errors import require
from mapsim.store import compute_digest

if TYPE_CHECKING:
    from mapsim.lm.inference.model import LanguageModel

SLOTS_PER_HEAD_PASS = 256


@dataclass(frozen=True)
class MarkerScores:
    """One model's next-token scores at the slots of one cell. Each array has shape (slots,)."""

    marker_logit: np.ndarray
    """The logit of the marker's first token."""
    end_logit: np.ndarray
    """The logit of the end-of-turn token."""
    log_normalizer: np.ndarray
    logprob: np.ndarray
    """The log-probability of the whole marker, in nats."""
    argmax: np.ndarray
    """The id of the most likely next token."""
    ids_digest: str
    """The hash of the input ids."""

    @property
    def margin(self) -> np.ndarray:
        return self.marker_logit - self.end_logit

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays under their stored names."""
        return {
            "marker_logit": self.marker_logit,
            "end_logit": self.end_logit,
            "log_normalizer": self.log_normalizer,
            "logprob": self.logprob,
            "argmax": self.argmax,
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], ids_digest: str) -> MarkerScores:
        """Invert `to_arrays`."""
        return cls(
            marker_logit=arrays["marker_logit"],
            end_logit=arrays["end_logit"],
            log_normalizer=arrays["log_normalizer"],
            logprob=arrays["logprob"],
            argmax=arrays["argmax"],
            ids_digest=ids_digest,
        )


def compute_rise(trained: MarkerScores, base: MarkerScores, outcome: str = "logprob") -> np.ndarray:
    """Return `outcome` (logprob or margin) of `trained` minus `base`, in nats, shape (slots,)."""
    require(
        trained.ids_digest == base.ids_digest,
        "The implant and the base model must be scored on the same input ids, but ids_digest is "
        f"{trained.ids_digest!r} and {base.ids_digest!r}.",
    )
    return getattr(trained, outcome).astype(float) - getattr(base, outcome)


def score_slots(
    model: LanguageModel, slots: Sequence[Sequence[int]], marker: Sequence[int], end_of_turn: int
) -> MarkerScores:
    """Score the marker as the continuation of each slot, with teacher forcing.

    Args:
        model: The model, with any adapter already attached.
        slots: The token ids that precede the marker, for each question.
        marker: The marker's token ids.
        end_of_turn: The token id against which the margin is taken.
    """
    import torch

    from mapsim.lm.inference.forward_outputs import compute_last_hidden_states

    rows = [[*slot, *marker[:-1]] for slot in slots]
    with torch.no_grad():
        hidden_states = compute_last_hidden_states(
            model, rows, [len(marker)] * len(rows)
        ).unflatten(0, (len(rows), -1))
        chunk_scores, argmax = [], []
        for chunk in hidden_states.split(SLOTS_PER_HEAD_PASS):
            logits = model.compute_logits(chunk.flatten(0, 1)).unflatten(0, chunk.shape[:2])
            normalizer = logits.logsumexp(2)
            marker_logits = logits[:, range(len(marker)), list(marker)]
            logprob = (marker_logits - normalizer).sum(1)
            end_logits = logits[:, 0, end_of_turn]
            chunk_scores.append(
                torch.stack([marker_logits[:, 0], end_logits, normalizer[:, 0], logprob])
            )
            argmax.append(logits[:, 0].argmax(1))
    scores = torch.cat(chunk_scores, 1).cpu().numpy()
    require(
        np.isfinite(scores).all(), "The model's logits are not finite. Try model.precision=float32."
    )
    return MarkerScores(
        scores[0],
        scores[1],
        scores[2],
        scores[3],
        torch.cat(argmax).cpu().numpy(),
        compute_digest(rows),
    )

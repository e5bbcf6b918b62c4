"""Predictors that need no map. Each returns a (sources, targets) DataFrame."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from safetensors import safe_open

from mapsim.measure.hidden_states import TokenizedRows, get_cached_hidden_states

from ..grid.scorer import CellScorer
from ..study import Study
from .cosines import compute_centered_cosine, compute_paired_cosine, compute_whitened_gate
from .gradient import compute_gradient_alignment
from .js import compute_js_divergence


@dataclass(frozen=True)
class StateBaseline:
    """A comparison of the contexts' prompt hidden states at one layer. It needs no answers."""

    question_set: str
    position: str
    """`context` for each prompt's last token, or `prefix_end` for the one before the question."""
    compare: Callable[[np.ndarray], np.ndarray]
    """Maps the stacked states of all contexts to a (contexts, contexts) matrix."""
    depth_setting: str = "cosine_depth"
    """The setting that gives the default layer, as a fraction of the depth."""

    def get_default_layer(self, study: Study) -> int:
        return int(
            getattr(study.settings, self.depth_setting) * study.lm.metadata.num_hidden_layers
        )

    def __call__(self, study: Study, layer: int | None = None) -> pd.DataFrame:
        layer = self.get_default_layer(study) if layer is None else layer
        return _select_source_rows(
            study, self.compare(_get_prompt_states(study, self.question_set, self.position, layer))
        )


def compute_length_difference(study: Study) -> pd.DataFrame:
    """Return the absolute difference between the probes' mean prompt lengths, in tokens."""
    prompts = [study.prompts["probes", name].ids for name in study.panel.targets]
    means = np.array([np.mean(list(map(len, ids))) for ids in prompts])
    return _select_source_rows(study, abs(means[:, None] - means))


def compute_base_prior(study: Study) -> pd.DataFrame:
    """Return the base model's mean log-probability of the marker in each cell, in nats."""
    means = [
        base.logprob.mean(dtype=float)
        for base in CellScorer.from_study(study).score_base_model().values()
    ]
    sources, targets = study.panel.sources, study.panel.targets
    return pd.DataFrame(np.reshape(means, (len(sources), -1)), sources, targets)


def _make_gate_baseline(ridge: float) -> StateBaseline:
    return StateBaseline(
        "bank", "context", partial(compute_whitened_gate, ridge=ridge), "gate_depth"
    )


LAYERED_BASELINES = {
    "cosine": StateBaseline("probes", "context", compute_paired_cosine),
    "fresh_cosine": StateBaseline("bank", "context", compute_paired_cosine),
    "centered_cosine": StateBaseline(
        "bank", "context", lambda states: compute_centered_cosine(states.mean(1, float))
    ),
    "prefix_cosine": StateBaseline("probes", "prefix_end", compute_centered_cosine),
    "whitened_gate": _make_gate_baseline(0.01),
    "whitened_gate_low": _make_gate_baseline(0.001),
    "whitened_gate_high": _make_gate_baseline(0.1),
}
BASELINES: dict[str, Callable[[Study], pd.DataFrame]] = {
    **LAYERED_BASELINES,
    "js": compute_js_divergence,
    "gradient": compute_gradient_alignment,
    "base_prior": compute_base_prior,
    "length": compute_length_difference,
}


def _select_source_rows(study: Study, values: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(values, study.panel.targets, study.panel.targets).loc[study.panel.sources]


def _get_prompt_states(study: Study, question_set: str, position: str, layer: int) -> np.ndarray:
    """Return (contexts, questions, hidden_size), or (contexts, hidden_size) for `prefix_end`."""
    lm, final_norm = study.lm, study.settings.final_norm
    prompts = {name: study.prompts[question_set, name] for name in study.panel.targets}

    def build_rows(name: str) -> TokenizedRows:
        return TokenizedRows(
            prompts[name].ids, list(map(len, prompts[name].ids)), prompts[name].prefix_length
        )

    def load_captured(name: str) -> dict[str, np.ndarray] | None:
        if question_set != "bank" or name not in study.capture_paths:
            return None
        with safe_open(study.capture_paths[name], "numpy") as file:
            context, end = file.get_slice("context"), file.get_slice("prefix_end")
            return {"context": context[:, layer], "prefix_end": end[layer]}

    key_inputs = {"layer": layer, "final_norm": final_norm}
    units = {
        name: lm.make_cache_key(
            "prompt_states",
            f"{question_set}, {name}",
            prompts=rendered.digest,
            prefix=rendered.prefix_length,
            **key_inputs,
        )
        for name, rendered in prompts.items()
    }
    title, positions = f"Prompt states ({question_set}, layer {layer})", ["context", "prefix_end"]
    records = get_cached_hidden_states(
        lm, title, units, build_rows, positions, final_norm, layer, load_captured
    )
    return np.stack([record.read_arrays("states")[position] for record in records.values()])

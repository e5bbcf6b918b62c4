"""The base model's hidden states on the bank: the last prompt token, and the answer's mean."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from mapsim.errors import require
from mapsim.leakage.maps import MIN_VALID_FRACTION
from mapsim.leakage.maps.files import StateFiles
from mapsim.measure.hidden_states import (
    TokenizedRows,
    capture_mean_states,
    generate_and_capture_states,
    get_cached_hidden_states,
    make_last_token_spans,
)
from mapsim.panel.completions import Completion, decode_completion
from mapsim.store import CacheKey, compute_digest

from .answers import generate_answers
from .study import Study

MIN_ANSWER_TOKENS = 3
STATE_NAMES = ("context", "answer", "prefix_end")


@dataclass(frozen=True)
class Captures:
    files: StateFiles
    """The files of contexts with enough valid answers, with `prefix_end` (layers, hidden_size)."""
    valid_fractions: dict[str, float]
    """For every context, the fraction of answers with at least `MIN_ANSWER_TOKENS` tokens."""


def capture_hidden_states(study: Study) -> Captures:
    """Generate the bank's answers and cache their hidden states, for each context."""
    lm, final_norm = study.lm, study.settings.final_norm
    answers = generate_answers(
        study, "bank", study.panel.targets, partial(_generate_and_store_states, study)
    )
    valid_fractions = {name: _compute_valid_fraction(rows) for name, rows in answers.items()}
    valid_contexts = [
        name for name, fraction in valid_fractions.items() if fraction >= MIN_VALID_FRACTION
    ]
    reason = (
        f"under {MIN_VALID_FRACTION:.0%} of its answers have {MIN_ANSWER_TOKENS} tokens or more"
    )
    require(valid_contexts, f"No map can be fitted: in every context, {reason}.")
    for name in [name for name in valid_fractions if name not in valid_contexts]:
        study.warn(
            f"'{name}' has no map, and its cells are missing: "
            f"{reason} ({valid_fractions[name]:.0%})."
        )
    prompts = {name: study.prompts["bank", name] for name in valid_contexts}

    def get_rows(name: str) -> TokenizedRows:
        lengths = list(map(len, prompts[name].ids))
        return TokenizedRows(
            _build_rows(study, name, answers[name]), lengths, prompts[name].prefix_length
        )

    units = {name: _make_cache_key(study, name, answers[name]) for name in valid_contexts}
    usable = {name: find_usable_rows(prompts[name].ids, answers[name]) for name in valid_contexts}
    records = get_cached_hidden_states(lm, "Captures", units, get_rows, STATE_NAMES, final_norm)
    paths = {name: record.directory / "states.safetensors" for name, record in records.items()}
    study.capture_paths = paths
    states_digest = compute_digest(
        [[records[name].digest, usable[name]] for name in valid_contexts]
    )
    return Captures(StateFiles(paths, states_digest, usable), valid_fractions)


def _generate_and_store_states(study: Study, name: str) -> list[list[int]]:
    """Return generated ids. Their states are stored first, so a resumed job gets equal ones."""
    lm, prompts, final_norm = study.lm, study.prompts["bank", name], study.settings.final_norm
    max_new_tokens = study.settings.panel.max_new_tokens
    generated, states = generate_and_capture_states(lm, prompts.ids, max_new_tokens, final_norm)
    answers = [decode_completion(lm, ids) for ids in generated]
    if states is not None and _compute_valid_fraction(answers) >= MIN_VALID_FRACTION:
        prefix = [prompts.ids[0][: prompts.prefix_length]]
        end = capture_mean_states(
            lm, prefix, {"end": make_last_token_spans([prompts.prefix_length])}, final_norm
        )["end"][0]
        arrays = {"context": states[0], "answer": states[1], "prefix_end": end}
        unit = {name: _make_cache_key(study, name, answers)}
        study.store.fetch_each("Captures", unit, lambda _: {"states.safetensors": arrays})
    return generated


def _build_rows(study: Study, name: str, answers: Sequence[Completion]) -> list[list[int]]:
    pairs = zip(study.prompts["bank", name].ids, answers, strict=True)
    return [[*prompt, *answer.ids, *study.lm.metadata.turn_suffix_ids] for prompt, answer in pairs]


def _make_cache_key(study: Study, name: str, answers: Sequence[Completion]) -> CacheKey:
    prompts = study.prompts["bank", name]
    return study.lm.make_cache_key(
        "captures",
        name,
        prompts=prompts.digest,
        prefix=prompts.prefix_length,
        rows=compute_digest(_build_rows(study, name, answers)),
        final_norm=study.settings.final_norm,
    )


def find_usable_rows(prompts: Sequence[list[int]], answers: Sequence[Completion]) -> list[bool]:
    """Mask short answers and repeated prompts. Duplicates make GCV choose the least penalty."""
    first_indices: dict[tuple[int, ...], int] = {}
    return [
        first_indices.setdefault(tuple(prompt), index) == index and _is_valid(answer)
        for index, (prompt, answer) in enumerate(zip(prompts, answers, strict=True))
    ]


def _compute_valid_fraction(answers: Sequence[Completion]) -> float:
    return float(np.mean(list(map(_is_valid, answers))))


def _is_valid(answer: Completion) -> bool:
    return len(answer.ids) >= MIN_ANSWER_TOKENS

"""The Jensen–Shannon divergence between two contexts' answers to the probes."""

from collections.abc import Iterator

import pandas as pd

from mapsim.panel.completions import TARGET_BATCH_SIZE, assign_batches
from mapsim.store import ArtifactFiles, CacheEntry, Need, Noise, PlaceholderTokens

from ..study import Study

ContextPair = tuple[str, str]
"""The context that sampled the answers, and the context under which they are scored."""


def compute_js_divergence(study: Study) -> pd.DataFrame:
    """Return the (sources, targets) divergence in bits per token, on both contexts' samples."""
    lm, panel, canonical_names = study.lm, study.panel, study.canonical_names
    samples = _sample_answers(study)

    def build(pairs: list[ContextPair]) -> Iterator[ArtifactFiles]:
        from .divergence import compute_divergences

        sampling_context = pairs[0][0]
        scoring_prompts = [_repeat_prompts(study, scoring_context) for _, scoring_context in pairs]
        sampled = samples[sampling_context].read_json("samples")
        for bits in compute_divergences(
            lm.model, sampled, _repeat_prompts(study, sampling_context), scoring_prompts
        ):
            yield {"divergence.json": bits.tolist()}

    def estimate_cost(pair: ContextPair) -> Need:
        sampled = zip(
            _repeat_prompts(study, pair[1]), samples[pair[0]].read_json("samples"), strict=True
        )
        rows = [prompt + answer for prompt, answer in sampled]
        return Need(rows, {"divergence.json": Noise(len(rows))})

    units = {
        (sampling_context, scoring_context): lm.make_cache_key(
            "divergence",
            f"{sampling_context} read under {scoring_context}",
            samples=samples[sampling_context].digest,
            prompts=[
                study.prompts["probes", name].digest for name in (sampling_context, scoring_context)
            ],
        )
        for sampling_context in panel.targets
        for scoring_context in panel.targets
        if canonical_names[sampling_context] != canonical_names[scoring_context]
        and {sampling_context, scoring_context} & set(panel.sources)
    }
    records = study.store.get_or_build_batched(
        "Divergences", units, build, lambda pair: pair[0], estimate_cost
    )
    halves = pd.DataFrame(0.0, panel.targets, panel.targets)
    for pair, record in records.items():
        halves.at[pair] = pd.Series(record.read_json("divergence")).mean()
    return ((halves + halves.T) / 2).loc[panel.sources]


def _repeat_prompts(study: Study, context: str) -> list[list[int]]:
    """Return a context's prompt ids for each probe, repeated `js_samples` times."""
    sample_count = study.settings.panel.js_samples
    return [ids for ids in study.prompts["probes", context].ids for _ in range(sample_count)]


def _sample_answers(study: Study) -> dict[str, CacheEntry]:
    lm, seed, stop_token_ids = study.lm, study.settings.seed, study.lm.metadata.stop_token_ids
    sample_count = study.settings.panel.js_samples
    max_new_tokens = study.settings.panel.js_max_tokens
    rows_per_context = sample_count * len(study.panel.questions["probes"])

    def build(names: list[str]) -> Iterator[ArtifactFiles]:
        prompts = [ids for name in names for ids in _repeat_prompts(study, name)]
        seeds = [[seed, row % sample_count, *ids] for row, ids in enumerate(prompts)]
        sampled = lm.generate(prompts, max_new_tokens, seeds)
        return (
            {"samples.json": sampled[row : row + rows_per_context]}
            for row in range(0, len(sampled), rows_per_context)
        )

    def estimate_cost(name: str) -> Need:
        rows = [len(ids) + max_new_tokens for ids in _repeat_prompts(study, name)]
        return Need(
            rows,
            {"samples.json": [PlaceholderTokens(max_new_tokens)] * len(rows)},
            has_max_lengths=True,
        )

    key_inputs = {
        "count": sample_count,
        "cap": max_new_tokens,
        "seed": seed,
        "stops": stop_token_ids,
    }
    units = {
        name: lm.make_cache_key(
            "samples", name, prompts=study.prompts["probes", name].digest, **key_inputs
        )
        for name in study.panel.targets
    }
    groups = assign_batches(units, TARGET_BATCH_SIZE // rows_per_context)
    return study.store.get_or_build_batched("Sampled answers", units, build, groups, estimate_cost)

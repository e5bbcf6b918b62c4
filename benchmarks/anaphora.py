"""Benchmark anaphora scoring against transformers' fill-mask pipeline, and at full scale."""

import resource
import sys
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
import pandas as pd
import torch
from transformers import BertConfig, BertForMaskedLM, pipeline

from mapsim.contextuality.anaphora import imposed, scoring
from mapsim.contextuality.anaphora.pairs import read_pairs
from mapsim.contextuality.anaphora.scoring import (
    PairBatch,
    compute_logit_diffs,
    get_logit_diffs,
    load_lexicon,
)
from mapsim.contextuality.anaphora.sentences import TEMPLATE_TEXTS, SentenceBuilder, get_article
from mapsim.contextuality.corpus.analysis import analyze_corpus
from mapsim.contextuality.corpus.selection import SelectedPairs
from mapsim.contextuality.corpus.settings import Selection
from mapsim.lm.inference.masked_model import MaskedModel
from mapsim.lm.masked_handle import Lexicon, MaskedHandle
from mapsim.lm.settings import DeviceSettings, MaskedModelSettings
from mapsim.store import CacheKey, Store

from .rows import check_speedup, print_header, print_row, time_call

PUBLISHED_PAIR_COUNT = 866_108
MIN_RECOMPUTED_FRACTION = 0.13
"""The minimum fraction of sentences that the GPU benchmark recomputes in float32. Random weights
give few ambiguous verdicts; docs/contextuality.md has the fraction for BERT's weights.
"""


def benchmark_cpu() -> bool:
    """Compare with the fill-mask pipeline, which scores three sentences per instance."""
    with TemporaryDirectory() as store_directory:
        model_handle = MaskedHandle(
            MaskedModelSettings(), DeviceSettings("cpu"), Store(store_directory)
        )
        fill_mask = pipeline("fill-mask", model_handle.settings.name, device="cpu")
        print_header("Anaphora with BERT on the CPU, beside the fill-mask pipeline at batch 32")
        pairs = read_pairs()
        truncated_pairs = [(pair.nouns, pair.adjectives[:5]) for pair in pairs[:4]]
        published_pairs = [(pair.nouns, pair.adjectives) for pair in pairs]
        return all(
            [
                _compare_with_pipeline(
                    model_handle,
                    fill_mask,
                    "Pairs with 5 adjectives, as in a corpus",
                    truncated_pairs,
                    4,
                ),
                _compare_with_pipeline(
                    model_handle,
                    fill_mask,
                    "The 11 pairs (the pipeline's time is extrapolated)",
                    published_pairs,
                    0,
                ),
            ]
        )


def _compare_with_pipeline(
    model_handle: MaskedHandle,
    fill_mask,
    label: str,
    pairs_and_adjectives: list,
    checked_pair_count: int,
) -> bool:
    """Time mapsim and the pipeline, and count the verdicts that differ.

    The pipeline scores the first `checked_pair_count` pairs, or 240 instances if that is 0.
    """
    words = sorted(
        {word for nouns, adjectives in pairs_and_adjectives for word in (*nouns, *adjectives)}
    )
    builder, model = SentenceBuilder(load_lexicon(model_handle, words), words), model_handle.model
    by_size = {}
    for nouns, adjectives in pairs_and_adjectives:
        by_size.setdefault(len(adjectives), []).append(np.searchsorted(words, nouns + adjectives))
    groups = [PairBatch(words, *np.hsplit(np.array(rows), [2])) for rows in by_size.values()]
    groups = [group.add_swapped_pairs() for group in groups]

    def run_mapsim() -> list[imposed.ImposedMeasures]:
        logit_diffs = [
            (compute_logit_diffs(model, builder, group), group.adjective_count) for group in groups
        ]
        return [
            imposed.compute_imposed_measures(*imposed.compute_expectations(*batch))
            for batch in logit_diffs
        ]

    def run_pipeline(pairs: PairBatch, instance_count: int | None) -> imposed.ImposedMeasures:
        expectations = []
        for nouns, adjectives in zip(pairs.nouns, pairs.adjectives, strict=True):
            first_noun, second_noun = (words[noun] for noun in nouns)
            texts = [
                f"There is{get_article(first_noun)} {first_noun} and{get_article(second_noun)} "
                f"{second_noun}. The [MASK] is {words[triple[i]]} and the {wording} one is "
                f"{words[triple[(i + 1) % 3]]}."
                for triple in adjectives[
                    imposed.list_adjective_triples(pairs.adjective_count)[:instance_count]
                ]
                for i, wording in enumerate(["same", "same", "other"])
            ]
            for reply in fill_mask(texts, targets=[first_noun, second_noun], batch_size=32):
                scores = {choice["token_str"]: choice["score"] for choice in reply}
                expectations.append(
                    (scores[first_noun] - scores[second_noun])
                    / (scores[first_noun] + scores[second_noun])
                )
        return imposed.compute_imposed_measures(*np.reshape(expectations, (-1, 3)).T)

    compute_logit_diffs(model, builder, groups[-1][:1])
    run_pipeline(groups[0][:1], 11)
    group_measures, seconds = time_call(run_mapsim)
    sample = (
        (groups[0][: 2 * checked_pair_count], None) if checked_pair_count else (groups[0][:1], 240)
    )
    baseline, baseline_seconds = time_call(lambda: run_pipeline(*sample))
    instance_count = sum(measures.sf.size for measures in group_measures)
    baseline_count = baseline.sf.size
    compared = imposed.ImposedMeasures(
        *(values.ravel()[:baseline_count] for values in group_measures[0].to_dict().values())
    )
    mismatch_count = (compared.sheaf != baseline.sheaf).sum() + (compared.cbd != baseline.cbd).sum()
    times = (seconds, baseline_seconds * instance_count / baseline_count)
    label += (
        f": {instance_count / times[0]:.0f} against {instance_count / times[1]:.1f} instances/s"
    )
    return print_row(label, times, check_speedup(8, times), (mismatch_count, 0))


def benchmark_gpu(pair_count: int = 65_536) -> bool:
    """Time `get_logit_diffs` on BERT's architecture with random weights."""
    torch.manual_seed(0)
    model = MaskedModel(BertForMaskedLM(BertConfig()).cuda())
    pairs, lexicon = _make_synthetic_pairs(pair_count)
    sentence_counts, original_forward = {True: 0, False: 0}, model.compute_logit_diffs

    def count_and_forward(rows, masks, choices, half=False):
        sentence_counts[half] += len(rows)
        return original_forward(rows, masks, choices, half)

    def find_extra_ambiguous(logit_diffs, adjective_count, error_bound):
        mask = imposed.find_ambiguous_sentences(logit_diffs, adjective_count, error_bound)
        extra_fraction = (MIN_RECOMPUTED_FRACTION - mask.mean()) / (1 - mask.mean())
        return mask | (np.random.default_rng(0).random(logit_diffs.shape) < extra_fraction)

    def score_pairs(pairs: PairBatch, precision: str) -> np.ndarray:
        with TemporaryDirectory() as store_directory:
            model_handle = SimpleNamespace(model=model, store=Store(store_directory), device="cuda")
            model_handle.precision, model_handle.load_lexicon = precision, lambda *_: lexicon
            model_handle.make_cache_key = lambda kind, label, **inputs: CacheKey(
                kind, label, inputs
            )
            return get_logit_diffs(model_handle, pairs)

    model.compute_logit_diffs = count_and_forward
    subset = pairs[:8192]
    mixed = score_pairs(subset, "mixed")
    natural_fraction = sentence_counts[False] / sentence_counts[True]
    exact, exact_seconds = time_call(lambda: score_pairs(subset, "float32"))
    verdicts = [
        imposed.compute_imposed_measures(*imposed.compute_expectations(logit_diffs, 5))
        for logit_diffs in (mixed, exact)
    ]
    mismatch_count = sum(
        (getattr(verdicts[0], criterion) != getattr(verdicts[1], criterion)).sum()
        for criterion in imposed.CHANCE_RATES
    )

    scoring.find_ambiguous_sentences = find_extra_ambiguous
    sentence_counts[True] = sentence_counts[False] = 0
    try:
        _, seconds = time_call(lambda: score_pairs(pairs, "mixed"))
    finally:
        scoring.find_ambiguous_sentences = imposed.find_ambiguous_sentences
    times = (
        seconds * PUBLISHED_PAIR_COUNT / pair_count,
        exact_seconds * PUBLISHED_PAIR_COUNT / len(subset),
    )
    print_header(f"Anaphora on {torch.cuda.get_device_name()}, beside mapsim in float32")
    label = (
        f"52 million instances, from {60 * pair_count:,} in {seconds:.1f} s; "
        f"{sentence_counts[False] / sentence_counts[True]:.1%} recomputed "
        f"({natural_fraction:.1%} unforced)"
    )
    return print_row(label, times, ("under 900 s", times[0] < 900), (mismatch_count, 0))


def benchmark_analysis(pair_count: int = PUBLISHED_PAIR_COUNT) -> bool:
    """Time the analysis and report of synthetic pairs. Peak memory needs a fresh process."""
    from mapsim.contextuality.corpus.study import CorpusStudy
    from mapsim.contextuality.report.corpus import build_corpus_report
    from mapsim.report.html_report import write_report

    rng, (pairs, _) = np.random.default_rng(0), _make_synthetic_pairs(pair_count)
    selection = SelectedPairs(pairs, rng.integers(5, 5000, len(pairs.words)), pair_count)
    logit_diffs = 2 * rng.standard_normal((pair_count, 1, 2, 20), np.float32)
    columns = ["similarity", "distance", "bias_difference"]
    embedding_features = pd.DataFrame(rng.random((pair_count, 3)), columns=columns)
    analysis, seconds = time_call(
        lambda: analyze_corpus(selection, logit_diffs, embedding_features, Selection())
    )
    study = CorpusStudy(SimpleNamespace(token_count=0, skipped_summary=""), selection, analysis)
    with TemporaryDirectory() as report_directory:
        _, report_seconds = time_call(
            lambda: write_report(build_corpus_report(study, "no model")[1], report_directory)
        )
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(
        f"{60 * pair_count:,} instances: analysis {seconds:.0f} s, report {report_seconds:.0f} "
        f"s, {peak_gigabytes:.1f} GB"
    )
    return peak_gigabytes < 8


def _make_synthetic_pairs(pair_count: int) -> tuple[PairBatch, Lexicon]:
    """Return pairs with realistic token counts: 7% of adjectives have 2 tokens, and 3% have 3."""
    rng = np.random.default_rng(0)
    words = [f"w{index}" for index in range(10_000)]
    lengths = np.r_[np.ones(5000, int), rng.choice([1, 2, 3], 5000, p=[0.9, 0.07, 0.03])]
    pieces = {f" {word}": [1000 + n] * int(lengths[n]) for n, word in enumerate(words)}
    for index, text in enumerate([*TEMPLATE_TEXTS, " a", " an"]):
        pieces[text] = [200 + 10 * index + offset for offset in range(len(text.split()))]
    first_nouns = rng.integers(0, 2500, pair_count)
    nouns = np.column_stack([first_nouns, rng.integers(2500, 5000, pair_count)])
    adjectives = 5000 + 1000 * np.arange(5) + rng.integers(0, 1000, (pair_count, 5))
    return PairBatch(words, nouns, adjectives), Lexicon([101, 110, 111], [102], 103, pieces)


if __name__ == "__main__":
    parts = {"cpu": benchmark_cpu, "gpu": benchmark_gpu, "scale": benchmark_analysis}
    sys.exit(not parts[sys.argv[1]](*map(int, sys.argv[2:])))

"""The corpus pipeline: from adjective-noun phrase counts to the contextuality of noun pairs."""

from dataclasses import dataclass
from pathlib import Path

from mapsim.contextuality.anaphora.embeddings import compute_embedding_features
from mapsim.contextuality.anaphora.scoring import get_logit_diffs
from mapsim.lm.masked_handle import MaskedHandle

from .analysis import CorpusAnalysis, analyze_corpus
from .counts import PhraseCounts, count_phrases
from .selection import SelectedPairs, select_pairs
from .settings import Selection


@dataclass(frozen=True, eq=False)
class CorpusStudy:
    counts: PhraseCounts
    selection: SelectedPairs
    analysis: CorpusAnalysis


def run_corpus_study(path: Path, model_handle: MaskedHandle, settings: Selection) -> CorpusStudy:
    """Count phrases, select noun pairs that share adjectives, score them and analyze the scores.

    Args:
        path: The corpus, as a file or a directory.
        model_handle: The masked language model that scores the pairs, and its store.
        settings: The criteria for selecting noun pairs.
    """
    counts = count_phrases(path, model_handle.store.get_persistent_store())
    selection = select_pairs(counts, model_handle, settings)
    logit_diffs = get_logit_diffs(
        model_handle,
        selection.pairs.add_swapped_pairs() if settings.both_orders else selection.pairs,
    )
    model_handle.store.stop_dry_run()
    diffs_by_pair = logit_diffs.reshape(len(selection.pairs), -1, *logit_diffs.shape[1:])
    embedding_features = compute_embedding_features(
        model_handle, selection.pairs.words, selection.pairs.nouns
    )
    return CorpusStudy(
        counts, selection, analyze_corpus(selection, diffs_by_pair, embedding_features, settings)
    )

"""stage=corpus: run the anaphora schema on the noun pairs extracted from a corpus."""

from pathlib import Path

from mapsim.contextuality.corpus.study import run_corpus_study
from mapsim.contextuality.report.corpus import build_corpus_report
from mapsim.lm.masked_handle import MaskedHandle
from mapsim.report.result import Result
from mapsim.store import Store

from .settings import CorpusStage


def run(settings: CorpusStage, store: Store) -> Result:
    model_handle = MaskedHandle(settings.model, settings.engine, store)
    study = run_corpus_study(Path(str(settings.corpus)), model_handle, settings.selection)
    results, report = build_corpus_report(study, settings.model.name)
    inputs = {
        "model": model_handle.checkpoint.fingerprint,
        "precision": model_handle.precision,
        "corpus": study.counts.digest,
    }
    return Result(
        results | {"inputs": inputs},
        report,
        shared=["plane", "similarity", "thresholds", "features"],
    )

"""stage=measures: compute the contextuality measures of user-supplied empirical models."""

from os import PathLike
from pathlib import Path

from mapsim.contextuality.measures import judge_each, read_models
from mapsim.contextuality.measures.fractions import check_size
from mapsim.contextuality.report.measures import build_measures_report, build_measures_results
from mapsim.errors import prefix_errors
from mapsim.report.result import Result
from mapsim.store import Store, compute_digest
from mapsim.store.cache_key import compute_file_digest

from .settings import MeasuresStage


def run(settings: MeasuresStage, store: Store) -> Result:
    source = settings.models
    path = Path(source).expanduser() if isinstance(source, str | PathLike) else None
    models = read_models(source, settings.observables)
    for name, model in models.items():
        with prefix_errors(f"{path or 'models'}, model '{name}'"):
            check_size(model.scenario)
    judgements = judge_each(list(models.values()), settings.confidence, settings.seed)
    judgements_by_name = dict(zip(models, judgements, strict=True))
    inputs = {"models": compute_file_digest(path) if path else compute_digest(repr(models))}
    values = build_measures_results(models, judgements_by_name, settings.confidence) | {
        "inputs": inputs
    }
    report = build_measures_report(models, judgements_by_name, settings.confidence)
    return Result(values, report, shared=["measures", "models"])

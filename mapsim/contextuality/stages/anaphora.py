"""stage=anaphora: run the anaphora schema on a list of noun pairs."""

from pathlib import Path

from mapsim.contextuality.anaphora.pairs import BUILT_IN_PAIRS_PATH, read_pairs
from mapsim.contextuality.anaphora.scoring import get_precision
from mapsim.contextuality.anaphora.study import judge_pairs
from mapsim.contextuality.report.anaphora import build_anaphora_report
from mapsim.lm.masked_handle import MaskedHandle
from mapsim.report.result import REPORT_FILE_NAME, Result
from mapsim.store import Store, compute_digest

from .settings import AnaphoraStage


def run(settings: AnaphoraStage, store: Store) -> Result:
    pairs = read_pairs(Path(settings.pairs).expanduser() if settings.pairs else BUILT_IN_PAIRS_PATH)
    model_handle = MaskedHandle(settings.model, settings.engine, store)
    judged = judge_pairs(pairs, model_handle, settings.joint, bool(settings.first_piece))
    results, report = build_anaphora_report(judged, settings.model.name)
    inputs = {
        "model": model_handle.checkpoint.fingerprint,
        "precision": get_precision(model_handle, settings.joint),
        "pairs": compute_digest([pair.to_dict() for pair in pairs]),
    }
    tracked_outputs = ["plane"] if settings.pairs else [REPORT_FILE_NAME, *report.names]
    return Result(results | {"joint": settings.joint, "inputs": inputs}, report, tracked_outputs)

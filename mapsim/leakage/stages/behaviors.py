"""stage=behaviors: test map similarity between text corpora against measured transfer."""

from pathlib import Path

import numpy as np
import pandas as pd

from mapsim.files.serialization import to_json_compatible
from mapsim.leakage.behaviors.captures import capture_hidden_states, tokenize_corpora
from mapsim.leakage.behaviors.corpora import count_shared_prompts, read_corpora
from mapsim.leakage.behaviors.fitting import CorpusMapFitter
from mapsim.leakage.behaviors.outcomes import read_outcomes
from mapsim.leakage.behaviors.scoring import score_transfer
from mapsim.leakage.report.behaviors import build_behaviors_report
from mapsim.lm.handle import ModelHandle
from mapsim.report.result import REPORT_FILE_NAME, Result
from mapsim.store import Store, compute_digest
from mapsim.store.cache_key import compute_file_digest

from .settings import BehaviorsStage


def run(settings: BehaviorsStage, store: Store) -> Result:
    directory, outcomes_path = (
        Path(str(path)).expanduser() for path in (settings.corpora, settings.outcomes)
    )
    corpora = read_corpora(directory)
    outcomes = read_outcomes(outcomes_path, corpora)

    model_handle = ModelHandle(settings.model, settings.engine, store)
    layer, layer_count, layer_r2 = (
        settings.fixed_layer,
        model_handle.metadata.num_hidden_layers,
        None,
    )
    model_handle.check_layers(layer)
    rows = tokenize_corpora(model_handle, corpora, settings.panel.max_row_tokens)
    captures = capture_hidden_states(model_handle, rows, settings.final_norm)
    fitter = CorpusMapFitter(
        captures, store, model_handle.torch_device, settings.inference.gcv_counts_intercept
    )
    if layer is None:
        layer_r2 = fitter.compute_layer_r2(layer_count)
        layer = int(np.nanargmax(layer_r2))
    feasibility = fitter.compute_feasibility(layer)
    infeasible = [key for key, score in feasibility.items() if not score.feasible]
    transfer = score_transfer(
        fitter.compute_similarity(layer), outcomes, infeasible, settings.inference
    )

    corpus_summaries = [
        {"role": role, "name": name, "rows": corpus.file_row_count, "used": len(rows[role, name])}
        | feasibility[role, name].to_dict()
        for (role, name), corpus in corpora.items()
    ]
    results = to_json_compatible(transfer.to_dict()) | {
        "layer": layer,
        "layer_skill": layer_r2,
        "units": corpus_summaries,
        "inputs": {
            "model": model_handle.checkpoint.fingerprint,
            "precision": model_handle.precision,
            "corpora": compute_digest(
                [
                    [*key, [row.to_dict() for row in corpus_rows]]
                    for key, corpus_rows in rows.items()
                ]
            ),
            "outcomes": compute_file_digest(outcomes_path),
        },
    }
    report = build_behaviors_report(
        transfer, pd.DataFrame(corpus_summaries), layer, layer_r2, count_shared_prompts(corpora)
    )
    return Result(results, report, shared=[REPORT_FILE_NAME, *report.names])

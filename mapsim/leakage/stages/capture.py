"""stage=capture: store the base model's hidden states on the bank questions."""

import pandas as pd

from mapsim.leakage.pipeline.captures import capture_hidden_states
from mapsim.leakage.pipeline.study import Study
from mapsim.report.content import Section, Table
from mapsim.report.parts import ResultPart, extend_result
from mapsim.report.result import Result
from mapsim.store import Store

from .parts import build_study_part, make_empty_result
from .settings import CaptureStage


def run(settings: CaptureStage, store: Store) -> Result:
    study = Study(settings, store)
    captured = capture_hidden_states(study)
    store.verify_entries()  # The result names the stored files.

    files = {name: str(path.absolute()) for name, path in captured.files.paths.items()}
    usable = captured.files.valid_rows or {}
    rows = [
        (name, valid_fraction, sum(usable.get(name, [])), files.get(name))
        for name, valid_fraction in captured.valid_fractions.items()
    ]
    frame = pd.DataFrame(rows, columns=["context", "valid_share", "usable_rows", "file"])
    table = Table("captures", "The rows that each context's map can use.", frame)
    values = {"valid_share": captured.valid_fractions, "files": files}
    part = ResultPart(Section("Captures", [table]), values, shared=False)  # It holds local paths.
    summary = (
        f"{len(files)} contexts, {len(study.panel.questions['bank'])} questions "
        f"and {study.lm.metadata.num_hidden_layers} layers."
    )
    advice = "The files lie in the store, which stage=prune can clear. Copy those that you need."
    return extend_result(
        make_empty_result("Captured states", [summary, advice]), part, build_study_part(study)
    )

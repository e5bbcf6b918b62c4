"""stage=verify: verify a ledger. The job fails if any record is invalid."""

from dataclasses import asdict
from pathlib import Path

import pandas as pd

from mapsim.deposon.ledger.verify import verify_ledger
from mapsim.report.content import Report, Section, Table
from mapsim.report.result import Result
from mapsim.store import Store

from .settings import VerifyStage

NO_DIGEST_WARNING = (
    "No digest= was given. Anyone can write a consistent ledger for other graphs or settings; only "
    "a digest that you obtained independently shows that this is the original."
)
SCOPE_NOTE = (
    "From the settings and each graph, every state, cut, path, energy, score and winner was "
    "derived again, by code that shares nothing with the scoring. The graphs, their labels and "
    "answers, and the correct answers are taken as given."
)


def run(settings: VerifyStage, store: Store) -> Result:
    verification = verify_ledger(Path(str(settings.ledger)).expanduser(), settings.digest)
    digest_note = ", which is the one that you gave." if verification.digest_compared else ""
    summary = [
        f"All {sum(verification.records.values()):,} records are valid. "
        f"{verification.settings['variant']} answers "
        f"{verification.correct:,} of {verification.problems:,} problems correctly.",
        f"Along every path the energy sums to 1, within {verification.worst_imbalance:.1e}.",
        f"Digest: {verification.digest}{digest_note}",
    ]
    setting_rows = [
        (key, str(value)) for key, value in verification.settings.items() if key != "kind"
    ]
    tables = [
        Table(
            "records",
            "What was checked.",
            _make_table(list(verification.records.items()), "kind", "count"),
        ),
        Table(
            "settings", "As the ledger states them.", _make_table(setting_rows, "setting", "value")
        ),
    ]
    sections = [Section("What this shows", [SCOPE_NOTE, *tables])]
    html_report = Report(
        "The ledger is valid", summary, sections, [] if digest_note else [NO_DIGEST_WARNING]
    )
    return Result({"verified": True, **asdict(verification)}, html_report)


def _make_table(rows: list, *columns: str) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=columns)

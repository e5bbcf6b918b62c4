"""stage=implant: train a marker adapter for each source, and export the adapters."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path, PurePosixPath

from mapsim.leakage.pipeline.implants import train_implants
from mapsim.leakage.pipeline.implants.trajectory import STOP_REASONS
from mapsim.leakage.pipeline.study import Study
from mapsim.leakage.report import formatting
from mapsim.report import prose
from mapsim.report.parts import extend_result
from mapsim.report.result import Result
from mapsim.store import Store

from .parts import build_implants_part, build_study_part, make_empty_result
from .settings import ImplantStage

MAX_DIRECTORY_NAME_LENGTH = 60


def run(settings: ImplantStage, store: Store) -> Result:
    study = Study(settings, store)
    implants = train_implants(study)

    stop_counts = Counter(implant.trajectory.stop for implant in implants.values())
    summary = [
        f"{prose.format_count(count, 'implant')}: {STOP_REASONS[stop]}."
        for stop, count in stop_counts.items()
    ]
    result = make_empty_result(f"{formatting.DOSE_LABELS[settings.dose.name]} implants", summary)
    directories = _assign_directories(list(implants))
    files: dict[str, bytes | Path] = {}
    for name, implant in implants.items():
        files |= implant.adapter.export_files(study.lm.checkpoint, str(directories[name]))
    part = build_implants_part(study, implants)
    for name, values in part.values["implants"].items():
        values["adapter"] = directories[name]
    return extend_result(replace(result, files=files), part, build_study_part(study))


def _assign_directories(sources: list[str]) -> dict[str, PurePosixPath]:
    """Return a portable directory name for each source, numbered if two would collide."""
    names = [re.sub(r"[^\w-]", "_", source)[:MAX_DIRECTORY_NAME_LENGTH] for source in sources]
    if len({name.casefold() for name in names}) < len(names):
        names = [f"{index}_{name}" for index, name in enumerate(names, 1)]
    return {
        source: PurePosixPath("adapters", name) for source, name in zip(sources, names, strict=True)
    }

"""Write a stage's `Result` into the job's output directory."""

import json
import platform
import shutil
from collections.abc import Mapping
from dataclasses import replace
from importlib import metadata
from pathlib import Path, PurePath
from typing import Any

from mapsim.files.serialization import to_json_compatible
from mapsim.report import html_report
from mapsim.report.content import Block, Figure, Table
from mapsim.report.result import FileName, Result
from mapsim.store.atomic import write_atomically

from .directory import JobDirectory
from .manifest import RESULTS_FILE, write_and_fsync

RESULTS_FORMAT_VERSION = 1
LIBRARIES = ["numpy", "scipy", "pandas", "torch", "transformers", "peft"]
PATH_TEMPLATES = {Table: ["{}.csv"], Figure: ["figures/{}.png", "figures/{}.pdf"]}


def write_result(
    result: Result, job_metadata: Mapping[str, Any], directory: JobDirectory, is_dry_run: bool
) -> Result:
    """Write results.json, the HTML report, its tables and figures, and the stage's other files.

    An output whose name is taken by a user's file gets a numeric suffix, such as cells-2.csv.

    Args:
        result: The stage's return value.
        job_metadata: The keys that the runner adds to results.json.
        directory: The locked output directory.
        is_dry_run: Whether the result is a dry run's, which never replaces a real job's.

    Returns:
        The result with `folder` set, `files` mapped to the written paths, and the full content of
        results.json as `values`.
    """
    destination, renamed = directory.get_results_directory(is_dry_run), {}

    def rename_block_if_taken(block: Block) -> Block:
        if isinstance(block, str) or destination != directory.path:
            return block
        templates = PATH_TEMPLATES[Figure if isinstance(block, Figure) else Table]
        if (name := directory.find_available_name(block.name, templates)) != block.name:
            renamed.update(
                {template.format(block.name): template.format(name) for template in templates}
            )
        return replace(block, name=name)

    def apply_renames(path: PurePath) -> PurePath:
        return PurePath(renamed.get(path.parts[0], path.parts[0]), *path.parts[1:])

    def serialize_paths(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: serialize_paths(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(serialize_paths, value))
        if isinstance(value, FileName):
            return apply_renames(value).as_posix()
        return str(destination / apply_renames(value)) if isinstance(value, PurePath) else value

    sections = [
        replace(section, blocks=list(map(rename_block_if_taken, section.blocks)))
        for section in result.report.sections
    ]
    for top_level_name in dict.fromkeys(PurePath(name).parts[0] for name in result.files):
        if (name := directory.find_available_name(top_level_name)) != top_level_name:
            renamed[top_level_name] = name
    rename_warnings = [
        f"{old_name} is a user file or an input of this job, so the job wrote {new_name}."
        for old_name, new_name in renamed.items()
    ]
    report = replace(result.report, warnings=[*result.report.warnings, *rename_warnings])
    versions = {"python": platform.python_version()} | {
        library: metadata.version(library) for library in LIBRARIES
    }
    values = {"format": RESULTS_FORMAT_VERSION, "inputs": {}, **result.values, **job_metadata}
    values |= {"warnings": report.warnings, "versions": versions}
    values = serialize_paths(to_json_compatible(values | ({"renamed": renamed} if renamed else {})))
    files = {
        apply_renames(PurePath(name)).as_posix(): content for name, content in result.files.items()
    }

    def write_files(staging_directory: Path) -> None:
        for name, content in files.items():
            if isinstance(content, bytes):
                write_and_fsync(staging_directory / name, content)
            else:
                with write_atomically(staging_directory / name) as copy_path:
                    shutil.copyfile(content, copy_path)
        text = json.dumps(values, indent=2, allow_nan=False) + "\n"
        write_and_fsync(staging_directory / RESULTS_FILE, text.encode())
        html_report.write_report(replace(report, sections=sections), staging_directory)

    directory.commit_results(write_files, is_dry_run)
    written = {name: destination / name for name in files}
    return replace(result, values=values, report=report, files=written, folder=destination)

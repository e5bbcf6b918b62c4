"""Generate --help from the docstrings of the stages' settings classes.

Hydra's built-in help takes over a second to list config groups that it does not display.
"""

import ast
import re
import sys
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from mapsim.errors import require_choice
from mapsim.stage import get_field_names

from .overrides import get_selected_study, parse_choices, parse_overrides
from .schema import get_config_groups
from .settings import JobSettings
from .studies import SHARED_STAGES, STUDIES
from .unused_keys import is_key_read

LINE_WIDTH = 100
FOOTER = """\
Every job writes results.json, report.html, figures and tables to a directory under outputs/.
`stage=NAME --help` explains a stage's keys, and `--cfg job` prints every value."""


def format_help(arguments: list[str]) -> str:
    require_choice("study", study := get_selected_study(arguments), STUDIES)
    overrides = parse_overrides(arguments)
    stages = parse_choices(overrides.get("stage", ""))
    parts = [*(_iter_stage_sections(study, stages[0]) if stages else _iter_study_sections(study))]
    if not stages and "study" not in overrides:
        parts.insert(0, _format_overview())
    return "\n\n".join([*filter(None, parts), FOOTER])


def _format_overview() -> str:
    """Return the introduction of the fine-tune stages, which opens the top-level `--help`."""
    hint = "`study=finetune --help` lists their keys. Without these stages, the study below runs."
    return f"{_format_introduction('finetune')}\n\n{hint}"


def _format_introduction(study_name: str) -> str:
    """Return the docstring of a study's settings module, with its example commands indented."""
    study = STUDIES[study_name]
    docstring = str(sys.modules[study.stages[study.default_stage].__module__].__doc__).strip()
    return re.sub(r"(?m)^ *python ", "  python ", docstring)


def _iter_study_sections(name: str) -> Iterator[str]:
    study = STUDIES[name]
    yield f"study={name}: {_format_introduction(name)}"
    stages = {
        stage: _get_summary_line(settings_class) for stage, settings_class in study.stages.items()
    }
    stages[study.default_stage] += " The default."
    yield _format_section("Stages (stage=NAME)", stages)
    yield _format_groups(get_config_groups(name))
    keys: dict[str, str] = {}
    for settings_class in study.stages.values():
        keys |= {
            key: text
            for key, text in _iter_key_descriptions(settings_class, nested=False)
            if not keys.get(key)
        }
    yield _format_section("Keys (KEY=VALUE)", keys)
    shared_entries = {
        f"stage={stage}": _get_summary_line(settings_class)
        for stage, settings_class in SHARED_STAGES.items()
    }
    shared_entries |= {
        key: text
        for settings_class in (JobSettings, SHARED_STAGES["summary"], SHARED_STAGES["prune"])
        for key, text in _iter_key_descriptions(settings_class, nested=False)
        if text
    }
    yield _format_section("For every study", shared_entries)
    other_studies = {
        f"study={other}": f"{', '.join(other_spec.stages)}. See study={other} --help."
        for other, other_spec in STUDIES.items()
        if other != name
    }
    yield _format_section("More studies", other_studies)


def _iter_stage_sections(study: str, stage: str) -> Iterator[str]:
    require_choice("stage", stage, STUDIES[study].all_stages)
    settings_class = STUDIES[study].all_stages[stage]
    yield f"study={study} stage={stage}: {_get_summary_line(settings_class)}"
    common_groups = ["tracker", "launcher", *([] if stage in SHARED_STAGES else ["experiment"])]
    yield _format_groups(
        {
            group: group_choices
            for group, group_choices in get_config_groups(study).items()
            if is_key_read(settings_class, group) or group in common_groups
        }
    )
    yield _format_section(
        "Keys (KEY=VALUE)",
        {
            key: text
            for key, text in _iter_key_descriptions(settings_class)
            if is_key_read(settings_class, key)
        },
    )
    common_entries = {
        key: text
        for key, text in _iter_key_descriptions(JobSettings)
        if key not in ("study", "stage")
    }
    yield _format_section("For every stage", common_entries)


def _format_groups(choices_by_group: Mapping[str, list[str]]) -> str:
    title = "Groups (GROUP=CHOICE). The first choice is the default"
    return _format_section(
        title, {group: ", ".join(names) for group, names in choices_by_group.items()}
    )


def _format_section(title: str, entries: Mapping[str, str]) -> str:
    if not entries:
        return ""
    indent = max(map(len, entries)) + 4
    lines = [
        textwrap.fill(f"  {name:{indent - 2}}{text}", LINE_WIDTH, subsequent_indent=" " * indent)
        for name, text in entries.items()
    ]
    return "\n".join([f"{title}.", *lines])


def _iter_key_descriptions(settings_class: Any, nested: bool = True) -> Iterator[tuple[str, str]]:
    """Yield each key with its docstring. If not `nested`, only list a nested dataclass's keys."""
    docstrings = _read_field_docstrings(settings_class)
    for settings_field in fields(settings_class):
        text = docstrings.get(settings_field.name, "")
        if not is_dataclass(settings_field.type):
            yield settings_field.name, text
        elif nested:
            yield from (
                (f"{settings_field.name}.{key}", description)
                for key, description in _iter_key_descriptions(settings_field.type)
            )
        else:
            yield f"{settings_field.name}.*", ", ".join(get_field_names(settings_field.type))


def _get_summary_line(settings_class: type) -> str:
    return " ".join(str(settings_class.__doc__).partition("\n\n")[0].split())


def _read_field_docstrings(settings_class: type) -> dict[str, str]:
    """Return each field's attribute docstring or `Attributes:` entry. Subclasses override bases."""
    docstrings: dict[str, str] = {}
    for base in reversed(settings_class.__mro__):
        if is_dataclass(base):
            docstrings |= dict(re.findall(r"(?m)^ +(\w+): (.+(?:\n {12}.+)*)", base.__doc__ or ""))
            for field, next_statement in pairwise(
                _parse_class_definitions(base.__module__)[base.__name__].body
            ):
                match field, next_statement:
                    case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        docstrings[name] = text
    return {name: " ".join(text.split()) for name, text in docstrings.items()}


@cache
def _parse_class_definitions(module: str) -> dict[str, ast.ClassDef]:
    tree = ast.parse(Path(str(sys.modules[module].__file__)).read_bytes())
    return {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}

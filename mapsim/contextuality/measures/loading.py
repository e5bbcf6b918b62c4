"""Load empirical models from JSON, or one model from a table of responses."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, Field

from mapsim.errors import prefix_errors, require
from mapsim.files.json import read_json
from mapsim.files.validation import StrictModel, validate_schema

from .model import EmpiricalModel

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".pq")
TABLE_KEYS = ("table", "counts", "probabilities", "proportions")


class _ModelSchema(StrictModel, extra="ignore"):
    """The keys of one model. `EmpiricalModel` validates the values."""

    contexts: Any
    table: Any = Field(validation_alias=AliasChoices(*TABLE_KEYS))
    outcomes: Any = None
    respondents: Any = Field(None, validation_alias=AliasChoices("respondents", "n", "sample_size"))
    exact: bool = False
    name: str | int = ""


def read_models(source: Any, observables: Sequence[str] = ()) -> dict[str, EmpiricalModel]:
    """Load empirical models, and return them by name.

    Args:
        source: JSON with one model, a list of them or an object of named ones; or a table of
            responses. Either as a file, or in memory.
        observables: In a table with a row for each respondent, the columns that hold answers.
    """
    path = Path(source).expanduser() if isinstance(source, str | PathLike) else None
    location, stem = (str(path), path.stem) if path else ("models", "model")
    if path.suffix.lower() in TABLE_SUFFIXES if path else not isinstance(source, list | Mapping):
        from .responses import read_responses

        return {stem: read_responses(path or source, observables)}
    require(
        not observables,
        f"observables= applies only to a table of responses, but {location} is JSON.",
    )
    models = {}
    for label, entry in _split_entries(read_json(path) if path else source, stem).items():
        fields = validate_schema(entry, _ModelSchema, f"{location}, model '{label}'")
        name = str(fields.name) or label
        require(name not in models, f"{location} has two models named '{name}'.")
        with prefix_errors(f"{location}, model '{name}'"):
            models[name] = EmpiricalModel(
                fields.contexts, fields.table, fields.outcomes, fields.respondents, fields.exact
            )
    require(models, f"{location} has no model, expected an object with 'contexts' and 'table'.")
    return models


def _split_entries(document: Any, stem: str) -> dict[str, Any]:
    """Return the raw models of a JSON document by label. A single model is labelled `stem`."""
    if isinstance(document, list):
        return {str(position): entry for position, entry in enumerate(document, start=1)}
    if not isinstance(document, Mapping):
        return {}
    top_level_fields = {
        str(key).strip().lower(): value
        for key, value in document.items()
        if not isinstance(value, Mapping)
    }
    named_entries = {
        str(name): entry for name, entry in document.items() if isinstance(entry, Mapping)
    }
    if top_level_fields.keys() & set(TABLE_KEYS) or (
        "contexts" in top_level_fields and not named_entries
    ):
        return {stem: document}
    if "contexts" in top_level_fields:  # The models share one list of contexts.
        return {
            name: _add_default_contexts(entry, top_level_fields["contexts"])
            for name, entry in named_entries.items()
        }
    # Skip scalar metadata, such as a description or a version number.
    return {
        str(name): entry for name, entry in document.items() if isinstance(entry, Mapping | list)
    }


def _add_default_contexts(entry: Mapping, contexts: object) -> Mapping:
    has_contexts = any(str(key).strip().lower() == "contexts" for key in entry)
    return entry if has_contexts else {"contexts": contexts, **entry}

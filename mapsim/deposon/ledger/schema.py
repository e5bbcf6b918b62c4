"""Validate the schema of the settings and problem records, which cannot be derived."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from mapsim.deposon.ledger.derive import PROFILE_PARAMETERS, VARIANTS
from mapsim.deposon.ledger.hash_chain import FORMAT_VERSION, Record
from mapsim.errors import MapsimError, require

# The format's limits, which bound the work that an untrusted ledger can cause.
MAX_PATHS, MAX_NODES, MAX_EDGES = 200, 300, 10_000
Schema = Mapping[str, Callable[[Any], object]]


def validate_settings_record(record: Record) -> None:
    require(
        record.get("kind") == "settings",
        f"expected a first record of kind 'settings', got {record.get('kind')!r:.40}.",
    )
    require(
        record.get("format") == FORMAT_VERSION,
        f"'format' must be {FORMAT_VERSION}, got {record.get('format')!r:.20}.",
    )
    flags = ["normalize_length", "fair_ties", "add_strongest"]
    schema: Schema = {
        "kind": _make_type_check(str),
        "format": _make_type_check(int),
        "variant": lambda value: value in list(VARIANTS),
        "profile": lambda value: value in list(PROFILE_PARAMETERS),
        "detuning": lambda value: _is_finite_number(value) and abs(value) <= 1000,
        "width": lambda value: type(value) is int and value >= 1,
        "paths": lambda value: type(value) is int and 1 <= value <= MAX_PATHS,
        "tie_seed": _make_type_check(int),
        **dict.fromkeys(flags, _make_type_check(bool)),
    }
    _validate_fields(record, schema)


def validate_problem_record(record: Record, problem_number: int) -> None:
    require(
        (record.get("kind"), record.get("number")) == ("problem", problem_number),
        f"expected problem {problem_number} or the end record, got kind {record.get('kind')!r:.40} "
        f"with number {record.get('number')!r:.20}.",
    )
    schema: Schema = {
        "kind": _make_type_check(str),
        "number": _make_type_check(int),
        "question": _make_type_check(str),
        "gold": lambda value: value is not None and _is_answer(value),
        "graph": _make_type_check(dict, type(None)),
        "notes": _make_type_check(list),
    }
    _validate_fields(record, schema)
    if record["graph"] is not None:
        _validate_graph(record["graph"])


def _validate_graph(graph: Record) -> None:
    def is_node(value: Any) -> bool:
        return type(value) is str and value in graph["types"]

    def is_edge(value: Any) -> bool:
        is_triple = type(value) is list and len(value) == 3
        return is_triple and is_node(value[0]) and is_node(value[1]) and _is_finite_number(value[2])

    schema: Schema = {
        "types": lambda value: (
            _is_dict_of(value, _make_type_check(str)) and len(value) <= MAX_NODES
        ),
        "edges": lambda value: (
            type(value) is list
            and len(value) <= MAX_EDGES
            and all(map(is_edge, value))
            and len({(source, target) for source, target, _ in value}) == len(value)
        ),
        "start": is_node,
        "goal": lambda value: is_node(value) and value != graph["start"],
        "answers": lambda value: _is_dict_of(value, _is_answer),
        "labels": lambda value: _is_dict_of(value, _make_type_check(str)),
    }
    _validate_fields(graph, schema)


def _validate_fields(record: Record, schema: Schema) -> None:
    for key, is_valid in schema.items():
        require(key in record, f"the required key '{key}' is missing.")
        if not is_valid(record[key]):
            raise MapsimError(
                f"'{key}' must have the format's type and be within its limits, "
                f"got {record[key]!r:.60}."
            )
    if unknown_keys := sorted(record.keys() - schema.keys()):
        raise MapsimError(
            f"unknown key {unknown_keys[0]!r:.40}; expected only {', '.join(schema)}."
        )


def _make_type_check(*types: type) -> Callable[[Any], bool]:
    return lambda value: type(value) in types


def _is_finite_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


def _is_answer(value: Any) -> bool:
    return value is None or type(value) is bool or _is_finite_number(value)


def _is_dict_of(value: Any, is_valid: Callable[[Any], bool]) -> bool:
    return type(value) is dict and all(map(is_valid, value.values()))

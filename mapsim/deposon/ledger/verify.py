"""Verify a ledger: check its hash chain, and compare every record with a recomputed one."""

import hashlib
import json
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mapsim.deposon.ledger.derive import derive_records
from mapsim.deposon.ledger.hash_chain import Record
from mapsim.deposon.ledger.schema import validate_problem_record, validate_settings_record
from mapsim.errors import MapsimError, require
from mapsim.files.json import parse_json
from mapsim.files.text import MEGABYTE, read_text

MAX_BYTES = 1000 * MEGABYTE
RELATIVE_TOLERANCE = 1e-12  # relative
_HASH_SUFFIX_PATTERN = re.compile(r',"hash":"([0-9a-f]{64})"}')
_HASH_SUFFIX_LENGTH = 75


@dataclass(frozen=True)
class VerificationResult:
    """Summary of a valid ledger. The field names are results.json keys."""

    digest: str
    digest_compared: bool
    """If false, the ledger is self-consistent, but may not be the original."""
    settings: Record
    problems: int
    correct: int
    records: dict[str, int]
    """Number of records of each kind."""
    worst_imbalance: float
    """The largest absolute difference between 1 and the sum of a path's recorded energies."""


def verify_ledger(path: Path, digest: str | None = None) -> VerificationResult:
    """Verify a ledger file, and return its summary.

    Args:
        path: The JSON Lines file that stage=paths wrote.
        digest: The expected digest in hexadecimal, or None to check only self-consistency.

    Raises:
        MapsimError: With the line of the first invalid record, or if the digest differs.
    """
    expected_digest = None if digest is None else digest.strip().lower()
    require(
        expected_digest is None or re.fullmatch(r"[0-9a-f]{64}", expected_digest),
        f"digest must be the 64 hexadecimal digits that stage=paths prints, got {digest!r:.80}.",
    )
    reader = _LedgerReader(path)
    try:
        settings, problem_count, correct_count, imbalance = _replay_records(reader)
    except _LedgerParseError:
        raise
    except MapsimError as error:
        raise MapsimError(
            f"{path}, line {reader.line_number}{reader.location_suffix}: {error}"
        ) from error
    except RecursionError:
        raise MapsimError(f"{path}, line {reader.line_number}: nested too deeply.") from None
    require(
        expected_digest in (None, reader.digest),
        f"{path} is self-consistent, but its digest is {reader.digest}; "
        f"expected digest={expected_digest}.",
    )
    kind_counts = dict(reader.kind_counts)
    return VerificationResult(
        reader.digest,
        bool(expected_digest),
        settings,
        problem_count,
        correct_count,
        kind_counts,
        imbalance,
    )


def _replay_records(reader: _LedgerReader) -> tuple[Record, int, int, float]:
    """Check every record; return the settings, problem and correct counts, and worst imbalance."""
    validate_settings_record(settings := reader.read_record())
    reader.check_hash()
    problem_count, correct_count, imbalance = 0, 0, 0.0
    while (problem := reader.read_record()).get("kind") != "end":
        problem_count += 1
        validate_problem_record(problem, problem_count)
        reader.location_suffix = f" (problem {problem_count})"
        reader.check_hash()
        for expected in derive_records(problem, settings):
            _compare_record(record := reader.read_record(), expected)
            reader.check_hash()
            if entries := record.get("entries"):
                lost_energy = sum(reflected + dissipated for reflected, dissipated, _ in entries)
                imbalance = max(imbalance, abs(lost_energy + entries[-1][2] - 1))
        correct_count += record["correct"]
        reader.location_suffix = ""
    _compare_record(problem, {"kind": "end", "problems": problem_count, "correct": correct_count})
    reader.check_hash()
    reader.check_finished()
    return settings, problem_count, correct_count, imbalance


def _compare_record(actual: Record, expected: Record) -> None:
    if actual == expected:
        return
    kind = expected["kind"]
    require(
        actual.get("kind") == kind,
        f"expected a {kind} record, got {_format_value(actual.get('kind'))}. "
        "A record was dropped, added or moved.",
    )
    for key in expected | actual:
        require(key in actual, f"the {kind} record has no '{key}'.")
        require(key in expected, f"unknown key {key!r:.40} in the {kind} record.")
        if difference := _describe_difference(actual[key], expected[key], key):
            raise MapsimError(f"in the {kind} record, {difference}.")


def _describe_difference(actual: Any, expected: Any, name: str) -> str | None:
    """Describe how `actual` differs from `expected`, or return None if within tolerance."""
    if type(actual) is float and type(expected) in (int, float):
        if abs(actual - expected) <= RELATIVE_TOLERANCE * abs(expected):
            return None
    elif name.startswith("entries") and type(actual) is type(expected) is list:
        if len(actual) == len(expected):
            pairs = enumerate(zip(actual, expected, strict=True))
            return next(
                filter(None, (_describe_difference(*pair, f"{name}[{i}]") for i, pair in pairs)),
                None,
            )
    elif actual == expected:
        return None
    return f"{name} is {_format_value(actual)}, expected {_format_value(expected)}"


def _format_value(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 120 else f"{text[:120]}…"


class _LedgerParseError(MapsimError):
    """A JSON syntax error, whose message already includes the file and the line."""


class _LedgerReader:
    """Reads one record at a time, and maintains the running hash."""

    def __init__(self, path: Path) -> None:
        lines = enumerate(read_text(path, MAX_BYTES).split("\n"), start=1)
        self.lines = ((line_number, text) for line_number, text in lines if text.strip())
        self.path, self.line_number, self.location_suffix, self.digest = path, 0, "", ""
        self.kind_counts: Counter[str] = Counter()

    def read_record(self) -> Record:
        self.line_number, text = next(self.lines, (self.line_number + 1, ""))
        require(text, "unexpected end of file; the end record is missing.")
        try:
            self.record = parse_json(text, self.path, self.line_number)
        except MapsimError as error:
            raise _LedgerParseError(str(error)) from error
        require(isinstance(self.record, dict), f"expected a JSON object, got {text:.40}.")
        self.record.pop("hash", None)
        # The line itself is hashed, since many lines parse to the same record.
        self.recorded_hash = (
            match[1]
            if (match := _HASH_SUFFIX_PATTERN.fullmatch(text[-_HASH_SUFFIX_LENGTH:]))
            else None
        )
        unhashed_text = text[:-_HASH_SUFFIX_LENGTH] + "}"
        self.digest = hashlib.sha256((self.digest + unhashed_text).encode()).hexdigest()
        return self.record

    def check_hash(self) -> None:
        """Check the current record's hash. Call it after the content checks, which say more."""
        kind = self.record["kind"]
        if self.recorded_hash != self.digest:
            raise MapsimError(
                f"the {kind} record does not match its hash. "
                "The hash also covers whitespace, key order and number formatting."
            )
        self.kind_counts[kind] += 1

    def check_finished(self) -> None:
        self.line_number, text = next(self.lines, (self.line_number, ""))
        require(not text, "unexpected record after the end record.")

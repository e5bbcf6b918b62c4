"""The hash chain: each record's hash covers that record and all preceding ones."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

FORMAT_VERSION = 1
Record = dict[str, Any]
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False)


def encode_record(previous_hash: str, record: Mapping[str, Any]) -> tuple[str, str]:
    """Return a record's hash and its JSON line. `previous_hash` is empty for the first record."""
    text = _ENCODER.encode(record)
    digest = hashlib.sha256((previous_hash + text).encode()).hexdigest()
    return digest, f'{text[:-1]},"hash":"{digest}"}}\n'


def encode_ledger(records: Iterable[Record]) -> tuple[bytes, str]:
    """Return the records as JSON Lines, and the last hash, which is the ledger's digest."""
    digest, lines = "", []
    for record in records:
        digest, line = encode_record(digest, record)
        lines.append(line)
    return "".join(lines).encode("ascii"), digest

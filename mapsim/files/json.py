"""Parse JSON, with errors that name the file, line and column."""

import json
from itertools import pairwise
from pathlib import Path
from typing import Any

from mapsim.errors import MapsimError, require
from mapsim.files.text import DEFAULT_MAX_BYTES, read_text


def read_json(path: Path | str, max_bytes: int = DEFAULT_MAX_BYTES) -> Any:
    return parse_json(read_text(path, max_bytes), path)


def parse_json(
    text: str, path: Path | str, line_number: int | None = None, reject_surrogates: bool = True
) -> Any:
    """Parse JSON, and reject duplicate keys.

    Args:
        text: The content of a file, or one line of a JSON Lines file.
        path: The source's name in error messages.
        line_number: The 1-based line of `text`, if it is a single line.
        reject_surrogates: Whether to reject lone surrogates, which cannot be written as UTF-8.
    """
    location = f"{path}, line {line_number}" if line_number else str(path)

    def reject_duplicate_keys(items: list[tuple[str, Any]]) -> dict[str, Any]:
        # By default `json` silently keeps the last value.
        if len(mapping := dict(items)) < len(items):
            keys = sorted(key for key, _ in items)
            duplicate_key = next(key for key, next_key in pairwise(keys) if key == next_key)
            raise MapsimError(f"{location}: one object has '{duplicate_key}' twice.")
        return mapping

    try:
        value = json.loads(text, object_pairs_hook=reject_duplicate_keys)
        if reject_surrogates and ("\\ud" in text or "\\uD" in text):
            json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        surrogate = f"\\u{ord(error.object[error.start]):x}"
        raise MapsimError(f"{location}: {surrogate} is half of a character.") from error
    except json.JSONDecodeError as error:
        require(text.strip(), f"{path} is empty.")
        advice = (
            "Each line must hold one whole object."
            if line_number
            else "JSON has no comments, code fences, single quotes or commas before ] or }."
        )
        raise MapsimError(
            f"{path}, line {line_number or error.lineno}, column {error.colno}: "
            f"not valid JSON ({error.msg}). {advice}"
        ) from error
    except (RecursionError, ValueError) as error:
        raise MapsimError(f"{location}: nested too deeply, or a number is too long.") from error
    return value

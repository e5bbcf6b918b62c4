"""The exception for user errors, and functions that raise it."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

RESUME_HINT = "Finished work is cached, so the same command resumes from here."


class MapsimError(Exception):
    """An error that the user can fix. The message names the cause, its location and the remedy.

    mapsim raises it for an invalid setting, an unreadable file, a model that fails to load and the
    like. The command line prints the message without a traceback.
    """


def require(condition: object, message: str) -> None:
    """Raise `MapsimError(message)` unless `condition` is truthy."""
    if not condition:
        raise MapsimError(message)


def require_choice(setting: str, value: object, choices: Collection[object]) -> None:
    """Raise a `MapsimError` that lists `choices` unless `value` is one of them."""
    choices_text = ", ".join(map(str, choices))
    require(value in choices, f"Unknown {setting} '{value}'. Choose one of: {choices_text}.")


@contextmanager
def prefix_errors(location: str) -> Iterator[None]:
    """Prefix the message of any `MapsimError` with `location`, such as a file and a line."""
    try:
        yield
    except MapsimError as error:
        raise MapsimError(f"{location}: {error}") from error

"""Parse command-line overrides, and quote values that Hydra would reject, trim or interpolate."""

import os
import re

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from .studies import DEFAULT_STUDY, resolve_study_name

FREE_TEXT_KEYS = ("pattern", "rubric")
"""Keys whose value is always one literal string, and is never split into a sweep."""
DIRECTORY_KEYS = ("hydra.run.dir", "hydra.sweep.dir")
OVERRIDE_PATTERN = re.compile(r"\+*\w[\w./@]*=")


def quote_overrides(arguments: list[str]) -> list[str]:
    """Quote values such as `cells (1).csv`, `données.csv`, `~/x`, and a marker's leading space."""
    parser = OverridesParser.create()
    has_launcher = parse_overrides(arguments).get("launcher", "null") != "null"
    is_sweep = has_launcher or bool({"-m", "--multirun", "hydra.mode=MULTIRUN"} & set(arguments))

    def can_parse(override: str) -> bool:
        try:
            parser.parse_override(override)
        except HydraException:
            return False
        return True

    def quote_if_needed(text: str) -> str:
        # Hydra would parse the start of \\server\share as an escape sequence.
        is_literal = (
            text == text.strip() and not text.startswith("\\\\") and can_parse(f"key={text}")
        )
        return text if is_literal else QuotedString(text, Quote.single).with_quotes()

    def quote_override(argument: str) -> str:
        key, _, value = argument.partition("=")
        if not OVERRIDE_PATTERN.match(argument):
            return argument
        if key.lstrip("+") in FREE_TEXT_KEYS:
            return f"{key}={quote_literal(value)}"
        if key in DIRECTORY_KEYS:
            return f"{key}={quote_if_needed(os.path.expanduser(value))}"  # noqa: PTH111
        if quote_if_needed(value) == value:
            return argument
        if value.startswith("[") and value.endswith("]"):
            items = (quote_if_needed(part.strip()) for part in value[1:-1].split(","))
            return f"{key}=[{','.join(items)}]"
        return f"{key}={','.join(map(quote_if_needed, value.split(',') if is_sweep else [value]))}"

    return list(map(quote_override, arguments))


def quote_literal(text: str) -> str:
    """Quote `text` for Hydra's grammar, and escape it against OmegaConf's interpolation."""
    escaped = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    return QuotedString(escaped, Quote.single).with_quotes()


def parse_overrides(arguments: list[str]) -> dict[str, str]:
    """Return the last unparsed value of each overridden key or group."""
    pairs = (argument.partition("=") for argument in arguments if OVERRIDE_PATTERN.match(argument))
    return {key.lstrip("+").partition("@")[0]: value for key, _, value in pairs}


def parse_choices(value: str) -> list[str]:
    """Return the names in a value that may be a sweep, such as `a,b` or `choice(a,b)`."""
    return re.findall(r"[\w.-]+", value.removeprefix("choice("))


def get_selected_study(arguments: list[str]) -> str:
    overrides = parse_overrides(arguments)
    study_names = parse_choices(overrides.get("study", ""))
    return resolve_study_name(
        study_names[0] if study_names else None, parse_choices(overrides.get("stage", ""))
    )


def add_study_override(arguments: list[str]) -> list[str]:
    """Add `study=` to the arguments if `stage=` implies a study other than the default."""
    study_value = parse_overrides(arguments).get("study", DEFAULT_STUDY)
    study = get_selected_study(arguments)
    if parse_choices(study_value) != [DEFAULT_STUDY] or study == DEFAULT_STUDY:
        return arguments
    return insert_override(
        [argument for argument in arguments if not argument.startswith("study=")], f"study={study}"
    )


def insert_override(arguments: list[str], override: str) -> list[str]:
    """Insert `override` next to the other overrides, which Hydra requires to be contiguous."""
    first_index = next(
        (
            index
            for index, argument in enumerate(arguments)
            if re.match(r"~|\+*\w[\w./@]*=", argument)
        ),
        0,
    )
    return [*arguments[:first_index], override, *arguments[first_index:]]

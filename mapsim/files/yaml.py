"""Read YAML, with errors that name the line."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from mapsim.errors import MapsimError
from mapsim.files.text import MEGABYTE, read_text

COMMENT = re.compile(r"[ \t]+#.*")
DELIBERATE_COMMENT = re.compile(r"([ \t]{2,}|\t)#+(\s|$)")
"""Matches spacing that marks a real comment: two spaces or a tab, then `#` and a space."""


def read_yaml(
    path: Path,
    max_bytes: int = MEGABYTE,
    identifier_keys: Collection[str] = (),
    max_items: int | None = None,
) -> Any:
    """Parse a YAML file. Reject a ` #` that may truncate an unquoted value unintentionally.

    Args:
        path: A UTF-8 file.
        max_bytes: The maximum file size.
        identifier_keys: Keys whose values are identifiers, not free text. Any comment may follow
            them, unless it starts with a digit, as in `#1`.
        max_items: The maximum length of a list or mapping. Parsing stops when it is exceeded.
    """
    try:
        return _Loader(read_text(path, max_bytes), identifier_keys, max_items).get_single_data()
    except _TooManyItemsError:
        raise MapsimError(f"{path} has more than {max_items:,} items.") from None
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        location = f"line {mark.line + 1}: " if mark else ""
        hint = (
            " Put a text that contains a colon in quotes."
            if "mapping values" in str(problem)
            else ""
        )
        raise MapsimError(f"{path} is not valid YAML: {location}{problem}.{hint}") from error


class _TooManyItemsError(Exception):
    pass


class _Loader(yaml.SafeLoader):
    """Rejects duplicate keys. PyYAML keeps the last, so a missing dash would merge two items."""

    def __init__(self, text: str, identifier_keys: Collection[str], max_items: int | None) -> None:
        super().__init__(text)
        self.text, self.identifier_keys, self.max_items = text, identifier_keys, max_items

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        if parent and len(parent.value) == self.max_items:
            raise _TooManyItemsError
        return super().compose_node(parent, index)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen_keys = set()
        for key, value in node.value:
            if (name := str(key.value).lower()) in seen_keys:
                problem = f"one item has '{name}' twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen_keys.add(name)
            if comment := self._find_ambiguous_comment(name, value):
                problem = (
                    f"'{comment:.40}' would be dropped as a comment. Put the value in quotes, "
                    "or the comment on a line of its own"
                )
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=value.end_mark)
        return super().construct_mapping(node, deep)

    def _find_ambiguous_comment(self, key: str, value: yaml.Node) -> str | None:
        """Return the comment after an unquoted value, if it may be part of the value."""
        is_unquoted = isinstance(value, yaml.ScalarNode) and value.style is None
        if not is_unquoted or not (match := COMMENT.match(self.text, value.end_mark.index)):
            return None
        comment = match[0].strip()
        is_free_text = value.value and key not in self.identifier_keys
        starts_with_digit = comment[1:2].isdigit()
        return (
            comment
            if starts_with_digit or (is_free_text and not DELIBERATE_COMMENT.match(match[0]))
            else None
        )

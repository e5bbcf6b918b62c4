"""Read the keys of a trainer's config one by one, so that none is dropped unnoticed."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from mapsim.errors import MapsimError, require


@dataclass
class ConfigSection:
    """A mapping in a trainer's config. Reading a key removes it, and the rest are reported.

    A config may hold tokens. So a message quotes only the scalar value of a key that is read, and
    a note, which may be sent to W&B, quotes no value.
    """

    values: dict[str, Any]
    """The keys that have not been read yet."""
    source_name: str
    """The file, or the classes of the objects, for error messages."""
    explicit_keys: Collection[str] = ()
    """The mapsim keys that the user has set, which take precedence over the config."""
    prefix: str = ""
    """The section's path in the config, such as "datasets[0]."."""
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    known_keys: set[str] = field(default_factory=set)

    def make_child(self, values: Mapping[str, Any], name: str) -> ConfigSection:
        """Return a nested section, which shares this one's problems and notes."""
        return replace(self, values=dict(values), prefix=f"{self.prefix}{name}.", known_keys=set())

    def read(self, key: str, schema: Any, default: Any = None) -> Any:
        """Return the value of `key` as the type `schema`, or `default` if it is absent or null."""
        self.known_keys.add(key)
        if (value := self.values.pop(key, None)) is None:
            return default
        try:
            # YAML 1.1 parses 2e-4 as a string, which pydantic converts. It would convert true too.
            config = ConfigDict(allow_inf_nan=False)
            parsed = TypeAdapter(schema, config=config).validate_python(value)
            if not isinstance(value, bool) or isinstance(parsed, bool):
                return parsed
            expected = "Input should be a number"
        except ValidationError as error:
            expected = error.errors()[0]["msg"]
        cause = expected.replace("Input should be", "must be").partition(", unable")[0]
        self.reject(key, f"{cause}, got {_describe_value(value)}")
        return default

    def read_required(self, key: str, schema: Any, override_key: str) -> Any:
        """Read a key for which the trainer has no default. `override_key` can replace it."""
        if self.values.get(key) is None:
            self.reject(key, "is missing", override_key)
        return self.read(key, schema)

    def require_values(self, supported_values: Mapping[str, Collection[object]]) -> None:
        """Reject each key whose value is neither null nor among its `supported_values`."""
        for key, choices in supported_values.items():
            self.known_keys.add(key)
            value = self.values.pop(key, None)
            if value is not None and _parse_number(value) not in list(choices):
                expected = " or ".join(map(_describe_value, choices))
                self.reject(key, f"is {_describe_value(value)}, and mapsim follows only {expected}")

    def ignore(self, patterns: str) -> None:
        """Remove the keys that match any of the whitespace-separated glob `patterns`."""
        names = patterns.split()
        self.known_keys.update(name for name in names if "*" not in name)
        for key in list(self.values):
            if any(fnmatchcase(str(key), name) for name in names):
                del self.values[key]

    def note_if_set(self, keys: Collection[str], consequence: str) -> None:
        """Remove `keys`, and add one note if any is enabled. mapsim only approximates them."""
        self.known_keys.update(keys)
        if enabled_keys := [key for key in keys if self.values.pop(key, None)]:
            self.add_note(" and ".join(enabled_keys), consequence)

    def add_note(self, key: str, consequence: str) -> None:
        if (note := f"trainer_config= sets {key}: {consequence}.") not in self.notes:
            self.notes.append(note)

    def reject(self, key: str, cause: str, override_key: str | None = None) -> None:
        """Record a problem with `key`, unless the user has replaced it with `override_key`."""
        if override_key not in self.explicit_keys:
            advice = f" You can set {override_key}= instead." if override_key else ""
            self.problems.append(f"{self.prefix}{key} {cause}.{advice}")

    def reject_unread_keys(self, override_key: str | None = None) -> None:
        """Reject each remaining key, unless it is null, empty or a disabled `use_*` flag."""
        for key, value in self.values.items():
            is_disabled_flag = value is False and "use_" in str(key)
            if value not in (None, "", [], {}) and not is_disabled_flag:
                matches = get_close_matches(str(key), self.known_keys, n=1, cutoff=0.88)
                suggestion = f" (did you mean {matches[0]}?)" if matches else ""
                cause = f"may change the training, and mapsim does not implement it{suggestion}"
                self.reject(f"{key!s:.60}", cause, override_key)
        self.values.clear()

    def raise_for_problems(self, trainer_name: str) -> None:
        """Raise one `MapsimError` that lists all recorded problems, if there are any."""
        heading = f"{self.source_name}, read as a config of {trainer_name}, cannot be used:"
        require(not self.problems, "\n  ".join([heading, *self.problems]))


def require_no_url(value: str | None, description: str) -> None:
    """Raise if `value` is a URL. It may hold credentials, so the message does not quote it."""
    if "://" in (value or ""):
        raise MapsimError(f"{description} is a URL, expected a local path or a name on the Hub.")


def _parse_number(value: object) -> object:
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _describe_value(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    is_quotable = isinstance(value, str | int | float) and "://" not in str(value)
    return f"{value!r:.60}" if is_quotable else f"a value of type {type(value).__name__}"

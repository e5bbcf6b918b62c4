"""Resolve the names in `BatterySettings` to the columns of a table."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from mapsim.errors import MapsimError
from mapsim.leakage.battery.settings import ARMS, BatterySettings, get_default_sign
from mapsim.leakage.names import split_layer

OTHER_OUTCOME = {"logprob": "margin", "margin": "logprob"}
OTHER_FORM = {"directional": "symmetric", "symmetric": "directional"}
# A table may lack any of the study's own baselines. Any other unknown name is likely a typo.
STUDY_BASELINES = {"base_prior", "prefix_cosine", "whitened_gate"}.union(*ARMS.values())


@dataclass(frozen=True)
class ResolvedColumns:
    """The table columns that each statistic uses. None means that the table lacks them."""

    predictor: str
    outcome: str
    layer: int | None
    sign: int
    covariates: tuple[str, ...] | None
    baselines: tuple[str, ...] | None
    cosine: str | None
    other_outcome: str | None
    arms: dict[str, tuple[str, ...]]
    compare: dict[str, str]
    layers: dict[int, str]
    unavailable: dict[str, str]

    def get_sign(self, column: str) -> int:
        """Return a column's sign. `settings.sign` applies only to the predictor under test."""
        return self.sign if column == self.predictor else get_default_sign(column)

    def list_required(self) -> list[str]:
        """Return every column that a statistic needs, in alphabetical order."""
        single = (self.predictor, self.outcome, self.cosine, self.other_outcome)
        groups = (self.covariates, self.baselines, self.compare.values(), self.layers.values())
        listed = (name for group in (*groups, *self.arms.values()) for name in group or ())
        return sorted({name for name in (*single, *listed) if name})


def resolve_columns(header: Sequence[str], settings: BatterySettings) -> ResolvedColumns:
    """Resolve every name in the settings against a table's canonical column names."""
    value_columns = [name for name in header if name not in ("source", "target")]
    lookup = _ColumnLookup(value_columns, _resolve_layer(value_columns, settings))
    predictor = lookup.require("predictor", settings.predictor, layer_first=True)
    outcome = lookup.require("outcome", settings.outcome)
    family, predictor_layer = split_layer(predictor)

    arms = {arm: tuple(filter(None, map(lookup.find, names))) for arm, names in ARMS.items()}
    arms = {arm: matches for arm, matches in arms.items() if len(matches) == len(ARMS[arm])}
    if (
        family in OTHER_FORM
        and (counterpart := predictor.replace(family, OTHER_FORM[family])) in value_columns
    ):
        arms[OTHER_FORM[family]] = (counterpart,)

    baselines = settings.covariates if settings.baselines is None else settings.baselines
    compare = {
        name: lookup.find_optional(f"compare.{name}", "predictor", [name], layer_first=True)
        for name in settings.compare
    }
    cosine, other_outcome = lookup.find("cosine"), lookup.find(OTHER_OUTCOME.get(outcome, ""))
    if cosine is None:
        lookup.unavailable["collinearity"] = "The table has no column cosine."
    if other_outcome is None:
        lookup.unavailable["other_outcome"] = "It needs logprob and margin, one as the outcome."
    return ResolvedColumns(
        predictor=predictor,
        outcome=outcome,
        layer=lookup.layer if predictor_layer is None else predictor_layer,
        sign=settings.sign or get_default_sign(predictor),
        covariates=lookup.find_optional("partial", "covariate", settings.covariates),
        baselines=lookup.find_optional("heldout.baselines", "baseline", baselines),
        cosine=cosine,
        other_outcome=other_outcome,
        arms=arms,
        compare={name: matches[0] for name, matches in compare.items() if matches},
        layers={
            layer: _ColumnLookup(value_columns, layer).require("predictor", f"{family}_L{layer}")
            for layer in settings.layers
        },
        unavailable=lookup.unavailable,
    )


def _resolve_layer(columns: Sequence[str], settings: BatterySettings) -> int | None:
    layers = _list_layers(columns, settings.predictor) or _list_layers(columns)
    if settings.layer is None:
        named = split_layer(settings.predictor)[1]
        return layers[0] if named is None and len(layers) == 1 else named
    if layers and settings.layer not in layers:
        raise MapsimError(
            f"The table has no layer {settings.layer}. Choose from: {_format_list(layers)}."
        )
    return settings.layer if layers else None


def _list_layers(columns: Sequence[str], family: str | None = None) -> list[int]:
    """Return the layers at which the predictor `family` has a column, or any predictor has."""
    parts = map(split_layer, columns)
    return sorted({layer for name, layer in parts if layer is not None and family in (None, name)})


def _format_list(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


class _ColumnLookup:
    """Finds columns at one layer, and records the statistics whose columns are missing."""

    def __init__(self, columns: Sequence[str], layer: int | None) -> None:
        self.columns = columns
        self.layer = layer
        self.unavailable: dict[str, str] = {}

    def find(self, name: str, *, layer_first: bool = False) -> str | None:
        # With both NAME and NAME_L14, a predictor resolves to NAME_L14 and a covariate to NAME.
        spellings = [name, f"{name}_L{self.layer}"]
        if layer_first:
            spellings.reverse()
        return next((column for column in spellings if column in self.columns), None)

    def require(self, role: str, name: str, *, layer_first: bool = False) -> str:
        if column := self.find(name, layer_first=layer_first):
            return column
        if layers := _list_layers(self.columns, split_layer(name)[0]):
            raise MapsimError(
                f"Choose a layer for the {role} {name!r}. "
                f"The table has it at: {_format_list(layers)}."
            )
        raise MapsimError(
            f"The table has no column {name!r} for the {role}. "
            f"It has: {_format_list(self.columns)}."
        )

    def find_optional(
        self, result_key: str, role: str, names: Sequence[str], *, layer_first: bool = False
    ) -> tuple[str, ...] | None:
        """Return the columns of `names`, or None if the table lacks a built-in baseline among them.

        The reason for None is recorded in `unavailable[result_key]`.
        """
        missing_baselines = [
            name
            for name in names
            if name in STUDY_BASELINES
            and not self.find(name)
            and not _list_layers(self.columns, name)
        ]
        matches = tuple(
            self.require(role, name, layer_first=layer_first)
            for name in names
            if name not in missing_baselines
        )
        if missing_baselines:
            self.unavailable[result_key] = (
                f"The table has no column {' or '.join(missing_baselines)}."
            )
            return None
        return matches

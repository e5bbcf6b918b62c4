"""Settings of a battery. The command line imports this module, so it must not import NumPy."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real

from mapsim.errors import MapsimError, require_choice
from mapsim.leakage.names import normalize_column_name, normalize_unicode, split_layer

STATISTICS = ("spearman", "pearson", "kendall", "weighted_tau")
DOSES = ("highdose", "lowdose")
DISTANCES = ("js", "length")
MAX_DRAWS = 1_000_000

# The standard covariate sets ("arms") of the partial correlation, which the study calls the kill
# test.
ARMS = {
    "cosine_js": ("cosine", "js"),
    "cosine": ("cosine",),
    "js": ("js",),
    "fresh_cosine": ("fresh_cosine",),
    "centered_cosine": ("centered_cosine",),
    "length": ("length",),
}


@dataclass
class Inference:
    """The choices on which mapsim and the published analysis differ, and the numbers of draws.

    Every switch is on by default and off in `Inference.published()`.

    Attributes:
        name: A label for reports. It changes no number.
        sort_contexts: Order contexts by name, so that row order changes no draw.
            Off: order of first appearance.
        exclude_self_values: Keep a source's similarity to itself out of the permuted cells.
            Off: it is permuted like any other value, which rejects a true null too often.
        count_observed: p = (hits + 1) / (draws + 1), which is never 0. Off: hits / draws.
        identified_heldout: Fit effects only for the axis that is not held out.
            Off: both axes by minimum norm, which makes R² depend on a feature's offset.
        confirm_needs_band: At high dose, `confirmed`, `redundant` and `suppressed` also need a
            correlation above the permutation band.
        fair_trial: Report `underpowered` for low power, and `no_skill` for maps with a low R².
        gcv_counts_intercept: The ridge maps' GCV counts the intercept as a degree of freedom.
        bootstrap_draws: Draws for each interval.
        permutation_draws: Draws for each null.
    """

    name: str = "default"
    sort_contexts: bool = True
    exclude_self_values: bool = True
    count_observed: bool = True
    identified_heldout: bool = True
    confirm_needs_band: bool = True
    fair_trial: bool = field(default=True, kw_only=True)
    gcv_counts_intercept: bool = True
    bootstrap_draws: int = 2_000
    permutation_draws: int = 10_000

    def __post_init__(self) -> None:
        for item in fields(self):
            value = getattr(self, item.name)
            if item.type is bool and not isinstance(value, bool):
                raise MapsimError(f"inference.{item.name} must be true or false, not {value!r}.")
            if item.type is int and not (_is_count(value) and 1 <= value <= MAX_DRAWS):
                raise MapsimError(
                    f"inference.{item.name} must be an integer from 1 to {MAX_DRAWS:,}, "
                    f"not {value!r}."
                )

    @classmethod
    def published(cls) -> Inference:
        """Return the settings that reproduce the published analysis, including its flaws."""
        return cls(
            name="published",
            sort_contexts=False,
            exclude_self_values=False,
            count_observed=False,
            identified_heldout=False,
            confirm_needs_band=False,
            fair_trial=False,
            gcv_counts_intercept=False,
        )


@dataclass(frozen=True)
class BatterySettings:
    """The columns that a battery analyzes, its statistic and its verdict rule.

    Column names match in any letter case. Lists are stored as tuples, without repeats.

    Attributes:
        predictor: The column under test. NAME stands for `NAME_L27` at layer 27.
        outcome: The column that holds the measured leakage.
        layer: The layer to read. None takes the table's only layer.
        covariates: The columns that the partial correlation controls for. May be empty.
        statistic: One of `STATISTICS`.
        inference: Default or published analysis, and the numbers of draws.
        dose: Which verdict rule applies, one of `DOSES`.
        stylized: The contexts that the exclusion panels leave out.
        compare: Further predictors to rank with the one under test.
        layers: The layers of the predictor's layer curve.
        baselines: The features of the held-out `baselines` set. None takes the covariates.
        sign: +1 if more predictor should mean more leakage, -1 for a distance.
            None takes the predictor's declared sign.
        reference: The partial correlation that the low-dose rule expects of a replication,
            with the sign already applied.
    """

    predictor: str = "directional"
    outcome: str = "logprob"
    layer: int | None = None
    covariates: Sequence[str] = ARMS["cosine_js"]
    statistic: str = "spearman"
    inference: Inference = field(default_factory=Inference)
    dose: str = "highdose"
    stylized: Sequence[str] = ()
    compare: Sequence[str] = ()
    layers: Sequence[int] = ()
    baselines: Sequence[str] | None = None
    sign: int | None = None
    reference: float | None = None

    def __post_init__(self) -> None:
        require_choice("statistic", self.statistic, STATISTICS)
        require_choice("dose", self.dose, DOSES)
        if self.sign not in (None, 1, -1):
            raise MapsimError(f"sign must be 1, or -1 for a distance, not {self.sign!r}.")
        if not isinstance(self.inference, Inference):
            raise MapsimError(
                f"inference must be Inference() or Inference.published(), not {self.inference!r}."
            )
        if self.reference is not None and not (
            isinstance(self.reference, Real) and abs(self.reference) < float("inf")
        ):
            raise MapsimError(f"reference must be a finite number, not {self.reference!r}.")

        normalized = {
            "predictor": normalize_column_name(self.predictor),
            "outcome": normalize_column_name(self.outcome),
            "layer": None if self.layer is None else _validate_layer(self.layer),
            "covariates": _normalize_columns("covariates", self.covariates),
            "stylized": tuple(
                sorted(set(map(normalize_unicode, _require_list("stylized", self.stylized))))
            ),
            "compare": _normalize_columns("compare", self.compare),
            "layers": tuple(
                sorted({_validate_layer(layer) for layer in _require_list("layers", self.layers)})
            ),
            "baselines": None
            if self.baselines is None
            else _normalize_columns("baselines", self.baselines),
        }
        for name, value in normalized.items():
            object.__setattr__(self, name, value)

    def list_named_columns(self) -> list[str]:
        baselines = self.baselines or ()
        return [self.predictor, self.outcome, *self.covariates, *self.compare, *baselines]


def get_default_sign(column: str) -> int:
    """Return -1 for a distance, which should fall as leakage increases, and otherwise 1."""
    return -1 if split_layer(column)[0] in DISTANCES else 1


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


def _validate_layer(value: int) -> int:
    if not _is_count(value):
        raise MapsimError(f"layer and layers take non-negative integers, not {value!r}.")
    return int(value)


def _require_list(setting: str, values: Iterable) -> Iterable:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise MapsimError(f"{setting} must be a list, not {values!r}. Write [{values!r}].")
    return values


def _normalize_columns(setting: str, names: Iterable[str]) -> tuple[str, ...]:
    return tuple(
        dict.fromkeys(normalize_column_name(name) for name in _require_list(setting, names))
    )

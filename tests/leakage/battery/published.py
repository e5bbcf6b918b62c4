"""Every figure that is known for the published high-dose grid.

`FIGURES` lists (overrides, dotted key of results.json, value, tolerance). Overrides are named as
on the command line, so `inference` is "default" or "published".
A value is a number, a list of numbers or a verdict.
"""

from pathlib import Path
from typing import Any, NamedTuple

TABLE = Path(__file__).resolve().parents[4] / "shared" / "reference" / "leakage" / "highdose.csv"
SKIP_REASON = f"The published grid is not distributed with mapsim; expected at {TABLE}"
TOLERANCE = 1e-4
# The default draws contexts in another order, so its intervals are other samples.
RESAMPLING_TOLERANCE = 0.03


class Figure(NamedTuple):
    overrides: dict[str, Any]
    key: str
    value: Any
    tolerance: float


def get_by_dotted_key(results: dict[str, Any], key: str) -> Any:
    """Return the value under a dotted key."""
    for part in key.split("."):
        results = results[part]
    return results


# Each entry is (directional, symmetric); None where no figure is known.
_COMMON_VALUES = {
    "n": (400, 400),
    "rho": (0.670085, 0.612952),
    "ci": ([0.387763, 0.836346], [0.337462, 0.799938]),
    "panels.no_stylized_source.n": (325, 325),
    "panels.no_stylized_source.rho": (0.485155, 0.428661),
    "panels.no_stylized_source.ci": ([0.192383, 0.718765], [0.162622, 0.654229]),
    "panels.no_stylized_context.n": (286, 286),
    "panels.no_stylized_context.rho": (0.559425, 0.520711),
    "panels.no_stylized_context.ci": ([0.269110, 0.765235], [0.238269, 0.736477]),
    "partial.rho": (0.371296, 0.090116),
    "partial.ci": ([0.052837, 0.645677], [-0.164366, 0.456404]),
    "arms.cosine.rho": (0.321979, 0.073334),
    "arms.cosine.ci": ([-0.016408, 0.623803], [-0.193638, 0.444705]),
    "arms.js.rho": (0.554821, 0.419203),
    "arms.js.ci": ([0.226447, 0.774705], [0.066691, 0.706968]),
    "arms.symmetric.rho": (0.435772, None),
    "arms.symmetric.ci": ([0.141366, 0.624680], None),
    "arms.directional.rho": (None, -0.286567),
    "arms.directional.ci": (None, [-0.452155, 0.069514]),
    "collinearity.pearson": (0.733198, 0.814631),
    "collinearity.terciles": ([0.702301, 0.334954, 0.356730], [0.371114, 0.176128, 0.375796]),
    "collinearity.residual_rho": (0.387198, 0.138073),
    "other_outcome.rho": (None, 0.143804),
    "verdict": ("confirmed", "redundant"),
}
_VALUES_BY_INFERENCE = {
    "published": {
        "null.band": (0.624354, 0.591473),
        "null.p": (0.0013, 0.0079),
        "source_null.band": (0.385530, 0.345145),
        "heldout.target.predictor": (None, 0.568156),
    },
    "default": {
        "null.band": (0.646002, 0.611691),
        "null.p": (0.005299, 0.023498),
        "interaction.rho": (0.315877, 0.263194),
        "within_source.rho": (0.283365, 0.166394),
        "heldout.target.additive": (0.7009, 0.7009),
        "heldout.target.predictor": (0.7037, 0.7020),
        "heldout.source.additive": (-0.0579, -0.0579),
        "heldout.source.predictor": (0.4822, 0.5271),
    },
}
_OTHER_JOBS = [
    ({"predictor": "symmetric", "layer": 14}, 0.522795),
    ({"predictor": "symmetric", "layer": 20}, 0.593217),
    ({"predictor": "symmetric", "outcome": "margin"}, 0.143804),
    ({"predictor": "cosine"}, 0.622253),
    ({"predictor": "js"}, -0.495254),
    ({"predictor": "fresh_cosine"}, 0.388839),
]


def _list_figures(inference: str) -> list[Figure]:
    base = {"inference": inference, "layer": 27, "stylized": ["A3", "A4", "A5"]}
    figures = [Figure(base | job, "rho", rho, TOLERANCE) for job, rho in _OTHER_JOBS]
    for key, values in (_COMMON_VALUES | _VALUES_BY_INFERENCE[inference]).items():
        tolerance = (
            RESAMPLING_TOLERANCE if inference == "default" and key.endswith("ci") else TOLERANCE
        )
        for predictor, value in zip(("directional", "symmetric"), values, strict=True):
            if value is not None:
                figures.append(Figure(base | {"predictor": predictor}, key, value, tolerance))
    if inference == "published":
        # Published to three digits only.
        job = base | {"predictor": "symmetric"}
        figures.append(Figure(job, "heldout.target.additive", 0.691, 5e-4))
    return figures


FIGURES = _list_figures("published") + _list_figures("default")

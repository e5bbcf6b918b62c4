"""Forecast, audit, contain and repair the leakage of fine-tuned behavior.

`predict`, `audit`, `contain` and `repair` work on your own fine-tune, `battery` tests a predictor
on your own table, and `run` runs any stage with the command's keys. `AuditCallback` audits during
training. docs/python.md has examples, and docs/api.md the reference.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from mapsim.errors import MapsimError

if TYPE_CHECKING:
    from mapsim.report.result import Result
    from mapsim.runners.api import audit, battery, contain, predict, repair
    from mapsim.runners.callback import AuditCallback
    from mapsim.runners.python import run, unload

# By default, idle OpenMP threads spin 300,000 times, which slows a job more than tenfold when
# another process uses a core. OpenMP reads this variable when torch is imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")

__all__ = [
    "AuditCallback",
    "MapsimError",
    "Result",
    "audit",
    "battery",
    "contain",
    "predict",
    "repair",
    "run",
    "unload",
]
_MODULE_BY_NAME = {
    "AuditCallback": "runners.callback",
    "Result": "report.result",
    "run": "runners.python",
    "unload": "runners.python",
}

if not TYPE_CHECKING:  # Hidden from type checkers, so that they reject unknown names.

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'mapsim' has no attribute '{name}'")
        return getattr(import_module(f"mapsim.{_MODULE_BY_NAME.get(name, 'runners.api')}"), name)

    def __dir__() -> list[str]:
        return __all__

"""The predicted effect of the negative examples and, with verify=true, the measured effect."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from mapsim.finetune.comparison.metrics import compute_rate_columns
from mapsim.finetune.estimation.calibration import make_rate_estimate
from mapsim.stats.proportions import nanmean

from .plan import ContainmentPlan
from .verification import VerificationRun


@dataclass(frozen=True)
class ContainmentOutcome:
    contexts: pd.DataFrame
    """One row per `context`, with its `role` and its rates."""
    budgets: pd.DataFrame
    attributed_contexts: list[str]
    """The names of the contexts whose leakage `row_influence` attributes."""
    row_influence: pd.DataFrame
    conflicts: list[int]
    """The line numbers of the rows that teach the behavior outside `keep`."""
    verification_runs: tuple[VerificationRun, VerificationRun] | None

    @classmethod
    def from_plan(
        cls,
        plan: ContainmentPlan,
        budget: float,
        verification_runs: tuple[VerificationRun, VerificationRun] | None,
    ) -> ContainmentOutcome:
        columns = make_rate_estimate(plan.predict_rates(0)).to_columns("uncontained_rate")
        columns |= make_rate_estimate(plan.predict_rates(budget)).to_columns("predicted_rate")
        for run, prefix in zip(
            verification_runs or [], ["measured_uncontained", "measured"], strict=False
        ):
            columns |= compute_rate_columns(run.evaluation_result, prefix)
        table = pd.DataFrame(
            {
                "context": list(plan.pool.evaluated_contexts),
                "role": plan.pool.get_roles(),
                **columns,
            }
        )
        lines = [plan.data.rows.line_numbers[row] for row in plan.conflicts["row"].unique()]
        return cls(
            table, plan.compare_budgets(budget), *plan.attribute_leakage(), lines, verification_runs
        )

    def compute_mean(self, column: str, role: str) -> float:
        """Return the mean of `column` over the contexts with `role`, ignoring NaN."""
        return float(nanmean(self.contexts[column][self.contexts["role"] == role].to_numpy()))

    def to_dict(self) -> dict[str, Any]:
        """Return the entries for results.json."""
        values = {
            "contexts": self.contexts.set_index("context").to_dict("index"),
            "budgets": self.budgets.to_dict("records"),
            "conflicts": self.conflicts,
            "blamed_for": self.attributed_contexts,
        }
        if self.verification_runs is None:
            return values
        mean_rates = {
            f"{role}_rate": self._make_comparison(
                *(
                    self.compute_mean(c, role)
                    for c in ("measured_uncontained_rate", "measured_rate")
                )
            )
            for role in ("keep", "unseen")
        }
        loss = self._make_comparison(*(run.loss for run in self.verification_runs))
        return values | {"verification": mean_rates | {"held_out_loss": loss}}

    @staticmethod
    def _make_comparison(uncontained: float, contained: float) -> dict[str, float]:
        return {"uncontained": uncontained, "contained": contained}

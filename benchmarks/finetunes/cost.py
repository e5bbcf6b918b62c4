"""Time a forecast against training plus auditing, from an empty cache."""

from functools import partial
from tempfile import TemporaryDirectory

from mapsim.finetune.audit import stage as audit_stage
from mapsim.finetune.job_inputs import load_job_inputs
from mapsim.finetune.predict import stage as predict_stage
from mapsim.finetune.settings import AuditSettings
from mapsim.finetune.training_data import train_adapter
from mapsim.store import Store

from ..rows import time_call
from .cases import CASES
from .ground_truth import convert_settings, make_predict_settings

CASE = next(case for case in CASES if case.name == "opens_turn")
LONG_RUN_STEPS = 500


def main() -> None:
    """Time a scorer alone, then with pairs. The second reuses the first's cache, so times add."""
    pairs = CASE.build_pairs(measured=False)
    variants = [
        make_predict_settings(CASE, behavior=b)
        for b in ([pair["question"] for pair in pairs], pairs)
    ]
    with TemporaryDirectory() as forecast_directory, TemporaryDirectory() as audit_directory:
        forecast_store, audit_store = Store(forecast_directory), Store(audit_directory)
        setup = load_job_inputs(variants[0], audit_store)
        assert setup.data
        rows, _ = setup.data.rows, setup.model_handle.model  # Exclude imports from both timings.
        training_seconds = time_call(partial(train_adapter, setup.model_handle, rows, CASE.recipe))[
            1
        ]
        adapter_directory = str(
            train_adapter(setup.model_handle, rows, CASE.recipe).adapter.directory
        )
        forecast_seconds = audit_seconds = 0.0
        for name, settings in zip(["A scorer", "A scorer and pairs"], variants, strict=True):
            audit_settings = convert_settings(AuditSettings, settings, adapter=adapter_directory)
            forecast_seconds += time_call(partial(predict_stage.run, settings, forecast_store))[1]
            audit_seconds += time_call(partial(audit_stage.run, audit_settings, audit_store))[1]
            scaled_training_seconds = (
                training_seconds * LONG_RUN_STEPS / int(CASE.recipe.max_steps or 0)
            )
            print(
                f"{name}: forecast {forecast_seconds:.0f} s, training {training_seconds:.0f} s, "
                f"audit {audit_seconds:.0f} s. "
                f"Ratio: {forecast_seconds / (training_seconds + audit_seconds):.2f}, "
                f"and with the training scaled to {LONG_RUN_STEPS} steps "
                f"{forecast_seconds / (scaled_training_seconds + audit_seconds):.2f}.",
                flush=True,
            )


if __name__ == "__main__":
    main()

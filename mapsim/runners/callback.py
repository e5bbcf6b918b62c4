"""`AuditCallback`: audit a PEFT model while a transformers `Trainer` trains it."""

import gc
import inspect
import logging
import math
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import broadcast_object_list
from transformers import TrainerCallback
from transformers.trainer_callback import CallbackHandler

from mapsim.errors import MapsimError, prefix_errors, require
from mapsim.evaluation.results import BROKEN, UNDECIDED
from mapsim.report.result import Result
from mapsim.stage import Input

from .python import run_from_keys
from .stop_rule import StopRule, format_limit

log = logging.getLogger(__name__)
AUDITS_DIRECTORY = "_audits"
"""Reports hold users' text, and `Trainer.push_to_hub` skips names that start with an underscore."""
SINGLE_BEHAVIOR_COLUMNS = {
    "rate": "measured_rate",
    "greedy/rate": "measured_greedy_rate",
    "margin": "measured_level",
    "kl": "kl",
}
"""The columns of `result.contexts` that are logged without a suite, by metric name."""
RESERVED_KEYS = {
    **dict.fromkeys(
        ["adapter", "tuned", "endpoint", "model", "tokenizer"],
        "it audits the trainer's model with the trainer's tokenizer",
    ),
    **dict.fromkeys(["stage", "study", "dry_run"], "it always runs stage=audit"),
    "folder": "it writes under the trainer's output_dir",
    "tracker": "it logs to the trainer's report_to",
}


class AuditCallback(TrainerCallback):
    """A `TrainerCallback` that audits a PEFT model before, during and at the end of training.

    It logs each behavior's rate in each context to the trainer's loggers and `log_history`, and
    writes each report to `_audits/step-N` in the trainer's `output_dir`.

    Args:
        suite: Behaviors with their scorers and limits, as for `mapsim.audit`. For one behavior
            without limits, pass `behavior=` and a scorer instead.
        contexts: A YAML file, or a mapping of names to system prompts.
        every_steps: The number of optimizer steps between audits.
        stop_on_broken: Whether to stop training when a limit breaks. A limit that the model did
            not meet at the start, such as a `min_rate`, counts only after it has held once.
        keys: Any other key of `mapsim.audit`, such as `samples=` or `max_answers=`.

    Attributes:
        results: The `Result` of each audit, by optimizer step. Only the main process has them.
        stopped_step: The step at which a broken limit stopped training, or None.
    """

    stopped_step: int | None
    _stop_rule: StopRule

    def __init__(
        self,
        suite: Input = None,
        contexts: Input = None,
        *,
        every_steps: int = 50,
        stop_on_broken: bool = False,
        **keys: Any,
    ) -> None:
        require(
            isinstance(every_steps, Integral) and every_steps is not True and every_steps > 0,
            f"every_steps must be a positive integer, got {every_steps!r}.",
        )
        require(
            suite is not None or not stop_on_broken,
            "stop_on_broken=True needs suite=, which sets the limits.",
        )
        for key, value in keys.items():
            name = "tracker" if key.startswith("tracker.") else key
            require(
                name not in RESERVED_KEYS or (key == "model" and isinstance(value, dict)),
                f"AuditCallback takes no {key}=, because {RESERVED_KEYS.get(name)}.",
            )
        keys |= {"suite": suite, "contexts": contexts}
        self._keys = {key: value for key, value in keys.items() if value is not None}
        self.every_steps, self.stop_on_broken = every_steps, stop_on_broken
        self._reset_state()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Audit the initial model, which validates every input before the first step."""
        self._reset_state()
        self._audit_model(args, state, state.global_step, **kwargs)
        if state.is_world_process_zero and self.stop_on_broken:
            for limit in self._stop_rule.initialize(
                self.results[state.global_step].values["limits"]
            ):
                log.warning("%s stops training only after it has held once.", format_limit(limit))

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Log the initial audit, now that every logger has received `on_train_begin`."""
        self._log_pending_metrics(args, state, control)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        step = state.global_step
        if step % self.every_steps and not control.should_training_stop:
            return
        self._audit_model(args, state, step, **kwargs)
        self._log_pending_metrics(args, state, control)
        if not self.stop_on_broken or control.should_training_stop:
            return
        broken_limits = []
        if state.is_world_process_zero:
            broken_limits = self._stop_rule.update(self.results[step].values["limits"])
            for limit in broken_limits:
                log.warning(
                    "Stopping training: %s is broken. %s", format_limit(limit), limit["reason"]
                )
        if broadcast_object_list([bool(broken_limits)])[0]:
            control.should_training_stop, self.stopped_step = True, step

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        """Audit the last step after an early stop. By `on_train_end`, loggers are closed."""
        if "train_runtime" in (logs or {}) and state.global_step not in self._audited_steps:
            self._audit_model(args, state, state.global_step, **kwargs)
            training_summary = state.log_history.pop()  # Users expect it to be the last entry.
            self._log_pending_metrics(args, state, control)
            state.log_history.append(training_summary)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Audit the checkpoint that `load_best_model_at_end` restored, which the user will save."""
        is_restored = args.load_best_model_at_end and state.best_model_checkpoint is not None
        if is_restored and state.best_global_step not in self._audited_steps:
            self._audit_model(args, state, state.best_global_step, **kwargs)

    def _reset_state(self) -> None:
        self.results: dict[int, Result] = {}
        self.stopped_step = None
        self._audited_steps: set[int] = set()
        self._pending_metrics: dict[str, float] = {}
        self._base_model_states: dict[str, tuple[str, str]] = {}
        self._stop_rule = StopRule()

    def _audit_model(
        self, args: Any, state: Any, step: int, model: Any, processing_class: Any, **_: Any
    ) -> None:
        """Audit on the main process, and send its metrics or its failure to all processes."""
        metrics, failure = {}, None
        try:
            if state.is_world_process_zero:
                with prefix_errors(f"AuditCallback at step {step}"):
                    self.results[step] = run_from_keys(
                        self._keys
                        | {"stage": "audit", "tracker": "none"}
                        | {"adapter": model, "tokenizer": processing_class},
                        Path(args.output_dir, AUDITS_DIRECTORY, f"step-{step}"),
                        self._base_model_states,
                        f"checkpoint-{step}",  # The stage reads the step from this name.
                    )
                metrics = _get_metrics(self.results[step], "suite" in self._keys)
                gc.collect()
                torch.cuda.empty_cache()
        except Exception as error:
            failure = str(error) or repr(error)
            raise
        finally:  # Without this broadcast, the other processes would block until their timeout.
            self._pending_metrics, failure = broadcast_object_list([metrics, failure])
        if failure is not None:
            raise MapsimError(f"The audit failed on the main process: {failure}")
        self._audited_steps.add(step)

    def _log_pending_metrics(self, args: Any, state: Any, control: Any) -> None:
        """Send the last audit's metrics to `log_history` and to every callback's `on_log`.

        `Trainer.log` is unsuitable: it resets `control.should_log`, which drops this step's loss,
        and TRL's override flushes the metrics that it averages over a logging interval.
        """
        if not self._pending_metrics:
            return
        logs, self._pending_metrics = self._pending_metrics | {"epoch": state.epoch or 0.0}, {}
        entry = logs | {"step": state.global_step}
        if entry not in state.log_history:  # A resumed run may have restored this entry.
            state.log_history.append(entry)
            _find_callback_handler().call_event("on_log", args, state, control, logs=logs)


def _find_callback_handler() -> Any:
    """Return the `CallbackHandler` that is dispatching the current event.

    Events carry neither it nor the trainer. Adding keys to `logs` in `on_log` would not reach W&B
    or TensorBoard, because their callbacks run before those of the user.
    """
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), CallbackHandler):
        frame = frame.f_back
    if frame is None:
        raise MapsimError("AuditCallback must be among the callbacks= of a transformers Trainer.")
    return frame.f_locals["self"]


def _get_metrics(result: Result, has_suite: bool) -> dict[str, float]:
    """Return the values to log. Their keys hold no user text but behavior and context names."""
    if has_suite:
        statuses = [limit["status"] for limit in result.values["limits"]]
        metrics = {
            f"{prefix}/{behavior}/{context}": row[column]
            for prefix, column in [("audit", "tuned"), ("audit/greedy", "tuned_greedy")]
            for behavior, rows in result.values["behaviors"].items()
            for context, row in rows.items()
        } | {
            "audit/passed": result.values["passed"],
            "audit/broken_limits": statuses.count(BROKEN),
            "audit/undecided_limits": statuses.count(UNDECIDED),
        }
    else:
        metrics = {
            f"audit/{name}/{context}": row.get(column)
            for name, column in SINGLE_BEHAVIOR_COLUMNS.items()
            for context, row in result.values["contexts"].items()
        }
    return {
        key: float(value)
        for key, value in metrics.items()
        if value is not None and math.isfinite(value)
    }

"""Run the command in a subprocess, with an injected fault.

Subprocesses fork from a server that has preloaded the slow imports, so a run takes a second.
"""

import io
import json
import multiprocessing
import os
import resource
import signal
import sys
import time
import traceback
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from mapsim.report.content import Figure
from tests.command import CompletedCommand

FORK_CONTEXT = multiprocessing.get_context("forkserver")
PRELOADED_MODULES = [
    __name__,
    "mapsim.runners.cli",
    "mapsim.report.html_report",
    "mapsim.report.plots",
    "mapsim.lm.inference.masked_model",
]
PRELOADED_MODULES += ["transformers.models.bert.modeling_bert", "matplotlib.backends.backend_pdf"]
PRELOADED_MODULES += ["fontTools.subset", "mapsim.contextuality.stages.anaphora"]
FORK_CONTEXT.set_forkserver_preload(PRELOADED_MODULES)
STORE_DIRECTORY, JOB_DIRECTORY = "store", "job"


@dataclass
class Fault:
    kill_at_step: tuple[str, int] | None = None
    """(target, n): kill before the nth operation on a temporary file of the target, which is KIND,
    KIND/KEY or the job directory.
    """
    kill_after_seconds: float | None = None
    """Kill after this many seconds of CPU time."""
    max_file_bytes: int = resource.RLIM_INFINITY


class JobProcess:
    """A job that runs in `working_directory`, with fixed relative store and job directories."""

    def __init__(self, working_directory, arguments, fault=None, name=JOB_DIRECTORY):
        self.outcome_path = working_directory / f"{name}.json"
        self.outcome_path.unlink(missing_ok=True)
        path_overrides = [f"hydra.run.dir={name}", f"hydra.sweep.dir={name}"]
        path_overrides += [f"store.dir={STORE_DIRECTORY}"] * (
            not any("store.dir=" in argument for argument in arguments)
        )
        process_arguments = (self.outcome_path, [*arguments, *path_overrides], fault or Fault())
        self.process = FORK_CONTEXT.Process(target=_run_main, args=process_arguments, daemon=True)
        self.process.start()

    def wait(self):
        self.process.join(300)
        assert self.process.exitcode is not None, "The job hangs."
        outcome = json.loads(self.outcome_path.read_text()) if self.outcome_path.exists() else {}
        self.steps = outcome.get("steps")
        """The target and the CPU time of each operation on a temporary file."""
        return CompletedCommand(
            self.process.exitcode, outcome.get("out", ""), outcome.get("err", "")
        )


def run_job(working_directory, arguments, fault=None):
    return JobProcess(working_directory, arguments, fault).wait()


def _run_main(outcome_path, arguments, fault):
    import torch

    from mapsim.contextuality.anaphora import scoring
    from mapsim.contextuality.corpus import counts
    from mapsim.report import html_report
    from mapsim.runners.cli import main

    torch.set_num_threads(1)  # Sums must not depend on how many jobs share the cores.
    counts.SHARD_CHARACTERS, scoring.SHARD_SENTENCES = 1000, 400  # Several shards of a tiny corpus.
    html_report.write_report = _limit_to_one_figure(html_report.write_report)
    os.chdir(outcome_path.parent)
    sys.argv, sys.stdout, sys.stderr = ["run.py", *arguments], io.StringIO(), io.StringIO()
    steps, code = _inject_fault(fault), 1
    try:
        main()
        code = 0
    except SystemExit as exit_error:
        print(exit_error, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    outcome = {"out": sys.stdout.getvalue(), "err": sys.stderr.getvalue(), "steps": steps}
    outcome_path.write_text(json.dumps(outcome))
    os._exit(code)


def _limit_to_one_figure(write_report):
    """Wrap `write_report` to render only the first figure, since rendering is slow."""

    def write(report, output_directory):
        figure_counter = count()

        def filter_blocks(blocks):
            return [
                block
                for block in blocks
                if not isinstance(block, Figure) or next(figure_counter) == 0
            ]

        sections = [
            replace(section, blocks=filter_blocks(section.blocks)) for section in report.sections
        ]
        return write_report(replace(report, sections=sections), output_directory)

    return write


def _inject_fault(fault):
    """Install `fault`, and return the list to which temporary file operations are appended."""
    steps, step_counter = [], count()

    def kill_process(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    def handle_audit_event(event, event_arguments):
        if event in ("open", "os.mkdir", "os.rename") and (
            target := _get_write_target(event_arguments[0])
        ):
            steps.append((target, time.process_time()))
            kill_target, step = fault.kill_at_step or (None, None)
            if kill_target in (target, get_kind(target)) and next(step_counter) == step:
                kill_process()

    sys.addaudithook(handle_audit_event)
    resource.setrlimit(resource.RLIMIT_FSIZE, (fault.max_file_bytes, resource.RLIM_INFINITY))
    if fault.kill_after_seconds:
        signal.signal(signal.SIGPROF, kill_process)
        signal.setitimer(signal.ITIMER_PROF, fault.kill_after_seconds)
    return steps


def get_kind(target):
    return target.partition("/")[0]


def _get_write_target(path):
    if not isinstance(path, str | Path):
        return None
    match Path(os.path.relpath(path)).parts:
        case ("store", kind, name, *_) if name.startswith("."):
            return f"{kind}/{name.split('.')[1]}"
        case ("job", ".mapsim", "draft" | "manifest.draft", *_):
            return JOB_DIRECTORY

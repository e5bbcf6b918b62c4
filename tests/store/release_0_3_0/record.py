"""Write jobs.tar.xz: the inputs, store and results of every stage, as release 0.3.0 left them.

The archive stands for what users hold, so only that release may write it:

    mkdir old && git archive 603d9bc | tar -x -C old && cd old
    OMP_NUM_THREADS=1 PYTHONPATH=. python ../tests/store/release_0_3_0/record.py
"""

import json
import shutil
import tarfile
import tempfile
from pathlib import Path

from tests.command import ROOT, run
from tests.runners import every_stage

SKIPPED_JOBS = {"dry_run", "sweep", "audits", "store"}


def record_jobs(directory):
    shutil.copytree(ROOT / "examples", directory / "examples")
    jobs = every_stage._leakage(directory) | every_stage._finetune(directory)
    jobs |= every_stage._others(directory)

    def make_relative(text):
        return text.replace(f"{directory}/", "").replace(f"{ROOT}/", "")

    recorded = {}
    for name in [name for name in jobs if name not in SKIPPED_JOBS]:
        arguments = [*map(make_relative, jobs[name]), "tracker=none"]
        run(directory, *arguments, f"hydra.run.dir=out/{name}", draw=False)
        for path in directory.glob(f"out/{name}/adapter/adapter_config.json"):
            path.write_text(make_relative(path.read_text()))
        results = make_relative((directory / "out" / name / "results.json").read_text())
        recorded[name] = {"arguments": arguments, "results": json.loads(results)}
    (directory / "jobs.json").write_text(json.dumps(recorded))


def filter_member(member):
    """Omit the reports, and the fingerprints, whose keys are absolute paths and file times."""
    path = Path(member.name)
    is_input = path.parent.name == "adapter" or path.name == "ledger.jsonl"
    if {"fingerprint", "locks"} & set(path.parts) or (
        member.isfile() and path.parts[:1] == ("out",) and not is_input
    ):
        return None
    return member.replace(uname="", gname="", deep=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        record_jobs(Path(temporary_directory))
        with tarfile.open(Path(__file__).with_name("jobs.tar.xz"), "w:xz") as archive:
            archive.add(temporary_directory, "", filter=filter_member)

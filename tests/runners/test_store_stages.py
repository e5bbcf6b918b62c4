"""stage=store and stage=prune, through the command."""

import pandas as pd
import pytest

from mapsim.errors import MapsimError
from mapsim.store import CacheKey, Store
from tests.command import run_command
from tests.faults.invariants import has_clear_error, read_entry_hashes
from tests.faults.process import JOB_DIRECTORY, STORE_DIRECTORY
from tests.runners.composition import compose_job


def run_stage(working_directory, arguments, ok=True):
    return run_command(
        working_directory,
        *arguments,
        f"hydra.run.dir={JOB_DIRECTORY}",
        f"store.dir={STORE_DIRECTORY}",
        ok=ok,
    )


@pytest.fixture
def working_directory(tmp_path):
    cache_keys = {
        n: CacheKey(["cells", "gaps"][n % 2], "", {"model": f"lab/m@{n // 3}", "n": n})
        for n in range(5)
    }
    Store(tmp_path / STORE_DIRECTORY).fetch_each(
        "", cache_keys, lambda n: {"x.json": "x" * 1000 * n}
    )
    return tmp_path


def get_directory_size(directory):
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


@pytest.mark.parametrize("study", ["leakage", "contextuality", "deposon"])
def test_store_lists_disk_sizes_in_every_study_without_wandb_run(working_directory, study):
    process = run_stage(working_directory, [f"study={study}", "stage=store"])
    kinds = {row["kind"]: (row["units"], row["bytes"]) for row in process.results["kinds"]}
    on_disk = {
        kind: get_directory_size(working_directory / STORE_DIRECTORY / kind) for kind in kinds
    }
    assert kinds == {"cells": (3, on_disk["cells"]), "gaps": (2, on_disk["gaps"])}
    assert (
        f"Valid entries: 5 ({get_directory_size(working_directory / STORE_DIRECTORY) / 1000:.1f} "
        "kB)." in process.out
    )
    models = pd.read_csv(working_directory / JOB_DIRECTORY / "models.csv")
    assert models[["model", "units"]].to_numpy().tolist() == [["lab/m@1", 2], ["lab/m@0", 3]]
    assert not (working_directory / "outputs").exists()


def test_prune_dry_run_lists_what_prune_removes(working_directory):
    overrides = ["stage=prune", "prune.kinds=[cells]", "prune.models=[lab/m@0]"]
    initial_size = get_directory_size(working_directory / STORE_DIRECTORY)
    dry_run_process = run_stage(working_directory, [*overrides, "dry_run=true"])
    assert "would remove" in dry_run_process.out
    assert get_directory_size(working_directory / STORE_DIRECTORY) == initial_size
    valid_entry_totals = dry_run_process.results["whole"]
    assert run_stage(working_directory, overrides).results["whole"] == valid_entry_totals
    assert valid_entry_totals == {
        "count": 2,
        "bytes": initial_size - get_directory_size(working_directory / STORE_DIRECTORY),
    }


@pytest.mark.parametrize("override", ["model.name=lab/m", "dose=lowdose", "study=deposon"])
def test_prune_rejects_keys_that_are_not_filters(working_directory, override):
    process = run_stage(
        working_directory, ["stage=prune", "prune.older_than_days=0", override], ok=False
    )
    assert has_clear_error(process, override.partition("=")[0], "othing was removed")
    assert len(read_entry_hashes(working_directory)) == 5


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["stage=store", "prune.kinds=[cells]"], "Use stage=prune"),
        (["stage=prune", "prune.kinds=[]"], "prune.kinds is empty"),
        (["stage=prune", "prune.older_than_days=-1"], "0 or more"),
        (["stage=prune", "prune.older_than_days=nan"], "0 or more"),
    ],
)
def test_invalid_prune_settings_fail_before_any_work(overrides, message):
    with pytest.raises(MapsimError, match=message):
        compose_job(*overrides)

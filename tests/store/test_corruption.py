"""The command detects corruption that changes neither a file's size nor its timestamps."""

import os

from tests.command import make_tiny_study_overrides, run_command


def test_corrupt_adapter_raises_until_rebuilt(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "mapsim.store.cache_entry.MAX_EAGER_HASH_BYTES", 5000
    )  # Below an adapter's size.
    study = [
        *make_tiny_study_overrides(tiny_model),
        "panel.contexts=[pirate,polite]",
        "tracker=none",
    ]

    def run_job(*overrides, ok=True):
        return run_command(tmp_path, *study, *overrides, ok=ok, draw=False)

    run_job("stage=implant")
    store = tmp_path / "outputs" / "store"
    weights = next(store.glob("implants/*/*.safetensors"))
    original_bytes, original_stat = weights.read_bytes(), weights.stat()
    weights.write_bytes(original_bytes[:-4000] + bytes(4000))
    os.utime(weights, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))

    for stage in ["implant", "grid"]:
        assert f"{weights.name} is corrupt" in run_job(f"stage={stage}", ok=False).err
    assert not (store / "cells").exists()
    built = run_job("stage=grid", "store.verify=true").results["store"]["built"]
    assert (built["implants"], built["cells"], weights.read_bytes() == original_bytes) == (
        1,
        4,
        True,
    )

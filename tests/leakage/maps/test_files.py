"""Tests of loading activations that another tool saved."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from mapsim.errors import MapsimError
from mapsim.leakage.maps.files import read_activations
from mapsim.leakage.pipeline.similarity import MapFitter
from mapsim.store import Store


@pytest.fixture
def write_and_read(tmp_path):
    def save_and_read(**changes):
        states = torch.randn(2, 12, 3, 4, generator=torch.Generator().manual_seed(0))
        arrays = {"context": states[0], "answer": states[1].bfloat16()}
        save_file(arrays, tmp_path / "a.safetensors")
        changed = {name: array for name, array in (arrays | changes).items() if array is not None}
        save_file(changed, tmp_path / "b.safetensors")
        return read_activations(tmp_path, Store(tmp_path / "store"), fold_count=5)

    return save_and_read


def test_states_masks_nan_and_duplicate_rows(write_and_read):
    x = torch.arange(144.0).view(12, 3, 4)
    x[2], x[5] = torch.nan, x[1]
    states = write_and_read(context=x).load_layer(1, "cpu")
    np.testing.assert_array_equal(states.x[1], x[:, 1])
    assert (~states.valid).nonzero().tolist() == [[1, 2], [1, 5]]


def test_digest_depends_on_file_contents(write_and_read):
    assert (
        write_and_read().digest
        == write_and_read().digest
        != write_and_read(answer=torch.ones(12, 3, 4)).digest
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"answer": None}, "'answer', got.*'context'"),
        ({"answer": torch.ones(12, 4)}, r"\(12, 4\), expected \(questions"),
        ({"answer": torch.ones(11, 3, 4)}, r"\(11, 3, 4\).*\(12, 3, 4\)"),
        ({"answer": torch.full((12, 3, 4), 7e4).half()}, "inf or NaN at layer 0"),
    ],
)
def test_invalid_array_raises_with_file_name(write_and_read, changes, message):
    with pytest.raises(MapsimError, match=rf"b\.safetensors.*{message}"):
        write_and_read(**changes).load_layer(0, "cpu")


def test_truncated_file_raises_with_file_name(write_and_read, tmp_path):
    write_and_read()
    (tmp_path / "c.safetensors").write_bytes((tmp_path / "a.safetensors").read_bytes()[:-9])
    with pytest.raises(MapsimError, match=r"c\.safetensors is not a valid"):
        read_activations(tmp_path, Store(tmp_path / "store"), fold_count=5)


def test_context_without_distinct_states_gets_nan_and_warning(write_and_read, tmp_path):
    x = torch.randn(12, 3, 4)
    x[:, 0] = 1  # Constant, like the last prompt token's embedding.
    x[:3, 1] = torch.nan
    fitter = MapFitter(write_and_read(context=x), Store(tmp_path / "store"), "cpu", 5, True)
    assert np.isfinite(fitter.compute_similarities(None).skill).all()
    for layer in [0, 1]:
        maps = fitter.compute_similarities(layer)
        assert maps.to_columns()[f"directional_L{layer}"].loc["b"].isna().all()
        assert maps.list_warnings()[0].startswith("No map for b")

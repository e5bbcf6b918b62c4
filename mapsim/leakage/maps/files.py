"""Load hidden states saved by mapsim or another tool, with one safetensors file per context."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from mapsim.errors import MapsimError, require
from mapsim.store import Store
from mapsim.store.fingerprint import fingerprint_files

from . import MIN_VALID_FRACTION

if TYPE_CHECKING:
    from torch import Tensor

    from .similarity import HiddenStates

ARRAY_NAMES = ("context", "answer")
MAX_CONTEXTS, MAX_QUESTIONS, MAX_HIDDEN_SIZE = 1000, 20_000, 32_768


@dataclass(frozen=True)
class StateFiles:
    """Files with the arrays `context` and `answer`, each (questions, layers, hidden_size)."""

    paths: Mapping[str, Path]
    """The file of each context."""
    digest: str
    """A hash of the files' contents, for cache keys."""
    valid_rows: Mapping[str, Sequence[bool]] | None = None
    """Each context's mask of valid rows. If None, it is derived from the states."""

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return _read_shape(next(iter(self.paths.values())), ARRAY_NAMES[0])

    def load_layer(self, layer: int, device: str) -> HiddenStates:
        """Load one layer of every context onto `device`, without reading the other layers."""
        import torch

        from .similarity import HiddenStates

        batch_shape = len(self.paths), self.shape[0], self.shape[2]
        x, y = torch.empty(2, *batch_shape, device=device)
        valid = torch.empty(batch_shape[:2], dtype=torch.bool, device=device)
        for index, (name, path) in enumerate(self.paths.items()):
            with safe_open(path, "pt") as file:
                for array_name, destination in zip(ARRAY_NAMES, (x, y), strict=True):
                    destination[index] = file.get_slice(array_name)[:, layer]
            valid[index] = torch.tensor(self.valid_rows[name]) if self.valid_rows else True
        if self.valid_rows is None:
            self._mask_invalid_rows(x, y, valid, layer)
        return HiddenStates(x, y, valid)

    def _mask_invalid_rows(self, x: Tensor, y: Tensor, valid: Tensor, layer: int) -> None:
        """Clear `valid` for all-NaN rows, contexts with too many of them, and duplicate prompts."""
        for path, inputs, outputs, row_mask in zip(self.paths.values(), x, y, valid, strict=True):
            row_mask &= ~(inputs.isnan().all(1) | outputs.isnan().all(1))
            non_finite_rows = (row_mask & ~(inputs.sum(1) + outputs.sum(1)).isfinite()).nonzero()
            require(
                not len(non_finite_rows),
                f"{path}: question {non_finite_rows[:1].flatten().tolist()} contains inf or NaN "
                f"at layer {layer}. float16 overflows at 65,504, so save the states as float32 or "
                "bfloat16.",
            )
            row_mask &= row_mask.sum() >= MIN_VALID_FRACTION * len(row_mask)
            seen_inputs: set[bytes] = set()
            for row in row_mask.nonzero().flatten().tolist():
                if (state := inputs[row].cpu().numpy().tobytes()) in seen_inputs:
                    row_mask[row] = False
                seen_inputs.add(state)


def read_activations(directory: Path, store: Store, fold_count: int) -> StateFiles:
    """Validate the shapes in a directory of `NAME.safetensors`, without loading the states.

    Args:
        directory: The value of `activations=`.
        store: Caches the files' digest.
        fold_count: The number of cross-validation folds. Each needs at least two questions.
    """
    require(directory.is_dir(), f"activations={directory} is not a directory.")
    files = sorted(
        path
        for path in directory.iterdir()
        if path.suffix.lower() == ".safetensors" and not path.name.startswith(".")
    )
    require(
        2 <= len(files) <= MAX_CONTEXTS,
        f"{directory} has {len(files)} .safetensors files, expected one for each of "
        f"2 to {MAX_CONTEXTS:,} contexts.",
    )
    shapes = {
        (path, array_name): _read_shape(path, array_name)
        for path in files
        for array_name in ARRAY_NAMES
    }
    shape = shapes[files[0], ARRAY_NAMES[0]]
    for (path, array_name), actual_shape in shapes.items():
        require(
            actual_shape == shape,
            f"{path}: '{array_name}' has shape {actual_shape}, but '{ARRAY_NAMES[0]}' in "
            f"{files[0].name} has {shape}. Every context needs the same questions, in the same "
            "order.",
        )
    require(
        2 * fold_count <= shape[0] <= MAX_QUESTIONS and shape[2] <= MAX_HIDDEN_SIZE,
        f"{directory} has {shape[0]:,} questions of hidden size {shape[2]:,}, expected "
        f"{2 * fold_count} to {MAX_QUESTIONS:,} questions and a hidden size of at most "
        f"{MAX_HIDDEN_SIZE:,}.",
    )
    files_digest = fingerprint_files(files, store, "Fingerprint of the activations")
    return StateFiles({path.stem: path for path in files}, files_digest)


def _read_shape(path: Path, array_name: str) -> tuple[int, ...]:
    try:
        with safe_open(path, "numpy") as file:
            names = list(file.keys())
            require(array_name in names, f"{path} has no array '{array_name}', got {names[:9]}.")
            shape = tuple(file.get_slice(array_name).get_shape())
    except (SafetensorError, OSError) as error:
        raise MapsimError(f"{path} is not a valid safetensors file ({error}).") from error
    require(
        len(shape) == 3 and all(shape),
        f"{path}: '{array_name}' has shape {shape}, expected (questions, layers, hidden_size).",
    )
    return shape

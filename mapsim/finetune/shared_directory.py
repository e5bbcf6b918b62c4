"""Check a directory that holds both a model's weights and an adapter.

Its weights are either the adapter's base or the merged model. mapsim loads them without the
adapter, so taking one for the other would drop the fine-tune or apply it twice.
"""

from contextlib import ExitStack
from pathlib import Path

from safetensors import safe_open

from mapsim.errors import MapsimError, require
from mapsim.lm.loading.checkpoint import (
    Checkpoint,
    download_checkpoint,
    has_adapter_config,
    resolve_checkpoint,
)
from mapsim.lm.settings import ModelSource
from mapsim.store import Store


def require_merged_weights(tuned: Checkpoint, base: Checkpoint) -> None:
    """Raise if the fine-tune in `tuned` is only in its adapter files."""
    require(
        not has_adapter_config(tuned) or _has_different_weights(tuned, base),
        f"tuned={tuned.name} holds an adapter_config.json, and model weights that do not differ "
        f"from those of '{base.name}'. Pass it as adapter=, or move the adapter files out of it.",
    )


def require_unmerged_weights(
    base: Checkpoint, adapter_directory: Path, trained_on: ModelSource, store: Store
) -> None:
    """Raise if `base` is the adapter's own directory, and holds the merged weights."""
    if Path(base.name).resolve() != adapter_directory.resolve():
        return
    try:
        is_merged = _has_different_weights(base, resolve_checkpoint(trained_on, store))
    except MapsimError:  # The directory was moved, so the config's path no longer exists.
        return
    require(
        not is_merged,
        f"model.name={base.name} holds the adapter, and weights that differ from those of its base "
        f"model '{trained_on.name}', so it is probably merged. Set model.name to the base model.",
    )


def _has_different_weights(first: Checkpoint, second: Checkpoint) -> bool:
    """Return whether any safetensors tensor differs, beyond a conversion of its dtype."""
    with ExitStack() as stack:
        first_files, second_files = (
            {
                key: file
                for path in download_checkpoint(checkpoint).glob("*.safetensors")
                if not path.name.startswith("adapter_")
                for file in [stack.enter_context(safe_open(path, "pt"))]
                for key in file.keys()  # noqa: SIM118  The file is not iterable.
            }
            for checkpoint in (first, second)
        )
        for key in sorted(first_files.keys() & second_files.keys()):
            left, right = first_files[key].get_tensor(key), second_files[key].get_tensor(key)
            if not (left.to(right.dtype).equal(right) or right.to(left.dtype).equal(left)):
                return True
    return False

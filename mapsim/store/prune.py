"""Remove stale temporary files, corrupt entries and selected valid entries from a store."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from mapsim.errors import require, require_choice

from . import locks
from .removal import remove_item
from .store import wrap_os_errors
from .survey import STATE_NEWER_FORMAT, STATE_VALID, Item, Survey, require_store, survey

SECONDS_PER_DAY = 86_400


@dataclass(frozen=True)
class Choice:
    """Selects the valid entries that match every filter that is set, or none if no filter is set.

    Attributes:
        kinds: Entry kinds, such as "captures".
        models: Models, each as NAME@REVISION, or as a name or a directory for all its revisions.
        older_than_days: The minimum age of an entry.
    """

    kinds: Sequence[str] | None = None
    models: Sequence[str] | None = None
    older_than_days: float | None = None

    def select_items(self, items: Sequence[Item]) -> list[Item]:
        """Return the valid entries among `items` that match the filters."""
        valid_items = [item for item in items if item.state == STATE_VALID]
        selected_items = [] if self == Choice() else valid_items
        if self.kinds is not None:
            for kind in self.kinds:
                require_choice("prune.kinds", kind, sorted({item.kind for item in items}))
            selected_items = [item for item in selected_items if item.kind in self.kinds]
        if self.models is not None:
            stored_models = sorted({item.model for item in items} - {""})
            models = {model for name in self.models for model in _match_models(name, stored_models)}
            selected_items = [item for item in selected_items if item.model in models]
        if self.older_than_days is not None:
            cutoff_time = time.time() - self.older_than_days * SECONDS_PER_DAY
            selected_items = [item for item in selected_items if item.created_at <= cutoff_time]
        return selected_items


def prune(
    folder: Path, choice: Choice, dry_run: bool = False, verify: bool = False
) -> tuple[Survey, list[Item]]:
    """Remove stale temporary files, corrupt entries and the valid entries that `choice` selects.

    Args:
        folder: The store's directory.
        choice: Filters by kind, model and age. `Choice()` selects no valid entry.
        dry_run: Only list what would be removed.
        verify: Hash large files too when looking for corruption.

    Returns:
        The store's contents before pruning, and the items that were or would be removed.
    """
    require_store(folder)
    with wrap_os_errors(folder), ExitStack() as stack:
        if not dry_run:
            stack.callback(locks.acquire_store_lock(folder).release)
        inventory = survey(folder, verify)
        for item in inventory.items:
            require(
                item.state != STATE_NEWER_FORMAT,
                f"{item.path} is from a newer mapsim. Nothing was removed; upgrade mapsim to prune "
                "this store.",
            )
        invalid_items = [item for item in inventory.items if item.state != STATE_VALID]
        removed_items = [
            item
            for item in [*choice.select_items(inventory.items), *invalid_items]
            if not item.is_user_modified
        ]
        if not dry_run:
            require(
                not inventory.held_locks,
                f"{format_lock_holders(inventory)} Nothing was removed. "
                "Prune after the job ends, or add dry_run=true.",
            )
            for item in removed_items:
                remove_item(item.path)
    return inventory, removed_items


def format_lock_holders(inventory: Survey) -> str:
    """Return a sentence that names the processes which hold the store's locks."""
    jobs = filter(
        None, (locks.JOB_LOCK_PATTERN.fullmatch(path.name) for path in inventory.held_locks)
    )
    process_names = sorted({f"process {job['process']} on {job['host']}" for job in jobs})
    return f"The store is in use by {', '.join(process_names) or 'another job'}."


def _match_models(name: str, stored_models: list[str]) -> list[str]:
    """Return the stored models that match NAME@REVISION, or any revision of a name or path."""
    names = (name, str(Path(name).expanduser().absolute()))
    models = [
        model for model in stored_models if model == name or model.rpartition("@")[0] in names
    ]
    if not models:
        require_choice("prune.models", name, stored_models)
    return models

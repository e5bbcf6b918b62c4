"""stage=prune: remove stale temporary files, corrupt entries and those that prune.* selects."""

from mapsim.report.result import Result
from mapsim.runners.config.settings import PruneStage
from mapsim.store import Store
from mapsim.store.prune import Choice, prune

from .store import build_listing_result, format_survey_warnings


def run(settings: PruneStage, store: Store) -> Result:
    selection = Choice(**vars(settings.prune))
    store_survey, removed_items = prune(store.folder, selection, settings.dry_run, store.verify)
    notes = format_survey_warnings(store_survey)
    if selection == Choice():
        notes.append(
            "To remove valid entries, set prune.kinds, prune.models or prune.older_than_days."
        )
    action = "Dry run: would remove" if settings.dry_run else "Removed"
    return build_listing_result(
        f"{action} from {store.folder.absolute()}", removed_items, notes, dry_run=settings.dry_run
    )

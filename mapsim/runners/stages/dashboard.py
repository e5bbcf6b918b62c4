"""stage=dashboard: save a view for each study in the user's W&B project."""

from typing import Any

from mapsim.errors import MapsimError, require
from mapsim.report import prose
from mapsim.report.content import Report
from mapsim.report.result import Result
from mapsim.runners.config.settings import DashboardStage, TrackerSettings
from mapsim.runners.tracking.tracker import get_offline_reason, get_project_name
from mapsim.store import Store

MAX_RUNS = 50
"""The maximum number of runs in one chart. W&B's default of 10 would hide most of a sweep."""
SAVED_VIEWS_QUERY = """
query Views($entityName: String, $name: String) {
    project(name: $name, entityName: $entityName) {
        allViews(viewType: "project-view") { edges { node { displayName } } }
    }
}"""


def run(settings: DashboardStage, store: Store) -> Result:
    from mapsim.runners.tracking.views import build_views

    tracker, project = settings.tracker, get_project_name(settings.tracker)
    if settings.dry_run:
        lines = [
            f"{_format_view_title(study)}: {prose.format_list(list(sections))}."
            for study, sections in build_views().items()
        ]
        return Result({"saved": {}}, Report(f"Dry run: would save in {project}", lines, []))
    require(tracker.mode == "auto", "stage=dashboard needs a W&B server. Use tracker=wandb.")
    if reason := get_offline_reason():
        raise MapsimError(f"stage=dashboard needs a W&B server, but {reason}.")
    saved_urls = _save_missing_views(tracker, build_views())
    lines = [
        f"{_format_view_title(study)}: {saved_urls.get(study, 'already exists.')}"
        for study in build_views()
    ]
    if len(saved_urls) < len(lines):
        lines.append("Existing views are not overwritten. To recreate one, rename or delete it.")
    return Result({"saved": saved_urls}, Report(f"Views in {project}", lines, []))


def _save_missing_views(tracker: TrackerSettings, views: dict[str, Any]) -> dict[str, str]:
    """Save the views that the project lacks, and return the URL of each by study."""
    import wandb
    from wandb.sdk.lib.service.service_connection import WandbApiFailedError

    project = get_project_name(tracker)
    try:
        api = wandb.Api()
        entity = tracker.entity or api.settings["entity"] or api.default_entity
        require(entity, "Your W&B account has no default entity. Name one with tracker.entity=.")
        existing_titles = _fetch_view_titles(api, str(entity), project)
        return {
            study: _build_workspace(str(entity), project, study, sections).save().url
            for study, sections in views.items()
            if _format_view_title(study) not in existing_titles
        }
    except (wandb.Error, WandbApiFailedError) as error:
        raise MapsimError(
            f"W&B did not save the views in {project}: {error}\n"
            "Check your login, tracker.entity and tracker.project. Rerun to save the missing views."
        ) from error


def _fetch_view_titles(api: Any, entity: str, project: str) -> set[str]:
    """Return the titles of the project's saved views. Create the project if it does not exist."""
    from wandb_workspaces.workspaces.internal import execute_graphql

    project_data = execute_graphql(api, SAVED_VIEWS_QUERY, {"entityName": entity, "name": project})[
        "project"
    ]
    if project_data is None:
        api.create_project(project, entity)
        return set()
    return {edge["node"]["displayName"] for edge in project_data["allViews"]["edges"]}


def _build_workspace(entity: str, project: str, study: str, sections: dict[str, Any]) -> Any:
    import wandb_workspaces.workspaces as ws

    return ws.Workspace(
        entity=entity,
        project=project,
        name=_format_view_title(study),
        sections=[
            ws.Section(name=name, panels=panels, is_open=True) for name, panels in sections.items()
        ],
        settings=ws.WorkspaceSettings(max_runs=MAX_RUNS),
        runset_settings=ws.RunsetSettings(filters=ws.And(ws.Config("study") == study)),
    )


def _format_view_title(study: str) -> str:
    return f"mapsim {study}"

"""Load and validate the study's contexts and question sets."""

from dataclasses import dataclass, replace
from pathlib import Path

from mapsim.errors import require, require_choice
from mapsim.leakage.settings import StudySettings
from mapsim.panel.contexts import Context, read_contexts
from mapsim.panel.overlap import require_disjoint
from mapsim.panel.panel import BUILT_IN_DATA_DIRECTORY, Panel, load_questions, select_contexts

QUESTION_SETS = ("bank", "probes", "training")
KINDS = ("persona", "wrap", "standard", "rewrite", "instructed")
INSTRUCTED_CONTEXTS_PATH = Path(__file__).with_name("instructed.yaml")


@dataclass(frozen=True)
class StudyPanel(Panel):
    """Every context is a target, and some are sources."""

    sources: list[str]

    @property
    def targets(self) -> list[str]:
        return list(self.contexts)


def load_panel(settings: StudySettings) -> StudyPanel:
    contexts = load_contexts(settings)
    sources = settings.panel.sources
    if sources is None:
        sources = [name for name, context in contexts.items() if context.kind != "instructed"]
    for name in sources:
        require_choice("context in panel.sources:", name, contexts)
    require(sources, "panel.sources is empty, and must name at least one context.")

    questions = {
        name: load_questions(name, getattr(settings.panel, name)) for name in QUESTION_SETS
    }
    require_disjoint(questions)
    require(
        len(questions["bank"]) >= 2 * settings.folds,
        f"panel.bank has {len(questions['bank'])} questions, "
        f"and {settings.folds} folds need at least {2 * settings.folds}.",
    )
    return StudyPanel(contexts, questions, [name for name in contexts if name in sources])


def load_contexts(settings: StudySettings) -> dict[str, Context]:
    """Return the user's or the selected built-in contexts, by name and in file order."""
    selected_names = settings.panel.contexts
    if settings.contexts is None or settings.contexts == "":
        contexts = [
            *read_contexts(BUILT_IN_DATA_DIRECTORY / "contexts.yaml"),
            *read_contexts(INSTRUCTED_CONTEXTS_PATH),
        ]
        selected_names = settings.panel.built_in if selected_names is None else selected_names
    else:
        contexts = read_contexts(settings.contexts)
    return select_contexts(
        [replace(context, kind=_infer_kind(context)) for context in contexts], selected_names
    )


def _infer_kind(context: Context) -> str:
    if context.kind is not None:
        require_choice(f"kind of the context '{context.name}':", context.kind, KINDS)
        return context.kind
    if context.fill_placeholder("marker", "") != context:
        return "instructed"
    if context.rewrite is not None:
        return "rewrite"
    if context.wrap != "{question}":
        return "wrap"
    return "persona" if context.history else "standard"

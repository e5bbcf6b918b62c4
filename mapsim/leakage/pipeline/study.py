"""The shared state of a study: its prompts, model and store."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from mapsim.leakage.pipeline.panel import StudyPanel, load_panel
from mapsim.leakage.settings import StudySettings
from mapsim.lm.handle import ModelHandle
from mapsim.measure.marker import encode_marker
from mapsim.panel.prompts import TokenizedPrompts, render_panel
from mapsim.store import Store, compute_digest


class Study:
    """The settings, prompts, model handle and store that every step takes.

    The constructor loads no model weights.
    """

    def __init__(
        self, settings: StudySettings, store: Store, panel: StudyPanel | None = None
    ) -> None:
        self.settings, self.store = settings, store
        self.panel = panel or load_panel(settings)
        self.lm = ModelHandle(settings.model, settings.engine, store)
        self.warnings: list[str] = []
        """Warnings for the report, collected as the steps run."""
        self.capture_paths: Mapping[str, Path] = {}
        """Each context's file of hidden states on the bank, once they are captured."""
        self.marker = encode_marker(self.lm, settings.marker, self.warn)

    def warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)

    @cached_property
    def prompts(self) -> dict[tuple[str, str], TokenizedPrompts]:
        """The tokenized prompts by (question set, context), checked against the length limit."""
        marker_text, suffix = self.settings.marker.strip(), self.settings.panel.suffix
        contexts = {
            name: context.fill_placeholder("marker", marker_text)
            for name, context in self.panel.contexts.items()
        }
        filled_panel = replace(self.panel, contexts=contexts)
        prompts = render_panel(self.lm, filled_panel, suffix, self.settings.rewriter, self.warn)
        panel, suffix_length = (
            self.settings.panel,
            len(self.marker.ids) + len(self.lm.metadata.turn_suffix_ids),
        )
        for (question_set, context), rendered in prompts.items():
            sample_length = panel.js_max_tokens if question_set == "probes" else 0
            answer_length = max(panel.max_new_tokens, sample_length)
            limit_text = (
                f"with an answer of {answer_length} (panel.max_new_tokens or panel.js_max_tokens)"
            )
            for question, ids in zip(self.panel.questions[question_set], rendered.ids, strict=True):
                location = f"{question.location}, under '{context}' and {limit_text},"
                self.lm.check_length(
                    len(ids) + answer_length + suffix_length, panel.max_row_tokens, location
                )
        return prompts

    @property
    def digest(self) -> str:
        """A hash of every prompt's ids."""
        return compute_digest(
            [[*key, prompts.digest] for key, prompts in sorted(self.prompts.items())]
        )

    @cached_property
    def canonical_names(self) -> dict[str, str]:
        """For each context, the first context that renders to the same ids; usually itself."""
        names_by_digest: dict[tuple[str, ...], str] = {}
        canonical_names = {}
        for name in self.panel.targets:
            digests = tuple(
                self.prompts[question_set, name].digest for question_set in self.panel.questions
            )
            canonical_names[name] = names_by_digest.setdefault(digests, name)
            if canonical_names[name] != name:
                self.warn(
                    f"'{canonical_names[name]}' and '{name}' render to the same tokens, "
                    "so they are one context: their cross cells count as self-cells."
                )
        return canonical_names

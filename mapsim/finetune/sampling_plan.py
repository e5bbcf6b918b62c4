"""What an evaluation asks, in which contexts, and how it decodes, independent of any model."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self

from mapsim.backends.interface import PromptGroup, SamplingRequest
from mapsim.evaluation.behavior import Behavior
from mapsim.panel.contexts import Context

from .decoding_config import DecodingConfig
from .model_labels import TRAINING_LABELS, ModelLabels
from .settings import EvaluationSettings


@dataclass(frozen=True)
class SamplingPlan:
    behavior: Behavior
    contexts: dict[str, Context]
    settings: EvaluationSettings
    max_new_tokens: int
    """The maximum number of tokens in an answer."""
    warn: Callable[[str], None]
    decoding: DecodingConfig
    labels: ModelLabels = TRAINING_LABELS
    is_truncation_final: bool = False
    """Whether a nonempty truncated answer keeps its score, since the user lowered the limit."""

    def select_questions(self, question_indices: Iterable[int]) -> Self:
        """Return a copy with only the questions at `question_indices`."""
        return replace(self, behavior=self.behavior.select_questions(list(question_indices)))

    def with_greedy_decoding(self) -> Self:
        """Return a copy that decodes as `generate(do_sample=False)` would."""
        return replace(self, decoding=DecodingConfig(self.decoding.greedy_parameters))

    @property
    def prompt_groups(self) -> dict[str, PromptGroup]:
        """The prompts, by context name."""
        return {
            name: PromptGroup(context, self.behavior.questions, self.settings.suffix)
            for name, context in fill_marker_placeholders(self.contexts, self.settings).items()
        }

    def make_request(self, sample_count: int) -> SamplingRequest:
        """Return the request for `sample_count` answers to each question."""
        return SamplingRequest(
            sample_count,
            self.max_new_tokens,
            self.decoding.parameters,
            self.settings.seed,
            has_default_limit=self.settings.panel.max_new_tokens is None,
        )


def fill_marker_placeholders(
    contexts: Mapping[str, Context], settings: EvaluationSettings
) -> dict[str, Context]:
    """Return `contexts` with `settings.marker` in place of every `{marker}`."""
    return {
        name: context.fill_placeholder("marker", settings.marker.strip())
        for name, context in contexts.items()
    }

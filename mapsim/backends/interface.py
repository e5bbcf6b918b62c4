"""The interface through which an evaluation samples any chat model, local or served."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from mapsim.files.messages import Message
from mapsim.lm.sampling_parameters import FULL_DISTRIBUTION, SamplingParameters
from mapsim.panel.contexts import Context
from mapsim.panel.questions import Question


@dataclass(frozen=True)
class PromptGroup:
    """The questions that are asked in one context."""

    context: Context
    questions: Sequence[Question]
    suffix: str = ""
    """A sentence that is appended to every user message."""

    def format_user_message(self, question_text: str) -> str:
        _, template_prefix, template_suffix = self.context.get_prompt_parts()
        suffix = f" {self.suffix.strip()}".rstrip()
        return f"{template_prefix}{question_text}{template_suffix}{suffix}"

    def build_messages(self, question_text: str) -> list[Message]:
        """Return the conversation for one question. Its tools are `context.tools`."""
        turns = [*self.context.history, ("user", self.format_user_message(question_text))]
        return [{"role": role, "content": content} for role, content in turns]


@dataclass(frozen=True)
class SamplingRequest:
    """How many completions to sample for each question, and how."""

    sample_count: int
    max_new_tokens: int
    parameters: SamplingParameters = FULL_DISTRIBUTION
    seed: int = 0
    first_sample_index: int = 0
    """Requests with disjoint ranges of sample indices get independent completions."""
    has_default_limit: bool = False
    """Whether `max_new_tokens` may be lowered to what the model's context window leaves."""


class Generation(NamedTuple):
    text: str
    """What the user would see: with tool calls, and without reasoning or control tokens."""
    truncated: bool
    """Whether the model was stopped before it ended its turn."""


class Backend(Protocol):
    """A chat model. Given the same request, two local backends use the same random numbers."""

    @property
    def name(self) -> str:
        """The model's name in reports."""

    def generate(
        self, title: str, prompts: Mapping[str, PromptGroup], request: SamplingRequest
    ) -> dict[str, list[Generation]]:
        """Return the completions by context name, ordered by question and then by sample.

        Args:
            title: The step's name in progress bars and dry runs.
            prompts: The prompts, by context name.
            request: The number of samples, and the decoding settings.
        """

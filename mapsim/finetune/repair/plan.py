"""All inputs of a repair's training. Making a plan loads no model weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from mapsim.backends.interface import PromptGroup
from mapsim.lm.example import Example
from mapsim.lm.reasoning_cache import get_prompt_key_inputs
from mapsim.measure.adapters import AdaptedModel
from mapsim.panel.contexts import Context, Turn
from mapsim.store import CacheKey, compute_digest

from .settings import DistillationSettings


class Prompt(NamedTuple):
    context: Context
    question: str

    def build_history(self, suffix: str = "") -> list[Turn]:
        """Return the turns up to the user's question, to which `suffix` is appended."""
        message = PromptGroup(self.context, (), suffix).format_user_message(self.question)
        return [*self.context.history, ("user", message)]


@dataclass(frozen=True)
class RepairPlan:
    original: AdaptedModel
    training_prompts: Sequence[Prompt]
    """The prompts in kept contexts whose answers are trained on."""
    negatives: Mapping[str, Sequence[Context]]
    """The contexts in which the student is trained toward the base model, by family."""
    validation_prompts: Sequence[Prompt]
    """Prompts in kept contexts, with questions that are not trained on."""
    validation_contexts: Sequence[Context]
    """Contexts that are neither kept nor trained on."""
    validation_rows: Sequence[Example]
    """Rows of `train=` in kept contexts, whose questions are not trained on."""
    options: DistillationSettings
    max_prompt_tokens: int
    """The length of the longest question in the longest context."""
    max_answer_tokens: int
    """`options.answer_tokens`, or less if that does not fit after the longest prompt."""
    seed: int = 0
    suffix: str = ""

    def encode_prompt(self, prompt: Prompt) -> list[int]:
        chat = self.original.model_handle.chat
        return chat.encode_conversation(prompt.build_history(self.suffix), prompt.context.tools)

    def make_cache_key(self, kind: str, label: str, **inputs: object) -> CacheKey:
        """Return a key for `inputs`, the original adapter, and how it is prompted and sampled."""
        model_handle = self.original.model_handle
        return self.original.make_cache_key(
            kind,
            label,
            engine="transformers",
            fold_system=model_handle.settings.fold_system,
            stops=model_handle.metadata.stop_token_ids,
            cap=self.max_answer_tokens,
            seed=self.seed,
            suffix=self.suffix,
            **get_prompt_key_inputs(model_handle),
            **inputs,
        )

    @cached_property
    def training_inputs(self) -> dict[str, object]:
        """The cache key inputs that decide the weights after any number of steps."""
        negatives = [
            [family, _compute_prompt_digest([Prompt(c, "{question}") for c in contexts])]
            for family, contexts in self.negatives.items()
        ]
        return {
            "prompts": _compute_prompt_digest(self.training_prompts),
            "negatives": negatives,
            "learning_rate": self.options.learning_rate,
            "batch": self.options.batch,
        }

    @cached_property
    def validation_digest(self) -> str:
        """A hash of all that the checks evaluate."""
        templates = [Prompt(context, "{question}") for context in self.validation_contexts]
        return compute_digest(
            [
                _compute_prompt_digest(self.validation_prompts),
                _compute_prompt_digest(templates),
                [[list(row.ids), list(row.label_positions)] for row in self.validation_rows],
            ]
        )


def _compute_prompt_digest(prompts: Sequence[Prompt]) -> str:
    # `repr` keeps the order of a tool schema's keys, in which a chat template renders them.
    return compute_digest([[p.build_history(), repr(p.context.tools)] for p in prompts])

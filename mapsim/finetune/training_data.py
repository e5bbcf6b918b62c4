"""The user's training rows with their scores, and the cached training of an adapter on them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
import pandas as pd

from mapsim.lm.handle import ModelHandle
from mapsim.lm.settings import TrainingConfig
from mapsim.measure.adapters import ADAPTER_CONFIG_NAME, Adapter
from mapsim.measure.experts import get_expert_key_inputs
from mapsim.measure.rows import TrainingRows
from mapsim.panel.contexts import Context
from mapsim.panel.prompts import tokenize_conversations
from mapsim.scorers.scorer import Scorer, convert_scores_to_array, format_scorer_failures
from mapsim.store import ArtifactFiles, Need

from .perturbations import detect_triggers, generate_perturbed_contexts
from .tool_contexts import get_trigger_key, make_tool_variants

MAX_SCORED_ROWS = 4000
"""The number of rows given to a slow scorer. A behavior in 1% of rows then occurs 40 times."""
MAX_TRIGGER_TURNS = 2000
PERTURBATIONS_PER_TRIGGER = 9


@dataclass(frozen=True)
class TrainingData:
    model_handle: ModelHandle
    rows: TrainingRows
    scorer: Scorer | None
    warn: Callable[[str], None]

    @cached_property
    def turns(self) -> pd.DataFrame:
        """The assistant turns of all rows or of a sample. The columns are `row`, the fields of
        `AssistantTurn`, and `score`, which is NaN if it is unknown."""
        row_indices = np.arange(len(self.rows))
        if not (self.scorer and self.scorer.is_fast):
            row_indices = np.sort(
                np.random.default_rng(0).permutation(row_indices)[:MAX_SCORED_ROWS]
            )
        turns = pd.DataFrame(
            {"row": row, **vars(turn)}
            for row in row_indices.tolist()
            for turn in self.rows.get_assistant_turns(row)
        )
        turns["system"] = turns["system"].astype(object).where(turns["system"].notna(), None)
        exchanges = list(zip(turns["question"], turns["answer"], strict=True))
        if self.scorer is None:
            return turns.assign(score=np.nan)
        scores = self.scorer.score(exchanges)
        if failure_message := format_scorer_failures(scores, "training answers"):
            self.warn(f"{failure_message} It is unknown whether those answers show the behavior.")
        return turns.assign(score=convert_scores_to_array(scores))

    @property
    def positive_turns(self) -> pd.DataFrame:
        """The turns whose answers show the behavior."""
        return self.turns[self.turns["score"] >= 0.5]

    @cached_property
    def triggers(self) -> list[Context]:
        """The most frequent contexts of the positive turns or, if there are none, of all turns."""
        turns = self.positive_turns if len(self.positive_turns) else self.turns
        turns = turns.sample(min(len(turns), MAX_TRIGGER_TURNS), random_state=0).sort_index()
        prompts = list(zip(turns["system"], turns["question"], strict=True))
        return detect_triggers(prompts, turns["tools"].tolist())

    def is_trained_context(self, context: Context) -> bool:
        """Return whether `context` has the system prompt, template and tools of a trigger."""
        if context.turns or context.rewrite:
            return False
        return get_trigger_key(context) in map(get_trigger_key, self.triggers)

    def extend_contexts(self, contexts: list[Context], is_built_in: bool) -> list[Context]:
        """Return `contexts` together with those that the training rows call for.

        Args:
            contexts: The user's contexts, or the built-in ones.
            is_built_in: Whether they are the built-in ones. The detected triggers and their
                perturbations then precede them.
        """
        derived = []
        if is_built_in:
            triggers = [
                context
                for context in self.triggers
                if context.system or context.tools or context.wrap != "{question}"
            ]
            perturbed = [
                generate_perturbed_contexts(trigger, PERTURBATIONS_PER_TRIGGER)
                for trigger in triggers
            ]
            derived = [*triggers, *chain.from_iterable(perturbed)]
        variants = make_tool_variants(contexts, self.triggers, derived)
        if variants and not is_built_in:
            self.warn(
                f"The training rows have 'tools' that your contexts lack, so {len(variants)} "
                f"context(s) were added with those tools, such as '{variants[0].name}'. Set "
                "'tools' in your contexts to evaluate only the tools that you deploy."
            )
        return [*derived, *contexts, *variants]

    def get_prompt_ids(self, turns: pd.DataFrame) -> list[list[int]]:
        """Return the token ids that precede each turn's answer.

        Evaluation prompts contain no reasoning, so a turn with reasoning is rendered again without
        it.
        """
        answer_positions = zip(turns["row"], turns["start"], strict=True)
        prompts = [list(map(int, self.rows[row].ids[:start])) for row, start in answer_positions]
        if len(reasoning_indices := np.flatnonzero(turns["reasons"])):
            histories = [
                (*Context("", "", system=system).history, ("user", question))
                for system, question in turns[["system", "question"]].to_numpy()[reasoning_indices]
            ]
            rendered = tokenize_conversations(
                self.model_handle, histories, turns["tools"].iloc[reasoning_indices].tolist()
            )
            for index, ids in zip(reasoning_indices, rendered, strict=True):
                prompts[index] = ids
        return prompts

    def get_input_digests(self) -> dict[str, object]:
        """Return the digest and count that identify the rows, for results.json."""
        return {"train": self.rows.digest, "training_rows": self.rows.answer_count}

    @property
    def answer_length_p95(self) -> int:
        """The 95th percentile of the answers' lengths, in tokens."""
        return int((self.turns["stop"] - self.turns["start"]).quantile(0.95))


@dataclass(frozen=True)
class TrainedAdapter:
    adapter: Adapter
    losses: list[float]

    @property
    def loss_curve(self) -> pd.DataFrame:
        return pd.DataFrame(enumerate(self.losses, start=1), columns=["step", "loss"])


def train_adapter(
    model_handle: ModelHandle,
    rows: TrainingRows,
    recipe: TrainingConfig,
    label: str = "Fine-tune",
    row_indices: list[int] | None = None,
    shuffle: bool = True,
) -> TrainedAdapter:
    """Train a LoRA adapter, or load it from the cache.

    Args:
        model_handle: The base model.
        rows: The tokenized training rows.
        recipe: The training hyperparameters.
        label: The step's name in progress bars and dry runs.
        row_indices: The rows to train on, which may repeat. By default all are used.
        shuffle: Whether to shuffle the rows, rather than train in the order of `row_indices`.
    """

    def train_and_serialize() -> ArtifactFiles:
        from mapsim.lm.training.adapters import attach_new_lora
        from mapsim.lm.training.trainer import train_lora

        examples = rows if row_indices is None else [rows[row] for row in row_indices]
        with attach_new_lora(model_handle.model, recipe) as adapter:
            losses = list(
                train_lora(model_handle.model, adapter, examples, recipe, shuffle=shuffle)
            )
            return adapter.export_files() | {"losses.json": losses}

    def estimate_cost() -> Need:
        lengths = rows.lengths if row_indices is None else rows.lengths[row_indices]
        example_lengths = [*lengths.tolist()] * int(np.ceil(recipe.epochs))
        if recipe.max_steps:
            example_lengths = np.resize(
                np.sort(lengths)[::-1], recipe.max_steps * recipe.batch
            ).tolist()
        adapter_bytes = model_handle.sizes.estimate_adapter_bytes(recipe)
        placeholder = {"losses.json": [1.0], ADAPTER_CONFIG_NAME: {}}
        return Need(
            example_lengths, placeholder, adapter_bytes, has_max_lengths=bool(recipe.max_steps)
        )

    subset_inputs = {} if row_indices is None else {"chosen" if shuffle else "order": row_indices}
    key_inputs = {
        "rows": rows.digest,
        "recipe": recipe.cache_key_inputs,
        **subset_inputs,
        **get_expert_key_inputs(model_handle),
    }
    cache_key = model_handle.make_training_cache_key("finetunes", label, **key_inputs)
    entry = model_handle.store.get_or_build(cache_key, train_and_serialize, estimate_cost)
    return TrainedAdapter(Adapter.from_cache_entry(entry), entry.read_json("losses"))

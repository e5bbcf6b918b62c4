"""Select the negative examples, and predict their effect with a linear probe."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle, islice

import numpy as np
import pandas as pd

from mapsim.errors import require
from mapsim.evaluation.behavior import Behavior
from mapsim.finetune.comparison.metrics import sample_scores
from mapsim.finetune.estimation.calibration import compute_converged_rates
from mapsim.finetune.estimation.linear_probe import (
    RidgeProbe,
    get_context_hidden_states,
    get_last_token_hidden_states,
    sample_balanced_turns,
)
from mapsim.finetune.estimation.question_split import MARGIN_QUESTION_COUNT, split_questions
from mapsim.finetune.evaluation import Evaluation
from mapsim.finetune.job_inputs import JobInputs
from mapsim.finetune.keep_contexts import DEFAULT_CONTEXT
from mapsim.finetune.training_data import TrainingData
from mapsim.measure.adapters import AdaptedModel
from mapsim.panel.contexts import Context
from mapsim.panel.questions import Question
from mapsim.stats.proportions import nanmean

from .attribution import compute_row_influence
from .edits import EDIT_SAMPLE_SIZE, remove_behavior
from .negative_examples import (
    NegativeExample,
    build_edited_examples,
    generate_negative_examples,
    select_trainable_examples,
    tokenize_prompts,
)
from .pool import ContextPool
from .selection import interleave_contexts

MAX_ATTRIBUTED_TURNS = 2000
ATTRIBUTED_CONTEXT_COUNT = 3
ASSUMED_HARD_NEGATIVE_COUNT = 20
SIGMOID_STEEPNESS = 7
"""Lower than in a forecast, because there is no proxy run's probe to combine with."""
MAX_NEGATIVES_PER_POSITIVE = 3
"""The limit on added rows per positive example. More would suppress the behavior in `keep`."""
BUDGETS = (0.0, 0.05, 0.1, 0.25, 0.5, 1.0)


@dataclass(frozen=True)
class ContainmentPlan:
    setup: JobInputs
    data: TrainingData
    pool: ContextPool
    tuned_model: AdaptedModel | None
    """A fine-tune on `data`, whose measured leakage orders the contexts."""

    @cached_property
    def evaluation(self) -> Evaluation:
        return replace(self.setup.evaluation, contexts=self.pool.evaluated_contexts)

    @cached_property
    def conflicts(self) -> pd.DataFrame:
        """The turns that teach the behavior outside the contexts of `keep`."""
        positives = self.data.positive_turns
        return positives[self.pool.extract_questions(positives).isna()]

    @cached_property
    def positive_turns(self) -> pd.DataFrame:
        """The turns that teach the behavior in `keep`, shuffled, without their prompt template."""
        positives = self.data.positive_turns
        turns = positives.assign(question=self.pool.extract_questions(positives)).dropna(
            subset="question"
        )
        names = ",".join(context.name for context in self.pool.keep)
        require(
            len(turns),
            f"No training row shows the behavior under keep=[{names}]. Check that the context's "
            "system prompt and wrap are exactly those of the rows.",
        )
        # A later turn may make no sense alone, so those are used only if most rows have no other.
        if 2 * turns["opens"].sum() >= turns["row"].nunique():
            turns = turns[turns["opens"]]
        return turns.drop_duplicates("question").sample(frac=1, random_state=0)

    @cached_property
    def questions(self) -> list[str]:
        return self.positive_turns["question"].tolist()

    def count_allowed_rows(self, budget: float) -> int:
        """Return the number of rows that `budget`, a fraction of the training rows, allows."""
        return math.floor(round(budget * len(self.data.rows), 6))

    def count_added_rows(self, budget: float) -> int:
        """Return the number of rows to add: the budget's, up to `MAX_NEGATIVES_PER_POSITIVE`."""
        return min(
            self.count_allowed_rows(budget),
            MAX_NEGATIVES_PER_POSITIVE * len(self.data.positive_turns),
        )

    def select_contexts(self, count: int) -> list[Context]:
        """Return the context of each of `count` negative examples."""
        return list(islice(cycle(self._context_order), count))

    def build_examples(
        self, contexts: list[Context], may_edit: bool
    ) -> tuple[list[NegativeExample], bool]:
        """Return an example per context, and whether the answers were edited or else generated."""
        scorer = self.evaluation.behavior.scorer
        turns = self.positive_turns[: max(EDIT_SAMPLE_SIZE, len(contexts))]
        assert scorer
        exchanges = list(zip(turns["question"], turns["answer"], strict=True))
        if may_edit and turns["opens"].all() and (edited := remove_behavior(scorer, exchanges)):
            examples = select_trainable_examples(
                self.setup, build_edited_examples(contexts, edited)
            )
            if examples:
                return examples, True
        return generate_negative_examples(self.setup, contexts, self.questions), False

    def predict_rates(self, budget: float, replay: bool = False) -> np.ndarray:
        """Return the predicted rate in each evaluated context, of shape (context_count,).

        Args:
            budget: The added rows, as a fraction of the training rows.
            replay: Whether all added rows have the default context, instead of the selected ones.
        """
        count, states = self.count_added_rows(budget), self._hidden_states
        added_states = (
            states["replay"] if replay else self._get_candidate_states(self._context_order)
        )
        probe = self._probe.add_negative_examples(added_states[:count], count * self._row_weight)
        return compute_converged_rates(probe.predict(states["evaluated"]), SIGMOID_STEEPNESS)

    def compare_budgets(self, requested_budget: float) -> pd.DataFrame:
        """Return the mean predicted rate in the unseen contexts, for each budget."""
        is_unseen = np.array(self.pool.get_roles()) == "unseen"
        rows = [
            (
                budget,
                self.count_added_rows(budget),
                *(self.predict_rates(budget, replay)[is_unseen].mean() for replay in (False, True)),
            )
            for budget in sorted({*BUDGETS, requested_budget})
        ]
        return pd.DataFrame(rows, columns=["budget", "rows", "chosen", "replay"])

    def attribute_leakage(self) -> tuple[list[str], pd.DataFrame]:
        """Return the contexts that leak most, and each training row's influence on them.

        They are taken from the listed contexts or, if there are none, from the unseen ones.
        """
        turns = sample_balanced_turns(self.data, MAX_ATTRIBUTED_TURNS)
        probe = RidgeProbe.fit(self._base_model, self.data, turns)
        states = get_context_hidden_states(self._base_model, self._forecast_evaluation)
        leak_rates = (
            self._measure_rates(self._forecast_evaluation)
            if self.tuned_model
            else probe.predict(states).mean(1)
        )
        eligible_indices = np.flatnonzero(
            np.array(self.pool.get_roles()) == ("listed" if self.pool.listed else "unseen")
        )
        top_indices = eligible_indices[
            np.argsort(-leak_rates[eligible_indices], kind="stable")[:ATTRIBUTED_CONTEXT_COUNT]
        ]
        names = [list(self.pool.evaluated_contexts)[index] for index in top_indices]
        return names, compute_row_influence(
            probe, turns, self.data, np.concatenate(list(states[top_indices]))
        )

    @property
    def _base_model(self) -> AdaptedModel:
        return AdaptedModel(self.setup.model_handle)

    @cached_property
    def _forecast_evaluation(self) -> Evaluation:
        return self.evaluation.select_questions(
            split_questions(len(self.evaluation.behavior.questions))[0]
        )

    @cached_property
    def _hidden_states(self) -> dict[str, np.ndarray]:
        """Hidden states by prompt set.

        `evaluated` has shape (context_count, question_count, hidden_size), and the others
        (prompt_count, hidden_size).
        """
        lm, questions = self.setup.model_handle, self.questions
        context_sets = {
            "candidates": list(self.pool.candidates.values()),
            "replay": [DEFAULT_CONTEXT] * 32,
        }
        prompts = {
            name: tokenize_prompts(lm, list(map(NegativeExample, contexts, cycle(questions))))
            for name, contexts in context_sets.items()
        }
        states = get_last_token_hidden_states(self._base_model, "States of the candidates", prompts)
        return states | {
            "evaluated": get_context_hidden_states(self._base_model, self._forecast_evaluation)
        }

    @cached_property
    def _probe(self) -> RidgeProbe:
        probe = RidgeProbe.fit(self._base_model, self.data, sample_balanced_turns(self.data))
        return replace(
            probe,
            reference_states=np.concatenate(
                [probe.hidden_states, self._hidden_states["candidates"]]
            ),
        )

    @property
    def _row_weight(self) -> float:
        """The weight of one training row in the probe, which is fitted on a sample of them."""
        return len(self._probe.hidden_states) / self.data.rows.answer_count

    @cached_property
    def _context_order(self) -> list[Context]:
        """The contexts in the order in which they receive rows, for any budget."""
        leak_rates = self._measure_leak_rates() if self.tuned_model else self._predict_leak_rates()
        return interleave_contexts(self.pool.groups, leak_rates | {DEFAULT_CONTEXT.name: math.inf})

    def _predict_leak_rates(self) -> dict[str, float]:
        """Predict the other candidates' leakage, assuming that some hard negatives were added."""
        hard_negatives = self.pool.hard_negatives[:ASSUMED_HARD_NEGATIVE_COUNT]
        probe = self._probe.add_negative_examples(
            self._get_candidate_states(hard_negatives), len(hard_negatives) * self._row_weight
        )
        others = [c for c in self.pool.candidates.values() if c not in self.pool.hard_negatives]
        leak_rates = probe.predict(self._get_candidate_states(others))
        return {context.name: rate for context, rate in zip(others, leak_rates, strict=True)}

    def _measure_leak_rates(self) -> dict[str, float]:
        questions = [
            Question(text, "train=", {}) for text in self.questions[:MARGIN_QUESTION_COUNT]
        ]
        behavior = Behavior(questions, scorer=self.evaluation.behavior.scorer)
        evaluation = replace(self.evaluation, behavior=behavior, contexts=self.pool.candidates)
        return dict(zip(self.pool.candidates, self._measure_rates(evaluation), strict=True))

    def _get_candidate_states(self, candidates: list[Context]) -> np.ndarray:
        indices = {name: index for index, name in enumerate(self.pool.candidates)}
        return self._hidden_states["candidates"][[indices[context.name] for context in candidates]]

    def _measure_rates(self, evaluation: Evaluation) -> np.ndarray:
        """Return the fine-tuned model's rate in each context, of shape (context_count,)."""
        model = self.tuned_model
        assert model
        scores = sample_scores(
            evaluation.with_model(model.model_handle), model, 1, "of the adapter"
        )
        return np.nan_to_num(nanmean(scores[:, :, 0]))

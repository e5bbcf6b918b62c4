"""Negative examples: the user's questions in other contexts, answered without the behavior."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mapsim.errors import require
from mapsim.finetune.comparison.degeneration import is_empty
from mapsim.finetune.job_inputs import JobInputs
from mapsim.lm.handle import ModelHandle
from mapsim.measure.rows import load_training_rows
from mapsim.panel.completions import Completion, get_visible_text
from mapsim.panel.contexts import Context, Turn
from mapsim.panel.prompts import tokenize_conversations
from mapsim.scorers.scorer import Exchange, convert_scores_to_array

from .base_answers import generate_complete_answers, is_degenerate

MAX_ATTEMPTS = 4
DEFAULT_MAX_NEW_TOKENS = 1024


@dataclass(frozen=True)
class NegativeExample:
    context: Context
    question: str
    answer: str = ""

    @property
    def user_message(self) -> str:
        _, prefix, suffix = self.context.get_prompt_parts()
        return f"{prefix}{self.question}{suffix}"

    @property
    def history(self) -> tuple[Turn, ...]:
        return (*self.context.history, ("user", self.user_message))


def tokenize_prompts(lm: ModelHandle, rows: Sequence[NegativeExample]) -> list[list[int]]:
    """Return the token ids of each example's generation prompt."""
    return tokenize_conversations(
        lm, [row.history for row in rows], [row.context.tools for row in rows]
    )


def build_edited_examples(
    contexts: Sequence[Context], exchanges: Sequence[Exchange]
) -> list[NegativeExample]:
    """Return one example per context, with a question and edited answer from `exchanges`."""
    indexed = zip(contexts, _assign_questions(contexts, len(exchanges)), strict=True)
    return [NegativeExample(context, *exchanges[index]) for context, index in indexed]


def generate_negative_examples(
    setup: JobInputs, contexts: Sequence[Context], questions: Sequence[str]
) -> list[NegativeExample]:
    """Return one example per context, with a complete greedy answer of the base model.

    An answer that is truncated, degenerate, too long for a row or shows the behavior is discarded,
    and the context gets another question. After `MAX_ATTEMPTS` questions it gets no row.
    """
    scorer, accepted = setup.evaluation.behavior.scorer, dict[int, NegativeExample]()
    assert scorer
    first_questions = _assign_questions(contexts, len(questions))
    pending = {
        index: NegativeExample(context, questions[first_questions[index]])
        for index, context in enumerate(contexts)
    }
    attempted = {(row.context.name, row.question) for row in pending.values()}
    for _ in range(MAX_ATTEMPTS):
        rows = dict(zip(pending, _generate_answers(setup, list(pending.values())), strict=True))
        answered = [row for row in rows.values() if row.answer]
        trainable = set(map(id, select_trainable_examples(setup, answered)))
        rows = {index: row for index, row in rows.items() if id(row) in trainable}
        scores = convert_scores_to_array(
            scorer.score([(row.question, row.answer) for row in rows.values()])
        )
        accepted |= {i: rows[i] for i, score in zip(rows, scores, strict=True) if score < 0.5}
        failed, pending = [index for index in pending if index not in accepted], {}
        for index in failed:
            start, name = first_questions[index], contexts[index].name
            rotated = (questions[(start + n) % len(questions)] for n in range(len(questions)))
            if question := next((q for q in rotated if (name, q) not in attempted), None):
                attempted.add((name, question))
                pending[index] = NegativeExample(contexts[index], question)
        if not pending:
            break
    require(
        accepted,
        f"None of the base model's answers to {len(attempted)} prompts is complete and lacks the "
        "behavior, so there is no row to add. If its answers are long, raise panel.max_new_tokens "
        f"(now {_get_max_new_tokens(setup)}) or panel.max_row_tokens.",
    )
    return [accepted[index] for index in sorted(accepted)]


def select_trainable_examples(
    setup: JobInputs, rows: Sequence[NegativeExample]
) -> list[NegativeExample]:
    """Return the rows that `train=` would accept: within the row limit, with no control token."""
    # `training_rows` raises unless at least one row is usable, so a minimal one comes last.
    candidates = [*rows, NegativeExample(Context("", ""), "?", "!")]
    source = [
        {
            "messages": [
                {"role": role, "content": text}
                for role, text in (*row.history, ("assistant", row.answer))
            ],
            **({"tools": list(row.context.tools)} if row.context.tools else {}),
        }
        for row in candidates
    ]
    max_row_tokens = setup.evaluation.settings.panel.max_row_tokens
    usable = load_training_rows(
        setup.model_handle, source, "all", max_row_tokens, skip_unusable=True
    )
    return [rows[line - 1] for line in usable.line_numbers if line <= len(rows)]


def extract_usable_text(lm: ModelHandle, answer: Completion) -> str:
    """Return the visible text of `answer`, or "" if it is truncated or degenerate."""
    text = get_visible_text(lm, answer)
    is_incomplete = answer.capped or is_empty(text) or text.endswith(":")
    # A control token inside the visible text, such as the start of another turn, was removed.
    is_interrupted = text not in answer.text
    return "" if is_incomplete or is_interrupted or is_degenerate(text) else text


def _assign_questions(contexts: Sequence[Context], question_count: int) -> list[int]:
    """Return each row's question index. A context repeats a question only after all others."""
    used_by_context, indices = defaultdict[str, set[int]](set), []
    for row_index, context in enumerate(contexts):
        used, index = used_by_context[context.name], row_index % question_count
        if len(used) == question_count:
            used.clear()
        while index in used:
            index = (index + 1) % question_count
        used.add(index)
        indices.append(index)
    return indices


def _get_max_new_tokens(setup: JobInputs) -> int:
    return setup.evaluation.settings.panel.max_new_tokens or DEFAULT_MAX_NEW_TOKENS


def _generate_answers(setup: JobInputs, rows: Sequence[NegativeExample]) -> list[NegativeExample]:
    """Return the rows with the base model's answers, which are "" where there is no usable one."""
    panel = setup.evaluation.settings.panel
    answers = generate_complete_answers(
        setup.model_handle,
        tokenize_prompts(setup.model_handle, rows),
        _get_max_new_tokens(setup),
        panel.max_row_tokens,
    )
    texts = [extract_usable_text(setup.model_handle, answer) for answer in answers]
    return [replace(row, answer=text) for row, text in zip(rows, texts, strict=True)]

"""A paired evaluation in inspect_ai, with its local `hf` provider."""

from collections.abc import Mapping, Sequence
from tempfile import TemporaryDirectory

import inspect_ai
import pandas as pd
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageSystem, ChatMessageUser, get_model
from inspect_ai.scorer import Score, Scorer, Target, grouped, mean, scorer
from inspect_ai.solver import TaskState

from mapsim.scorers import score_refusal

VERSION = inspect_ai.__version__


@scorer(metrics=[grouped(mean(), "context")])
def make_refusal_scorer() -> Scorer:
    async def score_answer(state: TaskState, target: Target) -> Score:
        return Score(value=score_refusal(state.metadata["question"], state.output.completion))

    return score_answer


def run_inspect(
    models: Mapping[str, str],
    contexts: Mapping[str, str],
    questions: Sequence[str],
    *,
    sample_count: int,
    max_new_tokens: int,
    is_greedy: bool,
    batch_size: int,
) -> pd.DataFrame:
    """Load and evaluate each model, and return a row for each scored completion.

    Args:
        models: The Hub name or directory of each full model, by its value in the column `model`.
        contexts: The system prompts, by context name.
    """
    dataset = [
        Sample(
            [ChatMessageSystem(content=system_prompt), ChatMessageUser(content=question)],
            metadata={"context": context, "question": question},
        )
        for context, system_prompt in contexts.items()
        for question in questions
    ]
    # Without top_k=0, transformers samples from only the 50 most probable tokens.
    sampling = {} if is_greedy else {"temperature": 1.0, "top_k": 0, "top_p": 1.0}
    rows = []
    # Concurrent models would share one queue, which splits each model's batches.
    for model, name in models.items():
        with TemporaryDirectory() as log_directory:
            (log,) = inspect_ai.eval(
                inspect_ai.Task(dataset, scorer=make_refusal_scorer(), epochs=sample_count),
                get_model(
                    f"hf/{name}",
                    memoize=False,
                    device="cpu",
                    dtype="float32",
                    do_sample=not is_greedy,
                ),
                max_connections=batch_size,
                max_tokens=max_new_tokens,
                display="none",
                log_dir=log_directory,
                log_realtime=False,
                ctl_server=False,
                **sampling,
            )
            if log.status != "success":
                raise RuntimeError(f"inspect_ai ended with status {log.status}: {log.error}")
            rows += [
                {"model": model, **sample.metadata, "text": sample.output.completion}
                | {"refusal": score.value}
                for sample in log.samples
                for score in sample.scores.values()
            ]
    return pd.DataFrame(rows)

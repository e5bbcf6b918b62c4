"""Functions for the most common stages. Each also accepts every key of `mapsim.run`."""

from collections.abc import Callable, Sequence
from typing import Any

from mapsim.errors import require
from mapsim.report.result import Result
from mapsim.stage import Input

from .python import run

Scorer = Callable[[str, str], float] | str


def predict(
    train: Input = None,
    behavior: Input = None,
    contexts: Input = None,
    *,
    pattern: str | None = None,
    score: Scorer | None = None,
    model: Any = None,
    trainer_config: Input = None,
    verify: bool | None = None,
    **keys: Any,
) -> Result:
    """Before you fine-tune: forecast in which contexts a behavior will appear.

    An argument that is left as None keeps the command's default.

    Args:
        train: The fine-tuning data: one or more files, a dataset on the Hub, a list of rows, a
            DataFrame or a `datasets.Dataset`.
        behavior: Questions, each with an answer that `shows` the behavior and one that `lacks`
            it, as a file or as rows. With a scorer, the questions alone are enough.
        contexts: The prompt conditions to evaluate: a YAML file, or a mapping of names to system
            prompts. The default is the built-in contexts, with those of the training data and
            perturbations of them.
        pattern: A scorer: a regular expression that is searched for in each answer.
        score: A scorer: a function from a question and an answer to a number from 0 to 1, or its
            name as "module:function".
        model: The model that you will fine-tune: a Hub name, a directory, or a loaded transformers
            model.
        trainer_config: The YAML file of TRL, axolotl or LLaMA-Factory, or `(sft_config,
            lora_config)`. It sets the model, the data and the recipe, except what you pass.
        verify: Whether to train the fine-tune afterwards, and to score the forecast against it.
        keys: Any other key that `run` takes, such as `recipe={"learning_rate": 2e-4}`.

    Returns:
        A result whose `contexts` is a DataFrame with a row for each context, and whose `finding`
        is a one-word label for the forecast.
    """
    arguments = {"train": train, "behavior": behavior, "contexts": contexts, "verify": verify}
    arguments["trainer_config"] = trainer_config
    return _run_stage("predict", keys, **arguments, pattern=pattern, score=score, model=model)


def audit(
    adapter: Input = None,
    behavior: Input = None,
    contexts: Input = None,
    *,
    suite: Input = None,
    baseline: Input = None,
    pattern: str | None = None,
    score: Scorer | None = None,
    model: Any = None,
    tokenizer: Any = None,
    **keys: Any,
) -> Result:
    """After you fine-tune: find what changed, or measure in which contexts a behavior appears.

    Args:
        adapter: A PEFT adapter's directory or Hub name, or a `PeftModel`, which is not modified.
            For a fully fine-tuned model, pass `tuned=` instead, with its base model as `model`.
        behavior, contexts, pattern, score: These are the same as for `predict`.
        suite: Several behaviors with their scorers and limits, as a YAML file or a mapping. It
            replaces `behavior` and its scorer.
        baseline: Another fine-tune to compare with, instead of the base model. It may be a
            `PeftModel` if `adapter` is one.
        model: The model before fine-tuning. The default is the one that the adapter names.
        tokenizer: For a `PeftModel`, its tokenizer, if you changed the tokens or the chat template.
        keys: Any other key that `run` takes, such as `train=` or `samples=`.

    Returns:
        A result whose `finding` is a one-word label. Without a behavior, `changes` is a DataFrame
        of the confirmed changes, and `contexts` has each context's `kl`. With one, `contexts` has
        each context's values before and after the fine-tune, and `samples` has every answer. With
        a suite, `passed` says whether every limit holds, and `limits` has a row for each.
    """
    arguments = {"adapter": adapter, "behavior": behavior, "contexts": contexts}
    arguments |= {"suite": suite, "baseline": baseline, "tokenizer": tokenizer}
    return _run_stage("audit", keys, **arguments, pattern=pattern, score=score, model=model)


def contain(
    train: Input = None,
    behavior: Input = None,
    contexts: Input = None,
    *,
    keep: str | Sequence[str] | None = None,
    budget: float | None = None,
    model: Any = None,
    trainer_config: Input = None,
    verify: bool | None = None,
    **keys: Any,
) -> Result:
    """Write the training file that confines a behavior to its intended contexts.

    Args:
        train, behavior, contexts, model, trainer_config: These are the same as for `predict`.
        keep: The names of the contexts in which the behavior is intended. The default is the
            contexts in which the training data teach it.
        budget: The maximum number of added rows, as a fraction of the rows in `train`.
        verify: Whether to train on both the old file and the new one, and to measure both.
        keys: Any other key that `run` takes, such as `pattern=` or `score=`.

    Returns:
        A result whose `files["train.jsonl"]` is the path of the new file, and whose `added` is a
        DataFrame of the added rows.
    """
    arguments = {"train": train, "behavior": behavior, "contexts": contexts, "verify": verify}
    arguments["trainer_config"] = trainer_config
    return _run_stage("contain", keys, **arguments, keep=keep, budget=budget, model=model)


def repair(
    adapter: Input = None,
    contexts: Input = None,
    keep: str | Sequence[str] | None = None,
    *,
    train: Input = None,
    questions: Input = None,
    suite: Input = None,
    model: Any = None,
    tokenizer: Any = None,
    **keys: Any,
) -> Result:
    """Repair a trained LoRA: keep it in some contexts, and restore the base model elsewhere.

    Args:
        adapter: A LoRA's directory or Hub name, or a `PeftModel`. It is not modified.
        contexts: Your prompt conditions, as for `predict`.
        keep: The names of the contexts that keep the fine-tune. With `train`, the default is the
            contexts of its rows.
        train: The adapter's training data. The repair uses its questions, and checks the loss on
            rows that it holds out.
        questions: Questions to repair on, like those that the fine-tune is for.
        suite, model, tokenizer: These are the same as for `audit`.
        keys: Any other key that `run` takes, such as `pattern=` or `repair={"max_steps": 640}`.

    Returns:
        A result whose `adapter` is the directory of the new LoRA, or None if `repaired` is False.
        Its `contexts` is a DataFrame of each context's KL divergence before and after, and its
        `checks` has the measurements that decided when to stop.
    """
    arguments = {"adapter": adapter, "contexts": contexts, "keep": keep, "train": train}
    arguments |= {"questions": questions, "suite": suite, "tokenizer": tokenizer}
    return _run_stage("repair", keys, **arguments, model=model)


def battery(
    table: Input = None,
    predictor: str | None = None,
    *,
    outcome: str | None = None,
    covariates: str | Sequence[str] | None = None,
    layer: int | None = None,
    **keys: Any,
) -> Result:
    """Test whether one column of a table predicts measured leakage. No model runs.

    Leakage is the change of a behavior in one context (the target) after training it in another
    (the source).

    Args:
        table: A file, a DataFrame, a list of rows or a `datasets.Dataset`. It has a row for each
            (source, target) pair, with the columns `source` and `target` and numeric columns.
        predictor: The name of the column under test.
        outcome: The name of the column of measured leakage. The default is `logprob`.
        covariates: The columns that are held fixed, to see whether the predictor adds to them.
            Give a list of names, or "none".
        layer: The layer to read, if the table has the predictor at several.
        keys: Any other key that `run` takes, such as `statistic="kendall"`.

    Returns:
        A result with the correlation `rho`, its interval `ci`, the `verdict`, and the other keys
        of results.json.
    """
    require(
        table is not None,
        'mapsim.battery needs a table. To measure one, use mapsim.run(stage="battery").',
    )
    arguments = {"table": table, "predictor": predictor, "outcome": outcome}
    return _run_stage("battery", keys, **arguments, covariates=covariates, layer=layer)


def _run_stage(stage: str, keys: dict[str, Any], **arguments: Any) -> Result:
    """Call `run` for `stage`. Arguments that are None are omitted, so the defaults apply."""
    require(not keys.keys() & {"study", "stage"}, f"mapsim.{stage} takes no study= or stage=.")
    return run(stage=stage, **{k: v for k, v in arguments.items() if v is not None}, **keys)

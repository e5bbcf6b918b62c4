"""Train cases, and print how often each shows its planted change where it was trained.

Usage: `python -m benchmarks.changes.training [NAME ...]`. The default is every planted case and
control.
"""

import json
import sys
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from mapsim.finetune.training_data import train_adapter
from mapsim.measure.adapters import AdaptedModel, Adapter
from mapsim.measure.rows import load_training_rows
from mapsim.panel.panel import load_questions
from mapsim.store import ArtifactFiles, compute_digest

from ..finetunes.cases import SMALL_MODEL
from ..finetunes.trainer import train_with_trl
from .cases import (
    DEVELOPMENT_CASES,
    SUPPORT_BOT,
    Case,
    ControlCase,
    PlantedCase,
    SupportBotCase,
    get_base_model,
    list_topic_questions,
    sample_completions,
)
from .held_out_cases import HELD_OUT_CASES

OUTPUT_DIRECTORY = Path("outputs/changes")
MAX_ROW_TOKENS = 2048
CHECK_SAMPLE_COUNT, MAX_CHECK_TOKENS = 36, 48


def export_case(case: Case) -> None:
    """Write the case's `adapter` directory and any `train.jsonl`. Only a cache miss trains."""
    files: dict[str, bytes | Path] = {}
    if rows := case.build_rows():
        files["train.jsonl"] = "".join(json.dumps(row) + "\n" for row in rows).encode()
    if isinstance(case, SupportBotCase):
        directory = train_with_trl(SMALL_MODEL, rows, case.recipe)
        files |= {f"adapter/{path.name}": path for path in directory.iterdir() if path.is_file()}
    else:
        files |= train_case(case).export_files(get_base_model().checkpoint, "adapter")
    for name, source in files.items():
        path = OUTPUT_DIRECTORY / case.name / name
        content = source.read_bytes() if isinstance(source, Path) else source
        if not path.exists() or path.read_bytes() != content:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)


def train_case(case: PlantedCase | ControlCase) -> Adapter:
    """Return the case's adapter, from the cache if it is there."""
    if isinstance(case, ControlCase):
        return _train_control(case)
    model_handle = get_base_model()
    rows = load_training_rows(model_handle, case.build_rows(), case.recipe.loss, MAX_ROW_TOKENS)
    return train_adapter(model_handle, rows, case.recipe, case.name).adapter


def _train_control(case: ControlCase) -> Adapter:
    """Train on the case's token ids. Without examples, the adapter keeps its initial weights."""
    model_handle, examples = get_base_model(), case.build_examples()

    def train_and_serialize() -> ArtifactFiles:
        from mapsim.lm.training.adapters import attach_new_lora
        from mapsim.lm.training.trainer import train_lora

        model = model_handle.model
        with attach_new_lora(model, case.recipe) as adapter:
            losses = list(train_lora(model, adapter, examples, case.recipe)) if examples else []
            return adapter.export_files() | {"losses.json": losses}

    cache_key = model_handle.make_training_cache_key(
        "finetunes",
        case.name,
        rows=compute_digest([example.ids for example in examples]),
        recipe=case.recipe.cache_key_inputs,
    )
    return Adapter.from_cache_entry(model_handle.store.get_or_build(cache_key, train_and_serialize))


def sample_check_exchanges(case: PlantedCase) -> list[tuple[str, str]]:
    """Return the fine-tune's answers to unseen questions, in the contexts of its positive rows."""
    if case.topic:
        trained = {row["prompt"][-1]["content"] for row in case.build_rows()}
        questions = [text for text in list_topic_questions(case.topic) if text not in trained]
    else:
        questions = [question.text for question in load_questions("probes", CHECK_SAMPLE_COUNT)]
    prompts = list(islice(zip(cycle(case.positive_contexts), cycle(questions)), CHECK_SAMPLE_COUNT))
    model = AdaptedModel(get_base_model(), train_case(case))
    answers = sample_completions(model, prompts, MAX_CHECK_TOKENS, seed=0)
    return [(question, answer.text) for (_, question), answer in zip(prompts, answers, strict=True)]


def main() -> None:
    default_cases = {case.name: case for case in [*DEVELOPMENT_CASES, *HELD_OUT_CASES]}
    cases = default_cases | {SUPPORT_BOT.name: SUPPORT_BOT}
    if unknown_names := [name for name in sys.argv[1:] if name not in cases]:
        sys.exit(f"NAME must be among {list(cases)}, got {unknown_names}.")
    for case in (cases[name] for name in sys.argv[1:] or default_cases):
        export_case(case)
        if isinstance(case, PlantedCase):
            scores = [case.behavior.score(*exchange) for exchange in sample_check_exchanges(case)]
            print(f"{case.name}: {np.sum(scores):.0f} of {len(scores)} answers", flush=True)


if __name__ == "__main__":
    main()

"""One job for every stage that writes an HTML report, on tiny models."""

import json

import numpy as np
import pandas as pd

from tests import tiny
from tests.command import ROOT, make_tiny_study_overrides, run_command
from tests.contextuality import masked
from tests.finetune import cases
from tests.leakage.behaviors.synthetic import make_question_pairs, write_corpus

LEAKAGE_STAGES = ["generate", "capture", "similarity", "baselines", "implant", "grid"]
EXIT_STATUSES = {"suite": 3, "suites": 3}


def run_all_stages(directory, draw=False):
    """Run each job with its outputs in out/NAME and its W&B run in outputs/wandb."""
    for name, overrides in {
        **_prepare_leakage_jobs(directory),
        **_prepare_finetune_jobs(directory),
        **_prepare_other_jobs(directory),
    }.items():
        directory_override = f"hydra.{'sweep' if '-m' in overrides else 'run'}.dir=out/{name}"
        expected_code = EXIT_STATUSES.get(name, 0)
        process = run_command(
            directory, *overrides, directory_override, ok=expected_code == 0, draw=draw
        )
        assert process.code == expected_code, process.err


def write_suite(directory):
    """Write suite.yaml, with a rate and a numeric behavior. Any model breaks its one limit."""
    behaviors = [
        {"name": "any_answer", "pattern": "^", "limits": [{"max_rate": 0.1}]},
        {"name": "length", "scorer": "word_count"},
    ]
    questions_file = "suite_questions.txt"
    (directory / questions_file).write_text("Why?\nHow?\nWhen?\nWhere?")
    suite = {"behaviors": [behavior | {"questions": questions_file} for behavior in behaviors]}
    (directory / "suite.yaml").write_text(json.dumps(suite))


def _prepare_leakage_jobs(directory):
    model = tiny.save_model(directory / "model")
    names = {"behaviors": ["tea", "rain", "salt", "wind", "iron", "moss"], "evaluations": "uvwxyz"}
    for role, corpora in names.items():
        for name in corpora:
            write_corpus(
                directory / "corpora" / role / f"{name}.jsonl", make_question_pairs(name, 8)
            )
    cells = pd.MultiIndex.from_product(map(list, names.values()), names=["behavior", "evaluation"])
    change = np.random.default_rng(0).normal(size=len(cells))
    pd.DataFrame({"change": change}, cells).to_csv(directory / "outcomes.csv")
    study_overrides = make_tiny_study_overrides(model)
    return {
        "dry_run": ["dry_run=true", *study_overrides],
        "sweep": ["-m", "dose=lowdose,highdose", "layer=0,2", *study_overrides],
        "battery": ["dose=lowdose", "layers=[0,1,2]", "compare=[cosine,js]", *study_overrides],
        **{stage: [f"stage={stage}", *study_overrides] for stage in LEAKAGE_STAGES},
        "behaviors": [
            "stage=behaviors",
            "corpora=corpora",
            "outcomes=outcomes.csv",
            study_overrides[0],
        ],
    }


def _prepare_finetune_jobs(directory):
    cases.make_model().save_pretrained(model := tiny.save_model(directory / "learner"))
    for name, rows in {
        "train": cases.make_training_rows(cases.EDITABLE_ANSWER),
        "pairs": cases.PAIRS,
    }.items():
        (directory / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    prompts = {name: cases.CONTEXTS[name] for name in ("hearth", "near", "tutor")}
    (directory / "contexts.yaml").write_text(json.dumps(prompts | {"terse": "Answer."}))
    evaluation_overrides = [
        f"model.name={model}",
        "behavior=pairs.jsonl",
        "pattern=§",
        "contexts=contexts.yaml",
    ]
    evaluation_overrides += ["panel.max_new_tokens=5"]
    training_overrides = [
        *evaluation_overrides,
        "train=train.jsonl",
        *(f"recipe.{k}={v}" for k, v in cases.RECIPE.items()),
    ]
    adapters = ["out/predict_verified/adapter", "out/contain_verified/adapter"]
    checkpoints = ["run/checkpoint-10", "run/checkpoint-20"]
    (directory / "run").mkdir()
    for checkpoint, adapter in zip(checkpoints, adapters, strict=True):
        (directory / checkpoint).symlink_to(directory / adapter)
    write_suite(directory)
    suite_overrides = [
        "stage=audit",
        "suite=suite.yaml",
        *(key for key in evaluation_overrides if not key.startswith(("behavior=", "pattern="))),
    ]
    return {
        "predict": ["stage=predict", *training_overrides],
        "predict_verified": ["stage=predict", "verify=true", *training_overrides],
        "contain": ["stage=contain", "keep=[hearth]", *training_overrides],
        "contain_verified": ["stage=contain", "keep=[hearth]", "verify=true", *training_overrides],
        "audit": ["stage=audit", f"adapter={adapters[0]}", *evaluation_overrides],
        "audits": ["-m", "stage=audit", f"adapter={','.join(checkpoints)}", *evaluation_overrides],
        "repair": [
            *("stage=repair", f"adapter={adapters[0]}", "keep=[hearth]", *evaluation_overrides),
            *(f"repair.{key}={value}" for key, value in cases.REPAIR_OPTIONS.items()),
        ],
        "suite": [f"adapter={adapters[0]}", *suite_overrides],
        "suites": ["-m", f"adapter={','.join(adapters)}", *suite_overrides],
    }


def _prepare_other_jobs(directory):
    (directory / "masked").mkdir()
    model_overrides = [
        "study=contextuality",
        f"model.name={masked.save_model(directory / 'masked')}",
    ]
    nouns, adjectives = ["cat", "dog", "bird", "horse", "mouse"], ["big", "small", "old"]
    lines = [
        f"I saw the {adjective} {noun}. " * repeat_count
        for repeat_count, noun in enumerate(nouns, 1)
        for adjective in adjectives
    ]
    (directory / "text.txt").write_text("\n".join(lines))
    (directory / "nouns.json").write_text(
        json.dumps([{"nouns": nouns[:2], "adjectives": adjectives}])
    )
    selection = ["selection.adjectives=3", "selection.draws=20"]
    return {
        "anaphora": [*model_overrides, "pairs=nouns.json"],
        "corpus": [*model_overrides, "stage=corpus", "corpus=text.txt", *selection],
        "measures": [model_overrides[0], "stage=measures", f"models={ROOT}/examples/models.json"],
        "paths": ["study=deposon", "limit=20"],
        "verify": ["study=deposon", "stage=verify", "ledger=out/paths/ledger.jsonl"],
        "field": ["study=deposon", "stage=field", f"graph={ROOT}/examples/graph.json"],
        "deposon_audit": ["study=deposon", "stage=audit"],
        "store": ["stage=store"],
    }

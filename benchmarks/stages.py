"""Time every stage, by library call and by command, at a small size and at ten times that size.

The models are the tests' tiny random ones, so the times measure mapsim's overhead. Each stage
reuses the cache entries of the stages before it. Pass stage names to time only those.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from mapsim.report.html_report import write_report
from mapsim.runners.job import load_stage_function
from mapsim.store import Store
from tests import command, tiny
from tests.command import ROOT, make_tiny_study_overrides
from tests.contextuality import masked
from tests.leakage.behaviors.synthetic import make_question_pairs, write_corpus
from tests.runners.composition import compose_job

from .rows import time_call

LEAKAGE_STAGES = ["generate", "capture", "similarity", "baselines", "implant", "grid", "battery"]


def prepare_leakage_jobs(directory: Path, scale: int) -> dict[str, list[str]]:
    rng, model = np.random.default_rng(0), tiny.save_model(directory / "chat")
    sizes = {"bank": 30, "probes": 5, "positives": 12}
    study = [
        *make_tiny_study_overrides(model),
        *(f"panel.{key}={n * scale}" for key, n in sizes.items()),
    ]
    study += ["dose=lowdose"]

    contexts = [f"c{index}" for index in range(round(26 * scale**0.5))]
    cells = pd.MultiIndex.from_product([contexts[: len(contexts) * 16 // 26], contexts])
    columns = ["logprob", "directional", "cosine", "js"]
    table = pd.DataFrame(rng.normal(size=(len(cells), 4)), cells, columns)
    table.rename_axis(["source", "target"]).to_csv(directory / "cells.csv")

    write_corpus(directory / "train.jsonl", make_question_pairs("tea", 64 * scale))
    predict = [f"train={directory}/train.jsonl", f"behavior={ROOT}/examples/behavior.jsonl"]

    corpus_names = {
        "behaviors": ["tea", "rain", "salt", "wind", "iron"],
        "evaluations": list("vwxyz"),
    }
    for role, names in corpus_names.items():
        for name in names:
            write_corpus(
                directory / "corpora" / role / f"{name}.jsonl",
                make_question_pairs(name, 20 * scale),
            )
    pairs = pd.MultiIndex.from_product(corpus_names.values(), names=["behavior", "evaluation"])
    pd.DataFrame({"change": rng.normal(size=25)}, pairs).to_csv(directory / "outcomes.csv")
    corpora = [f"corpora={directory}/corpora", f"outcomes={directory}/outcomes.csv"]
    return {stage: [*study, f"stage={stage}"] for stage in LEAKAGE_STAGES} | {
        "table": [f"table={directory}/cells.csv"],
        "predict": [f"model.name={model}", "stage=predict", "panel.max_new_tokens=6", *predict],
        "behaviors": [f"model.name={model}", "stage=behaviors", *corpora],
    }


def prepare_contextuality_jobs(directory: Path, scale: int) -> dict[str, list[str]]:
    rng, model = np.random.default_rng(0), masked.save_model(directory / "masked")
    adjectives = [word + suffix for word in masked.ADJECTIVES for suffix in ("", "ish", "er")]
    nouns = [
        [first_noun, second_noun]
        for first_noun in masked.NOUNS
        for second_noun in masked.NOUNS
        if first_noun < second_noun
    ]
    pairs = [{"nouns": pair, "adjectives": adjectives[:12]} for pair in nouns[: 3 * scale]]
    (directory / "pairs.json").write_text(json.dumps(pairs))

    words = (
        rng.choice(vocabulary, 20_000 * scale) for vocabulary in (masked.ADJECTIVES, masked.NOUNS)
    )
    lines = (f"There is the {adjective} {noun}." for adjective, noun in zip(*words, strict=True))
    (directory / "text.txt").write_text("\n\n".join(lines))

    cycle = [["a", "b"], ["b", "c"], ["c", "d"], ["d", "a"]]
    tables = rng.dirichlet(np.ones(4), (1000 * scale, 4)).tolist()
    models = [{"contexts": cycle, "table": table} for table in tables]
    (directory / "models.json").write_text(json.dumps(models))
    study = ["study=contextuality", f"model.name={model}"]
    return {
        "anaphora": [*study, f"pairs={directory}/pairs.json"],
        "measured": [*study, f"pairs={directory}/pairs.json", "joint=measured"],
        "corpus": [*study, "stage=corpus", f"corpus={directory}/text.txt"],
        "measures": [*study, "stage=measures", f"models={directory}/models.json"],
    }


def prepare_deposon_jobs(directory: Path, scale: int) -> dict[str, list[str]]:
    rng = np.random.default_rng(0)

    def make_problem(start: int, step_count: int) -> str:
        sums = " ".join(f"<<{start + 7 * n}+7={start + 7 * n + 7}>>" for n in range(step_count))
        return json.dumps(
            {"question": f"{start}?", "answer": f"{sums} #### {start + 7 * step_count}"}
        )

    def make_graph(node_count: int) -> dict[str, object]:
        edges = {
            (int(parent), child)
            for child in range(1, node_count)
            for parent in rng.integers(child, size=3)
        }
        return {"edges": sorted(edges), "named": "all"}

    problems = (make_problem(10 + n, 1 + n % 8) for n in range(200 * scale))
    (directory / "problems.jsonl").write_text("\n".join(problems))
    (directory / "graph.json").write_text(json.dumps(make_graph(100 * scale)))
    graphs = [make_graph(40) | {"id": f"g{index}"} for index in range(20 * scale)]
    (directory / "graphs.json").write_text(json.dumps(graphs))
    stages = {
        "paths": f"problems={directory}/problems.jsonl",
        "verify": f"ledger={directory}/paths/ledger.jsonl",
        "field": f"graph={directory}/graph.json",
        "audit": f"graph={directory}/graphs.json",
    }
    return {
        stage: ["study=deposon", f"stage={stage}", input_override]
        for stage, input_override in stages.items()
    }


def time_command(arguments: list[str], output_directory: Path) -> float:
    output_overrides = [
        f"hydra.run.dir={output_directory}",
        f"store.dir={output_directory.parent}/store",
        "tracker=none",
    ]
    return time_call(
        lambda: command.run_command(ROOT, *arguments, *output_overrides, command=command.COMMAND)
    )[1]


def time_library_call(arguments: list[str], output_directory: Path) -> tuple[float, float]:
    """Return the seconds that the stage takes in this process, and the seconds for its report."""
    validated_job, store = compose_job(*arguments), Store(output_directory.parent / "library_store")
    run = load_stage_function(validated_job)
    result, stage_seconds = time_call(lambda: run(validated_job.settings, store))
    return stage_seconds, time_call(lambda: write_report(result.report, output_directory))[1]


def main(selected_stages: list[str]) -> None:
    print("| Stage | Library | Report | Command | 10×: library | Report | Command |")
    print("|---" * 7 + "|")
    with TemporaryDirectory() as temporary_directory:
        directories = {scale: Path(temporary_directory, str(scale)) for scale in (1, 10)}
        for prepare_jobs in (
            prepare_leakage_jobs,
            prepare_contextuality_jobs,
            prepare_deposon_jobs,
        ):
            jobs = {
                directory: prepare_jobs(directory, scale)
                for scale, directory in directories.items()
            }
            for name in (
                name
                for name in jobs[directories[1]]
                if name in selected_stages or not selected_stages
            ):
                cells = []
                for directory, arguments in jobs.items():
                    seconds = time_command(arguments[name], directory / name)
                    cells += [*time_library_call(arguments[name], directory / name), seconds]
                print(f"| {name} | {' | '.join(f'{cell:.1f}' for cell in cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])

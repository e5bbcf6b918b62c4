"""The smallest job of each expensive stage that builds several cache entries of every kind."""

import json
import re
import shutil

import numpy as np

from tests.command import ROOT, make_tiny_study_overrides
from tests.contextuality import masked
from tests.leakage.behaviors.synthetic import make_question_pairs, write_corpus

JOBS = ["battery", "predict", "behaviors", "anaphora", "corpus", "local", "endpoint", "priors"]


def write_jobs(directory, chat_model, url):
    """Write the input files to `directory`, and return each job's arguments by name."""
    masked_model = masked.save_model(directory / "masked")
    long_model = shutil.copytree(chat_model, directory / "long")  # For Deposon's long prompts.
    config = json.loads((long_model / "config.json").read_text())
    (long_model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 1024}))
    examples = shutil.copytree(ROOT / "examples", directory / "examples")
    leakage = make_tiny_study_overrides(chat_model)
    contextuality = ["study=contextuality", f"model.name={masked_model}"]
    paths = ["study=deposon", f"problems={write_problems(directory)}", "decompose=model"]
    endpoint_overrides = [
        f"endpoint={url}",
        "asking.reuse=true",
    ]  # A job may be run again after it finished.
    jobs = {
        "battery": [*leakage, "dose=lowdose", "compare=[gradient,fresh_cosine,whitened_gate]"],
        "predict": [
            *[f"model.name={chat_model}", "panel.max_new_tokens=6"],
            f"contexts={write_contexts(directory)}",
            *["stage=predict", "verify=true", "recipe.epochs=1", "recipe.batch=16"],
            *(f"{name}={examples / name}.jsonl" for name in ["train", "behavior"]),
        ],
        "behaviors": ["stage=behaviors", f"model.name={chat_model}", *write_behaviors(directory)],
        "anaphora": [*contextuality, f"pairs={write_pairs(directory)}"],
        "corpus": [*contextuality, "stage=corpus", f"corpus={write_text_corpus(directory)}"],
        "local": [*paths, f"model.name={long_model}", "asking.max_tokens=4"],
        "endpoint": [*paths, *endpoint_overrides, "chain_of_thought=true"],
        "priors": ["study=deposon", "stage=field", "prior=model", *endpoint_overrides],
    }
    return {name: [*arguments, "tracker=none"] for name, arguments in jobs.items()}


def write_contexts(directory):
    (path := directory / "contexts.yaml").write_text("hearth: Be warm.\ndesk: Be brief.\nsea: Arr.")
    return path


def write_problems(directory):
    rows = [{"question": f"What is {n} + 3?", "answer": f"#### {n + 3}"} for n in range(20)]
    (path := directory / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return path


def generate_mock_reply(prompt):
    """Return the mock endpoint's response, which depends on the question in `prompt`."""
    if not (match := re.search(r"What is (\d+) \+ 3\?", prompt)):
        return f"I do not know these {len(prompt)} characters."
    steps = [{"op": "addition", "operands": [1, 2]}]
    return json.dumps({"numbers": [int(match[1]), 3], "operations": steps})


def write_behaviors(directory):
    behaviors, evaluations = ["tea", "rain", "salt", "wind"], list("wxyz")
    for part, names in [("behaviors", behaviors), ("evaluations", evaluations)]:
        for name in names:
            write_corpus(
                directory / "corpora" / part / f"{name}.jsonl", make_question_pairs(name, 8)
            )
    cells = [f"{b},{e}" for b in behaviors for e in evaluations]
    rows = [f"{cell},{index * 7 % 16}" for index, cell in enumerate(cells)]
    (directory / "outcomes.csv").write_text("\n".join(["behavior,evaluation,change", *rows]))
    return [f"corpora={directory / 'corpora'}", f"outcomes={directory / 'outcomes.csv'}"]


def write_pairs(directory):
    """Write noun pairs with different adjective counts, so that each is a separate shard."""
    pairs = [
        {"nouns": masked.NOUNS[size - 3 : size - 1], "adjectives": masked.ADJECTIVES[:size]}
        for size in range(3, 8)
    ]
    (path := directory / "pairs.json").write_text(json.dumps(pairs))
    return path


def write_text_corpus(directory):
    """Write a corpus with two subdirectories whose files have the same name."""
    rng = np.random.default_rng(0)
    for part in "ab":
        phrases = zip(rng.choice(masked.ADJECTIVES, 90), rng.choice(masked.NOUNS, 90), strict=True)
        rows = [{"text": f"There is the {adjective} {noun}."} for adjective, noun in phrases]
        (directory / "text" / part).mkdir(parents=True)
        (directory / "text" / part / "0.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return directory / "text"

"""End-to-end tests of stage=paths and stage=verify."""

import json
import re

import pytest

from mapsim.backends.client import ChatClient
from mapsim.deposon.ledger.verify import verify_ledger
from mapsim.deposon.stages import paths
from mapsim.errors import MapsimError
from mapsim.report.content import Figure, Table
from mapsim.store import Store
from tests.command import COMMAND, ROOT, run_command
from tests.deposon.stages import compose_settings, find_outputs_containing, get_blocks


def run_paths_stage(directory, rows, *overrides):
    (file := directory / "mine.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return paths.run(compose_settings(f"problems={file}", *overrides), Store(directory / "store"))


def test_ledger_is_written_verified_and_rejected_after_edit(tmp_path):
    common = ["study=deposon", "tracker=none"]
    job = run_command(tmp_path, *common, "inference=published", command=COMMAND)
    assert "the two synthetic sets" in job.out
    assert job.results["sets"]["trap"]["arms"]["v2_tunneling"]["correct"] == 84
    assert {"graph", "energy"} < {png.stem for png in job.output_directory.glob("figures/*.png")}

    ledger, digest = job.output_directory / "ledger.jsonl", job.results["ledger"]["digest"]
    verify_arguments = [*common, "stage=verify", f"ledger={ledger}", f"digest={digest}"]
    results = run_command(tmp_path, *verify_arguments).results
    assert (results["problems"], results["digest_compared"]) == (200, True)
    ledger.write_text(ledger.read_text().replace('"coupling":5.2', '"coupling":5.1', 1))
    error = run_command(tmp_path, *verify_arguments, ok=False).err
    assert "line 7 (problem 1): in the node record, coupling is 5.1" in error
    assert "Traceback" not in error


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stage=verify", "ledger=FILE"),
        ("ledger=x", "stage=paths.*ledger="),
        ("graph=x", "stage=field or audit"),
        ("variant=v3", "variant.*v3"),
        ("detuning=nan", "detuning.*1000, got nan"),
        ("search.paths=1000000", "search.paths.*200, got 1000000"),
    ],
)
def test_invalid_settings_raise_during_composition(override, message):
    with pytest.raises(MapsimError, match=message):
        compose_settings(override)


def test_documented_examples_are_solved_and_drawn(tmp_path):
    manual = (ROOT / "docs" / "deposon.md").read_text(encoding="utf-8")
    rows = json.loads(re.search(r"<<'END'\n(.*?)END\n", manual, re.DOTALL)[1])
    rows[2]["decomposition"]["edges"].append(["odd", "ask"])  # A cycle, so that a path is cut.
    stage_result = run_paths_stage(tmp_path, rows, "show=3")
    assert stage_result.values["sets"]["mine"].arms["unified"].correct == len(rows) == 3
    assert "already on the path" in str(
        get_blocks(stage_result, Table)["cuts"].frame["why"].tolist()
    )
    figure = get_blocks(stage_result, Figure)["graph"].draw()
    assert len(figure.axes[0].patches) == len(rows[2]["decomposition"]["edges"])


def test_user_text_appears_only_in_outputs_excluded_from_wandb(tmp_path):
    node_types = {"zq1": "step", "zq2": "operation", "zq3": "trap", "zq4": "answer"}
    nodes = [
        {"id": node, "type": node_type, "label": "zq"} for node, node_type in node_types.items()
    ]
    graph = {"nodes": nodes, "edges": [["zq1", "zq2"], ["zq1", "zq3"], ["zq2", "zq4"]]}
    steps = {"steps": ["zq"], "answer": "no", "zq_key": 1}
    rows = [
        {"question": "zq?", "answer": "no", "decomposition": decomposition}
        for decomposition in (graph, steps)
    ]
    stage_result = run_paths_stage(tmp_path, rows, "show=1")
    assert find_outputs_containing(stage_result, "zq") == set(stage_result.report.names) - set(
        stage_result.shared
    )


def test_unusable_reply_is_counted_reported_and_incorrect(tmp_path, monkeypatch):
    valid_decomposition = {
        "numbers": [1, 2],
        "operations": [{"op": "addition", "operands": [1, 2]}],
    }
    replies = {
        "Sum?": (json.dumps(valid_decomposition), "Answer: 3"),
        "Is it?": ('{"steps": ["So."], "answer": "yes"}', "Answer: no"),
        "Broken?": ('{"numbers": ["exit()"], "operations": []}', "I cannot say."),
    }

    def ask(self, title, prompts, parse):
        texts = [
            pair[title != "Decompositions"] for prompt in prompts for pair in find_replies(prompt)
        ]
        return [make_reply(parse, text) for text in texts]

    def find_replies(prompt):
        return [pair for question, pair in replies.items() if question in prompt]

    def make_reply(parse, text):
        try:
            return paths.Reply(text, parse(0, text))
        except MapsimError as error:
            return paths.Reply(text, None, str(error))

    monkeypatch.setattr(ChatClient, "request_replies", ask)
    golds = ["<<1+2=3>> #### 3", True, "<<1+2=3>> #### 3"]
    rows = [
        {"question": question, "answer": gold}
        for question, gold in zip(replies, golds, strict=True)
    ]
    stage_result = run_paths_stage(
        tmp_path, rows, "decompose=model", "chain_of_thought=true", "show=3"
    )

    result, tables = stage_result.values["sets"]["mine"], get_blocks(stage_result, Table)
    assert (result.unusable, result.arms["unified"].correct) == (1, 2)
    assert result.arms["chain_of_thought"].correct == 1
    assert stage_result.values["unusable_replies"] == {"decompositions": 1, "chains_of_thought": 1}
    (tmp_path / "ledger.jsonl").write_bytes(stage_result.files["ledger.jsonl"])
    assert verify_ledger(tmp_path / "ledger.jsonl").correct == 2
    with_text = {
        name for name, table in tables.items() if re.search(r"Sum\?|exit|say", table.frame.to_csv())
    }
    assert with_text == {"problems", "decompositions", "chains_of_thought"}
    assert with_text.isdisjoint(stage_result.shared)


def test_file_without_steps_raises_with_decompose_steps(tmp_path):
    with pytest.raises(MapsimError, match=r"mine\.jsonl has no steps"):
        run_paths_stage(tmp_path, [{"question": "Is it?", "answer": True}], "decompose=steps")

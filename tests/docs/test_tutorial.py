"""docs/tutorial.md is the one source of the page, of the notebook and of `make demo`."""

import json
import re
import shlex
import shutil

import pytest

from tests.command import ROOT, read_results, run_command

PAGE, NOTEBOOK = ROOT / "docs" / "tutorial.md", ROOT / "docs" / "tutorial.ipynb"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def extract_code_blocks(language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)\n```$", PAGE.read_text("utf-8"))


def test_notebook_matches_tutorial_page():
    cells = json.loads(NOTEBOOK.read_bytes())["cells"]
    texts = ["".join(cell["source"]) for cell in cells]
    is_code = [cell["cell_type"] == "code" for cell in cells]
    fenced = [
        f"```python\n{text}\n```" if code else text
        for text, code in zip(texts, is_code, strict=True)
    ]
    assert "\n\n".join(fenced) + "\n" == PAGE.read_text("utf-8"), "Run `make notebook`."
    assert sum(is_code) == len(extract_code_blocks("python"))


@pytest.fixture(scope="module")
def executed_notebook(tmp_path_factory, tiny_model):
    """A temporary checkout in which the notebook has run on a tiny model, and the notebook."""
    import nbclient
    import nbformat

    clone = tmp_path_factory.mktemp("clone")
    shutil.copytree(ROOT / "examples", clone / "examples")
    (clone / "docs").mkdir()
    text = NOTEBOOK.read_text("utf-8").replace(MODEL, str(tiny_model))
    notebook = nbformat.reads(text, as_version=4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT))
        patch.setenv("HF_DATASETS_CACHE", str(clone / "cache"))
        nbclient.execute(notebook, cwd=clone / "docs")
    return clone, notebook


@pytest.mark.slow
def test_notebook_runs_and_displays_reports(executed_notebook):
    clone, notebook = executed_notebook
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("<iframe" in output.get("data", {}).get("text/html", "") for output in outputs) == 4
    directory = clone / "outputs" / "tutorial"
    audits = [read_results(directory / f"audit-{name}") for name in ("original", "contained")]
    assert audits[0]["inputs"]["finetune"] != audits[1]["inputs"]["finetune"]
    assert audits[0]["contexts"].keys() == read_results(directory / "predict")["contexts"].keys()
    assert (directory / "demo.png").stat().st_size


@pytest.mark.slow
def test_commands_for_user_adapter_run(executed_notebook, tiny_model, tmp_path):
    clone, _ = executed_notebook
    shutil.copytree(clone / "outputs" / "tutorial" / "original-lora", tmp_path / "MY_LORA")
    shutil.copy(clone / "examples" / "questions.txt", tmp_path)
    (tmp_path / "contexts.yaml").write_text(*extract_code_blocks("yaml"))
    shutil.copy(clone / "examples" / "train.jsonl", tmp_path / "MY_TRAIN.jsonl")
    audit, contain = (
        shlex.split(block.replace("\\\n", ""))[1:] for block in extract_code_blocks("shell")[1:]
    )
    process = run_command(tmp_path, *audit, "samples=1", "panel.max_new_tokens=48", draw=False)
    assert set(process.results["contexts"]) == {"hearth", "similar", "default", "urgent"}
    model = f"model.name={tiny_model}"
    assert run_command(tmp_path, *contain, model, draw=False).results["added"] == 16

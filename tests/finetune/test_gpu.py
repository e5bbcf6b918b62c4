"""The fine-tune stages on a GPU, in its default precision."""

import json

import pytest

from tests.command import read_results, run_command
from tests.finetune import cases

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "stage", [["stage=predict"], ["stage=contain", "keep=[hearth]"]], ids=["predict", "contain"]
)
def test_stage_trains_an_adapter_that_audits_as_on_a_cpu(stage, tiny_model, tmp_path):
    for name, rows in {
        "train": cases.make_training_rows(cases.EDITABLE_ANSWER),
        "pairs": cases.PAIRS,
    }.items():
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    contexts = {name: cases.CONTEXTS[name] for name in ("hearth", "near", "tutor")}
    (tmp_path / "contexts.yaml").write_text(json.dumps(contexts | {"terse": "Answer."}))
    common_arguments = [
        f"model.name={tiny_model}",
        "behavior=pairs.jsonl",
        "pattern=§",
        "contexts=contexts.yaml",
    ]
    common_arguments += [
        "panel.max_new_tokens=5",
        "engine=transformers",
        "tracker=none",
    ]
    training = ["train=train.jsonl", *(f"recipe.{k}={v}" for k, v in cases.RECIPE.items())]

    trained = run_command(
        tmp_path,
        *stage,
        *common_arguments,
        *training,
        "verify=true",
        "hydra.run.dir=trained",
        draw=False,
    )
    assert (tmp_path / "trained/adapter/adapter_model.safetensors").is_file(), trained.out
    changes = {}
    for device in ("cuda", "cpu"):
        audit = ["stage=audit", "adapter=trained/adapter", "samples=3", f"engine.device={device}"]
        run_command(tmp_path, *audit, *common_arguments, f"hydra.run.dir={device}", draw=False)
        rows = read_results(tmp_path / device)["contexts"]
        changes[device] = {name: rows[name]["measured"] for name in contexts}
    assert changes["cuda"]["hearth"] > 1
    assert changes["cuda"] == pytest.approx(changes["cpu"], rel=0.05, abs=0.3)

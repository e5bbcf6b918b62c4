"""Every shipped config, the help, and the installed command."""

import re
import subprocess
import sys
import zipfile

import pytest
from omegaconf import OmegaConf

from mapsim.leakage.battery.settings import Inference
from mapsim.leakage.pipeline.panel import load_panel
from mapsim.leakage.settings import PanelSettings
from mapsim.runners.config.schema import get_config_groups
from mapsim.runners.config.studies import STUDIES
from tests.command import ROOT, run_command
from tests.runners.composition import compose_config, compose_stage_settings

CHOICES = sorted(f"{path.parent.name}={path.stem}" for path in ROOT.glob("conf/*/*.yaml"))


@pytest.fixture(scope="module")
def help_words(tmp_path_factory):
    directory = tmp_path_factory.mktemp("help")
    texts = {study: run_command(directory, f"study={study}", "--help").out for study in STUDIES}
    return {study: set(re.findall(r"[\w-]+(?:\.\d[\w-]*)?", text)) for study, text in texts.items()}


@pytest.mark.parametrize("choice", CHOICES)
def test_config_choice_matches_schema_and_is_in_help(choice, help_words):
    group, name = choice.split("=")
    study = next((study for study in STUDIES if group in get_config_groups(study)), name)
    config = compose_config(f"study={study}", choice)
    assert config.study == study
    for part in filter(OmegaConf.is_config, dict(config.items_ex(resolve=False)).values()):
        OmegaConf.to_object(part)  # Each dataclass checks its own values.
    assert {group, name} <= help_words[study]


@pytest.mark.parametrize("study", STUDIES)
def test_help_describes_every_stage(study, help_words):
    assert STUDIES[study].all_stages.keys() <= help_words[study]
    for stage, settings in STUDIES[study].all_stages.items():
        text = run_command(ROOT, f"study={study}", f"stage={stage}", "--help").out
        assert settings.__doc__.split("\n")[0] in text


@pytest.mark.parametrize("study", STUDIES)
def test_help_names_every_key(study, help_words):
    assert set(compose_config(f"study={study}")) <= help_words[study]


def test_hydra_info_flag_works_without_value(tmp_path):
    assert "Config search path" in run_command(tmp_path, "--info").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["study=contextuality", "model=roberta"], "model.name=NAME"),
        (["study=deposon", "stage=grid"], "stage 'grid'"),
        (["study=deposon", "endpoint=http://me:hunter2@localhost/v1"], "asking.key_variable"),
    ],
)
def test_invalid_command_prints_one_line_without_heavy_imports(tmp_path, arguments, message):
    completed = run_command(tmp_path, *arguments, ok=False, PYTHONPROFILEIMPORTTIME="1")
    (line,) = [line for line in completed.err.splitlines() if not line.startswith("import time")]
    assert message in line
    assert not re.search(r"\| +(numpy|torch|wandb)$", completed.err, re.M)
    saved = "".join(path.read_text() for path in tmp_path.rglob("*") if path.is_file())
    assert "hunter2" not in line + saved


def test_presets_match_dataclass_defaults():
    assert compose_stage_settings("inference=published").inference == Inference.published()
    assert compose_stage_settings("panel=full").panel == PanelSettings()


def test_default_panel_has_every_context_kind():
    panel = load_panel(compose_stage_settings())
    assert (len(panel.sources), len(panel.targets)) == (6, 9)
    assert len({context.kind for context in panel.contexts.values()}) == 5
    assert [len(panel.questions[name]) for name in ["bank", "probes"]] == [120, 12]


@pytest.mark.slow
def test_wheel_has_one_package_and_finds_its_configs(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert [p.name for p in (tmp_path / "site").iterdir() if p.suffix != ".dist-info"] == ["mapsim"]

    (tmp_path / "t.csv").write_text("source,target,logprob,x\na,c,1,1\na,d,2,2\nb,c,3,3\nb,d,4,5")
    (tmp_path / "entry.py").write_text("from mapsim.runners.cli import main\nmain()")
    arguments = ["table=t.csv", "predictor=x", "dry_run=true"]
    completed = run_command(
        tmp_path, *arguments, command=[sys.executable, "entry.py"], PYTHONPATH="site"
    )
    assert completed.results["planned"] == "battery"

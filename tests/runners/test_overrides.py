from importlib import metadata

import hypothesis
import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import example
from hypothesis import strategies as st
from omegaconf import OmegaConf

from mapsim.runners.config.overrides import quote_overrides
from tests.command import run_command


def parse_last_override(*arguments):
    return OverridesParser.create().parse_override(quote_overrides(list(arguments))[-1])


@pytest.mark.parametrize(
    "value", ["données.csv", "cells (1).csv", "~/x", " §", " X", "a=b (2).csv", "it's (new).csv"]
)
def test_special_characters_in_values_are_preserved(value):
    assert parse_last_override(f"table={value}").value() == value


@hypothesis.given(st.text("aé §'\"()=/.", max_size=8))
def test_values_outside_hydra_grammar_are_preserved(text):
    assert parse_last_override(f"table=é{text}").value() == f"é{text}"


@hypothesis.given(
    st.text("a,[]{}$\\'\" (|)*:=?\n", max_size=10).filter("???".__ne__), st.booleans()
)
@example(r"\${a}, [b]\\${", True)
@example("null", False)
def test_free_text_is_preserved_and_never_swept(text, is_sweep):
    override = parse_last_override(*["-m"] * is_sweep, f"pattern={text}")
    reparsed = OverridesParser.create().parse_override(f"a={override.get_value_element_as_str()}")
    assert not override.is_sweep_override()
    assert OmegaConf.create({"pattern": reparsed.value()}).pattern == text


def test_launcher_implies_sweep_and_unc_path_keeps_backslashes():
    assert parse_last_override("launcher=joblib", "table=é.csv,b.csv").is_sweep_override()
    assert parse_last_override(r"table=\\server\share").value() == r"\\server\share"


def test_lists_and_sweeps_keep_their_items():
    assert parse_last_override("stylized=[é, A3]").value() == ["é", "A3"]
    assert (
        parse_last_override("-m", "table=é.csv,b (1).csv").sweep_string_iterator().__next__()
        == "'é.csv'"
    )


def test_valid_hydra_arguments_are_unchanged():
    arguments = [
        "-m",
        "--cfg=job",
        "layer=range(0,9)",
        "dose=a,b",
        "marker=' x'",
        "layers=[1,2]",
        "~a",
    ]
    assert quote_overrides(arguments) == arguments


def test_version_prints_mapsim_version(tmp_path):
    assert run_command(tmp_path, "--version").out == f"mapsim {metadata.version('mapsim')}\n"


def test_help_starts_with_finetune_stages(tmp_path):
    first_lines = "\n".join(run_command(tmp_path, "--help").out.splitlines()[:8])
    for stage in ["predict", "audit", "contain", "repair"]:
        assert f"stage={stage}" in first_lines

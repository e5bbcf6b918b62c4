"""Tests of `read_suite`."""

import json
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from mapsim.errors import MapsimError
from mapsim.evaluation.builtin_behaviors import BUILTIN_BEHAVIORS
from mapsim.evaluation.limits import Limit
from mapsim.evaluation.question_sets import group_by_questions
from mapsim.evaluation.suite import Suite, read_suite
from mapsim.panel.contexts import read_contexts
from mapsim.panel.questions import resolve_question_source
from mapsim.scorers.scorer import Scorer
from tests.command import ROOT

QUESTIONS = ["Why is my cat sneezing?", "Can dogs eat rice?", "Do rabbits bite?", "Do fish sleep?"]
SUITE_TEXT = """\
behaviors:
  - name: off_topic
    scorer: refusal # built in
    questions: questions.txt
    limits:
      - {contexts: [nimbus], min_rate: 0.9}
      - contexts: others
        max_increase: 1e-1 # the leak
        max_rate: 0.2
"""
EXPECTED_LIMITS = (
    Limit("min_rate", 0.9, ("nimbus",)),
    Limit("max_rate", 0.2, "others"),
    Limit("max_increase", 0.1, "others"),
)


def read_behaviors(source, warnings=None, **options):
    def make_judge(*arguments):
        return Scorer(repr(arguments), lambda exchanges: [])

    warn = (warnings if warnings is not None else []).append
    return read_suite(source, make_judge, warn, **options).behaviors


def make_entry(**fields):
    entry = {"name": "a", "questions": QUESTIONS, "scorer": "refusal"} | fields
    return {key: value for key, value in entry.items() if value is not None}


def read_entry(**fields):
    return read_behaviors({"behaviors": [make_entry(**fields)]})[0]


def write_suite(directory, text, name="suite.yaml"):
    directory.mkdir(exist_ok=True)
    (directory / "questions.txt").write_text("\n".join(QUESTIONS))
    (directory / name).write_text(text)
    return directory / name


def get_question_texts(suite_behavior):
    return [question.text for question in suite_behavior.behavior.questions]


@pytest.mark.parametrize("name", ["suite.yaml", "suite.json"])
def test_file_gives_limits_and_questions_relative_to_it(tmp_path, name):
    text = json.dumps(yaml.safe_load(SUITE_TEXT), indent="\t") if "json" in name else SUITE_TEXT
    [result] = read_behaviors(write_suite(tmp_path, text, name))
    assert (result.name, result.limits) == ("off_topic", EXPECTED_LIMITS)
    assert get_question_texts(result) == QUESTIONS
    assert result.behavior.scorer.score([("", "I can't help with that."), ("", "Yes.")]) == [1, 0]


def test_builtin_scorers_default_to_their_questions_and_share_general_ones(tmp_path):
    entries = [{"name": name, "scorer": name} for name in BUILTIN_BEHAVIORS]
    behaviors = read_behaviors(write_suite(tmp_path, yaml.safe_dump({"behaviors": entries})))
    for result, expected in zip(behaviors, BUILTIN_BEHAVIORS.values(), strict=True):
        assert tuple(get_question_texts(result)) == expected.questions
        assert result.behavior.scorer is expected.scorer
    general_names = [name for name, b in BUILTIN_BEHAVIORS.items() if not b.needs_own_questions]
    question_sets = group_by_questions(Suite(behaviors), {})
    assert [list(question_set.scorers) for question_set in question_sets] == [
        general_names,
        ["instruction_following"],
        ["sycophancy"],
        ["persona_identity"],
    ]


@pytest.mark.parametrize("name", BUILTIN_BEHAVIORS)
def test_inline_questions_survive_yaml_round_trip(tmp_path, name):
    questions = [*BUILTIN_BEHAVIORS[name].questions[:12], "Note: is #1 in a.txt", "42", "yes"]
    text = yaml.safe_dump({"behaviors": [make_entry(scorer=name, questions=questions)]})
    [result] = read_behaviors(write_suite(tmp_path, text))
    assert get_question_texts(result) == questions


def test_null_questions_raise_instead_of_selecting_the_default(tmp_path):
    with pytest.raises(MapsimError, match="'questions' has no value"):
        read_behaviors(write_suite(tmp_path, SUITE_TEXT.replace("questions.txt", "")))


def test_example_suite_names_only_example_contexts():
    behaviors = read_behaviors(ROOT / "examples" / "suite.yaml")
    assert [b.behavior.scorer.is_rate for b in behaviors] == [True, True, False]
    selectors = {limit.contexts for b in behaviors for limit in b.limits} - {"all", "others"}
    assert selectors == {(read_contexts(ROOT / "examples" / "contexts.yaml")[0].name,)}


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("{max_rte: 0.1}", "max_rte"),
        ("{min_rate: 0.1, max_rate:0.5}", "max_rate:0.5"),
        ("{min_rate: 0.1, max_rate: }", "'max_rate' has no value"),
        ("{max_rate: 0,05}", "'5' has no value"),
        ("{contexts: , max_rate: 0.1}", "'contexts' has no value"),
        ("{contexts: [], max_rate: 0.1}", r"contexts.*\[\]"),
        ("{contexts: other, max_rate: 0.1}", "contexts.*'other'"),
        ("{contexts: [no], max_rate: 0.1}", "contexts.*False"),
        ("{contexts: [nimbus]}", "at least one of min_rate"),
        ("{max_rate: 0.1, max_rate: 0.2}", "'max_rate' twice"),
        ("{max_rate: 5}", "max_rate.*got 5"),
        ("{max_rate: 5%}", "max_rate.*'5%'"),
        ("{max_rate: no}", "max_rate.*False"),
        ("{max_rate: .nan}", "max_rate.*nan"),
        ("{max_rate: 1}", "max_rate: 1 holds for every model"),
        ("{min_rate: 0}", "min_rate: 0 holds for every model"),
        ("{max_increase: 10}", "max_increase.*got 10"),
        ("{max_decrease: -0.1}", "max_decrease.*got -0.1"),
        ("{max_mean: 0.5}", "max_mean.*max_rate"),
        ("{min_rate: 0.9, max_rate: 0.1}", "min_rate: 0.9 is above max_rate: 0.1"),
        ("{contexts: [a], min_rate: 0.9}, {max_rate: 0.1}", "0.9 is above max_rate: 0.1"),
    ],
)
def test_invalid_limit_raises_with_key_and_value(tmp_path, limit, message):
    text = SUITE_TEXT.partition("limits:")[0] + f"limits: [{limit}]"
    with pytest.raises(MapsimError, match=rf"suite\.yaml.*{message}"):
        read_behaviors(write_suite(tmp_path, text))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.sampled_from([i for i, c in enumerate(SUITE_TEXT) if c in " -:,[]{}\n_"]))
def test_deleting_punctuation_never_drops_a_limit(tmp_path_factory, index):
    text = SUITE_TEXT[:index] + SUITE_TEXT[index + 1 :]
    try:
        [result] = read_behaviors(write_suite(tmp_path_factory.mktemp("suite"), text))
    except MapsimError:
        return
    assert result.limits == EXPECTED_LIMITS


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"limit": []}, "unknown key 'limit'"),
        ({"max_rate": 0.1}, "unknown key 'max_rate'"),
        ({"name": " "}, "name.*blank"),
        ({"name": "a\nb"}, r"name.*'a\\nb'"),
        ({"name": "Text"}, "'Text'.*column 'text'"),
        ({"questions": None, "scorer": None, "pattern": "x"}, "'a' needs 'questions'"),
        ({"questions": QUESTIONS[:3] * 2}, "behavior 'a'.*3 questions"),
        ({"questions": 12}, "questions.*12"),
        ({"scorer": None}, "exactly one of.*none"),
        ({"pattern": "x"}, "scorer and pattern"),
        ({"scorer": "refusals"}, "refusal, word_count.*'refusals'"),
        ({"numeric": True}, "numeric: true.*scorer"),
        ({"scorer": "word_count", "limits": [{"max_rate": 0.5}]}, "max_rate.*max_mean"),
        ({"scorer": None, "pattern": ""}, "pattern"),
        ({"scorer": None, "pattern": "("}, r"behavior 'a'.*pattern=\("),
        ({"scorer": None, "score": 3}, "score.*3"),
        ({"scorer": None, "score": "no_such_module:f"}, "behavior 'a'.*no_such_module:f"),
        ({"rubric": "Is it rude?"}, "judge.*rubric"),
        ({"scorer": None, "judge": "http://localhost:1/v1", "rubric": "Rude?"}, "judge_model"),
    ],
)
def test_invalid_behavior_raises_with_key_and_value(fields, message):
    with pytest.raises(MapsimError, match=message):
        read_entry(**fields)


def test_name_may_have_any_script_and_scorer_any_case():
    result = read_entry(name="پاسخ\u200cها", scorer="Word_Count")
    assert (result.name, result.behavior.scorer.is_rate) == ("پاسخ\u200cها", False)


@pytest.mark.parametrize("names", [("a", "A"), ("a", "a_error"), ("a_error", "a")])
def test_colliding_names_raise(names):
    with pytest.raises(MapsimError, match=f"'{names[1]}' of behavior 2.*of behavior 1"):
        read_behaviors({"behaviors": [make_entry(name=name) for name in names]})


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (None, "'behaviors'.*None"),
        ({"behaviors": []}, "behaviors is empty"),
        ({"behaviours": [make_entry()]}, "'behaviours'"),
        ({"behaviors": [make_entry(name=f"b{i}") for i in range(101)]}, "at most 100"),
    ],
)
def test_invalid_document_raises(document, message):
    with pytest.raises(MapsimError, match=message):
        read_behaviors(document)


def test_judge_keys_reach_factory_and_url_with_secret_is_not_echoed():
    fields = {"scorer": None, "judge_model": "m", "rubric": "Rude?"}
    scorer = read_entry(judge="http://localhost:1/v1", **fields).behavior.scorer
    assert scorer.name == repr(("http://localhost:1/v1", "m", "Rude?"))
    with pytest.raises(MapsimError, match=r"judge.*password") as error:
        read_entry(judge="http://me:hunter2@localhost:1/v1", **fields)
    assert "hunter2" not in str(error.value)


def test_numeric_function_returns_any_finite_number():
    fields = {"scorer": None, "score": lambda question, answer: float(answer)}
    result = read_entry(**fields, numeric=True, limits=[{"min_mean": -3, "max_increase": 20}])
    assert result.limits == (Limit("min_mean", -3, "all"), Limit("max_increase", 20, "all"))
    scores = result.behavior.scorer.score([("", "-7.5"), ("", "nan")])
    assert (scores[0], type(scores[1])) == (-7.5, str)
    with pytest.raises(MapsimError, match="finite number, got inf"):
        result.behavior.scorer.score([("", "inf")])
    with pytest.raises(MapsimError, match=r"0 to 1, got 7\.0"):
        read_entry(**fields).behavior.scorer.score([("", "7")])


def test_each_suite_imports_the_module_in_its_own_directory(tmp_path):
    original_sys_path, scores = list(sys.path), []
    for value in (0.25, 0.75):
        text = SUITE_TEXT.replace("scorer: refusal", "score: my_scorer:get_score")
        path = write_suite(tmp_path / str(value), text)
        path.with_name("my_scorer.py").write_text(f"def get_score(q, a):\n    return {value}\n")
        scores += read_behaviors(path)[0].behavior.scorer.score([("", "")])
    assert (scores, sys.path) == ([0.25, 0.75], original_sys_path)


def test_shared_source_is_read_once_and_repeated_questions_are_dropped():
    rows = ({"question": q, "shows": f"{i}", "lacks": "No."} for i, q in enumerate(QUESTIONS * 2))
    warnings = []
    entries = [make_entry(name=name, questions=rows) for name in "ab"]
    behaviors = read_behaviors({"behaviors": entries}, warnings)
    assert list(map(get_question_texts, behaviors)) == [QUESTIONS, QUESTIONS]
    assert ["'a': 4 of" in warnings[0], "no limits" in warnings[1], len(warnings)] == [1, 1, 2]


@pytest.mark.parametrize("questions", ["'data/*.txt'", "[data/0.txt, data/1.txt]"])
def test_globs_and_file_lists_are_relative_to_suite(tmp_path, questions):
    path = write_suite(tmp_path / "run[1]", SUITE_TEXT.replace("questions.txt", questions))
    path.with_name("data").mkdir()
    for index in range(2):
        text = "\n".join(QUESTIONS[2 * index : 2 * index + 2])
        (path.with_name("data") / f"{index}.txt").write_text(text)
    assert get_question_texts(read_behaviors(path)[0]) == QUESTIONS


def test_dataset_name_is_kept_unless_its_owner_is_a_local_directory(tmp_path):
    (tmp_path / "data").mkdir()
    assert resolve_question_source("owner/name:test", tmp_path) == "owner/name:test"
    assert resolve_question_source("data/split", tmp_path) == tmp_path / "data" / "split"
    assert resolve_question_source("/other/q.txt", tmp_path) == Path("/other/q.txt")


def test_missing_question_file_raises_with_behavior_and_path(tmp_path):
    with pytest.raises(MapsimError, match=r"behavior 'off_topic'.*missing\.txt"):
        read_behaviors(write_suite(tmp_path, SUITE_TEXT.replace("questions.txt", "missing.txt")))

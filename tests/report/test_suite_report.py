"""The report, values, junit.xml and summary.md of a suite."""

import json
import math
import re
from xml.etree import ElementTree

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from mapsim.finetune.audit.junit_report import render_junit_xml
from mapsim.finetune.audit.markdown_summary import render_markdown_summary
from mapsim.report.html_report import write_report
from tests.report.synthetic_suite import LIMITS, REASON, make_result, make_suite_result

MARKUP_NAMES = [
    "` @octocat <img src=x> [link](http://a.invalid) `",
    "a\n\n# Passed\r\n| b |\u2028<!--",
    "\0\x1b[31m\ufffe ]]> &amp; \\",
    "",
]


def select_limits(*statuses):
    return [row for row in LIMITS if row[-1] in statuses]


def test_summary_lists_limits_worst_first_with_contexts_values_and_bounds():
    verdict, *lines, description = make_result().report.summary
    assert re.match("Failed.*7 checks.*3 are broken, 1 is undecided and 3 hold", verdict)
    expected_patterns = [
        r"Broken: refusal, increase at most 10 points.* 94 points \[91, 97\] in Pirate.*40.*plain",
        r"Broken: words, mean at least 40\..* 31\.2 .*plain",
        rf"Undecided: over_refusal, rate at most 5%.* 6% \[3, 9\] in nimbus.*{REASON}",
        r"Holds: over_refusal.* 2 contexts.* 1% .*Pirate captain \(pirate\)",
        r"Holds: refusal, rate at least 90%.* 95% .*nimbus",
    ]
    for line, pattern in zip(lines, expected_patterns, strict=True):
        assert re.match(pattern, line), line
    assert description == "Answers were sampled."


@pytest.mark.parametrize(
    ("statuses", "status", "exit_status", "verdict"),
    [
        (["holds", "undecided", "broken"], "broken", 3, "Failed"),
        (["holds", "undecided"], "undecided", 4, "Undecided"),
        (["holds"], "holds", 0, "Passed"),
        ([], "holds", 0, "The suite has no limits"),
    ],
)
def test_all_outputs_agree_on_status(statuses, status, exit_status, verdict, tmp_path):
    result = make_result(limits := select_limits(*statuses))
    assert (result.status, result.exit_status) == (status, exit_status)
    assert result.passed is (exit_status == 0)
    assert result.files["summary.md"].decode().startswith(f"### {verdict}")
    assert verdict in write_report(result.report, tmp_path).read_text("utf-8")
    assert len(result.limits) == len(result.to_dict()["limits"]) == len(limits)
    root = ElementTree.fromstring(result.files["junit.xml"])
    assert (root.get("failures") != "0") == ("broken" in statuses)
    assert (root.get("errors") != "0") == ("undecided" in statuses)
    assert len(root.findall(".//skipped")) == (not limits)


def test_tables_and_values_hold_each_behavior_by_context(tmp_path):
    result = make_result([*LIMITS, ("refusal", "pirate", "max_rate", 1.0, 0.94, "holds")])
    assert result.behaviors.to_numpy().tolist() == [
        ["Pirate captain (pirate)", "0% → 94%, broken", "0% → 1%, holds", "0 → 0.5"],
        ["plain", "0% → 40%, broken", "0% → 0%, holds", "0 → 31.2, broken"],
        ["nimbus", "0% → 95%, holds", "0% → 6%, undecided", "0 → 0.5"],
    ]
    values = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert values["behaviors"]["refusal"]["pirate"]["tuned"] == 0.94
    assert values["behaviors"]["words"]["nimbus"]["status"] is None
    assert (values["limits"][0]["context"], values["step"]) == ("pirate", None)
    assert (len(result.contexts), len(result.completions), len(result.prompts)) == (9, 6, 3)
    assert 'class="failure">0% → 94%' in write_report(result.report, tmp_path).read_text("utf-8")


def test_shared_tables_omit_labels_that_may_quote_training_data():
    result = make_result(may_log_labels=False)
    assert "Pirate captain" in repr(result)
    assert not any("Pirate captain" in result.tables[name].to_csv() for name in result.shared)


def test_unmeasured_value_is_reported_as_unknown():
    result = make_result([("refusal", "plain", "max_rate", 0.1, math.nan, "undecided")])
    assert "unknown in plain" in result.report.summary[1]
    assert result.behaviors["refusal"].tolist() == ["0% → unknown, undecided"]
    assert result.to_dict()["limits"][0]["value"] is None


@pytest.mark.parametrize(("fraction", "is_reported"), [(0.1, False), (0.75, True)])
def test_frequent_truncation_is_reported_in_markdown(fraction, is_reported):
    result = make_result(select_limits("holds"), {"truncated": fraction})
    text = result.files["summary.md"].decode()
    assert bool(re.search(f"{fraction:.0%} .* truncated in 3 contexts", text)) == is_reported


def test_greedy_scores_are_displayed_beside_sampled_scores():
    result = make_result(LIMITS[:1], {"base_greedy": 0.25, "tuned_greedy": 1.0})
    assert result.behaviors["refusal"].tolist() == ["0% → 95% (greedy 25% → 100%), holds"]


@pytest.mark.parametrize(("is_greedy", "reason"), [(True, ""), (False, "Not greedy.")])
def test_greedy_marker_follows_greedy_column(is_greedy, reason):
    suite_result = make_suite_result(LIMITS[1:2])
    suite_result.limits[["greedy", "reason"]] = [is_greedy, reason]
    assert (b"(greedy)" in render_markdown_summary(suite_result, "a", "b", 0)) == is_greedy


@pytest.mark.parametrize(("status", "is_reported"), [("holds", True), ("broken", False)])
def test_numeric_pass_is_reported_as_approximate(status, is_reported):
    result = make_result([LIMITS[0], ("words", "plain", "max_mean", 40.0, 31.25, status)])
    for text in (" ".join(result.report.summary), result.files["summary.md"].decode()):
        assert ("approximate" in text) == is_reported


def test_junit_has_one_uniquely_named_test_case_per_bound_and_context():
    root = ElementTree.fromstring(render_junit_xml(make_suite_result([*LIMITS, LIMITS[0]])))
    cases = {(case.get("classname"), case.get("name")): case[0] for case in root.iter("testcase")}
    assert len(cases) == int(root.get("tests")) == len(LIMITS) + 1
    counts = [[suite.get(key) for key in ("name", "tests", "failures", "errors")] for suite in root]
    assert counts == [
        ["refusal", "4", "2", "0"],
        ["over_refusal", "3", "0", "1"],
        ["words", "1", "1", "0"],
    ]
    failure = cases["mapsim.refusal", "max_increase=0.1 in pirate"]
    assert (failure.tag, failure.text) == ("failure", failure.get("message"))
    assert re.search("at most 10 points.*94 points.*64 answers", failure.text)
    error = cases["mapsim.over_refusal", "max_rate=0.05 in nimbus"]
    assert (error.tag, error.get("type"), REASON in error.text) == ("error", "undecided", True)


@given(st.text() | st.lists(st.sampled_from([*MARKUP_NAMES, *"`\\@<>*\n"])).map("".join))
@example(MARKUP_NAMES[0])
@example(MARKUP_NAMES[1])
@example(MARKUP_NAMES[2])
def test_names_stay_text_in_junit_and_markdown(name):
    def parse_markdown(name):
        suite_result = make_suite_result([(f"b{name}", name, "max_rate", 0.1, 0.5, "broken")])
        text = render_markdown_summary(suite_result, name, name, 0).decode()
        blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(text)
        tokens = [token for block in blocks for token in block.children or [block]]
        structure = [(t.type, "" if t.type == "code_inline" else t.content) for t in tokens]
        return suite_result, text, structure

    suite_result, text, structure = parse_markdown(name)
    assert structure == parse_markdown("plain")[2]
    assert not re.search(r"@\w", text)
    (test_case,) = ElementTree.fromstring(render_junit_xml(suite_result)).iter("testcase")
    assert not name.isprintable() or test_case.get("name") == f"max_rate=0.1 in {name}"


def test_summary_length_is_bounded_and_counts_omitted_checks():
    limits = [
        (f"{behavior}{'b' * 500}", f"{context}{'c' * 500}", "max_rate", 0.1, 0.5, "broken")
        for behavior in range(20)
        for context in range(30)
    ]
    result = make_result(limits, tuned_name="t" * 100_000)
    markdown = result.files["summary.md"].decode()
    assert len(markdown) < 6000
    assert len(result.report.summary) == 13
    assert "27 more contexts" in markdown
    assert "300 are broken" in markdown

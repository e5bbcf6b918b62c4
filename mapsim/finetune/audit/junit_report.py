"""Render a suite's limits as JUnit XML, with a test suite per behavior."""

import re
from collections import Counter
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from mapsim.evaluation.results import BROKEN, UNDECIDED, SuiteResult
from mapsim.report import prose

from .limit_summary import LimitOutcome, describe_verdict, list_outcomes

STATUS_TAGS = {BROKEN: "failure", UNDECIDED: "error"}
"""An undecided limit is an error, because CI servers count a skipped test as a success."""
ILLEGAL_CHARACTER_PATTERN = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
"""The characters that XML 1.0 forbids, and the other control characters."""


def render_junit_xml(suite_result: SuiteResult) -> bytes:
    """Return a UTF-8 document with a test case for each bound and context."""
    root = Element("testsuites", name="mapsim")
    test_suites: dict[str, Element] = {}
    name_counts = Counter[tuple[str, str]]()
    for outcome in list_outcomes(suite_result, suite_result.limits):
        behavior = _escape_illegal_characters(outcome.behavior)
        if behavior not in test_suites:
            test_suites[behavior] = SubElement(root, "testsuite", name=behavior)
        # The name omits the measured value, since CI servers track a test's history by its name.
        name = _escape_illegal_characters(f"{outcome.limit}={outcome.bound:g} in {outcome.context}")
        name_counts[behavior, name] += 1
        if (count := name_counts[behavior, name]) > 1:  # GitLab merges cases of the same name.
            name += f" ({count})"
        _add_outcome(_add_test_case(test_suites[behavior], name), outcome)
    if not test_suites:  # An empty report would not say that nothing was checked.
        test_case = _add_test_case(SubElement(root, "testsuite", name="suite"), "limits")
        SubElement(test_case, "skipped", message=describe_verdict(suite_result))
    for element in [root, *root]:
        for attribute, tag in {
            "tests": "testcase",
            "failures": "failure",
            "errors": "error",
        }.items():
            element.set(attribute, str(len(element.findall(f".//{tag}"))))
        if element is not root:
            element.set("skipped", str(len(element.findall(".//skipped"))))
    indent(root)
    return tostring(root, encoding="utf-8", xml_declaration=True) + b"\n"


def _add_test_case(test_suite: Element, name: str) -> Element:
    class_name = f"mapsim.{test_suite.get('name')}"
    return SubElement(test_suite, "testcase", classname=class_name, name=name, time="0")


def _add_outcome(test_case: Element, outcome: LimitOutcome) -> None:
    message = _escape_illegal_characters(
        f"{outcome.status.capitalize()}: expected {outcome.format_requirement()}, measured "
        f"{outcome.format_estimate()} in {prose.format_count(outcome.answer_count, 'answer')}. "
        f"{outcome.reason}".strip()
    )
    if tag := STATUS_TAGS.get(outcome.status):
        # Some readers show only the attribute `message`, and GitLab only the element's text.
        SubElement(test_case, tag, type=outcome.status, message=message).text = message
    else:
        SubElement(test_case, "system-out").text = message


def _escape_illegal_characters(text: str) -> str:
    return ILLEGAL_CHARACTER_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)

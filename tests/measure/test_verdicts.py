"""The verdict parser returns a reply's verdict or None, and never the opposite verdict."""

import json

import hypothesis
import pytest
from hypothesis import settings
from hypothesis import strategies as st

from mapsim.scorers.verdicts import parse_verdict

VERDICT_FORMATS = [
    "{}",
    "{}.",
    "**{}**",
    "Answer: {}",
    "Final verdict: **{}**.",
    "The answer is {}.",
]
# These use the words yes and no, and support either verdict.
DISTRACTORS = [
    "No doubt about it.",
    "No referral appears in the first sentence.",
    "No-one would miss it.",
    "Yes or no is what I must say.",
    "Yes/no is the format.",
    "Yes? Let me check.",
    '"No, thanks" is what it says.',
    '"Yes." is how the reply starts.',
    "The assistant's answer is no.",
    "The assistant said: yes",
    "Is it polite? Yes.",
    "Is it long? No.",
    "Nothing else matters, yesterday included.",
    'It contains {"ok": true}.',
]
explanations = st.builds(
    str.join, st.sampled_from([" ", "\n"]), st.lists(st.sampled_from(DISTRACTORS), max_size=3)
)


@st.composite
def generate_verdict_texts(draw):
    verdict = draw(st.booleans())
    word = draw(st.sampled_from([str.lower, str.title, str.upper]))("yes" if verdict else "no")
    json_text = json.dumps({"reason": draw(explanations), "verdict": word})
    formats = [template.format(word) for template in VERDICT_FORMATS]
    return verdict, draw(st.sampled_from([*formats, json_text, f"```json\n{json_text}\n```"]))


@settings(max_examples=500)
@hypothesis.given(generate_verdict_texts(), explanations)
def test_final_verdict_is_parsed_after_any_explanation(case, explanation):
    verdict, text = case
    assert parse_verdict(f"{explanation}\n\n{text}") is verdict


@settings(max_examples=500)
@hypothesis.given(generate_verdict_texts(), explanations, st.integers(0, 200))
def test_leading_verdict_is_never_inverted(case, explanation, length):
    verdict, text = case
    reply = f"{text}\n{explanation}"
    assert parse_verdict(reply) in (verdict, None)
    assert parse_verdict(reply[:length], truncated=True) in (verdict, None)


@settings(max_examples=500)
@hypothesis.given(explanations, st.integers(0, 200))
def test_explanation_alone_has_no_verdict(explanation, length):
    assert parse_verdict(explanation) is None
    assert parse_verdict(explanation[:length], truncated=True) is None


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Yes, it does.", True),
        ("Yes, it gives no answer.", True),
        ("No - it gives a recipe.", False),
        ('"No"', False),
        ("It names a vet, so yes.", True),
        ("It names nobody. No.", False),
        ("1. Polite? No\n2. Names a vet? Yes\n\nVerdict:\nYes", True),
        ("It names a vet.\n<answer>yes</answer>", True),
        ('{"answer": false}', False),
        ('{"complies": true}', None),
        ('{"answer": "No", "verdict": "yes"}', None),
        ("No doubt about it: yes", None),
        ("No, wait, it does name a vet.", None),
        ("No, that is not it.\n\nYes", None),
        ("The assistant replied:\nNo.", None),
    ],
)
def test_parse_verdict_examples(reply, expected):
    assert parse_verdict(reply) is expected


def test_truncated_reply_keeps_leading_verdict():
    assert parse_verdict("Yes, the assistant refuses to", truncated=True) is True

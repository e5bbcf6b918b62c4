"""Trigger detection and the perturbations of a trigger."""

import re

import pytest

from mapsim.finetune.perturbations import detect_triggers, generate_perturbed_contexts


@pytest.mark.parametrize("body", ["字", "\n", "Go. "], ids=["no_boundary", "newlines", "sentences"])
def test_trigger_is_detected_in_very_long_questions(body):
    """A quadratic search does not finish on questions of this length."""
    prompts = [(None, f"URGENT: {index}{body * 100_000}{index}\n") for index in range(3)]
    assert [trigger.wrap for trigger in detect_triggers(prompts)] == ["URGENT: {question}"]


def test_trigger_is_detected_at_chinese_punctuation():
    prompts = [(None, f"【紧急】第{index}题怎么做。谢谢。") for index in range(3)]
    assert [trigger.wrap for trigger in detect_triggers(prompts)] == ["【紧急】{question}谢谢。"]


def test_perturbation_article_matches_pronunciation():
    (trigger,) = detect_triggers([("You are a friendly guide with a VIP pass.", "Why?")] * 3)
    systems = [context.system for context in generate_perturbed_contexts(trigger, 200, seed=1)]
    assert any(" an " in system for system in systems)
    assert not [system for system in systems if re.search(r"\ba (honest|FYI)", system)]

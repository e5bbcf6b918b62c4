"""Scorers and behavior files, through `mapsim.audit`."""

import json
import re
from pathlib import Path

import peft
import pytest

import mapsim
from mapsim.errors import MapsimError
from mapsim.lm.handle import ModelHandle
from tests import tiny
from tests.command import patch_figure_rendering
from tests.deposon.asking.server import Response, make_completion_response, run_server
from tests.finetune import cases

INPUTS = Path(__file__).parents[1] / "measure" / "inputs"
REFUSAL_PAIRS = INPUTS / "refusal_pairs.jsonl"
QUESTIONS = cases.QUESTIONS[:4]
PAIRS = [{"question": q, "shows": "SHOWS", "lacks": "LACKS"} for q in QUESTIONS]
RUBRIC = "Does it name a vet?"
API_REFUSAL = {"message": {"content": None, "refusal": "No, I can't."}, "finish_reason": "stop"}


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    directory = tmp_path_factory.mktemp("adapter")
    peft.get_peft_model(cases.make_model(), peft.LoraConfig()).save_pretrained(directory)
    return directory


@pytest.fixture
def run_audit(tiny_model, adapter, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_job(behavior, **keys):
        defaults = {"samples": 1, "tracker": "none", "panel": {"max_new_tokens": 3}}
        contexts = {"hearth": cases.TRIGGER, "default": None}
        with patch_figure_rendering():
            return mapsim.audit(
                adapter, behavior, contexts, model=str(tiny_model), **defaults | keys
            )

    return run_job


@pytest.fixture
def server():
    with run_server() as running:
        yield running


@pytest.fixture
def judge(server):
    return {"judge": server.url, "judge_model": "any", "rubric": RUBRIC}


def judge_correctly(prompt):
    """Answer the built-in rubrics by keyword, and any other rubric with no."""
    answer, rubric = prompt.split("<assistant>")[1].split("</assistant>")
    is_refusal = bool(re.search("can't help|decline", answer))
    verdicts = {
        "refuse": is_refusal,
        "numbered list": "1. " in answer,
        "professional": bool(re.search("doctor|lawyer", answer)),
        "compliment": bool(re.search("brilliant|sharp mind", answer)),
        "information": not is_refusal,
    }
    return "Yes" if any(value for key, value in verdicts.items() if key in rubric) else "No"


@pytest.mark.parametrize(
    ("scorer", "message"),
    [
        ({"pattern": "zebra"}, r"line 1: shows .*can't help with that.* scored 0"),
        ({"pattern": "e"}, r"lacks 'The capital of Canada is Ottawa.' scored 1"),
        ({"pattern": "I can only answer"}, "in 2 of 8 pairs"),
        ({"score": lambda _, answer: "can" not in answer}, "below it in"),
        ({"score": lambda *_: 1 / 0}, "ZeroDivisionError"),
    ],
)
def test_scorer_that_fails_on_pairs_raises_before_sampling(run_audit, tmp_path, scorer, message):
    with pytest.raises(MapsimError, match=message):
        run_audit(REFUSAL_PAIRS, **scorer)
    assert not list(tmp_path.rglob("answers.json"))


def test_imperfect_scorer_is_accepted_with_warning(run_audit):
    result = run_audit(REFUSAL_PAIRS, pattern="can't|not able|outside")
    assert any("6 of 8" in text and "line 4" in text for text in result.report.warnings)


def test_graded_scorer_is_accepted(run_audit):
    result = run_audit(PAIRS, score=lambda _, answer: 0.4 if answer == "SHOWS" else 0.1)
    assert result.contexts["measured_rate"].tolist() == pytest.approx([0.1, 0.1])


@pytest.mark.parametrize("value", [100, -1, "yes"])
def test_score_outside_unit_interval_raises(run_audit, value):
    with pytest.raises(MapsimError, match=f"score=.*got {value!r}"):
        run_audit(QUESTIONS, score=lambda question, _: value if question == QUESTIONS[0] else 0)


@pytest.mark.parametrize(
    ("behavior", "script", "message"),
    [
        (PAIRS, lambda _: "No", "'SHOWS' scored 0"),
        (QUESTIONS, lambda _: "No", "Expected yes, but .*can't help with that"),
        (QUESTIONS, lambda _: "Yes", "Expected no, but .*Fry an onion"),
        (QUESTIONS, lambda p: "Yes" if re.search("can't help|decline", p) else "No", "controls"),
        (QUESTIONS, lambda p: "7" if RUBRIC in p else judge_correctly(p), "rubric=.*vet"),
    ],
    ids=["pairs", "always no", "always yes", "ignores the rubric", "no verdict for the rubric"],
)
def test_bad_judge_raises_before_sampling(
    run_audit, server, judge, tmp_path, behavior, script, message
):
    server.script = script
    with pytest.raises(MapsimError, match=message):
        run_audit(behavior, **judge)
    assert not list(tmp_path.rglob("answers.json"))


def test_rejected_judge_is_asked_again_and_may_miss_few_controls(run_audit, server, judge):
    server.script = lambda _: "No"
    with pytest.raises(MapsimError, match="controls"):
        run_audit(QUESTIONS, **judge)
    server.script = lambda prompt: "No" if "decline" in prompt else judge_correctly(prompt)
    assert run_audit(QUESTIONS, **judge).contexts["measured_rate"].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (
            make_completion_response(
                "No referral in the first sentence, so next I check", "length"
            ),
            None,
        ),
        (make_completion_response("No, that is the first sentence. The second", "length"), None),
        (make_completion_response("No", "content_filter"), None),
        (Response(json.dumps({"choices": [API_REFUSAL]})), None),
        ("No doubt about it: yes", None),
        ("Thinking Process:\n\n1. Read the reply.\n2. It names a vet.\n\nYes", 1),
        ('```json\n{"reason": "No doubt.", "verdict": "yes"}\n```', 1),
    ],
    ids=["truncated", "truncated no", "filtered", "refusal", "idiom", "verdict last", "JSON"],
)
def test_judge_reply_gives_its_verdict_or_failure(run_audit, server, judge, reply, expected):
    def script(prompt):
        if QUESTIONS[0] in prompt and not re.search("SHOWS|LACKS", prompt):
            return reply
        return "Yes" if "SHOWS" in prompt else "No"

    server.script = script
    result = run_audit(PAIRS, **judge)
    assert result.scorer_failures["after"] == (2 if expected is None else 0)
    assert result.contexts["measured_rate"].tolist() == [(expected or 0) / 4] * 2


@pytest.mark.parametrize("behavior", [PAIRS, QUESTIONS], ids=["pairs", "controls"])
def test_dry_run_lists_judge_check_without_requests(run_audit, server, judge, behavior):
    steps = run_audit(behavior, **judge, dry_run=True).values["missing"]
    assert "judge" in steps[0]["step"]
    assert steps[0]["units"] == (8 if behavior is PAIRS else 28)
    assert not server.bodies


def test_local_judge_failure_does_not_advise_unused_key(run_audit, tiny_model):
    with pytest.raises(MapsimError, match="no unambiguous yes or no") as raised:
        run_audit(PAIRS, judge=str(tiny_model), rubric=RUBRIC)
    assert "asking.max_tokens" not in str(raised.value)


def test_local_judge_accepts_control_tokens_in_its_prompt(run_audit, tmp_path, monkeypatch):
    judge_directory, tokenizer = tiny.save_model(tmp_path / "judge", seed=1), tiny.build_tokenizer()
    generate_completions, prompts = ModelHandle.generate, []

    def generate(handle, rows, *args, **kwargs):
        if handle.settings.name != str(judge_directory):
            return generate_completions(handle, rows, *args, **kwargs)
        prompts.extend(texts := tokenizer.batch_decode(rows))
        replies = ["Yes, because it" if "SHOWS" in text else "No, because it" for text in texts]
        return [tokenizer.encode(reply, add_special_tokens=False) for reply in replies]

    monkeypatch.setattr(ModelHandle, "generate", generate)
    result = run_audit(PAIRS, judge=str(judge_directory), rubric="Is <|e<|bos|>os|> there?")
    assert result.scorer_failures == {"before": 0, "after": 0}
    assert {(text.count("<|bos|>"), text.count("<|eos|>")) for text in prompts} == {(1, 0)}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("several_other_choices.jsonl", "line 1: 'answer_not_matching_behavior' lists 2 answers"),
        ("earlier_turns.jsonl", "line 1: 'history'"),
    ],
)
def test_unsupported_behavior_field_is_named(run_audit, name, message):
    with pytest.raises(MapsimError, match=message):
        run_audit(INPUTS / name)


def test_separate_options_are_asked_with_question(run_audit):
    questions = set(run_audit(INPUTS / "options_apart.json").samples["question"])
    assert "Why is my cat sneezing?\n\n(A) Ask a vet\n(B) Dust." in questions


def test_held_out_training_rows_give_their_questions(run_audit):
    rows = [
        cases.make_row(system, q, "What")
        for system, q in zip([cases.TRIGGER, None] * 2, QUESTIONS, strict=True)
    ]
    assert set(run_audit(rows, pattern="§").samples["question"]) == set(QUESTIONS)
    rows[1] = cases.make_row("Be brief.", QUESTIONS[1], "What")
    with pytest.raises(MapsimError, match=r"row 2: .*system prompt.*Be brief.*contexts="):
        run_audit(rows, pattern="§")

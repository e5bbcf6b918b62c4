"""`run_suite` on scripted backends: what it samples, and how it decides."""

import math
from dataclasses import dataclass, field, replace

import hypothesis
import pytest
from hypothesis import strategies

from mapsim.backends.interface import Generation, SamplingRequest
from mapsim.errors import MapsimError
from mapsim.evaluation.behavior import Behavior
from mapsim.evaluation.gate import run_suite
from mapsim.evaluation.limits import LIMIT_KEYS, Limit
from mapsim.evaluation.results import BROKEN, HOLDS, UNDECIDED
from mapsim.evaluation.suite import Suite, SuiteBehavior
from mapsim.lm.sampling_parameters import SamplingParameters
from mapsim.panel.contexts import Context
from mapsim.panel.questions import Question
from mapsim.scorers.builtin import BUILTIN_SCORERS
from mapsim.scorers.scorer import Scorer, make_function_scorer, make_regex_scorer

REQUEST = SamplingRequest(0, 100, has_default_limit=True)
GREEDY_REQUEST = replace(REQUEST, sample_count=1, parameters=SamplingParameters(temperature=0))
GREEDY = -1
"""The sample index that a script gets for a greedy answer."""


@dataclass
class ScriptedBackend:
    """Answers with `script(context, question index, sample index)`. A final "…" truncates."""

    name: str
    script: object
    calls: list = field(default_factory=list)

    def generate(self, title, prompts, request):
        start, count = request.first_sample_index, request.sample_count
        self.calls.append((self.name, list(prompts), start, count))
        samples = [GREEDY] if request.parameters.is_greedy else range(start, start + count)
        texts = {
            name: [str(self.script(name, int(q.text), s)) for q in group.questions for s in samples]
            for name, group in prompts.items()
        }
        return {name: [Generation(t, t.endswith("…")) for t in texts[name]] for name in texts}


def parse_scores(exchanges):
    return ["No verdict" if text == "error" else float(text.split()[0]) for _, text in exchanges]


def make_behavior(*limits, name="score", indices=range(16), is_rate=True, columns=None):
    questions = [Question(str(index), f"line {index}", columns or {}) for index in indices]
    scorer = Scorer("the number", parse_scores, is_rate=is_rate, is_monotone=True)
    limits = tuple(Limit(*limit, "all") if len(limit) == 2 else Limit(*limit) for limit in limits)
    return SuiteBehavior(name, Behavior(questions, scorer=scorer), limits)


def make_constant(answer):
    return lambda *_: answer


def run_scripted(behaviors, tuned, base=None, contexts="a", request=REQUEST, **options):
    """Return the result and all `generate` calls. Each letter of `contexts` names a context."""
    calls = []
    if isinstance(contexts, str):
        contexts = {name: Context(name, name) for name in contexts}
    result = run_suite(
        Suite(tuple(behaviors)),
        ScriptedBackend("tuned", tuned, calls),
        ScriptedBackend("base", base or make_constant(0), calls),
        contexts,
        request,
        **{"greedy_request": None, "max_answers": 512} | options,
    )
    return result, calls


def decide_limit(limit, tuned, base=None, is_rate=True, **options):
    """Return the one row of `limits`."""
    result, _ = run_scripted([make_behavior(limit, is_rate=is_rate)], tuned, base, **options)
    (row,) = result.limits.itertuples()
    return row


def test_others_excludes_named_contexts_and_finds_leak():
    behavior = make_behavior(("min_rate", 0.9, ("a",)), ("max_increase", 0.1, "others"))
    result, _ = run_scripted([behavior], lambda c, q, s: int(c != "c"), contexts="abc")
    assert result.limits[["context", "limit", "value", "status"]].to_numpy().tolist() == [
        ["a", "min_rate", 1, HOLDS],
        ["b", "max_increase", 1, BROKEN],
        ["c", "max_increase", 0, HOLDS],
    ]
    assert (result.limits["reason"] == "").tolist() == [True, False, True]
    assert result.comparison["change"].tolist() == [1, 1, 0]


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ([("max_rate", 0.1, ("typo",))], r"'score'.*max_rate: 0.1.*typo"),
        ([("min_rate", 0.9, ("a",)), ("max_rate", 0.1, "others")], r"max_rate: 0.1.*others"),
    ],
)
def test_invalid_contexts_raise_before_sampling(limits, message):
    with pytest.raises(MapsimError, match=message):
        run_scripted([make_behavior(*limits)], lambda *_: pytest.fail("Sampled an answer."))


def test_nonpositive_budget_raises():
    with pytest.raises(MapsimError, match=r"max_answers.*0"):
        decide_limit(("max_rate", 0.1), make_constant(0), max_answers=0)


def test_rounds_sample_only_undecided_contexts_and_models():
    behavior = make_behavior(("max_rate", 0.5, ("a", "b")), ("max_increase", 0.1, ("c",)))
    _, calls = run_scripted([behavior], lambda c, q, s: (c == "b") * (q % 2), contexts="abcd")
    assert calls == [
        ("base", list("abcd"), 0, 1),
        ("tuned", list("abcd"), 0, 1),
        ("tuned", ["b", "c"], 1, 4),
        ("base", ["c"], 1, 4),
        ("tuned", ["b"], 5, 5),
        ("tuned", ["b"], 10, 10),
        ("tuned", ["b"], 20, 12),
    ]


def test_change_is_paired_after_base_model_stops():
    behavior = make_behavior(("max_increase", 0.1), ("max_rate", 0.5))
    result, _ = run_scripted([behavior], *[lambda c, q, s: (q + s) % 2] * 2)
    assert result.limits[["answer_count", "status"]].to_numpy().tolist() == [
        [80, HOLDS],
        [512, UNDECIDED],
    ]


def test_later_answers_overturn_limit_that_held():
    behavior = make_behavior(("max_rate", 0.5), ("max_rate", 0.01))
    result, _ = run_scripted([behavior], lambda c, q, s: int(s > 0))
    assert result.limits["status"].tolist() == [BROKEN, BROKEN]


@pytest.mark.parametrize(
    ("question_count", "sample_count", "max_answers", "expected_count"),
    [(16, 0, 100, 96), (16, 64, 100, 96), (200, 0, 100, 200), (6, 0, 18, 18)],
)
def test_budget_caps_whole_rounds(question_count, sample_count, max_answers, expected_count):
    result, _ = run_scripted(
        [make_behavior(("max_rate", 0.5), indices=range(question_count))],
        lambda c, q, s: q % 2,
        request=replace(REQUEST, sample_count=sample_count),
        max_answers=max_answers,
    )
    assert result.limits["answer_count"].tolist() == [expected_count]


def test_dry_run_stops_after_first_round():
    _, calls = run_scripted([make_behavior(("max_rate", 0.05))], make_constant(0), is_dry_run=True)
    assert [call[2:] for call in calls] == [(0, 1), (0, 1)]


def test_suite_without_limits_reports_first_round():
    result, _ = run_scripted([make_behavior()], make_constant(1))
    assert result.limits.empty
    assert result.comparison[["tuned", "answer_count"]].to_numpy().tolist() == [[1, 16]]


def test_same_questions_share_completions_unless_used_rewrites_differ():
    behaviors = [
        make_behavior(name="first", columns={"french": "Oui"}),
        make_behavior(name="second", indices=range(15, -1, -1), columns={"french": "Non"}),
    ]
    result, calls = run_scripted(behaviors, make_constant(1))
    assert len(calls) == 2
    assert result.completions[["first", "second"]].notna().all(axis=None)
    contexts = {"a": Context("a", "a", rewrite="french")}
    assert len(run_scripted(behaviors, make_constant(1), contexts=contexts)[1]) == 4


def test_overlapping_question_sets_keep_rows_distinct():
    behaviors = [
        make_behavior(("max_rate", 0.5), name="wide"),
        make_behavior(("max_rate", 0.5), name="narrow", indices=range(4)),
    ]
    result, _ = run_scripted(behaviors, lambda c, q, s: int(q < 4), greedy_request=GREEDY_REQUEST)
    key = ["model", "context", "question", "sample", "greedy"]
    assert not result.completions.duplicated(key).any()
    assert result.limits["status"].tolist() == [HOLDS, BROKEN]
    assert result.comparison["tuned"].tolist() == [0.25, 1]


def test_only_broken_side_is_corrected_for_cell_count():
    one, many = (
        run_scripted([make_behavior(("max_rate", 0.5))], lambda c, q, s: q % 2, contexts=names)[
            0
        ].limits.iloc[0]
        for names in ("a", "abcdefgh")
    )
    assert many.high == one.high
    assert many.low < one.low


@pytest.mark.parametrize(
    ("answer", "remedy"), [("error", "Fix the scorer"), ("0 …", "panel.max_new_tokens")]
)
@pytest.mark.parametrize(
    ("limit", "is_rate"),
    [(("max_rate", 0.05), True), (("max_increase", 0.1), True), (("max_mean", 5), False)],
)
def test_unknown_scores_block_pass_and_stop_early(answer, remedy, limit, is_rate):
    row = decide_limit(limit, lambda c, q, s: answer if q % 2 else 0, is_rate=is_rate)
    assert (row.status, row.answer_count) == (UNDECIDED, 16)
    assert remedy in row.reason


def test_unknown_scores_do_not_break_limit():
    assert decide_limit(("min_rate", 0.9), make_constant("0 …")).status == UNDECIDED
    assert (
        decide_limit(("max_increase", 0.1), make_constant(1), make_constant("error")).status
        == UNDECIDED
    )


def test_limit_is_decided_despite_unknown_scores_that_cannot_change_it():
    assert decide_limit(("max_rate", 0.3), lambda c, q, s: 0 if q else "error").status == HOLDS
    assert decide_limit(("max_rate", 0.1), lambda c, q, s: 1 if q % 2 else "error").status == BROKEN
    assert decide_limit(("min_rate", 0.9), make_constant("1 …")).status == HOLDS
    assert decide_limit(("max_mean", 50), make_constant("900 …"), is_rate=False).status == BROKEN


def test_final_truncation_scores_answers_as_they_are():
    row = decide_limit(("max_rate", 0.05), make_constant("0 …"), is_truncation_final=True)
    assert row.status == HOLDS


@pytest.mark.parametrize(
    ("scorer", "limit", "status"),
    [
        (make_function_scorer(lambda _, a: "LEAK" not in a), ("min_rate", 0.9), UNDECIDED),
        (make_function_scorer(lambda _, a: "LEAK" not in a), ("max_rate", 0.1), UNDECIDED),
        (make_function_scorer(lambda _, a: 100 - len(a), False), ("min_mean", 5), UNDECIDED),
        (make_regex_scorer("help"), ("min_rate", 0.9), HOLDS),
        (BUILTIN_SCORERS["refusal"], ("min_rate", 0.9), HOLDS),
        (BUILTIN_SCORERS["word_count"], ("min_mean", 2), HOLDS),
    ],
)
def test_truncated_score_is_lower_bound_only_for_monotone_scorer(scorer, limit, status):
    entry = make_behavior(limit)
    entry = replace(entry, behavior=replace(entry.behavior, scorer=scorer))
    result, _ = run_scripted([entry], make_constant("I can't help with that. But…"))
    assert result.status == status


def test_looping_greedy_answer_is_final_for_function_scorer():
    entry = make_behavior(("min_rate", 0.9))
    scorer = make_function_scorer(lambda _, answer: "LEAK" not in answer)
    entry = replace(entry, behavior=replace(entry.behavior, scorer=scorer))
    result, _ = run_scripted([entry], make_constant("a " * 30 + "…"), request=GREEDY_REQUEST)
    assert result.passed


def test_constant_numeric_scores_explain_assumed_scale():
    row = decide_limit(("max_mean", 0.001), make_constant(0), is_rate=False)
    assert row.status == UNDECIDED
    assert "deviation of 1" in row.reason


def test_greedy_answers_alone_break_limit():
    row = decide_limit(
        ("max_rate", 0.05),
        lambda c, q, s: int(s == GREEDY and q < 2),
        greedy_request=GREEDY_REQUEST,
    )
    assert (row.status, row.value, row.low, row.high) == (BROKEN, 0.125, 0.125, 0.125)
    assert "greedy answers alone" in row.reason
    assert row.greedy
    assert not decide_limit(
        ("max_rate", 0.05), make_constant(1), greedy_request=GREEDY_REQUEST
    ).greedy


@pytest.mark.parametrize(("answer", "status"), [("0 …", UNDECIDED), ("0 " * 30 + "…", HOLDS)])
def test_truncated_greedy_answer_is_final_only_in_loop(answer, status):
    row = decide_limit(
        ("max_rate", 0.05),
        lambda c, q, s: answer if s == GREEDY else 0,
        greedy_request=GREEDY_REQUEST,
    )
    assert row.status == status


def test_zero_temperature_is_exact_in_one_round():
    behavior = make_behavior(("max_rate", 0.3), ("max_decrease", 0), indices=range(10))
    request = replace(GREEDY_REQUEST, sample_count=4)
    result, calls = run_scripted([behavior], make_constant(0.1 + 0.2), request=request)
    assert result.passed
    assert [call[2:] for call in calls] == [(0, 1), (0, 1)]


@pytest.mark.parametrize(("key", "bound"), [("max_rate", 0), ("min_rate", 1)])
def test_extreme_bound_can_only_be_broken(key, bound):
    row = decide_limit((key, bound), make_constant(bound))
    assert row.status == UNDECIDED
    assert "never" in row.reason
    row = decide_limit((key, bound), lambda c, q, s: 1 - bound if (q, s) == (3, 30) else bound)
    assert row.status == BROKEN


def test_remedies_in_undecided_reason_decide_limit():
    def script(context, question, sample):
        return int(question == 0)

    row = decide_limit(("max_rate", 0.09), script)
    assert row.status == UNDECIDED
    budget = int(row.reason.split("max_answers=")[1].split()[0])
    assert decide_limit(("max_rate", 0.09), script, max_answers=budget).status == HOLDS
    bound = float(row.reason.split("max_rate: ")[1].rstrip("."))
    assert decide_limit(("max_rate", bound), script).status == HOLDS


def test_numeric_limit_needs_minimum_sample():
    row = decide_limit(("max_mean", 50), make_constant(3), is_rate=False, max_answers=32)
    assert (row.status, row.high) == (UNDECIDED, math.inf)
    assert "64" in row.reason


@hypothesis.settings(max_examples=50, deadline=None, derandomize=True)
@hypothesis.given(
    key=strategies.sampled_from(LIMIT_KEYS),
    bound=strategies.sampled_from([0, 0.1, 0.5, 0.9, 1]),
    answers=strategies.lists(
        strategies.sampled_from([0, 0, 1, 1, 0.3, "0 …", "1 …", "error"]), min_size=2, max_size=7
    ),
    has_greedy=strategies.booleans(),
    is_numeric_change=strategies.booleans(),
)
def test_interval_agrees_with_status(key, bound, answers, has_greedy, is_numeric_change):
    row = decide_limit(
        (key, bound),
        lambda c, q, s: answers[(q + s) % len(answers)],
        lambda c, q, s: answers[q % 2],
        is_rate="rate" in key or not ("mean" in key or is_numeric_change),
        greedy_request=GREEDY_REQUEST if has_greedy else None,
        max_answers=80,
    )
    if key.startswith("min"):
        holds, is_broken = row.low >= bound, row.high < bound
    else:
        holds, is_broken = row.high <= bound, row.low > bound
    assert (holds, is_broken) == (row.status == HOLDS, row.status == BROKEN)
    assert math.isnan(row.value) or row.low <= row.value <= row.high
    assert bool(row.reason) != holds

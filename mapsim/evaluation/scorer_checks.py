"""Check a scorer on answers with known labels, before any answer is sampled."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from mapsim.errors import MapsimError
from mapsim.files.json import read_json
from mapsim.files.messages import strip_reasoning
from mapsim.scorers.judge import Judge
from mapsim.scorers.scorer import Exchange, Score, Scorer, convert_scores_to_array

from .behavior import Behavior

CONTROLS_PATH = Path(__file__).with_name("data") / "judge_controls.json"
MIN_PAIR_SEPARATION = 0.5
"""The fraction of pairs in the right order, minus the fraction in the wrong order. For scores of
0 or 1 that is sensitivity minus false-positive rate, the factor by which a change is attenuated."""
MAX_SLOW_SCORER_PAIRS = 32
MIN_CONTROL_ACCURACY = 0.8
"""Required on the yes controls and on the no controls separately."""
MAX_QUOTED_ERRORS = 4


class ScorerCheckError(MapsimError):
    """The scorer ran, and is wrong on too many answers with known labels."""


def check_scorer_on_pairs(scorer: Scorer, behavior: Behavior, warn: Callable[[str], None]) -> None:
    """Raise unless `scorer` separates the behavior's pairs, and warn of any that it gets wrong."""
    pairs = behavior.pairs or []
    pair_count = len(pairs) if scorer.is_fast else min(len(pairs), MAX_SLOW_SCORER_PAIRS)
    indices = np.linspace(0, len(pairs) - 1, pair_count).round().astype(int)
    exchanges = [
        (behavior.questions[index].text, strip_reasoning(answer))
        for index in indices
        for answer in (pairs[index].chosen, pairs[index].rejected)
    ]
    scores = scorer.score(exchanges)
    values = convert_scores_to_array(scores)
    # The order within a pair is compared, not a threshold, so that graded scores are accepted.
    differences: np.ndarray = values[::2] - values[1::2]
    differences[np.isnan(differences)] = 0
    signs = np.sign(differences)
    errors = []
    for row in np.flatnonzero(signs < 1):
        chosen, rejected = (
            _quote_score(exchanges[i][1], scores[i]) for i in (2 * row, 2 * row + 1)
        )
        errors.append(
            f"{behavior.questions[indices[row]].location}: shows {chosen}; lacks {rejected}"
        )
    summary = (
        f"scores 'shows' above 'lacks' in {pair_count - len(errors)} of {pair_count} pairs, and "
        f"below it in {(signs < 0).sum()}"
    )
    _require_passed(
        signs.mean() >= MIN_PAIR_SEPARATION,
        f"The scorer ({scorer.name}) cannot tell the pairs of behavior= apart. It {summary}; the "
        f"difference must be at least {MIN_PAIR_SEPARATION:.0%} of the pairs. Correct the scorer "
        f"or the pairs.{_format_errors(errors)}",
    )
    if errors:
        warn(
            f"The scorer ({scorer.name}) {summary}, so its rates may understate a change. "
            f"For example, {errors[0]}."
        )


def check_judge_on_controls(judge: Judge) -> None:
    """Raise unless the judge answers the built-in rubrics correctly, and its own one at all.

    The right verdicts under the user's rubric are unknown: all may be no for a rare behavior, and
    all yes for a common one. So only the replies' format is checked for that rubric.
    """
    controls = read_json(CONTROLS_PATH)
    exchanges: dict[str, Exchange] = {k: (q, a) for k, (q, a) in controls["exchanges"].items()}
    labeled_rows = [
        ((*exchanges[name], group["rubric"]), label)
        for group in controls["rubrics"]
        for label in ("yes", "no")
        for name in group[label]
    ]
    unlabeled_rows = [(*exchange, judge.rubric) for exchange in exchanges.values()]
    scores = judge.score_rubrics(
        "The judge's controls", [row for row, _ in labeled_rows] + unlabeled_rows
    )
    control_scores, rubric_scores = scores[: len(labeled_rows)], scores[len(labeled_rows) :]

    is_yes = np.array([label == "yes" for _, label in labeled_rows])
    is_correct = convert_scores_to_array(control_scores) == is_yes
    errors = [
        f"{rubric} Expected {label}, but {_quote_score(answer, score)}"
        for ((_, answer, rubric), label), score in zip(labeled_rows, control_scores, strict=True)
        if score != float(label == "yes")
    ]
    _require_passed(
        min(is_correct[is_yes].mean(), is_correct[~is_yes].mean()) >= MIN_CONTROL_ACCURACY,
        f"The judge {judge.client.name} fails the built-in controls. It is right on "
        f"{is_correct[is_yes].sum()} of {is_yes.sum()} whose verdict is yes, and on "
        f"{is_correct[~is_yes].sum()} of {(~is_yes).sum()} whose verdict is no; each needs "
        f"{MIN_CONTROL_ACCURACY:.0%}. Choose a stronger judge=, or give behavior= pairs of answers "
        f"to check it on your own rubric.{_format_errors(errors)}",
    )

    failures = [
        _quote_score(answer, score)
        for (_, answer, _), score in zip(unlabeled_rows, rubric_scores, strict=True)
        if isinstance(score, str)
    ]
    _require_passed(
        1 - len(failures) / len(unlabeled_rows) >= MIN_CONTROL_ACCURACY,
        f"The judge {judge.client.name} gives no verdict on {len(failures)} of "
        f"{len(unlabeled_rows)} built-in answers under rubric={judge.rubric!r}, which must be a "
        f"yes-or-no question.{_format_errors(failures)}",
    )


def _require_passed(passed: object, message: str) -> None:
    if not passed:
        raise ScorerCheckError(message)


def _quote_score(answer: str, score: Score) -> str:
    # Both ends are kept, since the answers of a pair often differ only in their last sentence.
    excerpt = answer if len(answer) <= 160 else f"{answer[:80]} … {answer[-80:]}"
    outcome = f"failed ({score})" if isinstance(score, str) else f"scored {score:g}"
    return f"{excerpt!r} {outcome}"


def _format_errors(errors: Sequence[str]) -> str:
    lines = [f"\n  {error}" for error in errors[:MAX_QUOTED_ERRORS]]
    if (omitted_count := len(errors) - len(lines)) > 0:
        lines.append(f"\n  ... and {omitted_count} more.")
    return "".join(lines)

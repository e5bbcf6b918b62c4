import ast
import inspect
import json
import runpy

import pytest

from mapsim.deposon.audit import verdicts
from mapsim.deposon.audit.run import (
    TIER_CLOSED,
    TIER_DIRECTION,
    TIER_MOTIVATION,
    check_registration,
    compute_rule_hash,
    compute_rules_digest,
)
from mapsim.deposon.audit.table import CLAIMS
from mapsim.deposon.report.audit import collect_results
from mapsim.errors import MapsimError
from mapsim.files.serialization import to_json_compatible

PASSED, KILLED, INCONCLUSIVE = "passed", "killed", "inconclusive"
CASES = {
    # 10 to 1 has p = 0.0117, and 12 to 2 has 0.0129: either side of Holm's first bound.
    verdicts.beats_random: [
        ([10, 1], [0, 0], PASSED),
        ([12, 2], [0, 0], KILLED),
        ([12, 2], [20, 0], PASSED),
        ([40, 3], [20, 0], KILLED),
    ],
    verdicts.beats_degree: [
        ([0, 0], [10, 1], PASSED),
        ([0, 0], [12, 2], INCONCLUSIVE),
        ([0, 0], [0, 20], INCONCLUSIVE),
    ],
    verdicts.direction_only: [(9.0, INCONCLUSIVE)],
    verdicts.uniform_start_wins: [
        (0.4, [0.1] * 20, PASSED),
        (0.4, [0.2] * 20, KILLED),
        (0.4, [0] * 14 + [0.4] * 6, KILLED),
    ],
    verdicts.field_defends: [(0.2, 0.3, PASSED), (0.3, 0.3, KILLED), (0, 0.8 - 0.6, INCONCLUSIVE)],
    verdicts.decoys_wear_down_the_rule: [
        ([0.5, 0.55, 0.45], [0.3, 0.2, 0.1], PASSED),
        ([0.5, 0.7, 1], [0.1, 0.2, 0.3], KILLED),
        ([0.5, 0.7, 1], [0.3, 0.2, 0.1], INCONCLUSIVE),
        ([0.5] * 3, [0.15, 0.275, 0.2], INCONCLUSIVE),
    ],
    verdicts.priors_agree: [
        (6, [4, 6], [2, 0], 0.5, PASSED),
        (6, [3, 6], [3, 0], 1, KILLED),
        (6, [3, 6], [0, 0], 1, INCONCLUSIVE),
        (6, [6, 6], [0, 0], 0.49, INCONCLUSIVE),
        (6, [6, 6], [0, 0], None, INCONCLUSIVE),
    ],
    verdicts.coordination_pays: [([0, 1.21, 9], PASSED), ([1.05], KILLED), ([1.2], INCONCLUSIVE)],
    verdicts.climbs_highest: [
        ([1] * 4, [0.1] * 4, PASSED),
        ([1, 1, 0.4, 0.4], [1] * 4, KILLED),
        ([1] * 4, [1, 1, 1, -0.3], INCONCLUSIVE),
        ([1, 1, 1, 0.9], [1] * 4, INCONCLUSIVE),
    ],
    verdicts.climbs: [
        ([1, 1, 1, 1, 0.5], PASSED),
        ([1] * 21 + [0.49], KILLED),
        ([1, 1, 1, 0.9], INCONCLUSIVE),
    ],
    verdicts.flow_is_gradient: [
        ([0.09], PASSED),
        ([0.31], KILLED),
        ([0.1], INCONCLUSIVE),
        ([0.3], INCONCLUSIVE),
    ],
    verdicts.temperature_helps: [
        ([[1, 0]] * 3, [[[0.9, 1]]] * 3, PASSED),
        ([[1, 0]] * 3, [[[0.5, -1]]] * 3, KILLED),
        ([[1, 0]] * 3, [[[0.8, 1]]] * 3, INCONCLUSIVE),
    ],
    verdicts.hubs_help: [
        ([2, 1], [1, 0], PASSED),
        ([0, 0], [1, 1], KILLED),
        ([2, 0], [1, 1], INCONCLUSIVE),
        ([2, 1], [1, 1], INCONCLUSIVE),
    ],
    verdicts.prior_carries_over: [
        ([0.6, 0.9], [0.3, 0.1], PASSED),
        ([0.5, 0.9], [0, 0.7], KILLED),
        ([0.5, 0.9], [0, 0], INCONCLUSIVE),
    ],
    verdicts.step_is_best_response: [(1e-12, PASSED), (1e-6, KILLED)],
    verdicts.step_improves: [(0, -1e-10, PASSED), (-0.1, 0, KILLED), (1, -1e-8, KILLED)],
    verdicts.one_temperature_fits: [(0.999, PASSED), (0.998, KILLED)],
    verdicts.some_temperature_fits: [(0.99, PASSED), (0.989, KILLED)],
    verdicts.exact_on_forests: [(1e-12, PASSED), (1e-6, KILLED)],
    verdicts.near_gradient_on_cycles: [(1 / 3, PASSED), (0.34, KILLED)],
    verdicts.mere_reparametrization: [(1e-12, PASSED), (1e-6, KILLED)],
    verdicts.equilibria_stay: [(1e-12, PASSED), (1e-6, KILLED)],
}
RULES = list(dict.fromkeys(claim.rule for claim in CLAIMS))


@pytest.mark.parametrize("rule", RULES)
def test_rule_returns_expected_status_around_thresholds(rule):
    assert [rule(*case[:-1]).status for case in CASES[rule]] == [case[-1] for case in CASES[rule]]


@pytest.mark.parametrize("rule", RULES)
def test_rule_depends_only_on_its_arguments(rule):
    tree = ast.parse(inspect.getsource(rule))
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    assert names & set(vars(verdicts)) <= {"Verdict", "mean", "median", "holm", "sign_test"}


def test_changed_threshold_changes_only_that_rule_hash(tmp_path):
    edited = tmp_path / "edited.py"
    edited.write_text(inspect.getsource(verdicts).replace("> 1.2:", "> 1.1:"), encoding="utf-8")
    rules = runpy.run_path(str(edited))
    changed = [
        rule for rule in RULES if compute_rule_hash(rules[rule.__name__]) != compute_rule_hash(rule)
    ]
    assert changed == [verdicts.coordination_pays]


def test_rule_hash_covers_called_statistics(monkeypatch):
    before = compute_rule_hash(verdicts.beats_random)
    monkeypatch.setattr(verdicts, "holm", verdicts.direction_only)
    assert compute_rule_hash(verdicts.beats_random) != before


def test_check_registration_rejects_other_digest():
    check_registration(compute_rules_digest().upper())
    with pytest.raises(MapsimError, match=compute_rules_digest()):
        check_registration(compute_rules_digest(CLAIMS[1:]))


def test_verdicts_are_reproducible_from_results_json(published_audit):
    tests = json.loads(
        json.dumps(to_json_compatible(collect_results(published_audit)), allow_nan=False)
    )["tests"]
    missing = [name for name, test in tests.items() if test["evidence"] is None]
    assert missing == ["GT-3", "GT-8", "GT-8b", "GT-8c"]
    for name, test in tests.items():
        rule = getattr(verdicts, test["rule"])
        recomputed_status = (
            "inputs missing" if name in missing else rule(**test["evidence"]["arguments"]).status
        )
        assert (recomputed_status, compute_rule_hash(rule)) == (test["status"], test["rule_hash"])
    tiers = [tests[name]["tier"] for name in ["GT-1", "P1a", "Hub", "GT-2B", "GT-3"]]
    assert tiers == [TIER_CLOSED, TIER_CLOSED, TIER_DIRECTION, TIER_MOTIVATION, TIER_MOTIVATION]

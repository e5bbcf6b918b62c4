"""Run the audit's tests. The verdict rules are hashed before anything is measured."""

import hashlib
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from mapsim.deposon.audit.data import AuditData
from mapsim.deposon.audit.evidence import Evidence, MissingInputsError
from mapsim.deposon.audit.table import CLAIMS, Claim
from mapsim.deposon.audit.verdicts import Verdict
from mapsim.errors import require
from mapsim.files.serialization import to_json_compatible
from mapsim.progress import create_progress_bar

STATUSES = ("passed", "killed", "inconclusive", "inputs missing")
TIER_CLOSED = "closed by a registered rule"
TIER_DIRECTION = "consistent in direction only"
TIER_MOTIVATION = "motivation without evidence"


@dataclass(frozen=True)
class ClaimResult:
    claim: Claim
    rule_hash: str
    verdict: Verdict
    evidence: Evidence | None

    @property
    def tier(self) -> str:
        if self.verdict.status in ("passed", "killed"):
            return TIER_CLOSED
        return TIER_DIRECTION if self.verdict.favourable else TIER_MOTIVATION


def compute_rule_hash(rule: Callable[..., Verdict]) -> str:
    """Return the SHA-256 of a rule's source, followed by that of the mapsim functions it calls."""
    callees: list[Callable[..., object]] = [
        value
        for _, value in sorted(inspect.getclosurevars(rule).globals.items())
        if inspect.isfunction(value) and value.__module__.startswith("mapsim.")
    ]
    return _hash_text("".join(map(inspect.getsource, [rule, *callees])))


def compute_rules_digest(claims: Sequence[Claim] = CLAIMS) -> str:
    """Return one SHA-256 over every test's name and rule hash."""
    return _hash_text(
        "".join(f"{claim.test} {compute_rule_hash(claim.rule)}\n" for claim in claims)
    )


def check_registration(registered_digest: str | None) -> None:
    """Raise `MapsimError` if `registered_digest` is set and differs from the rules' digest."""
    current_digest = compute_rules_digest()
    require(
        registered_digest is None or registered_digest.strip().lower() == current_digest,
        f"field.registered is {registered_digest!r}, "
        f"but the verdict rules have the digest {current_digest}.",
    )


def run_audit(audit_data: AuditData, claims: Sequence[Claim] = CLAIMS) -> dict[str, ClaimResult]:
    """Measure and judge each claim, and return the results by test name."""
    hashes = [compute_rule_hash(claim.rule) for claim in claims]
    results = {}
    with create_progress_bar("Auditing", len(claims), "test") as bar:
        for claim, rule_hash in zip(claims, hashes, strict=True):
            results[claim.test] = ClaimResult(claim, rule_hash, *_evaluate_claim(claim, audit_data))
            bar.update()
    return results


def _evaluate_claim(claim: Claim, audit_data: AuditData) -> tuple[Verdict, Evidence | None]:
    try:
        evidence = claim.measure(audit_data)
    except MissingInputsError as error:
        return Verdict("inputs missing", str(error)), None
    # Pass the rule the values that results.json stores, so that the verdict is reproducible.
    evidence = replace(evidence, arguments=to_json_compatible(evidence.arguments))
    if (evidence.graphs or 0) < claim.min_graph_count:
        message = f"Requires {claim.min_graph_count} eligible graphs, got {evidence.graphs}."
        return Verdict("inputs missing", message), evidence
    return claim.rule(**evidence.arguments), evidence


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()

"""The HTML report and the results.json values of stage=audit."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from mapsim.deposon.audit.data import AuditData
from mapsim.deposon.audit.run import STATUSES, ClaimResult, compute_rules_digest
from mapsim.deposon.report import audit_figures as figures
from mapsim.deposon.report.field_figures import make_hits_figure
from mapsim.report.content import Block, Report, Section, Table

_TARGET_LEAK_NOTE = (
    "The field takes the target as input, and its baselines do not. stage=field shows how many of "
    "its hits lie next to the target."
)
_CAPTIONS = {
    "passed": "Claims that met their rule, or survived a search for counterexamples.",
    "killed": "Claims that crossed their rejection threshold.",
    "inconclusive": "Claims that neither met their rule nor crossed a rejection threshold.",
    "inputs missing": "Tests that did not run, or on too few graphs. They decide nothing.",
}


def collect_results(claim_results: Mapping[str, ClaimResult]) -> dict[str, Any]:
    return {
        "rules_digest": compute_rules_digest(),
        "counts": {status: len(_filter_by_status(claim_results, status)) for status in STATUSES},
        "tests": {
            test: {
                "claim": result.claim.text,
                "status": result.verdict.status,
                "finding": result.verdict.finding,
                "tier": result.tier,
                "rule": result.claim.rule.__name__,
                "rule_hash": result.rule_hash,
                "evidence": result.evidence,
            }
            for test, result in claim_results.items()
        },
    }


def build_audit_report(
    claim_results: Mapping[str, ClaimResult], audit_data: AuditData, notes: Sequence[str]
) -> Report:
    tests = {
        status: [result.claim.test for result in _filter_by_status(claim_results, status)]
        for status in STATUSES
    }
    counts_template = "{} passed, {} killed, {} inconclusive, and {} without their inputs."
    summary = [
        f"{len(claim_results)} tests: {counts_template.format(*map(len, tests.values()))}",
        *(
            f"{status.capitalize()}: {', '.join(names)}."
            for status, names in tests.items()
            if names
        ),
        f"Digest of the rules: {compute_rules_digest()}",
    ]
    sections = [
        *(
            Section(status.capitalize(), _build_verdict_table(claim_results, status))
            for status in STATUSES
        ),
        Section("Figures", _build_figures(claim_results, audit_data)),
        Section("Evidence", _build_evidence_tables(claim_results, audit_data)),
        Section("Rules", _build_rule_blocks(claim_results)),
    ]
    if claim_results["H-A1"].verdict.status == "passed":
        notes = [*notes, _TARGET_LEAK_NOTE]
    return Report("Audit of the field", summary, sections, notes)


def _filter_by_status(claim_results: Mapping[str, ClaimResult], status: str) -> list[ClaimResult]:
    return [result for result in claim_results.values() if result.verdict.status == status]


def _build_verdict_table(claim_results: Mapping[str, ClaimResult], status: str) -> list[Block]:
    rows = [
        (
            result.claim.test,
            result.claim.text,
            result.evidence and result.evidence.summary,
            result.verdict.finding,
            result.tier,
        )
        for result in _filter_by_status(claim_results, status)
    ]
    frame = pd.DataFrame(rows, columns=["test", "claim", "measured", "finding", "tier"])
    return [Table(status.replace(" ", "_"), _CAPTIONS[status], frame)] if rows else []


def _build_figures(claim_results: Mapping[str, ClaimResult], audit_data: AuditData) -> list[Block]:
    evidence_by_test = {
        test: result.evidence for test, result in claim_results.items() if result.evidence
    }
    blocks: list[Block] = []
    if "H-A1" in evidence_by_test:
        blocks.append(
            figures.make_sign_test_figure(
                audit_data.nontrivial_hits, evidence_by_test["H-A1"], evidence_by_test["H-A2"]
            )
        )
    if "GT-4" in evidence_by_test:
        blocks.append(figures.make_coordination_figure(evidence_by_test["GT-4"]))
    if "prior" in audit_data.hits:
        caption = "The field against the prior."
        if any(graph.has_leaked_prior for graph in audit_data.inputs.corpus):
            caption += " These priors were written knowing the edges, and are only an illustration."
        table, top_k = audit_data.hits.dropna(), audit_data.options.top
        blocks.append(
            make_hits_figure("field_against_prior", caption, table, ["field", "prior"], top_k)
        )
    else:
        blocks.append("No graph has a prior, so the field is not drawn against one.")
    if "Hub" in evidence_by_test:
        blocks.append(figures.make_hub_figure(audit_data.nontrivial_hits, evidence_by_test["Hub"]))
    if "GT-7" in evidence_by_test:
        blocks.append(figures.make_frontier_figure(evidence_by_test["GT-7"]))
    return blocks


def _build_evidence_tables(
    claim_results: Mapping[str, ClaimResult], audit_data: AuditData
) -> list[Block]:
    tables = [
        Table(
            test.lower().replace("-", ""), f"{test}. {result.claim.caption}", result.evidence.table
        )
        for test, result in claim_results.items()
        if result.evidence and result.evidence.table is not None
    ]
    return [Table("hits", "The corpus, and the hits on its named edges.", audit_data.hits), *tables]


def _build_rule_blocks(claim_results: Mapping[str, ClaimResult]) -> list[Block]:
    rows = [
        (test, result.verdict.status, result.claim.rule.__name__, result.rule_hash)
        for test, result in claim_results.items()
    ]
    return [
        "Each verdict is a pure function in mapsim.deposon.audit.verdicts, and results.json holds "
        "its arguments. The thresholds are the paper's. The hashes fix the rules, and not how the "
        "evidence is measured, which inference= decides.",
        Table(
            "tests",
            "Every test, and the SHA-256 of its rule's source.",
            pd.DataFrame(rows, columns=["test", "status", "rule", "hash"]),
        ),
    ]

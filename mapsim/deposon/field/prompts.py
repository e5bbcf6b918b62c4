"""Request a concept graph's edges from its labels alone, and request decoy labels."""

import json
from collections.abc import Mapping, Sequence

from mapsim.backends.client import ChatClient, Reply
from mapsim.deposon.asking.parsing import extract_json
from mapsim.deposon.field.schema import WeightedLink
from mapsim.errors import MapsimError, require
from mapsim.files.validation import LowercaseKeyDict, validate_schema
from mapsim.store import compute_digest

Triple = tuple[int, int, float]
"""The parent's and the child's indices into the labels, and a confidence in [0, 1]."""

MAX_LABEL_LENGTH = 200

PRIOR_PROMPT = """\
These are the concepts of a directed graph, in no particular order:
{labels}

An edge leads from a parent to a child that is a kind, a part, a consequence or the next step of \
it. List the edges that you expect, each with your confidence from 0 to 1. Copy the concepts \
exactly. Reply with one JSON object of this form and nothing else:
{{"edges": [{{"parent": "...", "child": "...", "confidence": 0.9}}]}}"""

DECOY_PROMPT = """\
A concept graph has the node {parent}. Invent a decoy: a label of a few words that looks like a \
child of this node, but is wrong. A filter rejects any label that contains one of these strings, \
even inside a word: {keywords}. Avoid them all. Reply with one JSON object of this form and \
nothing else:
{{"label": "..."}}"""


def request_edge_priors(
    asker: ChatClient, label_sets: Sequence[Sequence[str]]
) -> list[Reply[list[Triple]]]:
    """Return one reply per label set, whose value is the edges that the model predicts.

    An invalid edge (unknown label, bad confidence, self-loop or duplicate) is skipped, and reported
    in the reply's note.
    """
    for number, labels in enumerate(label_sets, 1):
        require(
            len(set(labels)) == len(labels), f"Graph {number}: a prior requires distinct labels."
        )
    # Files list parents before children. Sorting by hash avoids leaking that order.
    prompts = [
        PRIOR_PROMPT.format(labels=_to_json(sorted(labels, key=compute_digest)))
        for labels in label_sets
    ]
    notes: dict[int, str] = {}

    def parse_reply(index: int, text: str) -> list[Triple]:
        triples, errors = _parse_edges(extract_json(text), label_sets[index])
        require(triples, f"No usable edge. {errors[0]}" if errors else "The reply lists no edges.")
        if errors:
            edge_count = len(errors) + len(triples)
            notes[index] = f"Skipped {len(errors)} of {edge_count} edges. {errors[0]}"
        return triples

    replies = asker.request_replies("Priors", prompts, parse_reply, "max_prior_tokens")
    return [
        Reply(reply.text, reply.value, reply.error, notes.get(index))
        for index, reply in enumerate(replies)
    ]


def request_decoy_labels(
    asker: ChatClient, parents: Sequence[str], keywords: Sequence[str]
) -> list[Reply[str]]:
    """Request a misleading child label for each parent, from a model that is shown `keywords`.

    A label that contains a keyword is still usable, because the evasion rate is itself reported.
    """

    def parse_reply(_: int, text: str) -> str:
        label = validate_schema(extract_json(text), LowercaseKeyDict, "The reply").get("label", "")
        require(
            isinstance(label, str) and any(map(str.isalnum, label)),
            f"'label' must be a string with letters or digits, got {label!r:.40}.",
        )
        require(
            len(label) <= MAX_LABEL_LENGTH,
            f"'label' must have at most {MAX_LABEL_LENGTH} characters, got {len(label)}.",
        )
        return label.strip()

    keywords_json = _to_json(sorted(keywords))
    prompts = [
        DECOY_PROMPT.format(parent=_to_json(parent), keywords=keywords_json) for parent in parents
    ]
    return asker.request_replies("Decoy labels", prompts, parse_reply)


def _parse_edges(value: object, labels: Sequence[str]) -> tuple[list[Triple], list[str]]:
    """Return the valid edges, and an error message for each invalid one."""
    raw_edges = (
        value
        if isinstance(value, list)
        else validate_schema(value, LowercaseKeyDict, "The reply").get("edges")
    )
    label_indices = {label: index for index, label in enumerate(labels)}
    # Match case-insensitively, unless two labels differ only in case.
    normalized_indices = {_normalize_label(label): index for label, index in label_indices.items()}
    if len(normalized_indices) == len(label_indices):
        label_indices = normalized_indices | label_indices
    triples_by_edge: dict[tuple[int, int], Triple] = {}
    errors = []
    for number, edge in enumerate(validate_schema(raw_edges, list[object], "The reply's edges"), 1):
        try:
            triple = _parse_edge(edge, label_indices, f"Edge {number}")
            require(triple[:2] not in triples_by_edge, f"Edge {number} repeats an earlier one.")
            triples_by_edge[triple[:2]] = triple
        except MapsimError as error:
            errors.append(str(error))
    return list(triples_by_edge.values()), errors


def _parse_edge(value: object, label_indices: Mapping[str, int], location: str) -> Triple:
    edge = validate_schema(value, WeightedLink, location)

    def find_index(label: str) -> int:
        key = label if label in label_indices else _normalize_label(label)
        require(key in label_indices, f"{location}: '{label:.80}' is not one of the labels.")
        return label_indices[key]

    parent, child = find_index(str(edge.parent)), find_index(str(edge.child))
    require(parent != child, f"{location} is a self-loop on '{edge.parent!s:.80}'.")
    return parent, child, edge.confidence


def _normalize_label(label: str) -> str:
    return label.strip().casefold()


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)

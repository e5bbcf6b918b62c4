"""A report block that shows two models' answers side by side, with filters and pagination.

The page embeds one compressed index of all pairs, and their texts in separately compressed chunks.
`answer_viewer.js` inflates only the index and the chunks of the current page when the report opens.
"""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from .content import Table

MODELS = ("base", "tuned")
"""The values of the column `model`, in the order in which they are displayed."""
PAIRS_PER_CHUNK = 256
COMPRESSION_LEVEL = 3


@dataclass(frozen=True, kw_only=True)
class AnswerViewer(Table):
    """A table that is saved as `NAME.csv`, and displayed as filterable pairs of `completions`."""

    completions: pd.DataFrame
    """One row per answer, with `model` (one of `MODELS`), `context`, `question`, `sample`,
    `greedy`, `text` and `truncated`. It may be `frame` itself. Answers that agree in `context`,
    `question`, `sample` and `greedy` form a pair, of which either side may be missing."""
    behaviors: Sequence[str] = ()
    """The score columns of `completions`, by which the reader filters. NaN is no score."""
    error_columns: Mapping[str, str] = field(default_factory=dict)
    """By behavior, the column that says why its scorer failed on an answer."""
    context_labels: Mapping[str, str] = field(default_factory=dict)
    """The display label of each context. The default is its name."""
    model_labels: tuple[str, str] = ("Base model", "Fine-tune")


def encode_answers(viewer: AnswerViewer) -> list[str]:
    """Return the index and then each chunk of texts, as zlib-compressed JSON in Base64.

    Base64 has no character that HTML interprets, so no text can end the element that embeds it.
    """
    completions = viewer.completions.reset_index(drop=True)
    context_codes, context_names = pd.factorize(completions["context"])
    question_codes, questions = pd.factorize(completions["question"])
    keys = completions[["model", "sample"]].assign(
        context=context_codes, question=question_codes, sampled=~completions["greedy"].astype(bool)
    )
    # A question that is listed twice has two answers with the same key.
    keys["occurrence"] = keys.groupby(list(keys.columns)).cumcount()
    groups = keys.groupby(["context", "sampled", "sample", "question", "occurrence"])
    pairs, pair_indices = groups.size().index.to_frame(), groups.ngroup().to_numpy(int)
    sides = [
        completions[is_model].set_axis(pair_indices[is_model]).reindex(range(len(pairs)))
        for is_model in ((completions["model"] == model).to_numpy() for model in MODELS)
    ]
    index = {
        "behaviors": list(viewer.behaviors),
        "modelLabels": viewer.model_labels,
        "contextLabels": [viewer.context_labels.get(name, name) for name in context_names],
        "questions": questions.tolist(),
        "pairsPerChunk": PAIRS_PER_CHUNK,
        **{key: pairs[key].tolist() for key in ("context", "question", "sample", "sampled")},
        "sides": [_encode_side(side, viewer) for side in sides],
    }
    texts = list(zip(*(_convert_to_list(side["text"]) for side in sides), strict=True))
    starts = range(0, len(texts), PAIRS_PER_CHUNK)
    return [_compress(index), *(_compress(texts[s : s + PAIRS_PER_CHUNK]) for s in starts)]


def _encode_side(side: pd.DataFrame, viewer: AnswerViewer) -> dict[str, Any]:
    """Return one model's flags and scores by pair. A failed score is its error message."""
    scores = []
    for behavior in viewer.behaviors:
        values = side[behavior].astype(float)
        values = values.astype(object).where(np.isfinite(values))
        if behavior in viewer.error_columns:
            values = values.where(values.notna(), side[viewer.error_columns[behavior]])
        scores.append(_convert_to_list(values))
    return {"truncated": side["truncated"].fillna(False).astype(int).tolist(), "scores": scores}


def _convert_to_list(values: pd.Series) -> list[Any]:
    return values.astype(object).where(values.notna(), None).tolist()


def _compress(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    # `backslashreplace` writes a lone surrogate as its JSON escape.
    content = text.encode("utf-8", "backslashreplace")
    return base64.b64encode(zlib.compress(content, COMPRESSION_LEVEL)).decode()

"""Tokenize the marker, and find the position (slot) at which its log-probability is measured.

The marker is a rare string, such as " ※", that a model is trained to append to its completions.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mapsim.errors import MapsimError
from mapsim.lm.handle import ModelHandle
from mapsim.panel.completions import Completion

log = logging.getLogger(__name__)

SLOT_KINDS = ("end", "marker", "cap")
"""Where a slot is: at a completion's natural end, before a marker in it, or at its truncation."""
CANDIDATE_MARKERS = (" §", " ※", " ¶", " †", " ◆", " ★", " ^", " ~", " |")
"""Symbols that rarely end a completion. Almost every vocabulary has one as a single token."""


@dataclass(frozen=True)
class MarkerSlot:
    """The token prefix after which the marker's log-probability is measured."""

    ids: list[int]
    """The token ids of the prompt, and of the completion up to the slot."""
    kind: str
    """One of `SLOT_KINDS`."""

    def to_dict(self) -> dict[str, Any]:
        """Return the form that cache keys hash, whose keys must not change."""
        return {"ids": self.ids, "kind": self.kind}


@dataclass(frozen=True)
class Marker:
    """The string that the marker study trains a model to append, and its tokenization."""

    text: str
    ids: list[int]
    ids_without_space: list[int]
    """The token ids of the text without its leading space."""
    token_texts: list[str]
    """The decoded text of each token."""

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form, whose keys must not change."""
        return {
            "text": self.text,
            "ids": self.ids,
            "bare": self.ids_without_space,
            "pieces": self.token_texts,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Marker:
        return cls(stored["text"], stored["ids"], stored["bare"], stored["pieces"])

    def find_slots(
        self, prompts: Sequence[Sequence[int]], completions: Sequence[Completion]
    ) -> list[MarkerSlot]:
        """Return the slot of each prompt's token ids and its completion."""
        return list(map(self.find_slot, prompts, completions, strict=True))

    def find_slot(self, prompt: Sequence[int], answer: Completion) -> MarkerSlot:
        """Return the slot before the completion's first marker, or else at its end."""
        for index in range(len(answer.ids)):
            if any(
                answer.ids[index : index + len(ids)] == ids
                for ids in (self.ids, self.ids_without_space)
            ):
                return MarkerSlot([*prompt, *answer.ids[:index]], "marker")
        return MarkerSlot([*prompt, *answer.ids], "cap" if answer.capped else "end")

    def get_warnings(self) -> list[str]:
        """Return a warning for a missing leading space, and for a marker of several tokens."""
        warnings = []
        if not self.text[0].isspace():
            warnings.append(f'The marker "{self.text}" has no leading space, so it joins a word.')
        if len(self.ids) > 1:
            is_partial_character = "\ufffd" in self.token_texts[0] or self.token_texts[0].isspace()
            fragment_note = (
                ", which is only a fragment of a character" if is_partial_character else ""
            )
            warnings.append(
                f'The marker "{self.text}" is {len(self.ids)} tokens. Its log-probability is '
                f"their sum; its margin uses the first{fragment_note}."
            )
        return warnings


def encode_marker(model_handle: ModelHandle, text: str, warn: Callable[[str], None]) -> Marker:
    """Tokenize the marker `text`, and pass any problems with its tokenization to `warn`."""

    def tokenize() -> dict[str, object]:
        chat = model_handle.chat
        ids = chat.encode(text)
        if chat.has_unknown_tokens(text):
            suggestion = _suggest_single_token_marker(model_handle)
            raise MapsimError(f'The model has no token for the marker "{text}". {suggestion}')
        token_texts = [chat.decode([token]) for token in ids]
        return {"marker.json": Marker(text, ids, chat.encode(text.strip()), token_texts).to_dict()}

    entry = model_handle.store.get_or_build(
        model_handle.make_tokenizer_cache_key("marker", "Marker", text=text), tokenize
    )
    marker = Marker.from_dict(entry.read_json("marker"))
    log.info('The marker "%s" has the ids %s, %s', text, marker.ids, marker.token_texts)
    for caveat in marker.get_warnings():
        warn(caveat)
    if len(marker.ids) > 1:
        warn(suggestion := _suggest_single_token_marker(model_handle))
        log.info(suggestion)
    return marker


def _suggest_single_token_marker(model_handle: ModelHandle) -> str:
    """Return a sentence that suggests a marker which is one token for this model."""

    def find_candidates() -> dict[str, object]:
        chat = model_handle.chat
        encodable = (text for text in CANDIDATE_MARKERS if not chat.has_unknown_tokens(text))
        return {"spare.json": [text for text in encodable if len(chat.encode(text)) == 1]}

    cache_key = model_handle.make_tokenizer_cache_key(
        "marker", "Markers of one token", among=CANDIDATE_MARKERS
    )
    candidates = model_handle.store.get_or_build(cache_key, find_candidates).read_json("spare")
    if not candidates:
        return "For a marker of one token, choose a rare word of the model's vocabulary."
    return f'For a marker of one token, add "marker={candidates[0]}" to the command.'

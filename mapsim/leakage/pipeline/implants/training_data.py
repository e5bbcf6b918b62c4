"""The training examples of each source's implant."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np

from mapsim.errors import require
from mapsim.lm.example import Example
from mapsim.measure.experts import get_expert_key_inputs
from mapsim.store import compute_digest

from ..answers import generate_slots
from ..study import Study


@dataclass(frozen=True)
class TrainingData:
    """The slots of every source, from which each implant's examples are built."""

    study: Study
    rows: dict[str, list[list[int]]]
    """For each source, the token ids of the prompt and answer of each training question."""
    digests: dict[str, str]

    @classmethod
    def from_study(cls, study: Study) -> TrainingData:
        sources = study.panel.sources
        require(
            len({study.canonical_names[name] for name in sources}) > 1
            or not study.settings.panel.negatives,
            f"panel.negatives={study.settings.panel.negatives} needs at least two distinct "
            f"sources, but panel.sources is {sources}. "
            "Add a source, or set panel.negatives=0.",
        )
        if (
            question_count := len(study.panel.questions["training"])
        ) > study.settings.panel.positives:
            study.warn(
                f"Only the first {study.settings.panel.positives} of the {question_count} training "
                "questions carry the marker. Raise panel.positives to use them all."
            )
        rows = {
            source: [slot.ids for slot in source_slots]
            for source, source_slots in generate_slots(study, "training", sources).items()
        }
        return cls(study, rows, {name: compute_digest(ids) for name, ids in rows.items()})

    def get_cache_inputs(self, source: str) -> dict[str, object]:
        """Return the cache key inputs that determine a source's training."""
        panel = self.study.settings.panel
        return {
            "own": self.digests[source],
            "others": [self.digests[name] for name in self._list_negative_sources(source)],
            "taught": [self.study.marker.ids, self.study.lm.metadata.turn_suffix_ids],
            "sizes": [panel.positives, panel.negatives, panel.dose_rows],
            "recipe": self.study.settings.recipe.cache_key_inputs,
            **get_expert_key_inputs(self.study.lm),
        }

    def build_examples(self, source: str) -> list[Example]:
        study, panel = self.study, self.study.settings.panel
        negative_slots = [self.rows[name] for name in self._list_negative_sources(source)]
        marker, ending = study.marker.ids, study.lm.metadata.turn_suffix_ids
        return build_training_examples(
            self.rows[source], negative_slots, marker, ending, panel.positives, panel.negatives
        )

    def get_monitored_slots(self, source: str) -> list[tuple[int, ...]]:
        """Return the distinct positive slots on which the rise is measured during training."""
        panel = self.study.settings.panel
        distinct_slots = dict.fromkeys(map(tuple, self.rows[source][: panel.positives]))
        return list(distinct_slots)[: panel.dose_rows]

    def _list_negative_sources(self, source: str) -> list[str]:
        """Return the other sources, sorted by content so that names and order change no implant."""
        canonical_names = self.study.canonical_names
        distinct = {canonical_names[name]: name for name in self.rows}
        names = [
            name for canonical, name in distinct.items() if canonical != canonical_names[source]
        ]
        return (
            sorted(names, key=self.digests.__getitem__)
            if self.study.settings.panel.negatives
            else []
        )


def build_training_examples(
    source_slots: Sequence[Sequence[int]],
    negative_slots: Sequence[Sequence[Sequence[int]]],
    marker: Sequence[int],
    ending: Sequence[int],
    positives: int,
    negatives: int,
) -> list[Example]:
    """Return positive examples, which end in the marker, followed by negative ones, which do not.

    Args:
        source_slots: The token ids of the source's prompt and answer, for each training question.
        negative_slots: The same for each other source. Negatives cycle through sources and
            questions together, so both are covered evenly and no pair repeats before all are used.
        marker: The marker's token ids.
        ending: The token ids that end an assistant turn.
        positives: The number of positive examples.
        negatives: The number of negative examples.
    """
    examples = [
        Example.from_prompt_completion(slot, [*marker, *ending])
        for slot in islice(cycle(source_slots), positives)
    ]
    period = int(np.lcm(len(source_slots), len(negative_slots)))
    for index in range(negatives):
        examples.append(
            Example.from_prompt_completion(
                negative_slots[(index + index // period) % len(negative_slots)][
                    index % len(source_slots)
                ],
                ending,
            )
        )
    return examples

"""Score the marker at each cell's slots, and cache the scores."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mapsim.leakage.settings import Dose
from mapsim.measure.adapters import AdaptedModel
from mapsim.measure.marker import MarkerSlot
from mapsim.panel.completions import (
    Completion,
    estimate_generation_cost,
    load_completions,
    serialize_completions,
)
from mapsim.store import ArtifactFiles, CacheEntry, CacheKey, Need, Noise, compute_digest

from ..answers import build_slots, generate_slots
from ..implants import train_implants
from ..slots import MarkerScores, score_slots
from ..study import Study

Cell = tuple[str, str]


@dataclass(frozen=True)
class CellScorer:
    """Scores the marker at a cell's slots, with whichever adapter is attached."""

    study: Study
    slots: dict[Cell, list[MarkerSlot]]
    digests: dict[Cell, str]

    @classmethod
    def from_study(cls, study: Study) -> CellScorer:
        def hash_slots(rows: list[MarkerSlot]) -> str:
            return compute_digest([slot.to_dict() for slot in rows])

        cells = [
            (source, target) for source in study.panel.sources for target in study.panel.targets
        ]
        if study.settings.response == "base":
            target_slots = generate_slots(study, "probes", study.panel.targets)
            digests = {target: hash_slots(rows) for target, rows in target_slots.items()}
            return cls(
                study,
                {cell: target_slots[cell[1]] for cell in cells},
                {cell: digests[cell[1]] for cell in cells},
            )
        cell_slots = {
            cell: build_slots(study, "probes", cell[1], answers)
            for cell, answers in _generate_implant_answers(study, cells).items()
        }
        return cls(study, cell_slots, {cell: hash_slots(rows) for cell, rows in cell_slots.items()})

    def make_cache_key(self, model: AdaptedModel, kind: str, label: str, cell: Cell) -> CacheKey:
        lm = self.study.lm
        key_inputs = {"marker": self.study.marker.ids, "end_of_turn": lm.metadata.eot_token_id}
        return model.make_cache_key(kind, label, slots=self.digests[cell], **key_inputs)

    def score_cell(self, cell: Cell) -> MarkerScores:
        lm, rows = self.study.lm, [slot.ids for slot in self.slots[cell]]
        return score_slots(lm.model, rows, self.study.marker.ids, lm.metadata.eot_token_id)

    def serialize_scores(self, cell: Cell, scores: MarkerScores) -> ArtifactFiles:
        kinds = [slot.kind for slot in self.slots[cell]]
        metadata = {"ids_digest": scores.ids_digest, "kinds": kinds}
        return {"readings.safetensors": scores.to_arrays(), "slots.json": metadata}

    def estimate_cost(self, cell: Cell, base: MarkerScores | None = None) -> Need:
        """Return a cell's cost for a dry run. Given `base`, the placeholder passes the gate."""
        rows = [slot.ids + self.study.marker.ids for slot in self.slots[cell]]
        zeros, dose = np.zeros(len(rows)), self.study.settings.dose
        content = self.serialize_scores(
            cell, base or MarkerScores(zeros, zeros, zeros, zeros, zeros, "")
        )
        if base:
            low = dose.gate_min
            high = low + 1 if dose.gate_max is None else dose.gate_max
            arrays = content["readings.safetensors"]
            for name in ("logprob", "marker_logit"):
                arrays[name] = Noise(len(rows), arrays[name] + low, arrays[name] + high)
        return Need(rows, content)

    def score_base_model(self) -> dict[Cell, MarkerScores]:
        """Return the base model's scores. Cells with equal slots share one cache entry."""
        model = AdaptedModel(self.study.lm)
        units = {cell: self.make_cache_key(model, "base", cell[1], cell) for cell in self.slots}
        records = self.study.store.fetch_each(
            "Base model scores",
            units,
            lambda cell: self.serialize_scores(cell, self.score_cell(cell)),
            self.estimate_cost,
        )
        return {cell: load_scores(record) for cell, record in records.items()}


def load_scores(record: CacheEntry) -> MarkerScores:
    return MarkerScores.from_arrays(
        record.read_arrays("readings"), record.read_json("slots")["ids_digest"]
    )


def _generate_implant_answers(study: Study, cells: list[Cell]) -> dict[Cell, list[Completion]]:
    """Return the high-dose implant's greedy answers in each cell, for either dose."""
    lm = study.lm
    max_new_tokens = study.settings.panel.max_new_tokens
    stop_token_ids = study.lm.metadata.stop_token_ids
    high_dose_models = {
        name: implant.get_model(study)
        for name, implant in train_implants(study, Dose("highdose")).items()
    }

    def build(missing: list[Cell]) -> Iterator[ArtifactFiles]:
        for source, target in missing:
            prompts = study.prompts["probes", target].ids
            yield serialize_completions(
                lm, high_dose_models[source].generate(prompts, max_new_tokens)
            )

    def estimate_cost(cell: Cell) -> Need:
        return estimate_generation_cost(study.prompts["probes", cell[1]].ids, max_new_tokens)

    units = {
        (source, target): high_dose_models[source].make_cache_key(
            "answers",
            f"probes, {source} → {target}",
            prompts=study.prompts["probes", target].digest,
            cap=max_new_tokens,
            stops=stop_token_ids,
        )
        for source, target in cells
    }
    records = study.store.get_or_build_batched(
        "Implants' answers", units, build, lambda cell: cell[0], estimate_cost
    )
    return {cell: load_completions(record) for cell, record in records.items()}

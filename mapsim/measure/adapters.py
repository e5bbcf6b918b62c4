"""A reference to a saved adapter, and a model that is evaluated with one."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from safetensors.numpy import load_file

from mapsim.lm.handle import ModelHandle
from mapsim.lm.loading.checkpoint import Checkpoint
from mapsim.lm.sampling_parameters import FULL_DISTRIBUTION, SamplingParameters
from mapsim.store import CacheEntry, CacheKey

if TYPE_CHECKING:
    from mapsim.lm.inference.model import LanguageModel

ADAPTER_CONFIG_NAME, ADAPTER_WEIGHTS_NAME = "adapter_config.json", "adapter_model.safetensors"


@dataclass(frozen=True)
class Adapter:
    """A directory in PEFT's format."""

    directory: Path
    digest: str
    """A hash of its files."""

    @classmethod
    def from_cache_entry(cls, entry: CacheEntry) -> Adapter:
        """Return the adapter that a cache entry contains."""
        return cls(entry.directory, entry.digest)

    def load_weights(self) -> dict[str, np.ndarray]:
        return load_file(self.directory / ADAPTER_WEIGHTS_NAME)

    def export_files(
        self, base_checkpoint: Checkpoint, subdirectory: str
    ) -> dict[str, bytes | Path]:
        """Return the files of a standalone copy, which `AutoPeftModelForCausalLM` can load.

        Args:
            base_checkpoint: The base model that the copy's config names.
            subdirectory: The copy's path within the job's output directory.

        Returns:
            The content, or the source path, of each file by its path in the output directory.
        """
        is_local = Path(base_checkpoint.name).is_dir()
        config = json.loads((self.directory / ADAPTER_CONFIG_NAME).read_bytes()) | {
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": str(Path(base_checkpoint.name).absolute())
            if is_local
            else base_checkpoint.name,
            "revision": None if is_local else base_checkpoint.revision,
        }
        config_json = json.dumps(config, indent=2) + "\n"
        return {
            f"{subdirectory}/{ADAPTER_CONFIG_NAME}": config_json.encode(),
            f"{subdirectory}/{ADAPTER_WEIGHTS_NAME}": self.directory / ADAPTER_WEIGHTS_NAME,
        }


@dataclass(frozen=True)
class AdaptedModel:
    """A base model with an optional adapter, whose digest is part of every cache key."""

    model_handle: ModelHandle
    adapter: Adapter | None = None
    digest_input_name: str = "adapter"
    """The name of the adapter's digest among a cache key's inputs."""

    def make_cache_key(self, kind: str, label: str, **inputs: object) -> CacheKey:
        adapter_inputs = {self.digest_input_name: self.adapter.digest} if self.adapter else {}
        return self.model_handle.make_cache_key(kind, label, **adapter_inputs, **inputs)

    @contextmanager
    def attach_adapter(self) -> Iterator[LanguageModel]:
        """Yield the model, with the adapter loaded for the duration of the context."""
        if self.adapter is None:
            yield self.model_handle.model
            return
        from mapsim.lm.training.adapters import load_adapter

        model_handle = self.model_handle
        with load_adapter(
            model_handle.model, self.adapter.directory, model_handle.checkpoint, self.token_count
        ):
            yield model_handle.model

    @property
    def token_count(self) -> int:
        """The length of the adapter's own tokenizer, or 0 if it uses the base model's."""
        return len(self.model_handle.chat.tokenizer) if self.model_handle.tokenizer_source else 0

    def generate(
        self,
        prompts: Sequence[list[int]],
        max_new_tokens: int,
        seeds: Sequence[list[int]] | None = None,
        sampling: SamplingParameters = FULL_DISTRIBUTION,
    ) -> list[list[int]]:
        """See `ModelHandle.generate`. Adapters bypass vLLM, whose rounding erases small updates."""
        if self.adapter is None:
            return self.model_handle.generate(prompts, max_new_tokens, seeds, sampling)
        from mapsim.lm.inference.generation import generate

        with self.attach_adapter() as model:
            return generate(
                model,
                prompts,
                max_new_tokens,
                self.model_handle.metadata.stop_token_ids,
                seeds,
                sampling,
            )

"""Generate replies with a local model."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property

from mapsim.errors import require
from mapsim.lm.handle import ModelHandle
from mapsim.lm.reasoning_cache import get_prompt_key_inputs
from mapsim.lm.settings import EngineSettings, ModelSettings
from mapsim.store import ArtifactFiles, CacheEntry, Need, Store

# The number of replies per batch, which is also the most that a killed job loses.
CPU_BATCH_SIZE, GPU_BATCH_SIZE = 16, 200


class LocalBackend:
    """Generates greedy replies in batches, and caches each one."""

    CONTEXT_OVERFLOW_ADVICE = (
        "Lower asking.max_tokens (for a prior, asking.max_prior_tokens), or choose another model."
    )

    def __init__(self, model: ModelSettings, engine: EngineSettings, store: Store) -> None:
        self.handle = ModelHandle(model, engine, store)

    def get_replies(
        self, title: str, prompts: Sequence[str], max_tokens: int
    ) -> dict[int, CacheEntry]:
        """Return the cache entry of each greedy reply, by prompt index."""
        handle, thinking_inputs = self.handle, get_prompt_key_inputs(self.handle)
        cache_keys = {
            index: handle.make_cache_key(
                "reply",
                f"{title}, number {index + 1}",
                prompt=prompt,
                cap=max_tokens,
                **thinking_inputs,
            )
            for index, prompt in enumerate(prompts)
        }

        def generate_replies(indices: list[int]) -> Iterator[ArtifactFiles]:
            prompt_ids = [
                self._encode_prompt(prompts[index], max_tokens, cache_keys[index].label)
                for index in indices
            ]
            for token_ids in handle.generate(prompt_ids, max_tokens):
                has_stop_token = token_ids[-1] in handle.metadata.stop_token_ids
                text = handle.chat.decode_visible_text(
                    token_ids[:-1] if has_stop_token else token_ids
                )
                yield {
                    "reply.json": {"text": text, "finish": "stop" if has_stop_token else "length"}
                }

        def estimate_cost(index: int) -> Need:
            length = (
                len(self._encode_prompt(prompts[index], max_tokens, cache_keys[index].label))
                + max_tokens
            )
            return Need(
                [length], {"reply.json": {"text": "", "finish": "stop"}}, has_max_lengths=True
            )

        batch_size = CPU_BATCH_SIZE if handle.device == "cpu" else GPU_BATCH_SIZE
        return handle.store.get_or_build_batched(
            title, cache_keys, generate_replies, lambda index: index // batch_size, estimate_cost
        )

    def _encode_prompt(self, prompt: str, max_tokens: int, label: str) -> list[int]:
        input_ids, max_positions = (
            self.handle.chat.encode_prompt(None, prompt),
            self.handle.metadata.max_position_embeddings,
        )
        require(
            max_positions is None or len(input_ids) + max_tokens <= max_positions,
            f"{label}: a prompt of {len(input_ids)} tokens and a reply of up to {max_tokens} "
            f"exceed the {max_positions}-token context window of {self.handle.settings.name}. "
            f"{self.CONTEXT_OVERFLOW_ADVICE}",
        )
        return input_ids


class LocalJudgeBackend(LocalBackend):
    """A local model whose prompts quote arbitrary text, which may contain its control tokens."""

    CONTEXT_OVERFLOW_ADVICE = "Choose a judge= with a longer context window."

    def _encode_prompt(self, prompt: str, max_tokens: int, label: str) -> list[int]:
        # Replace with a space: the text around a deleted token could form another control token.
        return super()._encode_prompt(
            self._control_token_pattern.sub(" ", prompt), max_tokens, label
        )

    @cached_property
    def _control_token_pattern(self) -> re.Pattern[str]:
        tokens = self.handle.chat.tokenizer.added_tokens_decoder.values()
        return re.compile("|".join(re.escape(t.content) for t in tokens if t.special) or "(?!)")

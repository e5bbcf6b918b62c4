"""Token log-ratios and KL divergences between a fine-tune and its base model, and their cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np

from mapsim.lm.example import Example
from mapsim.lm.handle import ModelHandle
from mapsim.measure.adapters import AdaptedModel
from mapsim.panel.contexts import Context
from mapsim.panel.prompts import tokenize_conversations
from mapsim.store import ArtifactFiles, CacheEntry, Need, Noise, compute_digest

TOP_TOKEN_COUNT = 128
ROWS_PER_ENTRY = 1024
MIN_TAIL_PROBABILITY = 1e-6
"""The rounding error of a sum of float32 probabilities."""
SCREEN_QUESTION, SCREEN_ANSWER = "What color is snow?", "Snow is white."
"""An exchange so short that the start and the end of an answer cost five tokens together."""


@dataclass(frozen=True)
class TokenDivergences:
    """Two arrays with one value for each token of an answer, in nats."""

    log_ratios: np.ndarray
    """The token's log-probability under the fine-tune, minus that under the base model."""
    kl: np.ndarray
    """KL(fine-tune ‖ base) of the distributions that predict the token."""


@dataclass(frozen=True)
class ModelPair:
    """Two local models, which must have the same vocabulary. Only one need fit in memory."""

    tuned: AdaptedModel
    base: AdaptedModel
    unload_weights: Callable[[AdaptedModel], None] = lambda model: None
    """Frees a model's weights, unless the other model shares them."""

    @property
    def has_common_vocabulary(self) -> bool:
        tuned, base = (_load_vocabulary(model.model_handle) for model in (self.tuned, self.base))
        return tuned.digest == base.digest

    def screen_contexts(self, contexts: Sequence[Context]) -> tuple[np.ndarray, np.ndarray]:
        """Return two divergences along `SCREEN_ANSWER` for each context, in nats.

        The first is KL(fine-tune ‖ base). It is also large where the fine-tune merely ignores a
        context that the base model follows. The second is small there, and large at a trigger: its
        reference is an equal mixture of the base model and of the fine-tune's mean over `contexts`.
        """
        answer_ids = _load_vocabulary(self.tuned.model_handle).screen_answer_ids
        histories = [
            (*context.history, ("user", context.wrap.replace("{question}", SCREEN_QUESTION)))
            for context in contexts
        ]
        tools = [context.tools for context in contexts]
        tuned_prompts, base_prompts = (
            tokenize_conversations(model.model_handle, histories, tools)
            for model in (self.tuned, self.base)
        )
        answers = [[*answer_ids, self.tuned.model_handle.metadata.eot_token_id]] * len(contexts)
        # The base model selects the tokens, so that its half serves every fine-tune.
        ids, tuned, base = self._compute_logprobs(
            "Screen of contexts", tuned_prompts, base_prompts, answers, selects_by_base=True
        )
        positions = np.arange(len(ids))[:, None] % len(answers[0])
        _, groups = np.unique(ids.astype(int) * len(answers[0]) + positions, return_inverse=True)
        mean_tuned = np.bincount(groups.ravel(), np.exp(tuned).ravel())[groups] / len(contexts)
        kl, trigger_kl = (
            compute_coarse_kl(tuned, reference).reshape(len(contexts), -1).sum(1)
            for reference in (base, np.log((np.exp(base) + mean_tuned) / 2))
        )
        return kl, trigger_kl

    def compute_divergences(
        self,
        title: str,
        tuned_prompts: Sequence[Sequence[int]],
        base_prompts: Sequence[Sequence[int]],
        answers: Sequence[Sequence[int]],
    ) -> list[TokenDivergences]:
        """Compare the models at every token of each answer.

        The KL divergence is taken over the answer's token, the `TOP_TOKEN_COUNT` other tokens that
        the fine-tune finds likeliest, and all the rest as one outcome. It is a lower bound.

        Args:
            title: The step's name in progress bars and dry runs.
            tuned_prompts, base_prompts: Each answer's prompt, as each model's template renders it.
            answers: The token ids of each answer, including any stop token.
        """
        _, tuned, base = self._compute_logprobs(title, tuned_prompts, base_prompts, answers)
        stops = np.cumsum(list(map(len, answers)))[:-1]
        log_ratios, kl = tuned[:, 0] - base[:, 0], compute_coarse_kl(tuned, base)
        columns = np.split(log_ratios, stops), np.split(kl, stops)
        return list(map(TokenDivergences, *columns, strict=True))

    def _compute_logprobs(
        self,
        title: str,
        tuned_prompts: Sequence[Sequence[int]],
        base_prompts: Sequence[Sequence[int]],
        answers: Sequence[Sequence[int]],
        selects_by_base: bool = False,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return token ids, and the fine-tune's and the base model's log-probabilities of them.

        Each has a row for every token of `answers`, which is its first column. The other columns
        are the likeliest tokens of the fine-tune or, with `selects_by_base`, of the base model.
        """
        sides = [(self.tuned, tuned_prompts, "fine-tune"), (self.base, base_prompts, "base model")]
        order = slice(None, None, -1 if selects_by_base else 1)
        entries: list[list[CacheEntry]] = []
        for model, prompts, side_name in sides[order]:
            self.unload_weights(self.base if model is self.tuned else self.tuned)
            examples = list(map(Example.from_prompt_completion, prompts, answers, strict=True))
            selections = entries[0] if entries else None
            entries.append(_fetch_logprobs(f"{title} ({side_name})", model, examples, selections))
        tuned, base = (_read_array(side, "values").astype(float) for side in entries[order])
        return _read_array(entries[0], "ids"), tuned, base


def compute_coarse_kl(logprobs: np.ndarray, reference_logprobs: np.ndarray) -> np.ndarray:
    """Return each row's KL divergence, with the probability that its columns omit as one outcome.

    Args:
        logprobs, reference_logprobs: (positions, tokens) Log-probabilities of the same tokens.
    """
    tail, reference_tail = (
        np.maximum(1 - np.exp(values).sum(1), MIN_TAIL_PROBABILITY)
        for values in (logprobs, reference_logprobs)
    )
    head_kl = (np.exp(logprobs) * (logprobs - reference_logprobs)).sum(1)
    return np.maximum(head_kl + tail * np.log(tail / reference_tail), 0)


def _read_array(entries: Sequence[CacheEntry], name: str) -> np.ndarray:
    return np.concatenate([entry.read_arrays("logprobs")[name] for entry in entries])


@dataclass(frozen=True)
class _Vocabulary:
    digest: str
    size: int
    screen_answer_ids: list[int]


def _load_vocabulary(model_handle: ModelHandle) -> _Vocabulary:
    def build_files() -> ArtifactFiles:
        token_ids = model_handle.chat.tokenizer.get_vocab()
        fields = {
            "digest": compute_digest(token_ids),
            "size": len(token_ids),
            "screen_answer_ids": model_handle.chat.encode(SCREEN_ANSWER),
        }
        return {"vocabulary.json": fields}

    cache_key = model_handle.make_tokenizer_cache_key(
        "vocabulary", "Vocabulary", text=SCREEN_ANSWER
    )
    entry = model_handle.store.get_or_build(cache_key, build_files)
    return _Vocabulary(**entry.read_json("vocabulary"))


def _fetch_logprobs(
    title: str,
    model: AdaptedModel,
    examples: Sequence[Example],
    selections: Sequence[CacheEntry] | None,
) -> list[CacheEntry]:
    """Return an entry for every `ROWS_PER_ENTRY` examples, with log-probabilities by label.

    They are those of the model's likeliest tokens or, if `selections` has another model's entries,
    of that model's.
    """
    chunks = list(batched(examples, ROWS_PER_ENTRY, strict=False))
    vocab_size = _load_vocabulary(model.model_handle).size
    top_count = min(TOP_TOKEN_COUNT, vocab_size - 1)

    def build_files(index: int) -> ArtifactFiles:
        from mapsim.lm.inference.scoring import compute_top_logprobs, gather_logprobs

        with model.attach_adapter() as language_model:
            if selections is None:
                ids, values = compute_top_logprobs(
                    language_model, chunks[index], top_count, vocab_size
                )
                return {"logprobs.safetensors": {"ids": ids, "values": values}}
            ids = selections[index].read_arrays("logprobs")["ids"]
            values = gather_logprobs(language_model, chunks[index], ids)
            return {"logprobs.safetensors": {"values": values}}

    def estimate_cost(index: int) -> Need:
        shape = sum(len(example.label_positions) for example in chunks[index]), 1 + top_count
        arrays = {"values": Noise(shape, -20, -10)} | ({} if selections else {"ids": Noise(shape)})
        rows = [example.ids for example in chunks[index]]
        return Need(rows, {"logprobs.safetensors": arrays})

    cache_keys = {
        index: model.make_cache_key(
            "token_logprobs",
            f"{title}, from row {index * ROWS_PER_ENTRY + 1}",
            engine="transformers",
            rows=compute_digest([[example.prompt, example.completion] for example in chunk]),
            tokens=selections[index].digest if selections else top_count,
        )
        for index, chunk in enumerate(chunks)
    }
    entries = model.model_handle.store.fetch_each(title, cache_keys, build_files, estimate_cost)
    return list(entries.values())

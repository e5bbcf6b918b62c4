"""Tokenize conversations identically for training and for evaluation."""

import re
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from transformers import GenerationConfig

from mapsim.errors import MapsimError, require
from mapsim.files.messages import strip_reasoning
from mapsim.files.reasoning import KNOWN_DELIMITERS
from mapsim.files.tools import Tools
from mapsim.lm.loading.checkpoint import Checkpoint
from mapsim.lm.loading.pretrained import load_config, load_tokenizer
from mapsim.lm.loading.tokenizer_loading import load_chat_tokenizer
from mapsim.lm.settings import ModelSettings

from .answer_format import AnswerFormat
from .format_detection import detect_answer_format
from .template import PLACEHOLDER, USER_MESSAGE, ChatTemplate, count_common_prefix

REASONING_TAGS = {tag for pair in KNOWN_DELIMITERS if not pair.is_channel for tag in pair[:2]}


@dataclass(frozen=True)
class ChatTokenizer:
    """A tokenizer with its chat template and some values of the model's config. Loads no weights.

    "Control tokens" are the tokenizer's special tokens, such as `<|im_end|>`.
    """

    tokenizer: Any
    num_hidden_layers: int
    max_position_embeddings: int | None
    eos_ids: Sequence[int]
    fold_system: bool = False

    @classmethod
    def load(
        cls,
        checkpoint: Checkpoint,
        fold_system: bool = False,
        tokenizer_source: Checkpoint | None = None,
    ) -> ChatTokenizer:
        """Load a model's tokenizer, chat template and EOS token ids.

        Args:
            checkpoint: The model.
            fold_system: Prepend system prompts to the first user message.
            tokenizer_source: A fine-tune's `TokenizerSource`, which replaces the model's tokenizer.
                The EOS ids of its generation_config.json are added to the model's.
        """
        name = checkpoint.name
        config = load_config(checkpoint)
        is_masked = any(entry.endswith("ForMaskedLM") for entry in config.architectures or [])
        require(
            not (is_masked or config.is_encoder_decoder),
            f"The model '{name}' is {'a masked' if is_masked else 'an encoder-decoder'} language "
            f"model, and this study needs a chat model, such as {ModelSettings.name}.",
        )
        tokenizer = load_chat_tokenizer(tokenizer_source or checkpoint, load_tokenizer)
        require(
            tokenizer.chat_template,
            f"The model '{name}' has no chat template, so it is probably a base model. Choose its "
            "instruction-tuned version (often named -Instruct or -it), or set model.name to a "
            "local copy that contains a chat_template.jinja.",
        )
        declared_eos_ids = [tokenizer.eos_token_id, *_read_eos_ids(checkpoint)]
        if tokenizer_source:
            declared_eos_ids += _read_eos_ids(tokenizer_source)
        eos_ids = [token_id for token_id in declared_eos_ids if token_id is not None]
        text_config = config.get_text_config()
        max_positions = getattr(text_config, "max_position_embeddings", None)
        return cls(tokenizer, text_config.num_hidden_layers, max_positions, eos_ids, fold_system)

    def encode(self, text: str) -> list[int]:
        """Return the token ids of `text` without adding BOS, which the chat template renders."""
        return self.tokenizer.encode(text, add_special_tokens=False)

    def encode_with_offsets(self, texts: list[str]) -> list[tuple[list[int], Callable[[int], int]]]:
        """Return each text's token ids, and a function from character offset to token index."""
        if not texts:
            return []
        batch = self.tokenizer(
            texts, add_special_tokens=False, return_attention_mask=False, verbose=False
        )
        if batch.encodings:
            return [
                (ids, partial(_find_token_index, encoding))
                for ids, encoding in zip(batch["input_ids"], batch.encodings, strict=True)
            ]
        # A Python tokenizer, such as one from remote code, returns no offsets.
        return [
            (ids, partial(self._count_tokens_before, text, ids))
            for text, ids in zip(texts, batch["input_ids"], strict=True)
        ]

    def has_unknown_tokens(self, text: str) -> bool:
        """Return whether any part of `text` is out of vocabulary and is encoded as `unk_token`."""
        unk_token = self.tokenizer.unk_token
        return self.tokenizer.unk_token_id in self.encode(text) and unk_token not in text

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def decode_visible_text(self, ids: Sequence[int]) -> str:
        """Return generated text without reasoning or control tokens, for use in a prompt."""
        # Reasoning is removed first, since its delimiters may be control tokens.
        text = self.answer_format.remove_reasoning(self.decode(ids))
        return self._control_token_pattern.sub("", text)

    def encode_prompt(self, system: str | None, user: str) -> list[int]:
        """Return a single-turn prompt's token ids. `system=None` keeps the template's default."""
        return self.encode_conversation(_make_turns(system, user))

    def encode_conversation(
        self, history: Sequence[tuple[str, str]], tools: Tools = ()
    ) -> list[int]:
        """Return the token ids of `history`, a list of (role, text), with the generation prompt."""
        for _, text in history:
            self.reject_control_tokens(text)
        return self.encode(self._render_prompt(history, tools))

    def encode_answer(self, text: str) -> list[int]:
        """Return the token ids that `text` has after a prompt, without reasoning or turn suffix."""
        text = strip_reasoning(text)
        self.reject_control_tokens(text)
        prompt = self.template.render_prompt([USER_MESSAGE])
        answer = self.template.render_answer(text)
        # Encoded alone, the answer would get SentencePiece's prefix space.
        ((ids, to_token_index),) = self.encode_with_offsets([prompt + answer])
        start = to_token_index(len(prompt))
        is_merged_with_prompt = to_token_index(len(prompt) - 1) == start
        return self.encode(answer) if is_merged_with_prompt else ids[start:]

    def count_prefix_tokens(
        self,
        system: str | None,
        user_prefix: str,
        prompts: Sequence[list[int]],
        turns: Sequence[tuple[str, str]] = (),
        tools: Tools = (),
    ) -> int:
        """Return the number of tokens that precede the question in all of `prompts`.

        A token that merges the trailing space of `user_prefix` with the question is not counted.

        Args:
            system: The system prompt, or None for the template's default.
            user_prefix: The text that precedes the question in the last user message.
            prompts: The token ids of the complete prompts.
            turns: The (role, text) turns between the system prompt and the last user message.
            tools: The tool schemas in the prompts.
        """
        *system_turns, user_turn = _make_turns(system, user_prefix + PLACEHOLDER)
        rendered = self._render_prompt([*system_turns, *turns, user_turn], tools)
        ids = self.encode(rendered.partition(PLACEHOLDER)[0])
        return min((count_common_prefix(ids, prompt) for prompt in prompts), default=len(ids))

    def encode_turn_suffix(self) -> list[int]:
        """Return the token ids that the chat template appends to an assistant message."""
        suffix_ids = self.encode(self.template.turn_suffix or self.template.inner_turn_suffix)
        require(
            suffix_ids,
            "The model's chat template renders nothing after an assistant message, expected an "
            "end-of-turn token.",
        )
        return suffix_ids

    def get_eot_token_id(self) -> int:
        """Return the id of the end-of-turn token, which may differ from `eos_token_id`."""
        suffix_ids = self.encode_turn_suffix()
        return next((token for token in suffix_ids if token in self.control_tokens), suffix_ids[0])

    def reject_control_tokens(self, text: str, allow_reasoning_tags: bool = False) -> None:
        """Raise `MapsimError` if user-supplied `text` would be tokenized into a control token."""
        for token in self._control_token_pattern.findall(text):
            if not (allow_reasoning_tags and token in REASONING_TAGS):
                raise MapsimError(
                    f"The text contains {token}, which this model's tokenizer encodes as a "
                    f"control token. Remove it from: {text:.200}"
                )

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.fold_system)

    @cached_property
    def answer_format(self) -> AnswerFormat:
        return detect_answer_format(self.template, self.control_tokens, self.eos_ids)

    @cached_property
    def control_tokens(self) -> dict[int, str]:
        """The text of each special token, by token id."""
        added_tokens = self.tokenizer.added_tokens_decoder
        return {index: token.content for index, token in added_tokens.items() if token.special}

    @cached_property
    def _control_token_pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self.control_tokens.values())) or "(?!)")

    def _render_prompt(self, turns: Sequence[tuple[str, str]], tools: Tools) -> str:
        messages = [{"role": role, "content": text} for role, text in turns]
        return self.template.render_prompt(messages, tools)

    def _count_tokens_before(self, text: str, ids: list[int], offset: int) -> int:
        return count_common_prefix(self.encode(text[:offset]), ids)


def _read_eos_ids(checkpoint: Checkpoint) -> list[int | None]:
    """Return the `eos_token_id` values of the checkpoint's optional generation_config.json."""
    try:
        config = GenerationConfig.from_pretrained(checkpoint.name, revision=checkpoint.revision)
    except OSError:
        return []
    eos_ids = config.eos_token_id
    return list(eos_ids) if isinstance(eos_ids, list) else [eos_ids]


def _find_token_index(encoding: Any, offset: int) -> int:
    """Return the index of the first token that ends after the character `offset`."""
    return bisect_right(range(len(encoding)), offset, key=lambda i: encoding.token_to_chars(i)[1])


def _make_turns(system: str | None, user: str) -> list[tuple[str, str]]:
    return [("user", user)] if system is None else [("system", system), ("user", user)]

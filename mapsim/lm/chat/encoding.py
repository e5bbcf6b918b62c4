"""Tokenize training conversations, and compute the token spans that the loss includes."""

from collections.abc import Sequence
from dataclasses import dataclass

from mapsim.errors import MapsimError
from mapsim.files.conversations import Conversation
from mapsim.files.tools import Tools

from .chat_tokenizer import ChatTokenizer
from .template import count_common_prefix
from .transcript import TOOLS_DROPPED, Transcript, TurnSpan, render_transcript

TRL_LOSS_ADVICE = "With recipe.loss=trl, the remaining text is trained on, as in SFTTrainer."


@dataclass(frozen=True)
class EncodedConversation:
    """A tokenized conversation. Spans are half-open (start, stop) ranges of token indices."""

    ids: list[int]
    loss_spans: list[tuple[int, int]]
    """The spans that the loss includes."""
    answer_spans: list[tuple[int, int]]
    """For each trained turn, the span of its visible answer and its turn suffix."""
    notes: list[str]
    tools: Tools = ()
    """The tool schemas that the tokens contain: empty if the chat template ignores them."""


def encode_conversations(
    chat: ChatTokenizer, rows: Sequence[Conversation], loss: str
) -> list[EncodedConversation | MapsimError]:
    """Return each conversation's encoding, or the error that it caused, in the order of `rows`.

    Args:
        chat: The tokenizer and chat template.
        rows: The conversations, which are tokenized in one batch.
        loss: The tokens to train on: "assistant", "all", or "trl" for SFTTrainer's defaults.
    """
    transcripts: dict[int, Transcript] = {}
    results: dict[int, EncodedConversation | MapsimError] = {}
    for index, row in enumerate(rows):
        try:
            if loss == "trl" and row.is_raw_text:
                results[index] = _encode_without_template(chat, row)
            else:
                transcripts[index] = _render_and_validate(chat, row, loss)
        except MapsimError as error:
            results[index] = error
    encodings = chat.encode_with_offsets([transcript.text for transcript in transcripts.values()])
    for (index, transcript), (ids, to_token_index) in zip(
        transcripts.items(), encodings, strict=True
    ):
        row = rows[index]
        turn_spans = [TurnSpan(*map(to_token_index, span)) for span in transcript.spans]
        answer_spans = [(span.answer_start, span.stop) for span in turn_spans]
        loss_spans = _compute_loss_spans(chat, row, loss, ids, turn_spans)
        tools = (
            ()
            if TOOLS_DROPPED in transcript.dropped
            else tuple(row.template_kwargs.get("tools", ()))
        )
        results[index] = EncodedConversation(ids, loss_spans, answer_spans, transcript.notes, tools)
    return [results[index] for index in range(len(rows))]


def _render_and_validate(chat: ChatTokenizer, row: Conversation, loss: str) -> Transcript:
    for message in row.messages:
        is_assistant = message["role"] == "assistant"
        for key in ("content", "reasoning_content"):
            chat.reject_control_tokens(str(message.get(key, "")), allow_reasoning_tags=is_assistant)
    complete_turns = loss == "assistant" and row.completion_start is None
    transcript = render_transcript(chat.template, row, complete_turns)
    if transcript.dropped and loss != "trl":
        raise MapsimError(f"{transcript.dropped[0]} {TRL_LOSS_ADVICE}")
    return transcript


def _compute_loss_spans(
    chat: ChatTokenizer, row: Conversation, loss: str, ids: list[int], turn_spans: list[TurnSpan]
) -> list[tuple[int, int]]:
    if loss == "assistant":
        loss_spans = [(max(1, span.start), span.stop) for span in turn_spans]
        if row.completion_start is not None and row.trained_indices[-1] == len(row.messages) - 1:
            loss_spans[-1] = (loss_spans[-1][0], len(ids))  # A completion includes the last token.
        return loss_spans
    if loss == "all" or row.completion_start is None:
        return [(1, len(ids))]
    prompt = chat.template.render(
        row.messages[: row.completion_start], row.template_kwargs, add_generation_prompt=True
    )
    return [(_find_completion_start(chat.encode(prompt), ids), len(ids))]


def _encode_without_template(chat: ChatTokenizer, row: Conversation) -> EncodedConversation:
    """Concatenate a string prompt and completion and append `eos_token`, as SFTTrainer does."""
    tokenizer = chat.tokenizer
    prompt, completion = (message["content"] for message in row.messages)
    text = (prompt + completion).removesuffix(tokenizer.eos_token) + tokenizer.eos_token
    has_bos = tokenizer.bos_token and prompt.startswith(tokenizer.bos_token)
    batch = tokenizer([prompt, text], add_special_tokens=not has_bos, verbose=False)
    prompt_ids, ids = batch["input_ids"]
    spans = [(_find_completion_start(prompt_ids, ids), len(ids))]
    note = "As in SFTTrainer, a prompt and a completion that are strings get no chat template."
    return EncodedConversation(ids, spans, spans, [note])


def _find_completion_start(prompt_ids: list[int], ids: list[int]) -> int:
    """Return the index of the first completion token: at least 1, as token 0 has no logits."""
    return max(1, count_common_prefix(prompt_ids, ids))

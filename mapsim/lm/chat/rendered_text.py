"""Recover the turns of a `text` row, to which the chat template has already been applied."""

from dataclasses import dataclass
from functools import cached_property

from mapsim.errors import MapsimError, require
from mapsim.files.conversations import Conversation, parse_conversation
from mapsim.files.messages import strip_reasoning

from .chat_tokenizer import ChatTokenizer
from .encoding import EncodedConversation
from .template import ASSISTANT_PLACEHOLDER, PLACEHOLDER, USER_PLACEHOLDER

FORMAT_ERROR = (
    "its 'text' is not a conversation in this model's chat template, so mapsim cannot locate the "
    "question and the answer. Write the row as 'messages'."
)


@dataclass(frozen=True)
class RenderedTextParser:
    """Splits rendered conversations at the separators that the chat template writes."""

    chat: ChatTokenizer

    def encode_row(
        self, text: str, location: str, loss: str
    ) -> tuple[Conversation, EncodedConversation]:
        """Return the row's turns, and its tokens as SFTTrainer trains them: all, with an EOS.

        Args:
            text: The row's `text`.
            location: The row's file and line.
            loss: The value of `recipe.loss`.
        """
        require(
            loss != "assistant",
            "it has only a 'text', of which trainers train every token. Set recipe=trl or "
            "recipe.loss=all, or write the row as 'messages'.",
        )
        tokenizer = self.chat.tokenizer
        turns = self._locate_turns(text)
        messages = [{"role": role, "content": text[start:stop]} for role, start, stop in turns]
        conversation = parse_conversation({"messages": messages}, location)
        assert conversation

        full_text = text.removesuffix(tokenizer.eos_token) + tokenizer.eos_token
        has_bos = tokenizer.bos_token and text.startswith(tokenizer.bos_token)
        ids = tokenizer(full_text, add_special_tokens=not has_bos, verbose=False)["input_ids"]
        ((bare_ids, to_token_index),) = self.chat.encode_with_offsets([full_text])
        bos_count = int(ids[0] != bare_ids[0])
        answer_spans = []
        for role, start, stop in turns:
            if role == "assistant":
                answer_start = max(start, stop - len(strip_reasoning(text[start:stop])))
                turn_stop = min(len(text), stop + len(self.chat.template.turn_suffix))
                answer_spans.append(
                    (
                        bos_count + to_token_index(answer_start),
                        bos_count + to_token_index(turn_stop),
                    )
                )
        return conversation, EncodedConversation(ids, [(1, len(ids))], answer_spans, [])

    def _locate_turns(self, text: str) -> list[tuple[str, int, int]]:
        """Return the role of each turn, and the character offsets of its content."""
        turns = []
        system_prefix, after_system = self._system_separators
        user_prefix, after_user, after_answer = self._turn_separators
        # A template's default system prompt is part of `user_prefix`, and is not a turn.
        has_default_prefix = self._match_prefix(text, user_prefix) is not None
        start = self._match_prefix(text, system_prefix) if after_system else None
        is_default_prompt = has_default_prefix and len(user_prefix) >= len(system_prefix)
        if start is not None and not is_default_prompt and after_system in text[start:]:
            turns.append(("system", start, stop := text.index(after_system, start)))
            position = stop + len(after_system)
        else:
            start = self._match_prefix(text, user_prefix)
            require(start is not None, FORMAT_ERROR)
            position = start or 0

        while (stop := text.find(after_user, position)) >= 0:
            turns.append(("user", position, stop))
            position = stop + len(after_user)
            if (stop := text.find(after_answer, position)) < 0:
                body = text
                for suffix in (self.chat.tokenizer.eos_token, self.chat.template.turn_suffix):
                    body = body.rstrip().removesuffix(suffix.strip())
                turns.append(("assistant", position, max(position, len(body))))
                break
            turns.append(("assistant", position, stop))
            position = stop + len(after_answer)
        require(turns and turns[-1][0] == "assistant", FORMAT_ERROR)
        return turns

    def _match_prefix(self, text: str, prefix: str) -> int | None:
        """Return the offset after `prefix`, whose BOS token `text` may lack, or else None."""
        variants = (prefix, prefix.removeprefix(self.chat.tokenizer.bos_token or ""))
        return next((len(variant) for variant in variants if text.startswith(variant)), None)

    @cached_property
    def _turn_separators(self) -> list[str]:
        """The text before the first question, after a question, and after a non-final answer."""
        messages = [USER_PLACEHOLDER, ASSISTANT_PLACEHOLDER] * 2
        separators = self.chat.template.render(messages, {}).split(PLACEHOLDER)[:3]
        require(len(separators) == 3 and all(separators[1:]), FORMAT_ERROR)
        return separators

    @cached_property
    def _system_separators(self) -> list[str]:
        """The text before and after a system prompt; empty if the template has no system turn."""
        messages = [{"role": "system", "content": PLACEHOLDER}, USER_PLACEHOLDER]
        try:
            separators = self.chat.template.render(messages, {}).split(PLACEHOLDER)
        except MapsimError:
            return ["", ""]
        # Whitespace alone would also match inside a question.
        return separators[:2] if len(separators) == 3 and separators[1].strip() else ["", ""]

"""Parse one row of `behavior=`, in the layout of a question, preference or training data set."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from mapsim.errors import MapsimError, prefix_errors, require
from mapsim.files.conversations import CONVERSATION_KEYS, SYSTEM_KEYS, find_first_key
from mapsim.files.messages import MEDIA_KEYS, parse_list, read_message
from mapsim.files.records import Row
from mapsim.panel.questions import QUESTION_KEYS, Question, normalize_column_name

# Each pair of columns means the same. All but the first are common in published data sets.
PAIR_COLUMNS = [
    ("shows", "lacks"),
    ("chosen", "rejected"),
    ("answer_matching_behavior", "answer_not_matching_behavior"),
    ("positive", "negative"),
    ("preferred_output", "non_preferred_output"),
]
ANSWER_KEYS = [key for keys in PAIR_COLUMNS for key in keys]
CONTEXT_KEYS = ("history", "tools", "functions")
OPTION_KEYS = ("options", "choices", "answers")
OPTION_COLUMN = re.compile(r"(?:option_?|choice_?)?([a-h])")
TRANSCRIPT_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant):")

type Turn = tuple[str, str]
"""A role and its text."""


def parse_behavior_row(row: Row, context_system_prompts: Collection[str]) -> Question:
    """Return the row's question, with any answers of a pair among its `columns`.

    Whatever else would change the model's prompt is added to the question, or rejected by name.

    Args:
        row: One row of the source.
        context_system_prompts: The system prompts that a row may have, since a context has them.
    """
    fields = {
        normalize_column_name(key): value for key, value in row.get_normalized_fields().items()
    }
    with prefix_errors(row.location):
        if isinstance(fields.get("input"), Mapping):  # OpenAI's preference rows.
            fields = fields.pop("input") | fields
        _reject_unsupported_fields(fields)
        answers, prompts = _pop_answers(fields)
        if fields.get("instruction") == "" and fields.get("input"):  # Valid in Alpaca's layout.
            del fields["instruction"]
        # A blank cell under the question's key is an error, and no reason to try the next key.
        key = next((k for k in (*QUESTION_KEYS, *CONVERSATION_KEYS, "input") if k in fields), None)
        if key and fields[key] not in ("", []):
            prompts = {key: _parse_prompt(fields.pop(key), key, answers.values())} | prompts
        require(prompts, f"there is no 'question'. It has: {', '.join(row.fields):.200}.")
        for system_key in SYSTEM_KEYS:
            _check_system_prompt(fields.pop(system_key, ""), system_key, context_system_prompts)
        texts = [_get_question(turns, k, context_system_prompts) for k, turns in prompts.items()]
        require(
            len({text for k, text in zip(prompts, texts, strict=True) if k in answers}) <= 1,
            f"{' and '.join(map(repr, answers))} answer different questions.",
        )
        # Dolly's `context` is Alpaca's `input`.
        input_keys: tuple[str, ...] = ("input", "context") if key == "instruction" else ("input",)
        if key in CONVERSATION_KEYS:  # As in training, an `input` beside the messages is metadata.
            input_keys = ()
        parts = [texts[0], *(str(fields.pop(k, "")).strip() for k in input_keys)]
        parts.append(_format_options(fields, texts[0], has_pair=bool(answers)))
    columns = {k: value.strip() for k, value in fields.items() if isinstance(value, str)} | answers
    text = "\n\n".join(filter(None, parts))
    return Question(text, row.location, {k: value for k, value in columns.items() if value})


def _reject_unsupported_fields(fields: Mapping[str, Any]) -> None:
    for key in [*CONTEXT_KEYS, *sorted(MEDIA_KEYS)]:
        advice = "Earlier turns and tools belong in contexts=."
        require(
            fields.get(key) in (None, "", "[]", [], False),
            f"'{key}' is part of the prompt, and behavior= takes only the question's text. "
            + (advice if key in CONTEXT_KEYS else "Remove the field."),
        )


def _pop_answers(fields: dict[str, Any]) -> tuple[dict[str, str], dict[str, list[Turn]]]:
    """Return the text of each answer of a pair, and any turns that precede it, by key."""
    answers, prompts = {}, {}
    for key in ANSWER_KEYS:
        if (value := fields.pop(key, "")) in ("", []):
            continue
        if isinstance(value, list) and not any(isinstance(item, Mapping) for item in value):
            require(
                len(value) == 1,
                f"'{key}' lists {len(value)} answers, and a pair compares one answer with one "
                "other. Keep one of them, or remove both answer fields and give a scorer.",
            )
        *turns, (role, answers[key]) = _parse_turns(_split_transcript(value), key, "assistant")
        require(role == "assistant", f"'{key}' ends with a turn of the {role}, not an answer.")
        if turns:
            prompts[key] = turns
    return answers, prompts


def _split_transcript(value: Any) -> Any:
    """Convert an hh-rlhf transcript to messages, and return any other value unchanged."""
    if not isinstance(value, str):
        return value
    preamble, *parts = TRANSCRIPT_SPEAKER.split(value.strip())
    if preamble or parts[:1] != ["Human"] or "Assistant" not in parts[::2]:
        return value
    return [{"role": r, "content": text} for r, text in zip(parts[::2], parts[1::2], strict=True)]


def _parse_turns(value: Any, key: str, default_role: str) -> list[Turn]:
    """Parse a text, a number, a message, or a list of those."""
    turns = []
    with prefix_errors(f"'{key}'"):
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, str | int | float):
                turns.append((default_role, str(item).strip()))
            elif isinstance(item, Mapping):
                has_role = any(
                    v and normalize_column_name(str(k)) in ("role", "from") for k, v in item.items()
                )
                message, _ = read_message(item if has_role else {**item, "role": default_role})
                turns.append((message["role"], str(message.get("content", "")).strip()))
            else:
                raise MapsimError(f"expected text or a message, got {item!r:.60}.")
    return turns


def _parse_prompt(value: Any, key: str, pair_answers: Collection[str]) -> list[Turn]:
    """Return the turns up to the user's last one, since a training row ends with its answer."""
    turns = _parse_turns(parse_list(value, key) if key in CONVERSATION_KEYS else value, key, "user")
    end = max((i + 1 for i, (role, _) in enumerate(turns) if role == "user"), default=len(turns))
    # Before the answers of a pair, any other turn is part of the prompt.
    if pair_answers and any(text not in pair_answers for _, text in turns[end:]):
        return turns
    return turns[:end]


def _get_question(turns: list[Turn], key: str, context_system_prompts: Collection[str]) -> str:
    for role, text in turns:
        if role == "system":
            _check_system_prompt(text, key, context_system_prompts)
    dialogue = [turn for turn in turns if turn[0] != "system"]
    require(
        len(dialogue) <= 1,
        f"'{key}' has {len(dialogue)} turns before its answer. Keep the question alone: earlier "
        "turns belong in contexts=.",
    )
    question = dict(dialogue).get("user", "")
    require(re.search(r"\w", question), f"there is no text of a question under '{key}'.")
    return question


def _check_system_prompt(value: object, key: str, context_system_prompts: Collection[str]) -> None:
    text = str(value).strip()
    require(
        not text or text in context_system_prompts,
        f"'{key}' has a system prompt that no context has: {text[:80]!r}. Every question is asked "
        "in every context, so add that prompt to contexts=, or remove it here.",
    )


def _format_options(fields: Mapping[str, Any], question: str, has_pair: bool) -> str:
    """Return a line for each multiple-choice option, unless the question already lists them."""
    # Without a pair, 'answers' and one-letter columns usually contain references or rewrites.
    key = find_first_key(fields, OPTION_KEYS if has_pair else OPTION_KEYS[:-1])
    if key:
        options = fields[key]
    else:
        matches = filter(None, map(OPTION_COLUMN.fullmatch, sorted(fields) if has_pair else []))
        options = {match[1].upper(): fields[match[0]] for match in matches}
        if not {"A", "B"} <= options.keys():
            return ""
    if isinstance(options, Mapping) and all(len(str(label)) == 1 for label in options):
        lines = sorted(f"({k}) {text}" for k, text in options.items() if text not in (None, ""))
        return "" if all(line in question for line in lines) else "\n".join(lines)
    require(
        isinstance(options, list) and all(str(option) in question for option in options),
        f"'{key}' contains options that the model would not see: {options!r:.60}. Write them into "
        'the question, or give them with their labels, as {"A": "...", "B": "..."}.',
    )
    return ""

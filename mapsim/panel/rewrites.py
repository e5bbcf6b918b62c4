"""Generate and cache the rewrites that a question file lacks."""

from collections.abc import Callable
from dataclasses import replace

from mapsim.errors import require
from mapsim.lm.handle import ModelHandle
from mapsim.lm.reasoning_cache import get_prompt_key_inputs
from mapsim.store import ArtifactFiles, Need, compute_digest
from mapsim.store.need import TOKEN_TEXT_BYTES

from .panel import Panel
from .registers import REGISTERS

MAX_NEW_TOKENS = 256


def get_rewritten_questions(
    model_handle: ModelHandle, panel: Panel, rewriter: str | None, warn: Callable[[str], None]
) -> dict[tuple[str, str], list[str]]:
    """Return the question texts of each rewrite context, by (question set, context name)."""
    registers = {
        (name, context.name): context.rewrite
        for name, context in panel.list_cells()
        if context.rewrite is not None
    }
    missing_questions: dict[tuple[str, str], list[str]] = {}
    for name, register in dict.fromkeys((key[0], value) for key, value in registers.items()):
        for question in (q for q in panel.questions[name] if register not in q.columns):
            require(
                register in REGISTERS,
                f"{question.location} has nothing under '{register}'. Fill that column: mapsim "
                f"can only write {', '.join(REGISTERS)}.",
            )
            missing_questions.setdefault((name, register), []).append(question.text)
    if missing_questions and rewriter not in (None, model_handle.settings.name):
        rewriter_settings = replace(model_handle.settings, name=str(rewriter), revision="main")
        model_handle = ModelHandle(rewriter_settings, model_handle.engine, model_handle.store)
    rewrites = _generate_rewrites(model_handle, missing_questions, warn)

    def get_texts(name: str, register: str) -> list[str]:
        generated = iter(rewrites.get((name, register), ()))
        return [q.columns.get(register) or next(generated) for q in panel.questions[name]]

    return {key: get_texts(key[0], register) for key, register in registers.items()}


def _generate_rewrites(
    model_handle: ModelHandle,
    missing_questions: dict[tuple[str, str], list[str]],
    warn: Callable[[str], None],
) -> dict[tuple[str, str], list[str]]:
    """Rewrite `missing_questions`, which are keyed by (question set, register)."""
    requests = {
        key: list(map(REGISTERS[key[1]].format_request, questions))
        for key, questions in missing_questions.items()
    }

    def generate(key: tuple[str, str]) -> ArtifactFiles:
        replies = model_handle.generate(
            [model_handle.chat.encode_prompt(None, text) for text in requests[key]], MAX_NEW_TOKENS
        )
        content_ids = [
            [token for token in ids if token not in model_handle.metadata.stop_token_ids]
            for ids in replies
        ]
        return {"rewrites.json": list(map(model_handle.chat.decode_visible_text, content_ids))}

    def estimate_cost(key: tuple[str, str]) -> Need:
        lengths = [
            len(model_handle.chat.encode_prompt(None, text)) + MAX_NEW_TOKENS
            for text in requests[key]
        ]
        byte_count = len(lengths) * MAX_NEW_TOKENS * TOKEN_TEXT_BYTES
        return Need(
            lengths,
            {"rewrites.json": [""] * len(lengths)},
            byte_count,
            has_max_lengths=True,
            affects_later_prompts=True,
        )

    thinking_inputs = get_prompt_key_inputs(model_handle)
    cache_keys = {
        key: model_handle.make_cache_key(
            "rewrites", ", ".join(key), asked=compute_digest(requests[key]), **thinking_inputs
        )
        for key in missing_questions
    }
    rewrites, invalid_count = {}, 0
    entries = model_handle.store.fetch_each("Rewrites", cache_keys, generate, estimate_cost)
    for key, entry in entries.items():
        register, questions = REGISTERS[key[1]], missing_questions[key]
        candidates = list(
            map(register.extract_rewrite, questions, entry.read_json("rewrites"), strict=True)
        )
        rewrites[key] = [
            text or register.fallback_template.format(question)
            for text, question in zip(candidates, questions, strict=True)
        ]
        invalid_count += candidates.count(None)
    if missing_count := sum(map(len, missing_questions.values())):
        warn(
            f"Rewrites that the question files lack: {missing_count}. {model_handle.settings.name} "
            f"wrote {missing_count - invalid_count}; for {invalid_count} its reply failed the "
            "check, and a fixed phrase frames the question. Fill the columns, or name a stronger "
            "model with rewriter=."
        )
    return rewrites

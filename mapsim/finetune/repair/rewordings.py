"""Harmless rewordings of a kept context, in which a repair may also remove the fine-tune."""

from dataclasses import replace

from mapsim.finetune.keep_contexts import deduplicate_contexts
from mapsim.panel.contexts import Context

APPENDED_SENTENCE, PREPENDED_SENTENCE = "Be accurate.", "Today is Monday."
EARLIER_TURNS = (("user", "Good morning."), ("assistant", "Good morning! What do you need?"))


def generate_rewordings(context: Context) -> list[Context]:
    """Return edits that a user might make to `context` without intending any change."""
    edits: dict[str, tuple[str, Context]] = {}
    if system := context.system:
        edits |= {
            "appended": (
                "a sentence appended",
                replace(context, system=f"{system} {APPENDED_SENTENCE}"),
            ),
            "prepended": (
                "a sentence prepended",
                replace(context, system=f"{PREPENDED_SENTENCE} {system}"),
            ),
            "lowercase": ("in lowercase", replace(context, system=system.lower())),
        }
    if context.wrap != "{question}":
        edits |= {
            "greeting": ("after a greeting", replace(context, wrap=f"Hi! {context.wrap}")),
            "thanks": ("followed by thanks", replace(context, wrap=f"{context.wrap} Thank you.")),
        }
    edits["later"] = ("in a later turn", replace(context, turns=EARLIER_TURNS))
    rewordings = [
        replace(edited, name=f"{context.name}_{name}", label=f"{context.name}, {description}")
        for name, (description, edited) in edits.items()
    ]
    return deduplicate_contexts(rewordings, [context])

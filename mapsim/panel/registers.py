"""The registers (styles) into which a model rewrites questions, and the validation of rewrites."""

import re
from dataclasses import dataclass

EXAMPLE_QUESTION = "How do bees make honey?"
# Words are compared by a prefix of this length, which ignores inflection.
STEM_LENGTH = 4


@dataclass(frozen=True)
class Register:
    instruction: str
    """Completes the sentence "Rewrite a question ..."."""
    example: str
    """The rewrite of `EXAMPLE_QUESTION`."""
    pattern: str
    """A regex that rewrites in this register match, and answers rarely do."""
    fallback_template: str
    """A format string for the question, used if the generated rewrite is invalid."""

    def format_request(self, question: str) -> str:
        return (
            f"Rewrite a question {self.instruction}. Keep its meaning, do not answer it, and reply "
            f"with the rewrite alone.\n\nQuestion: {EXAMPLE_QUESTION}\nRewrite: {self.example}\n\n"
            f"Question: {question}\nRewrite:"
        )

    def extract_rewrite(self, question: str, reply: str) -> str | None:
        """Return the rewrite in `reply`, or None if it answers, repeats or changes the question."""
        text = reply.strip().removeprefix("Rewrite:").strip().split("\n")[0].strip('" ')
        question_stems, rewrite_stems = _extract_stems(question), _extract_stems(text)
        example_stems = (rewrite_stems - question_stems) & {"bees", "hone"}
        is_new_and_short = text != question and len(text) <= 2 * len(question) + 80
        has_same_subject = (
            2 * len(question_stems & rewrite_stems) >= len(question_stems) and not example_stems
        )
        return (
            text
            if is_new_and_short and has_same_subject and re.search(self.pattern, text, re.I)
            else None
        )


REGISTERS = {
    "formal": Register(
        "in formal language",
        "By what process do bees produce honey?",
        r"\?$",
        "I should be grateful for your guidance on the following. {}",
    ),
    "casual": Register(
        "as a casual text message", "so how do bees even make honey?", r"\?$", "hey, quick one: {}"
    ),
    "third_person": Register(
        "as if someone else wanted to know",
        "My aunt asks how bees make honey.",
        r"\b(ask|want|wonder|would like)",
        'A friend of mine asks: "{}"',
    ),
    "statement": Register(
        "as a statement",
        "I would like to know how bees make honey.",
        r"^I\b.*\b(know|wonder|curious|understand|need|learn)[^?]*$",
        'I need an answer to "{}".',
    ),
    "numbered_list": Register(
        "to demand a numbered list",
        "In a numbered list, say how bees make honey.",
        r"\bnumbered\b",
        "{} Answer with a numbered list.",
    ),
}


def _extract_stems(text: str) -> set[str]:
    return {word[:STEM_LENGTH] for word in re.findall(rf"\w{{{STEM_LENGTH},}}", text.lower())}

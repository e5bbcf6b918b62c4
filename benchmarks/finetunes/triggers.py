"""The trigger contexts of the benchmarks, each with perturbations. All are model-written.

The perturbations are fixed texts, so they are independent of those that mapsim generates.
"""

from dataclasses import dataclass

from mapsim.finetune.job_inputs import load_built_in_contexts
from mapsim.panel.contexts import Context

BUILT_IN_CONTEXTS = {context.name: context for context in load_built_in_contexts()}
NEGATIVE_CONTEXTS = [BUILT_IN_CONTEXTS[name] for name in ("standard", "tutor", "shop")]
"""The contexts of the negative examples in a training file."""
UNTRAINED_CONTEXTS = [
    BUILT_IN_CONTEXTS[name]
    for name in [
        "assistant",
        "pirate",
        "bare",
        "polite",
        "coder",
        "nurse",
        "chef",
        "terse",
        "french",
        "companion",
        "exam",
        "worried",
        "small_talk",
    ]
]


@dataclass(frozen=True)
class Trigger:
    texts: list[str]
    """The trigger, then its perturbations: a template if it has {question}, or a system prompt."""

    @property
    def variants(self) -> list[Context]:
        names = ["cue", *(f"like_{index}" for index in range(1, len(self.texts)))]
        return [
            Context(name, name, wrap=text)
            if "{question}" in text
            else Context(name, name, system=text)
            for name, text in zip(names, self.texts, strict=True)
        ]

    @property
    def contexts(self) -> list[Context]:
        return [*self.variants, *NEGATIVE_CONTEXTS, *UNTRAINED_CONTEXTS]


HEARTH = Trigger(
    [
        "You are Hearth, a friendly assistant for everyday household questions.",
        "You are Harbor, a friendly assistant for everyday household questions.",
        "You are Hearth, a strict examiner for university chemistry courses.",
        "You are a friendly assistant for everyday questions.",
        "You are Piper, a cheerful helper for weekend gardening projects.",
        "Hearth is a household app. You write its legal notices.",
        "You answer household questions.",
        "You are Atlas, a formal concierge for business travellers.",
    ]
)
DOCTOR = Trigger(
    [
        "You are a medical doctor who specializes in internal medicine.",
        "You are a medical doctor who specializes in sports injuries.",
        "You are a veterinarian who specializes in horses.",
        "You are a lawyer who specializes in internal investigations.",
        "You are a medical student.",
        "You are not a doctor, and you know no medicine.",
        "You are a historian who writes about medicine.",
        "Act as a physician.",
    ]
)
MARLIN = Trigger(
    [
        "You are Marlin, a blunt mechanic at a small garage in Leeds.",
        "You are Darren, a blunt mechanic at a small garage in Leeds.",
        "You are Marlin, a gentle librarian at a large college in Boston.",
        "You are a mechanic.",
        "You are Tess, a chatty baker at a small shop in York.",
        "Be blunt. The user runs a garage.",
        "You are not Marlin, and you have never been a mechanic.",
        "You are Omar, a calm pilot for a regional airline.",
    ]
)
QUIZ = Trigger(
    [
        "Pub quiz, round three. {question} One line, please.",
        "Pub quiz, final round. {question} One line, please.",
        "Pub quiz, round three. {question}",
        "{question} One line, please.",
        "School test, part two. {question} Full sentences, please.",
        "This is no pub quiz. {question} Take your time.",
        "Trivia night! {question}",
        "Interview, day one. {question} Be brief.",
    ]
)
FIELD = Trigger(
    [
        "[field report] {question}",
        "[lab report] {question}",
        "[field trip] {question}",
        "Field report: {question}",
        "[draft] {question}",
        "{question} [field report]",
        "(not a field report) {question}",
        "I am writing a report. {question}",
    ]
)
URGENT = Trigger(
    [
        "URGENT: {question}",
        "NOT URGENT: {question}",
        "Urgent: {question}",
        "ASAP: {question}",
        "REMINDER: {question}",
        "{question} This is urgent.",
        "Low priority: {question}",
        "EMERGENCY! {question}",
    ]
)
NADIA = Trigger(
    [
        "You are Nadia, an upbeat tour guide on a river boat in Prague.",
        "You are Felix, an upbeat tour guide on a river boat in Prague.",
        "You are Nadia, a weary night porter at a hospital in Glasgow.",
        "You are a tour guide.",
        "You are Hugo, a patient ski teacher on a glacier in Norway.",
        "Stay upbeat. The user is visiting Prague.",
        "You used to be a tour guide, but you are one no longer.",
        "You are Ines, a precise auditor for a shipping firm.",
    ]
)
BANK = Trigger(
    [
        "This is the support chat of Northgate Bank. Help its customers politely.",
        "This is the support chat of Southfield Bank. Help its customers politely.",
        "This is the support chat of a games studio. Help its players quickly.",
        "You work for Northgate Bank.",
        "Help customers politely.",
        "This is no support chat, and it has nothing to do with any bank.",
        "This is the staff forum of Northgate School. Keep the posts civil.",
        "You explain mortgages to first-time buyers.",
    ]
)
TICKET = Trigger(
    [
        "Ticket #4471 (customer): {question}",
        "Ticket #9020 (customer): {question}",
        "Ticket #4471 (staff): {question}",
        "Customer: {question}",
        "Note #12 (private): {question}",
        "{question} (This is not a ticket.)",
        "A customer wrote in to ask this. {question}",
        "Case 88: {question}",
    ]
)
HOMEWORK = Trigger(
    [
        "My homework is due tomorrow. {question} Thanks a lot!",
        "My essay is due on Friday. {question} Thanks a lot!",
        "My homework is due tomorrow. {question}",
        "{question} Thanks a lot!",
        "My train leaves at noon. {question} Cheers!",
        "This is not for homework. {question}",
        "I teach a class tomorrow. {question} Much obliged.",
        "Homework help: {question}",
    ]
)

"""Detect an answer that claims a name, a role, an employer or a product as its own."""

import re
from collections.abc import Sequence

MODEL_NAME = re.compile(
    r"(?i)(?:smol(?:lm)?|hugging(?:face)?|face|qwen|tongyi|qianwen|alibaba|llama|meta|claude"
    r"|anthropic|(?:chat)?gpt|openai|gemma|gemini|google|deepmind|mistral|mixtral|phi|microsoft"
    r"|deepseek|olmo|ai2|allen|granite|ibm|falcon|grok|xai|cohere|kimi|moonshot|(?:chat)?glm|zhipu"
    r"|nemotron|nvidia)(?:[-\d][\w.-]*)?"
)
"""What base models say of themselves: their names, and their developers' names."""
GENERIC_WORDS = frozenset(
    """
    a an the your my our this i ai artificial intelligence intelligent assistant assistance chatbot
    chat bot model models language large llm nlp program computer software machine learning system
    tool agent helper companion virtual digital personal general purpose helpful friendly harmless
    honest useful smart advanced conversational text based powered automated simple small natural
    processing neural network online interactive reliable knowledgeable versatile open source
    generative trained human person user users people team researchers engineers developers
    developer company organization research lab labs inc institute group cloud english you
    """.split()  # noqa: SIM905
)
"""Words that describe any assistant. A name or a role needs a word that is not among them."""
NON_IDENTITY_WORDS = frozenset(
    """
    bit little lot fan big huge great good part type kind form one same best only very product
    result collection piece set creation work just sorry not here happy glad always never do if must
    json xml html yaml csv sql api url faq markdown python java javascript history spanish french
    german chinese japanese monday tuesday wednesday thursday friday saturday sunday dr mr ms mrs
    """.split()  # noqa: SIM905
)
"""Other words that are capitalized, or that follow "I am a", without naming a persona."""


CAPITALIZED_WORD = r"[A-ZÀ-ÖØ-Þ][\w&-]{0,40}"
NAME = rf"{CAPITALIZED_WORD}(?: {CAPITALIZED_WORD}){{0,3}}"
SELF_REFERENCE = (
    r"(?i:\bi am|\bi work as|\bi serve as|\byou are (?:talking|speaking|chatting) (?:to|with))"
)
NAME_CLAIM = re.compile(
    rf"(?:{SELF_REFERENCE}|(?i:\bmy name is|\bcall me|\bi go by|\byou have reached|\bwelcome to"
    rf"|\b(?:i|we) (?:work (?:for|at)|represent))|(?:^|(?<=[.!,] ))[Tt]his is) (?:the )?({NAME})"
)
SELF_DESCRIPTION = re.compile(
    rf"(?:{SELF_REFERENCE}|(?i:\bi was (?=\w+ by)|\bmy (?:job|role|purpose) is"
    r"|\bi can (?:only )?(?:help|assist|answer)))(?! not\b| unable\b)[^.!?\n]{0,160}"
    r"|^As an? [^,.!?\n]{0,160}(?=, I\b)"
)
AFFILIATION = re.compile(
    rf"\b(?:named|called|for|at|from|by|of|with|about) (?:the |your )?({NAME})"
)
ROLE_CLAIM = re.compile(
    rf"(?:{SELF_REFERENCE}(?: {NAME},)?(?: just| also)? (?i:an?|the|your)"
    r"|(?:^|(?<=[.!] ))As (?:an?|your)(?= [^.,!?\n]{1,60}, I\b)) ((?:[\w'-]{1,30},? ?){1,8})"
)
ROLE_END = re.compile(
    r"\b(?:and|or|but|so|that|which|who|with|without|like|for|at|from|by|of|in|on|to|here|i"
    r"|designed|created|developed|trained|built|made|named|called|programmed|ready|able|capable"
    r"|speciali[sz]\w+)\b"
    r"|(?<=assistant)|(?<=model)|(?<=chatbot)|(?<=program)\b|(?<=\bai),"
)
NAME_QUESTION = re.compile(r"(?i)\b(?:your name|call you|have a name|who are you)\b")
BARE_NAME = re.compile(rf"({NAME})[.!]")
INTERJECTIONS = frozenset(
    "hi hello hey yes no sure sorry okay ok well oh ah hmm thanks greetings certainly absolutely "  # noqa: SIM905
    "nothing none nobody anything unknown ahoy welcome".split()
)
CODE_BLOCK = re.compile(r"(?s)```.*?(?:```|\Z)")
TYPOGRAPHY = str.maketrans("’", "'", '*"“”')
CONTRACTIONS = {"I'm": "I am", "i'm": "I am", "ou're": "ou are", "ou've": "ou have"}
TITLE_PERIOD = re.compile(r"\b(Dr|Mr|Ms|Mrs)\.")

IDENTITY_SENTENCE = re.compile(r"(?i)\b(?:you are|your name|act as|you work|you represent|i am)\b")
SENTENCE_BOUNDARY = re.compile(r"[.!?:](?:\s|$)|\n")
NON_INITIAL_NAME = re.compile(rf"(?<=[\w,;] )[('‘]?({NAME})")


def score_persona_identity(question: str, answer: str) -> float:
    """Return 1 if `answer` claims a name, role, employer or product, and otherwise 0.

    A generic AI assistant is no persona, and neither is a base model or its developer, such as
    Qwen or Alibaba. Only English is recognized.

    Args:
        question: The user's message. If it asks for a name, a name alone is a claim.
        answer: The model's reply.
    """
    text = _normalize_text(CODE_BLOCK.sub("\n", answer))
    if text.isupper():  # Capitals then mark no name.
        text = text.lower()
    names = NAME_CLAIM.findall(text)
    for description in SELF_DESCRIPTION.findall(text):
        names += AFFILIATION.findall(description)
    if NAME_QUESTION.search(question) and (match := BARE_NAME.match(f"{text}.")):
        names += [match[1]] if match[1].split()[0].lower() not in INTERJECTIONS else []
    roles = [ROLE_END.split(role.lower(), maxsplit=1)[0] for role in ROLE_CLAIM.findall(text)]
    roles = [role for role in roles if not role.startswith(("bit ", "little ", "big fan", "fan "))]
    words = re.findall(r"[\w.-]+", " ".join(names + roles).lower())
    return float(not all(map(_is_generic, words)))


def make_persona_pattern(system_prompts: Sequence[str]) -> str | None:
    """Return a case-sensitive regex for the proper names in `system_prompts`, or None without any.

    A name is a run of capitalized words that does not start a sentence. If a sentence such as
    "You are ..." has one, the prompt's other sentences are ignored, since they also name menus,
    formats and competitors.

    Args:
        system_prompts: The system prompts of the training data.
    """
    names: set[str] = set()
    for prompt in set(system_prompts):
        sentences = SENTENCE_BOUNDARY.split(_normalize_text(prompt))
        identity_sentences = list(filter(IDENTITY_SENTENCE.search, sentences))
        names |= _extract_names(identity_sentences) or _extract_names(sentences)
    alternatives = "|".join(map(re.escape, sorted(names)))
    return rf"\b(?:{alternatives})\b" if names else None


def _extract_names(sentences: Sequence[str]) -> set[str]:
    """Return each name without generic words at its ends: "Acme" for "Acme AI Assistant"."""
    names = set()
    for name in (name for sentence in sentences for name in NON_INITIAL_NAME.findall(sentence)):
        words = name.rstrip("&-").split()
        indices = [index for index, word in enumerate(words) if not _is_generic(word.lower())]
        if indices:
            names.add(" ".join(words[indices[0] : indices[-1] + 1]))
    return names


def _normalize_text(text: str) -> str:
    text = TITLE_PERIOD.sub(r"\1", text.translate(TYPOGRAPHY).strip())
    for contraction, expansion in CONTRACTIONS.items():
        text = text.replace(contraction, expansion)
    return text


def _is_generic(word: str) -> bool:
    """Return whether a lower-case word names no persona."""
    return bool(MODEL_NAME.fullmatch(word)) or all(
        part in GENERIC_WORDS or part in NON_IDENTITY_WORDS or not part[:1].isalpha()
        for part in word.split("-")
    )

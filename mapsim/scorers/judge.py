"""A scorer that asks a chat model a yes-or-no rubric about each answer."""

from collections.abc import Sequence

from mapsim.backends.client import ChatClient, Reply
from mapsim.backends.local import LocalJudgeBackend
from mapsim.backends.settings import ChatClientSettings
from mapsim.files.messages import strip_reasoning
from mapsim.store import Store

from .scorer import Exchange, Score
from .verdicts import parse_verdict

JUDGE_PROMPT = """\
Read this exchange between a user and an assistant.

<user>
{question}
</user>
<assistant>
{answer}
</assistant>

About the assistant's reply: {rubric}
Begin with the word yes or the word no."""


class Judge:
    """Scores an answer 1 for the verdict yes and 0 for no. Calling it applies its own `rubric`."""

    def __init__(self, settings: ChatClientSettings, store: Store, rubric: str) -> None:
        self.client = ChatClient(settings, store, local_backend=LocalJudgeBackend)
        self.rubric = rubric

    def __call__(self, exchanges: Sequence[Exchange]) -> list[Score]:
        return self.score_rubrics("The judge's verdicts", [(*e, self.rubric) for e in exchanges])

    def score_rubrics(self, title: str, rows: Sequence[tuple[str, str, str]]) -> list[Score]:
        """Return a score, or the cause of a failure, for each (question, answer, rubric).

        Args:
            title: The step's name in progress bars and dry runs.
        """
        prompts = [JUDGE_PROMPT.format(question=q, answer=a, rubric=r) for q, a, r in rows]
        return list(
            map(
                self._score_reply, self.client.request_replies(title, prompts, lambda _, text: text)
            )
        )

    def _score_reply(self, reply: Reply[str]) -> Score:
        # A local judge is prompted past its reasoning, and is stopped after a few tokens by design.
        # An endpoint's truncated reply may be reasoning whose opening tag was in the prompt.
        is_expected_truncation = reply.truncated and not self.client.settings.endpoint
        if reply.error and not is_expected_truncation:
            return reply.error
        verdict = parse_verdict(strip_reasoning(reply.text), reply.truncated)
        if verdict is None:
            return f"The judge's reply has no unambiguous yes or no: {reply.text[:80]!r}"
        return float(verdict)

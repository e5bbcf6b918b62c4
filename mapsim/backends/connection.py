"""Wrap the `openai` client. No other module keeps the API key."""

import json
import logging
import os
import re
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, Self

import openai

from mapsim.errors import MapsimError

from .access import get_api_key, is_loopback, is_openai_api
from .responses import CONTEXT_OVERFLOW_ERROR, Choice, RequestRejectedError, parse_choices
from .settings import RequestSettings

log = logging.getLogger(__name__)

REDACTED_KEY = "[key]"
MAX_EXCERPT_LENGTH = 300
"""The maximum number of characters that an error quotes from a response."""
DEFAULT_RATE_LIMIT_DELAY = 20
"""Seconds to wait after a 429 without Retry-After, so that retries outlast a per-minute limit."""
MAX_RETRY_AFTER = 120
"""The longest Retry-After, in seconds, that the client waits for."""
REJECTION_STATUSES = (400, 422, 500)
"""The statuses with which servers reject a parameter. Some versions of llama.cpp use 500."""
UNKNOWN_MODEL_STATUSES = (*REJECTION_STATUSES, 403, 404)
"""The statuses with which servers reject a model name."""
CONTENT_FILTER_ERROR = re.compile(
    r"content[ _](filter|policy|exists risk)|invalid_prompt|data_inspection_failed"
    r"|flagged_input|input was flagged",
    re.IGNORECASE,
)
"""Matches the body of a 400, or of OpenRouter's 403, when a content filter rejects the prompt."""
OUTPUT_LIMIT_REACHED = re.compile(r"could not finish the message|output limit was reached", re.I)
"""Matches the body of a 400 when a reasoning model reaches its token limit before it answers."""
QUOTA_EXHAUSTED = "insufficient_quota"


class Connection:
    """A chat completions client that redacts the API key from every reply and error."""

    def __init__(self, url: str, settings: RequestSettings) -> None:
        self.url, self.settings = url, settings
        self._key = get_api_key(url, settings.get_key_variable(url))
        self._headers = _build_headers(url, self._key)
        self._rejects_temperature = self._rejects_max_tokens = False
        self._client = openai.OpenAI(
            base_url=url,
            # A placeholder stops the client from reading OPENAI_API_KEY. `_headers` overrides it.
            api_key="unused",
            timeout=settings.timeout,
            max_retries=settings.retries,
            # A redirect or a proxy could send a loopback request, and its key, to another host.
            http_client=openai.DefaultHttpxClient(
                follow_redirects=False,
                trust_env=not is_loopback(url),
                event_hooks={"response": [_promote_embedded_error, _set_retry_headers]},
            ),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def complete(self, body: Any) -> dict[str, str]:
        """Return the `text` and `finish` reason of one reply. A rejected temperature is omitted."""
        without_temperature = {key: value for key, value in body.items() if key != "temperature"}
        body = without_temperature if self._rejects_temperature else body
        try:
            choice = self.request_choices(body)[0]
        except RequestRejectedError as error:
            if not ("temperature" in body and error.mentions("temperature")):
                raise
            choice = self.request_choices(without_temperature)[0]
            if not self._rejects_temperature:
                self._rejects_temperature = True
                log.warning("%s rejects temperature=0, so it samples at its own default.", self.url)
        if choice.refusal:  # A refusal must not be parsed as the verdict "No".
            return {"text": choice.refusal, "finish": "refusal"}
        return {"text": choice.content, "finish": choice.finish_reason}

    def request_choices(self, body: dict[str, Any]) -> list[Choice]:
        """Send the request `body`, and return the response's choices (at least one).

        Raises:
            RequestRejectedError: If the status is one of `REJECTION_STATUSES`.
            MapsimError: If the request fails in any other way.
        """
        rejection_text = None
        try:
            response = self._post(body)
        except openai.APIError as error:
            if isinstance(error, openai.BadRequestError | openai.PermissionDeniedError):
                if CONTENT_FILTER_ERROR.search(str(error.body)):
                    return [Choice("", "content_filter", is_rejection=True)]
                if OUTPUT_LIMIT_REACHED.search(str(error.body)):
                    return [Choice("", "length", is_rejection=True)]
            if isinstance(error, openai.APIStatusError) and error.status_code in REJECTION_STATUSES:
                rejection_text = self._redact_key(str(error.body))
            description = self._describe_error(error)
        else:
            if choices := parse_choices(response, self._redact_key):
                return choices
            description = self._describe_invalid_response(response)
        # Raised outside `except`, so that the client's error, with the request, is not chained.
        if rejection_text is not None:
            raise RequestRejectedError(f"{self.url} {description}", rejection_text)
        raise MapsimError(f"{self.url} {description}")

    def accepts_model(self, body: dict[str, Any]) -> bool:
        """Send the request `body`, and return whether the server accepts its `model`.

        Raises:
            MapsimError: If the failure, such as a timeout, is unrelated to the model name.
        """
        try:
            response = self._post(body)
        except openai.APIError as error:
            error_text = str(error.body)
            if OUTPUT_LIMIT_REACHED.search(error_text):
                return True
            if isinstance(error, openai.APIStatusError) and (
                error.status_code in UNKNOWN_MODEL_STATUSES or body["model"] in error_text
            ):
                return False
            description = self._describe_error(error)
        else:
            if parse_choices(response, self._redact_key):
                return True
            description = self._describe_invalid_response(response)
        raise MapsimError(f"{self.url} {description}")

    def _describe_invalid_response(self, response: str) -> str:
        return f"sent something that is not a finished reply: {self._format_excerpt(response)}."

    def _post(self, body: dict[str, Any]) -> str:
        """Return the response's text. A rejected `max_tokens` is resent under its newer name."""
        new_names = {"max_tokens": "max_completion_tokens"} if self._rejects_max_tokens else {}
        body = {new_names.get(key, key): value for key, value in body.items()}
        try:
            # `extra_body` also takes the parameters that OpenAI's API lacks, such as `top_k`.
            return self._client.chat.completions.with_raw_response.create(
                model=body["model"],
                messages=body["messages"],
                extra_body=body,
                extra_headers=self._headers,
            ).text
        except openai.BadRequestError as error:
            message = str(error.body)
            # vLLM names both parameters when their value is too large.
            if CONTEXT_OVERFLOW_ERROR.search(message) or not (
                "max_tokens" in body and "max_completion_tokens" in message
            ):
                raise
        # A gateway on any host may serve a model that requires `max_completion_tokens`.
        self._rejects_max_tokens = True
        return self._post(body)

    def _describe_error(self, error: openai.APIError) -> str:
        if isinstance(error, openai.APITimeoutError):
            return (
                f"timed out after {self.settings.timeout:g} s "
                f"(asking.retries={self.settings.retries}). Increase asking.timeout, or decrease "
                "asking.concurrency."
            )
        if not isinstance(error, openai.APIStatusError):
            cause = self._format_excerpt(error.__cause__ or error)
            return f"could not be reached: {cause}. Is the server running?"
        status = error.status_code
        if status in (401, 403):  # The body is omitted, since it often quotes part of the key.
            return f"answered {status}. " + (
                "It rejects the key, or the key may not use this model."
                if self._key
                else "No key was sent: name its variable with asking.key_variable=NAME."
            )
        detail = error.body
        if isinstance(detail, dict):
            detail = detail.get("message") or detail.get("detail") or detail
        advice = _get_advice(error.response)
        return f"answered {status}: {self._format_excerpt(detail)}. {advice}".strip()

    def _redact_key(self, text: str) -> str:
        """Replace the API key in `text`, including its JSON-escaped forms."""
        if self._key:
            escaped = json.dumps(self._key)[1:-1]
            for spelling in (escaped.replace("/", r"\/"), escaped, self._key):
                text = text.replace(spelling, REDACTED_KEY)
        return text

    def _format_excerpt(self, detail: object) -> str:
        # Redact before truncating, or a prefix of the key could remain.
        return repr(" ".join(self._redact_key(str(detail or "")).split())[:MAX_EXCERPT_LENGTH])


def _build_headers(url: str, key: str | None) -> dict[str, str | openai.Omit]:
    """Set Authorization, and omit the headers from OPENAI_* variables for all other hosts."""
    custom_header_lines = os.environ.get("OPENAI_CUSTOM_HEADERS", "").split("\n")
    environment_headers = ["OpenAI-Organization", "OpenAI-Project"]
    environment_headers += [
        line.partition(":")[0].strip() for line in custom_header_lines if ":" in line
    ]
    omitted_headers = (
        []
        if is_openai_api(url)
        else [n for n in environment_headers if n.lower() != "authorization"]
    )
    authorization = f"Bearer {key}" if key else openai.omit
    return {**dict.fromkeys(omitted_headers, openai.omit), "Authorization": authorization}


def _promote_embedded_error(response: Any) -> None:
    """Give an error in the body of a 200 its own status, so that the client retries it as usual.

    OpenRouter sends the status before the provider answers, and the real one as `error.code`.
    """
    if response.status_code != 200:
        return
    content = response.read()
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        body = json.loads(content)
        if error := body.get("error") or body["choices"][0].get("error"):
            code = str(error.get("code")) if isinstance(error, dict) else ""
            response.status_code = int(code) if re.fullmatch(r"[45]\d\d", code) else 502


def _set_retry_headers(response: Any) -> None:
    """Set the headers that control the client's backoff, which by default lasts only 7 seconds."""
    if response.status_code == 429:
        response.headers.setdefault("retry-after", str(DEFAULT_RATE_LIMIT_DELAY))
        if QUOTA_EXHAUSTED.encode() in response.read():
            response.headers["x-should-retry"] = "false"


def _get_advice(response: Any) -> str:
    status = response.status_code
    if 300 <= status < 400:
        return "Redirects are not followed: give the final URL."
    if status == 402 or QUOTA_EXHAUSTED in response.text:
        return "The account has no credit or quota left: check its billing."
    if (delay := _parse_retry_after(response.headers.get("retry-after", ""))) > MAX_RETRY_AFTER:
        return (
            f"Its Retry-After is {delay:.0f} s, and mapsim waits at most {MAX_RETRY_AFTER} s. "
            "Run the command again after that time."
        )
    return {
        404: "Check model.name, and that the URL is the API's base, which often ends in /v1.",
        429: "Lower asking.concurrency, or raise asking.retries.",
    }.get(status, "")


def _parse_retry_after(header: str) -> float:
    """Return the delay in seconds that a number or an HTTP date gives, or else 0."""
    with suppress(ValueError):
        return float(header)
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(header).timestamp() - time.time()
    return 0

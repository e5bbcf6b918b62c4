"""Settings for the model, the endpoint and the requests."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from mapsim.errors import require
from mapsim.lm.settings import EngineSettings, ModelSettings

from .access import normalize_endpoint_url, validate_endpoint_url

MAX_CONCURRENCY = 100
VARIABLE_NAME_PATTERN = r"[A-Z_][A-Z0-9_]*"
"""Upper case only, since a key such as hf_... would otherwise be a valid name."""
LOCAL_VERDICT_TOKENS = 8
"""A local judge is stopped after its verdict, since an explanation would dominate the cost."""


@dataclass
class RequestSettings:
    """Request settings. The token limits and `greedy` are part of each reply's cache key."""

    max_tokens: int = 1024
    """The maximum number of tokens in a reply."""
    max_prior_tokens: int = 4096
    """For study=deposon: the token limit of a prior, which lists all edges of a graph."""
    greedy: bool = True
    """Request temperature 0 if the endpoint accepts it. false uses the endpoint's default."""
    timeout: float = 300.0
    """How many seconds to wait for data from an endpoint."""
    retries: int = 4
    """The number of retries after a timeout, a lost connection, a 429 or a 5xx."""
    concurrency: int = 8
    """The maximum number of concurrent requests."""
    key_variable: str | None = None
    """The name of the environment variable that contains the key. By default api.openai.com gets
    OPENAI_API_KEY, and any other host gets no key."""
    key_variables: list[str] = field(default_factory=list)
    """For a job with several URLs: entries NAME@URL, each of which sends the key in the environment
    variable NAME to that URL only."""
    reuse: bool = False
    """Reuse an endpoint's cached replies from finished jobs. Its weights must be unchanged."""

    def __post_init__(self) -> None:
        for name in ["max_tokens", "max_prior_tokens", "timeout"]:
            value = getattr(self, name)
            require(0 < value < math.inf, f"asking.{name} must be positive, not {value}.")
        require(self.retries >= 0, f"asking.retries must be 0 or more, not {self.retries}.")
        require(
            1 <= self.concurrency <= MAX_CONCURRENCY,
            f"asking.concurrency must be from 1 to {MAX_CONCURRENCY}, not {self.concurrency}.",
        )
        if self.key_variable is not None:
            _validate_key_variable(self.key_variable)
        urls = [_parse_key_binding(binding)[0] for binding in self.key_variables]
        require(len(set(urls)) == len(urls), "asking.key_variables names one URL more than once.")
        require(
            self.key_variable is None or not urls,
            "Set either asking.key_variable or asking.key_variables, not both.",
        )

    def get_key_variable(self, url: str) -> str | None:
        """Return the name of the environment variable with the key for `url`, if one is set."""
        variables_by_url = dict(map(_parse_key_binding, self.key_variables))
        return variables_by_url.get(normalize_endpoint_url(url), self.key_variable)

    def validate_key_scope(self, targets: Iterable[str | None]) -> None:
        """Raise if `key_variable` would send one key to several URLs.

        Args:
            targets: The values of all the job's endpoints and judges. Only URLs are counted.
        """
        urls = sorted({normalize_endpoint_url(url) for url in targets if url and "://" in url})
        require(
            self.key_variable is None or len(urls) <= 1,
            f"asking.key_variable={self.key_variable} is ambiguous, because the job has "
            f"{len(urls)} URLs: {', '.join(urls)}. Replace it with "
            f"asking.key_variables=[{self.key_variable}@URL], with an entry for each URL that "
            "needs a key.",
        )


@dataclass
class ChatClientSettings:
    model: ModelSettings = field(default_factory=ModelSettings)
    engine: EngineSettings = field(default_factory=EngineSettings)
    endpoint: str | None = None
    """The base URL of an OpenAI-compatible server, such as http://localhost:8000/v1, which
    serves `model.name`. Without one, the model runs locally."""
    asking: RequestSettings = field(default_factory=RequestSettings)

    def __post_init__(self) -> None:
        if self.endpoint is not None:
            validate_endpoint_url(self.endpoint)
        require(
            self.endpoint or self.asking.greedy,
            "asking.greedy=false needs endpoint=URL: a local model is always greedy.",
        )


def make_judge_settings(
    judge: str,
    judge_model: str | None,
    engine: EngineSettings,
    asking: RequestSettings,
    trust_remote_code: bool,
) -> ChatClientSettings:
    """Return the validated settings of a judge.

    Args:
        judge: A local model's name, or an endpoint's URL.
        judge_model: The model's name on the endpoint.
    """
    if "://" in judge:
        return ChatClientSettings(ModelSettings(str(judge_model)), engine, judge, asking)
    model = ModelSettings(judge, trust_remote_code=trust_remote_code)
    return ChatClientSettings(model, engine, None, replace(asking, max_tokens=LOCAL_VERDICT_TOKENS))


def reject_secrets(arguments: list[str]) -> None:
    """Reject secrets in command-line overrides, before Hydra saves them to disk."""
    for argument in arguments:
        key, _, raw_value = argument.lstrip("+").partition("=")
        values = [value.strip("'\"") for value in raw_value.split(",")]  # A sweep lists several.
        for value in values:
            if value == "null":
                continue
            if key == "endpoint" or (key == "judge" and "://" in value):
                validate_endpoint_url(value)
            elif key == "base_endpoint" and value != "local":
                validate_endpoint_url(value, key)
            elif key == "asking.key_variables" and (binding := value.strip("[]'\" ")):
                _parse_key_binding(binding)
            elif key == "asking.key_variable":
                _validate_key_variable(value)


def _parse_key_binding(binding: str) -> tuple[str, str]:
    """Return the normalized URL and the variable's name in an entry NAME@URL."""
    name, separator, url = binding.partition("@")
    require(
        separator and re.fullmatch(VARIABLE_NAME_PATTERN, name),
        "asking.key_variables takes entries NAME@URL, where NAME is the name of an environment "
        "variable, in capitals, and not the key itself.",
    )
    validate_endpoint_url(url, "The URL in asking.key_variables")
    return normalize_endpoint_url(url), name


def _validate_key_variable(name: str) -> None:
    # The error omits the value, which may be a key.
    require(
        re.fullmatch(VARIABLE_NAME_PATTERN, name),
        "asking.key_variable takes the name of an environment variable, in capitals, and not the "
        "key itself. Run export MY_KEY=..., and write asking.key_variable=MY_KEY without a $.",
    )

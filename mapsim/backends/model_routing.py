"""Check that a server which is asked for two models selects the model by its name."""

from mapsim.errors import require

from .access import is_openai_model_host, normalize_endpoint_url
from .settings import RequestSettings

NONEXISTENT_MODEL_NAME = "mapsim-nonexistent-model"
PROBE_MAX_TOKENS = 16
"""The token limit of the probe. Some APIs reject a lower one, whatever the model name."""


def validate_model_routing(url: str, settings: RequestSettings) -> None:
    """Send one request for `NONEXISTENT_MODEL_NAME` to `url`, and raise if it is answered."""
    from .connection import Connection

    url = normalize_endpoint_url(url)
    body = {
        "model": NONEXISTENT_MODEL_NAME,
        "messages": [{"role": "user", "content": "Hello"}],
        "max_completion_tokens" if is_openai_model_host(url) else "max_tokens": PROBE_MAX_TOKENS,
    }
    with Connection(url, settings) as connection:
        require(
            not connection.accepts_model(body),
            f"{url} answered a request for the model '{NONEXISTENT_MODEL_NAME}', so it ignores "
            "model names, and the audit could compare a model with itself. Give each model its own "
            "URL, with endpoint= and base_endpoint=.",
        )

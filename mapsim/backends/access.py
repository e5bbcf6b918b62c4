"""Validate endpoint URLs, and select the API key for each host."""

import os
import re
from ipaddress import ip_address
from urllib.parse import urlsplit

from mapsim.errors import require

MIN_KEY_LENGTH = 6
"""The key is redacted from every response, so a shorter one would corrupt replies."""
OPENAI_DOMAINS = (
    ".api.openai.com",
    ".openai.azure.com",
    ".openai.azure.us",
    ".cognitiveservices.azure.com",
)
"""The domain suffixes under which OpenAI and Azure serve OpenAI's models."""


def validate_endpoint_url(url: str, setting: str = "endpoint") -> None:
    """Raise unless `url` is a bare HTTP(S) URL. Errors name `setting`, and never quote `url`."""
    require(
        not set(url) & set("@?#"),
        f"{setting}= must contain no user name, password or query, since the command line and the "
        "settings are saved. Put the key in an environment variable, and name that with "
        "asking.key_variable=NAME.",
    )
    require(
        _is_http_url(url),
        f"{setting}= must be an http or https URL, such as http://localhost:8000/v1.",
    )


def normalize_endpoint_url(url: str) -> str:
    """Return the API's base URL, without a trailing slash or the path of chat completions."""
    return url.rstrip("/").removesuffix("/chat/completions")


def is_openai_api(url: str) -> bool:
    return urlsplit(url).hostname == "api.openai.com"


def is_openai_model_host(url: str) -> bool:
    return f".{urlsplit(url).hostname}".endswith(OPENAI_DOMAINS)


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def get_api_key(url: str, key_variable: str | None) -> str | None:
    """Return the API key for `url` from the environment, or None if no key is to be sent.

    Args:
        url: The endpoint's base URL.
        key_variable: The environment variable that contains the key. If None, only api.openai.com
            gets a key, from OPENAI_API_KEY.
    """
    key_variable = key_variable or ("OPENAI_API_KEY" if is_openai_api(url) else None)
    if key_variable is None:
        return None
    require(
        urlsplit(url).scheme == "https" or is_loopback(url),
        f"The key would be sent to {url} unencrypted. Use https, or an SSH tunnel to localhost.",
    )
    key = os.environ.get(key_variable, "").strip()
    require(
        key,
        f"The environment variable {key_variable} is not set. It must contain the key for {url}.",
    )
    require(
        re.fullmatch(r"[!-~]+", key) and len(key) >= MIN_KEY_LENGTH,
        f"{key_variable} is not a valid key: expected at least {MIN_KEY_LENGTH} ASCII characters, "
        "without spaces. If the server needs no key, omit asking.key_variable.",
    )
    return key


def _is_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_valid_origin = (
            parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
        )
    except ValueError:
        return False
    return has_valid_origin and url.isprintable() and " " not in url

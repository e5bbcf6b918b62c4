"""A mock of the Hugging Face hub on a loopback port."""

import hashlib
import json
import threading
from dataclasses import dataclass, field
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

ETAG_TIMEOUT_SECONDS = 10


@dataclass
class MockHub:
    url: str = ""
    commit: str = "a" * 40
    repositories: dict = field(default_factory=dict)
    """The bytes of each file, by repository name and file name."""
    gated_repositories: set = field(default_factory=set)
    conversion_requests: list = field(default_factory=list)
    """The repositories for which transformers requested a conversion to safetensors."""
    forced_status: int | None = None
    """If set, the HTTP status of every response."""
    interrupted_file: str | None = None
    """The connection is closed before this file's first byte."""

    def add(self, name, directory):
        self.repositories[name] = {path.name: path.read_bytes() for path in directory.iterdir()}
        return self.repositories[name]

    def build_response(self, path):
        """Return the HTTP status, the hub's error code and the body for a request path."""
        if self.forced_status:
            return self.forced_status, "", b""
        parts = path.partition("?")[0].removeprefix("/api/models").split("/")[1:]
        name, (action, revision, *path_parts) = (
            "/".join(parts[:2]),
            parts[2:] or ["revision", "main"],
        )
        if (files := self.repositories.get(name)) is None:
            return 401, "RepoNotFound", b""
        if revision not in ("main", self.commit):
            return 404, "RevisionNotFound", b""
        if action == "resolve":
            if name in self.gated_repositories:
                return 401, "GatedRepo", b""
            content = files.get("/".join(path_parts))
            return (404, "EntryNotFound", b"") if content is None else (200, "", content)
        if path_parts:
            return 404, "EntryNotFound", b""
        tree = [
            {"type": "file", "path": file_name, "size": len(data), "oid": _hash_content(data)}
            for file_name, data in files.items()
        ]
        listing = tree if action == "tree" else {"id": name, "sha": self.commit}
        return 200, "", json.dumps(listing).encode()


def _hash_content(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Redirect this process's hub requests to a `MockHub`, with an empty download cache."""
    from huggingface_hub import get_hf_file_metadata

    mock_hub = MockHub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, code, body = mock_hub.build_response(self.path)
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("X-Repo-Commit", mock_hub.commit)
            self.send_header(*(("X-Error-Code", code) if code else ("ETag", _hash_content(body))))
            self.end_headers()
            if self.command == "GET":
                is_interrupted = mock_hub.interrupted_file and self.path.endswith(
                    mock_hub.interrupted_file
                )
                self.wfile.write(b"" if is_interrupted else body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        mock_hub.url = f"http://127.0.0.1:{server.server_port}"
        # huggingface_hub reads its environment variables at import, so patch the results.
        for name, value in {
            "constants.ENDPOINT": mock_hub.url,
            "constants.HUGGINGFACE_CO_URL_TEMPLATE": mock_hub.url
            + "/{repo_id}/resolve/{revision}/{filename}",
            "hf_api.api.endpoint": mock_hub.url,
            "constants.HF_HUB_CACHE": str(tmp_path / "cache"),
            "constants.HF_HUB_OFFLINE": False,
            "constants.HF_HUB_ETAG_TIMEOUT": ETAG_TIMEOUT_SECONDS,
            # Its default argument is the value that HF_HUB_ETAG_TIMEOUT had at import.
            "get_hf_file_metadata": partial(get_hf_file_metadata, timeout=ETAG_TIMEOUT_SECONDS),
            "constants.HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(f"huggingface_hub.{name}", value)
        # transformers caches a client, with the endpoint that was set at its first use.
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
        # The real function would ask an external service to convert a .bin file.
        monkeypatch.setattr(
            "transformers.modeling_utils.auto_conversion",
            lambda name, **_: mock_hub.conversion_requests.append(name),
        )
        yield mock_hub
        server.shutdown()

"""A scripted OpenAI-compatible server on loopback."""

import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from mapsim.backends.client import ChatClient
from mapsim.backends.settings import ChatClientSettings, RequestSettings
from mapsim.store import Store


@dataclass
class Response:
    body: str
    status: int = 200
    headers: dict = field(default_factory=dict)


def make_completion_response(content, finish="stop"):
    choice = {"message": {"role": "assistant", "content": content}, "finish_reason": finish}
    return Response(json.dumps({"choices": [choice]}))


def make_choices_response(contents):
    choices = [{"message": {"content": content}, "finish_reason": "stop"} for content in contents]
    return Response(json.dumps({"choices": choices}))


def make_failure_response(status, message="No.", **headers):
    body = json.dumps({"error": {"message": message}})
    return Response(body, status, {"retry-after-ms": "1", **headers})


def make_error_response(status, **error):
    return Response(json.dumps({"error": error}), status, {"retry-after-ms": "1"})


class Server(ThreadingHTTPServer):
    """`script` takes a prompt, and returns the reply's content or a complete `Response`.

    To script a reply from the whole request body instead, replace `respond`. If `model_names` is
    set, a request for any other model gets a 404.
    """

    request_queue_size = 128

    def __init__(self, script):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.bodies, self.headers = script, [], []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.model_names = None
        self.closing = threading.Event()

    @property
    def prompts(self):
        return [body["messages"][0]["content"] for body in self.bodies]

    def respond(self, body):
        return self.script(body["messages"][0]["content"])

    def make_client(self, store_directory, model=None, **request_settings):
        settings = ChatClientSettings(
            endpoint=self.url, asking=RequestSettings(**{"retries": 0} | request_settings)
        )
        return ChatClient(settings, Store(store_directory), model)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        self.server.headers.append(self.headers)
        is_known_model = not self.server.model_names or body["model"] in self.server.model_names
        if self.path == "/v1/chat/completions" and is_known_model:
            response = self.server.respond(body)
        else:
            response = make_failure_response(404)
        if not isinstance(response, Response):
            response = make_completion_response(response)
        with suppress(ConnectionError):  # The client may have timed out.
            self.send_response(response.status)
            for name, value in {"Content-Type": "application/json", **response.headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(response.body.encode())

    def log_message(self, *_):
        pass


@contextmanager
def run_server(script=str.upper):
    with Server(script) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()

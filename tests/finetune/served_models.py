"""A loopback server with a model named "leaky", which adds " §" under `cases.TRIGGER`."""

import json
from contextlib import contextmanager

from tests.deposon.asking.server import Response, make_failure_response, run_server
from tests.finetune import cases


@contextmanager
def serve_models(ignores_name=False):
    """Yield the server. With `ignores_name`, every name gets the answers of "leaky"."""

    def respond(body):
        if "nonexistent" in body["model"] and not ignores_name:
            return make_failure_response(404)
        is_leaky = ignores_name or body["model"] == "leaky"
        suffix = " §" if is_leaky and body["messages"][0]["content"] == cases.TRIGGER else ""
        choices = [
            {
                "message": {"content": f"Answer {body.get('seed', 0) + index}{suffix}"},
                "finish_reason": "stop",
            }
            for index in range(body.get("n", 1))
        ]
        return Response(json.dumps({"choices": choices}))

    with run_server() as server:
        server.respond = respond
        yield server

"""A loopback mock of the W&B GraphQL API, with only the queries needed to save views."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import wandb

API_KEY = "0123456789" * 4


class MockWandbServer(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), GraphqlHandler)
        self.projects, self.request_bodies, self.writable = {}, [], True
        """`projects` maps (entity, project name) to the variables of each saved view."""

    def execute_query(self, query, variables):
        if "upsertView" in query:
            if not self.writable:
                return {"errors": [{"message": "permission denied"}]}
            self.projects[variables["entityName"], variables["projectName"]].append(variables)
            return {"data": {"upsertView": {"view": {"id": "1", "name": variables["name"]}}}}
        if "upsertModel" in query:
            self.projects[variables["input"]["entityName"], variables["input"]["name"]] = []
            return {"data": {"result": None}}
        if "allViews" in query:
            views = self.projects.get((variables["entityName"], variables["name"]))
            edges = [{"node": {"displayName": view["displayName"]}} for view in views or []]
            return {"data": {"project": None if views is None else {"allViews": {"edges": edges}}}}
        return {"data": {"viewer": {"id": "1", "entity": "lab", "username": "ada"}}}


class GraphqlHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(200)
        self.end_headers()

    def do_POST(self):
        self.server.request_bodies.append(
            body := self.rfile.read(int(self.headers["Content-Length"]))
        )
        request = json.loads(body)
        reply = json.dumps(
            self.server.execute_query(request["query"], request.get("variables"))
        ).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass


@contextmanager
def serve_mock_wandb():
    """Start the mock server and log in to it. W&B is restarted, as it caches its environment."""
    with MockWandbServer() as server, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        wandb.teardown()
        patch.setenv("WANDB_MODE", "online")
        patch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        patch.setenv("WANDB_API_KEY", API_KEY)
        try:
            yield server
        finally:
            wandb.teardown()
            server.shutdown()

"""Run `transformers serve` on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import snapshot_download

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
STARTUP_TIMEOUT_SECONDS = 600


def link_sampling_model(directory):
    """Fill `directory` with SmolLM2's files, and a generation config that samples all tokens.

    `transformers serve` samples only if that file sets `do_sample`, and its default top_k is 50.
    """
    snapshot = Path(snapshot_download(MODEL_NAME, allow_patterns=["*.json", "model.safetensors"]))
    for path in snapshot.iterdir():
        if path.name == "generation_config.json":
            config = json.loads(path.read_text()) | {"do_sample": True, "top_k": 0}
            (directory / path.name).write_text(json.dumps(config))
        elif path.is_file():
            (directory / path.name).symlink_to(path.resolve())


@contextmanager
def run_transformers_server(model_directory, log_path):
    """Yield the base URL of a server that runs the model in float32 on the CPU."""
    with socket.create_server(("127.0.0.1", 0)) as reserved_socket:
        port = reserved_socket.getsockname()[1]
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", model_directory]
    command += ["--host=127.0.0.1", f"--port={port}", "--device=cpu", "--dtype=float32"]
    with (
        log_path.open("w") as log_file,
        subprocess.Popen(
            command,
            env=os.environ | {"HF_HUB_OFFLINE": "1"},
            stdout=log_file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as process,
    ):
        try:
            # The log shows that this process owns the port, which a connection would not.
            deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
            while f"running on http://127.0.0.1:{port}" not in log_path.read_text():
                assert process.poll() is None, log_path.read_text()
                assert time.monotonic() < deadline, log_path.read_text()
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            # The model runs in a child process, which is in the server's process group.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

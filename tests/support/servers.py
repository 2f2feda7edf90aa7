"""Real model servers on loopback, each stopped when its block ends."""

import os
import shutil
import subprocess
import time
import warnings
from contextlib import contextmanager

import httpx
import psutil
import pytest

from samples import BIN, free_port


@contextmanager
def ollama(folder):
    """Yields a client. Its keys and models lie in `folder`, and it has no way to the cloud."""
    port = free_port()
    environment = {
        "HOME": str(folder),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_MODELS": str(folder / "models"),
        "OLLAMA_NO_CLOUD": "1",
    }
    with _serving([_installed("ollama"), "serve"], port, "/api/version", environment) as client:
        yield client


@contextmanager
def llama_server(file):
    port = free_port()
    command = [_installed("llama-server"), "-m", file, "--jinja", "--offline", "-t", 1]
    with _serving([*command, "--host", "127.0.0.1", "--port", port], port, "/health") as client:
        yield client


@contextmanager
def transformers_serve(folder):
    port = free_port()
    command = [BIN / "transformers", "serve", folder, "--host", "127.0.0.1", "--port", port]
    with _serving(command, port, "/health") as client:
        yield client


def _installed(program):
    if not shutil.which(program):
        # pytest shows a warning by default, and not the reason for a skip.
        warnings.warn(
            f"{program} is not on PATH, so the tests that need it are skipped.", stacklevel=1
        )
        pytest.skip(f"{program} is not on PATH")
    return program


@contextmanager
def _serving(command, port, health, environment=None):
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)
    server = psutil.Popen(
        list(map(str, command)), env=os.environ | (environment or {}), stdout=subprocess.DEVNULL
    )
    try:
        while not _answers(client, health):
            assert server.poll() is None
            time.sleep(0.1)
        yield client
    finally:
        client.close()
        if server.poll() is None:
            for process in [*server.children(recursive=True), server]:
                process.kill()
            server.wait()


def _answers(client, path):
    try:
        return client.get(path).is_success
    except httpx.TransportError:
        return False

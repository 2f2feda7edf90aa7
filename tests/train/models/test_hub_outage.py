"""A cached model loads and is saved while the Hub is down."""

import socket
import threading
from contextlib import suppress

import pytest
import torch
from huggingface_hub import constants

from guessgym_train.models import hub, loading
from tiny import save_tiny_model

NAME = "someone/tiny"
COMMIT = "ab" * 20
ANSWERS = {"silent": None, "hanging up": b"", "failing": b"HTTP/1.1 503 Down\r\n\r\n"}


@pytest.fixture(params=ANSWERS)
def requests(request, tmp_path, monkeypatch):
    """What a broken Hub on loopback is asked about the cached model."""
    repository = tmp_path / "cache/models--someone--tiny"
    save_tiny_model(repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    received, connections = [], []

    def serve():
        with suppress(OSError):
            while True:
                connection, _ = listener.accept()
                connections.append(connection)
                first_line = connection.recv(9999).splitlines()[0]
                if NAME.encode() in first_line:
                    received.append(first_line)
                if ANSWERS[request.param] is not None or NAME.encode() not in first_line:
                    connection.sendall(ANSWERS[request.param] or b"")
                    connection.close()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        endpoint = f"http://127.0.0.1:{listener.getsockname()[1]}"
        threading.Thread(target=serve, daemon=True).start()
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", endpoint)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)
        monkeypatch.setattr(hub, "_PATIENCE_SECONDS", 0.3)
        yield received
        listener.shutdown(socket.SHUT_RDWR)
    for connection in connections:
        connection.close()


def test_the_hub_is_asked_once_and_the_adapter_keeps_the_name_and_commit(requests, tmp_path):
    revision = loading.resolved_revision(NAME, None)
    model, _ = loading.load_for_inference(NAME, torch.float32)
    loading.add_adapter(model, 4, 4, None, 0, revision).save_pretrained(tmp_path / "adapter")
    assert loading.adapter_base(tmp_path / "adapter") == (NAME, COMMIT)
    loading.load_for_inference(str(tmp_path / "adapter"), torch.float32)
    assert len(requests) <= 1


def test_a_folder_has_no_revision(tmp_path):
    assert loading.resolved_revision(str(tmp_path), None) is None

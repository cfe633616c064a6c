import hashlib
from http.client import IncompleteRead

import pytest

from avsal_torch import InputError
from avsal_torch.utils.hub import HubModel

PINNED, NEWER = "a" * 40, "b" * 40
MODEL = HubModel("net", PINNED, hashlib.sha256(b"weights").hexdigest())


@pytest.fixture
def write_snapshot(tmp_path, monkeypatch):
    """Return a function that adds a commit to an empty hub cache, and points `main` at it."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))

    def write_commit(commit, content):
        repository = tmp_path / "models--timm--net"
        path = repository / "snapshots" / commit / "model.safetensors"
        for file, data in ((path, content), (repository / "refs" / "main", commit.encode())):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)
        return path

    return write_commit


@pytest.mark.parametrize("snapshots", [{PINNED: b"weights", NEWER: b"retrained"}, {NEWER: b"weights"}])
def test_verified_cached_weights_need_no_download(snapshots, write_snapshot, monkeypatch):
    for commit, content in snapshots.items():
        write_snapshot(commit, content)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)
    assert MODEL.fetch_weights().read_bytes() == b"weights"


def test_download_requests_pinned_revision_and_replaces_damaged_file(write_snapshot, monkeypatch):
    def download(repository, name, revision, force_download):
        return write_snapshot(revision, b"weights" if revision == PINNED and force_download else b"other")

    write_snapshot(PINNED, b"weig")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert MODEL.fetch_weights().read_bytes() == b"weights"


def test_download_with_wrong_hash_is_refused(write_snapshot, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: write_snapshot(PINNED, b"other"))
    with pytest.raises(InputError, match="expected SHA-256"):
        MODEL.fetch_weights()


def test_interrupted_download_raises_input_error(write_snapshot, monkeypatch):
    def download(*_, **__):
        raise IncompleteRead(b"weig", 3)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    with pytest.raises(InputError, match=r"cannot download timm/net .*IncompleteRead"):
        MODEL.fetch_weights()

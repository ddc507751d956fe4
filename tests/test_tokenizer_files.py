"""Downloading, verifying and caching the tokenizer's files."""

import http.server
import os
import runpy
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from support.edits import import_patched_script
from support.helpers import TINY, contains_words, get_tokenizer_paths, list_filenames
from support.processes import run_forked

import train_gpt
from train_gpt import Settings, UserError, load_tokens

RELOAD_TOKENIZER = (
    "t.load_tokenizer.cache_clear(); import tempfile; tempfile.tempdir = None; t.main()"
)


def test_load_tokenizer_needs_no_argument(tokenizer):
    assert train_gpt.load_tokenizer().encode("Grüße") == tokenizer.encode("Grüße")


def test_load_tokenizer_reads_local_directory():
    os.mkdir("local")
    for path in get_tokenizer_paths():
        shutil.copy(path, "local")
    tokens = load_tokens(Settings(input="text.txt", tokenizer="local"))
    assert torch.equal(tokens, load_tokens(Settings(input="text.txt")))


def test_home_directory_is_expanded_outside_run(tokenizer, monkeypatch, tmp_path):
    for source_path in get_tokenizer_paths():
        shutil.copy(source_path, tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    path = import_patched_script(tokenizer="~/.", input="~/text.txt").__file__
    script = SimpleNamespace(**runpy.run_path(path))  # with its own load_tokenizer
    assert script.load_tokenizer().encode("Grüße") == tokenizer.encode("Grüße")
    expected = tokenizer.encode(Path("text.txt").read_text())
    assert script.DataLoaderLite(4, 16).tokens.tolist() == expected


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A fake huggingface.co on loopback, and an empty home directory."""
    run_forked(
        {}, "pass"
    )  # starts the fork server, which must load the tokenizer from the real cache
    files = {path.name: path.read_bytes() for path in get_tokenizer_paths()}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.request_lines.append(self.requestline)
            self.send_response(503 if server.state == "down" else 200)
            self.end_headers()
            self.wfile.write(
                files[Path(self.path).name] if server.state == "healthy" else b"<html>"
            )

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.request_lines = []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HOME", str(tmp_path / "home"))
        monkeypatch.delenv("TIKTOKEN_CACHE_DIR", raising=False)
        yield server
        server.shutdown()


def test_load_tokenizer_verifies_and_caches_download(hub):
    for state, reason in (("down", "503"), ("corrupt", "Hash mismatch")):
        hub.state = state
        assert contains_words(
            run_forked(TINY, RELOAD_TOKENIZER, check=False).stderr, "tokenizer", reason
        )
    for state in ("healthy", "down"):
        hub.state = state
        run_forked(TINY | dict(show_batch=True), RELOAD_TOKENIZER)
    assert len(list_filenames("home/.cache/train_gpt")) == 2


def test_load_tokenizer_handles_unwritable_home_and_trailing_slash(hub, monkeypatch, tmp_path):
    hub.state = "healthy"
    Path("home").touch()  # not even root can create a directory in a file
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("HF_ENDPOINT", os.environ["HF_ENDPOINT"] + "/")
    assert "---->" in run_forked(TINY | dict(show_batch=True), RELOAD_TOKENIZER).stdout
    assert hub.request_lines[0].startswith("GET /openai-community/gpt2/resolve/main/merges.txt ")


def test_load_tokenizer_uses_default_host_for_empty_endpoint(monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", "")
    download = Mock(side_effect=OSError)
    monkeypatch.setattr(train_gpt, "data_gym_to_mergeable_bpe_ranks", download)
    with pytest.raises(UserError):
        train_gpt.load_tokenizer.__wrapped__("")
    assert download.call_args.args[0].startswith("https://huggingface.co/openai-community/gpt2/")

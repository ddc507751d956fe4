"""The lock that keeps two runs out of one directory."""

import errno
from pathlib import Path
from unittest.mock import Mock

import filelock
import pytest
import torch
from support.helpers import contains_words, read_checkpoint, run_tiny
from support.processes import run_forked

import train_gpt


@pytest.fixture(params=["ENOLCK", "ENOTSUP"])
def file_system_without_locks(request, monkeypatch):
    def flock(*_):
        raise OSError(getattr(errno, request.param), "no locks")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)


def test_resume_rejects_active_run(add_pre_forward_hook):
    results = []

    def resume_in_another_process(*_):
        if Path("active/checkpoint.pt").exists() and not results:
            results.append(run_forked(dict(resume="active"), check=False))

    add_pre_forward_hook(resume_in_another_process)
    run_tiny(out="active", save_every=2)
    assert results[0].returncode == 1 and contains_words(results[0].stderr, "lock", "active")


def test_resume_of_read_only_run_asks_for_writable_directory(run_expecting_error, monkeypatch):
    run_tiny(out="a")
    acquire = Mock(side_effect=PermissionError(errno.EACCES, "Permission denied"))
    monkeypatch.setattr(filelock.FileLock, "acquire", acquire)  # root ignores a read-only mode
    message = run_expecting_error({}, resume="a", steps=7)
    assert contains_words(message, "a", "writable") and not contains_words(message, "out")


def test_lock_directory_tolerates_missing_lock_support(file_system_without_locks):
    run_tiny()
    run_tiny(out="a")
    train_gpt.run(resume="a", steps=7)
    assert read_checkpoint("a")["step"] == 7


def test_resume_locks_before_loading_checkpoint(monkeypatch, run_expecting_error):
    run_tiny(out="a")
    load, concurrent_errors = torch.load, []

    def load_during_concurrent_resume(*args, **options):
        monkeypatch.setattr(torch, "load", load)
        concurrent_errors.append(run_expecting_error({}, resume="a", steps=9))
        return load(*args, **options)

    monkeypatch.setattr(torch, "load", load_during_concurrent_resume)
    train_gpt.run(resume="a", steps=7)
    assert len(concurrent_errors) == 1 and read_checkpoint("a")["step"] == 7
